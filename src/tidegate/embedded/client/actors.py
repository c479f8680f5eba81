"""Creating and finding actors, and the clients through which their handles call them."""

from __future__ import annotations

import math
from collections import Counter
from itertools import islice
from sys import _getframe
from time import monotonic
from typing import Any

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client.calls import Call, Lane
from tidegate.embedded.client.channel import Channel
from tidegate.embedded.client.encoding import Packer
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.refs import HELD, PRIVATE, WEAK, Ref, References
from tidegate.embedded.client.requests import Pending
from tidegate.embedded.client.sites import Site, Sites
from tidegate.embedded.client.streams import Streams
from tidegate.embedded.client.tasks import pack_retry
from tidegate.embedded.wire import TIGHT_INLINE_BYTES
from tidegate.engine import current
from tidegate.engine.protocol import Submit
from tidegate.engine.specs import STREAMING, ActorSpec, MethodSpec, RetryOn
from tidegate.exceptions import PendingCallsLimitExceeded

_MAX_INLINE_DEPS = wire.MAX_INLINE_ARGUMENTS_BYTES // wire.INLINE_BYTES
"""The values of this many arguments are sure to fit one call."""

_decode_found = msgspec.msgpack.Decoder(wire.FoundActor | None).decode


class ActorClient:
    """`widths` says how many calls each concurrency group runs at once."""

    def __init__(
        self, handle: Ref, in_order: bool, max_pending_calls: int, widths: dict[str | None, int]
    ) -> None:
        self.handle, self.in_order = handle, in_order
        self.max_pending_calls, self.widths = max_pending_calls, widths

    @classmethod
    def of(cls, handle: Ref, spec: ActorSpec) -> ActorClient:
        widths: dict[str | None, int] = {None: spec.max_concurrency}
        widths.update(spec.concurrency_groups)
        return cls(handle, not spec.out_of_order, spec.max_pending_calls, widths)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorClient, (self.handle, self.in_order, self.max_pending_calls, self.widths)

    @property
    def actor_id(self) -> str:
        return self.handle.hex()

    def kill(self, no_restart: bool) -> None:
        current.connected()  # A forked child joins here, and our handle becomes its own.
        self.handle.table.head.request(wire.KillActor(0, self.handle.key, no_restart))

    def bind(self, spec: MethodSpec, retry_on: RetryOn) -> Submit:
        current.connected()
        reactor = self.handle.table.reactor
        if reactor.ended is not None:
            raise reactor.error()
        actors: Actors = current.engine.actors  # type: ignore[union-attr]
        return actors.bind(self, spec, retry_on)


class _Lookup(Pending):
    """A request for an actor by name. Its answer comes with a hold."""

    found: tuple[ActorClient, bytes] | None = None

    def __init__(self, table: References) -> None:
        self._table = table

    def take(self, answer: wire.Reply) -> None:
        if answer.error is None and (found := _decode_found(answer.body)) is not None:
            handle = Ref(self._table, found.id, WEAK, b"", False)
            self.found = ActorClient.of(handle, found.spec), found.interface
            handle.ownership = HELD
        self.answer = answer


class Actors:
    def __init__(
        self, refs: References, packer: Packer, streams: Streams, sites: Sites, cluster_folder: str
    ) -> None:
        self._refs, self._head, self._reactor = refs, refs.head, refs.reactor
        self._packer, self._streams, self._sites = packer, streams, sites
        self._folder = cluster_folder
        self._channels: dict[int, Channel] = {}
        self.calls: dict[int, Call] = {}
        """Our unfinished calls, to all actors."""
        self._counted: tuple[int, list[int]] = 0, []
        """The last round of counting, and the calls that were unfinished as it began."""
        refs.head.handlers |= {
            wire.ActorUp: self._on_up,
            wire.ActorDown: self._on_down,
            wire.Delivered: self._on_delivered,
            wire.ListCalls: self._on_list_calls,
            wire.CountCalls: self._on_count_calls,
            wire.CancelCall: lambda order: self.cancel(order.id, order.recursive),
        }
        refs.reactor.after_interrupt.append(self._advance_all)

    # Handles

    def create(
        self, code: Ref, spec: ActorSpec, interface: bytes, args: Any, kwargs: Any
    ) -> tuple[ActorClient, bytes]:
        head = self._head
        data, deps, nested = self._packer.pack_arguments(args, kwargs)
        for dep in deps:
            self._refs.pass_on(dep)
        spec = msgspec.structs.replace(spec, needs=head.context.inherit(spec.needs))
        key, dep_keys, nested_keys = next(head.ids), _keys(deps), _keys(nested)
        create = wire.CreateActor(0, key, code.key, spec, interface, data, dep_keys, nested_keys)
        if spec.name:
            found = self._look_up(create)
            assert found is not None
            return found[0], found[1] or interface
        handle = Ref(self._refs, key, HELD, b"", False)
        head.send(create)
        return ActorClient.of(handle, spec), interface

    def find(self, name: str, namespace: str | None) -> tuple[ActorClient, bytes] | None:
        return self._look_up(wire.FindActor(0, name, namespace))

    def _look_up(self, request: wire.Request) -> tuple[ActorClient, bytes] | None:
        lookup = _Lookup(self._refs)
        self._head.wait(self._head.ask(request, lookup).is_answered, math.inf, math.inf)
        if lookup.answer.error is not None:
            raise to_exception(lookup.answer.error)
        found, lookup.found = lookup.found, None
        return found

    def own(self) -> tuple[ActorClient, bytes] | None:
        """An actor's handle to itself does not keep it alive."""
        actor = self._head.context.actor
        if actor is None:
            return None
        handle = Ref(self._refs, actor.id, WEAK, b"", False)
        return ActorClient.of(handle, actor.spec), actor.interface

    # Calls

    def bind(self, client: ActorClient, spec: MethodSpec, retry_on: RetryOn) -> Submit:
        table, head, reactor, lock = self._refs, self._head, self._reactor, self._reactor.lock
        handle, limit, count = client.handle, client.max_pending_calls, spec.num_returns
        packed_retry, group = pack_retry(retry_on), spec.concurrency_group
        with lock:
            channel = self._channel_to(client)
            methods, width = channel.methods, client.widths.get(group, 1)
            method = methods.setdefault(
                (spec, retry_on), wire.Method(len(methods), spec, packed_retry)
            )
            lane = channel.lanes.setdefault(group, Lane(handle.key, group is None, width))
        pack, running_id, ids = self._packer.pack_arguments, head.context.running_id, head.ids
        last_site: Site | None = None
        after_fork: Submit | None = None

        def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal last_site, after_fork
            if reactor.ended is not None:
                after_fork = after_fork or client.bind(spec, retry_on)  # Or this says why not.
                return after_fork(args, kwargs)
            if limit > 0 and channel.count_unfinished() >= limit:
                self._refuse_if_still_full(channel, limit, spec)
            data, deps, nested = pack(args, kwargs)
            if deps:
                self._prepare(deps, channel, lane, spec)
            if head.synced < head.relied_on:
                head.sync()
            try:
                caller = _getframe(2)
            except ValueError:  # Called straight from C, as by `atexit`.
                caller = _getframe(0)
            site = last_site  # Mostly the same again, and a new tuple would be work for the GC.
            if site is None or site[1] != caller.f_lasti or site[0] is not caller.f_code:
                site = last_site = caller.f_code, caller.f_lasti
            result: Any
            if count == 1:
                key = next(ids)
                result = Ref(table, key, PRIVATE, None, True, site)
                refs = [result]
            else:
                refs, result = self._results_for_several(spec, site)
                key = refs[0].key
            call = Call(lane, key, method, data, deps, (handle, nested), refs, running_id())
            if data and len(data) > TIGHT_INLINE_BYTES:
                call.charged_bytes = len(data)
            try:
                for ref in refs:
                    ref.call = call
                with lock:
                    channel.submit(call)
            except BaseException:
                if key not in self.calls:  # Or else the circle would keep its arguments a while.
                    call.results = []
                reactor.recover()
                raise
            return result

        return submit

    def knows_address(self, client: ActorClient) -> bool:
        """If so, the actor is alive as far as we have heard."""
        channel = self._channels.get(client.handle.key)
        return channel is not None and channel.has_address

    def _channel_to(self, client: ActorClient) -> Channel:
        key = client.handle.key
        channel = self._channels.get(key)
        if channel is None:
            parts = self._folder, key, client.in_order, self.calls, self._free_a_descriptor
            channel = Channel(self._refs, *parts)
            self._head.post(wire.WatchActor(key), self._channels.__setitem__, key, channel)
        return channel

    def _results_for_several(self, spec: MethodSpec, site: Site) -> tuple[list[Ref], Any]:
        """Return a call's references, and what its caller gets."""
        count = spec.num_returns
        first = self._head.new_ids(count)
        # With num_returns=0 there is still one, unseen, whose error is then reported.
        keys = range(first, first + max(count, 1))
        refs = [Ref(self._refs, key, PRIVATE, None, True, site) for key in keys]
        for ref in refs:
            ref.task_key = first
        if count == STREAMING:
            return refs, self._streams.create(refs[0], self._acknowledge, spec.run_ahead > 0)
        return refs, refs[:] if count else None

    def _prepare(self, deps: list[Ref], channel: Channel, lane: Lane, spec: MethodSpec) -> None:
        """Tell the head of the arguments that the actor may have to ask it for."""
        table, are_many = self._refs, len(deps) > _MAX_INLINE_DEPS
        goes_now = channel.would_send_now(lane) and all(dep.value is not None for dep in deps)
        for dep in deps:
            if dep.table is not table:
                raise dep.table.reactor.error()
            table.mark_fetched(dep)
            value = dep.value
            if type(value) is wire.Stored:
                may_ask = value.node != channel.node or bool(spec.max_retries) or not goes_now
            else:
                is_tiny = type(value) is bytes and len(value) <= TIGHT_INLINE_BYTES
                may_ask = are_many and not is_tiny
            if may_ask:
                table.share(dep)
                self._head.relied_on += 1

    def _refuse_if_still_full(self, channel: Channel, limit: int, spec: MethodSpec) -> None:
        if not self._reactor.wait(lambda: channel.count_unfinished() < limit, 0):
            raise PendingCallsLimitExceeded(
                f"{spec.name}() was not called: the actor has {limit} unfinished calls from this "
                "process, which is its max_pending_calls. Wait for one of them first."
            )

    def cancel(self, key: int, recursive: bool) -> None:
        """Cancel the call of ours that has a result with this key, if it is unfinished."""
        try:
            with self._reactor.lock:
                call = self.calls.get(key) or next(
                    (call for call in self.calls.values() if key in _keys(call.results)), None
                )
                if call is not None and call.lane.actor in self._channels:
                    self._channels[call.lane.actor].cancel(call, recursive)
        except BaseException:
            self._reactor.recover()
            raise

    def cancel_children(self, parent: int) -> None:
        """A driver's calls have 0 as their parent. The last go first, so that none starts."""
        with self._reactor.lock:
            for call in [call for call in reversed(self.calls.values()) if call.parent == parent]:
                self.cancel(call.id, recursive=True)

    def _acknowledge(self, consumed: wire.Consumed) -> None:
        call = self.calls.get(consumed.stream)
        if call is not None and call.lane.actor in self._channels:
            call.consumed = consumed
            self._channels[call.lane.actor].tell(call, consumed)

    # News

    def _on_up(self, up: wire.ActorUp) -> None:
        if up.id in self._channels:
            self._channels[up.id].on_up(up)

    def _on_down(self, down: wire.ActorDown) -> None:
        if down.id in self._channels:
            self._channels[down.id].on_down(down)
            if down.final:
                self._channels.pop(down.id, None)

    def _on_delivered(self, delivered: wire.Delivered) -> None:
        call = self.calls.get(delivered.id)
        results, granted = call.results if call else [], delivered.granted or []
        for index in range(len(granted)):
            ref = results[index] if index < len(results) else None
            is_surplus = granted[index] and (ref is None or ref.ownership == HELD)
            granted[index] = False  # Each hold is struck out in the step that takes it.
            if ref is not None:
                ref.ownership = HELD
            if is_surplus:
                self._refs.releases.append(delivered.id + index)
        if call is None or call.lane.actor not in self._channels:
            return
        for ref in results if granted else ():
            if ref.site is not None:
                self._sites.tell(ref.key, ref.site)
        self._channels[call.lane.actor].on_answer(delivered, by_head=bool(granted))

    def _on_list_calls(self, ask: wire.ListCalls) -> None:
        calls = list(islice(self.calls.values(), ask.limit))
        self._head.post(
            wire.CallsListed(ask.number, len(self.calls), list(map(Call.listed, calls)))
        )

    def _on_count_calls(self, ask: wire.CountCalls) -> None:
        """A generator that nobody will read, or a cancelled call, is not worth waiting for."""
        keys = self._counted[1] if self._counted[0] == ask.round else list(self.calls)
        calls = [
            call
            for call in map(self.calls.get, keys)
            if call and not call.cancelled and call.method.spec.num_returns != STREAMING
        ]
        self._counted = ask.round, [call.id for call in calls]
        by_actor = dict(Counter(call.lane.actor for call in calls))
        self._head.post(wire.CallsListed(ask.number, len(calls), [], by_actor))

    def _advance_all(self) -> None:
        for channel in list(self._channels.values()):
            channel.advance()

    def _free_a_descriptor(self) -> bool:
        return any(channel.hang_up_if_idle() for channel in self._channels.values())

    # The end

    def hand_over_all(self, timeout_s: float) -> None:
        """An actor that is just starting, or that we have just met, is waited for first."""
        channels = list(self._channels.values())
        self._reactor.wait(
            lambda: not any(map(Channel.lacks_link, channels)), monotonic() + timeout_s
        )
        with self._reactor.lock:
            for channel in list(self._channels.values()):
                channel.hand_over_all(timeout_s)

    def close(self) -> None:
        """Close every link, after the reactor has closed or been disowned."""
        for channel in list(self._channels.values()):
            channel.hang_up()
        self._channels.clear()
        self.calls.clear()


def _keys(refs: list[Ref]) -> list[int]:
    return [ref.key for ref in refs]
