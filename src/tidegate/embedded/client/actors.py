"""Creating and finding actors, and the ports through which their handles call them."""

from __future__ import annotations

from sys import _getframe
from typing import Any

import cloudpickle
import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client.channel import Call, Channel
from tidegate.embedded.client.ref import HELD, PRIVATE, WEAK, Ref
from tidegate.embedded.client.session import Session
from tidegate.embedded.client.sites import Site
from tidegate.embedded.client.stream import Stream
from tidegate.engine import current
from tidegate.engine.protocol import Submit
from tidegate.engine.specs import STREAMING, ActorSpec, MethodSpec, RetryOn
from tidegate.exceptions import PendingCallsLimitExceeded


class Actors:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.channels: dict[int, Channel] = {}
        session.handlers |= {
            wire.ActorUp: self._on_up,
            wire.ActorDown: self._on_down,
            wire.Delivered: self._on_delivered,
        }

    def create(
        self, code: Ref, spec: ActorSpec, interface: bytes, args: Any, kwargs: Any
    ) -> tuple[ActorClient, bytes]:
        session = self._session
        data, deps, nested = session.values.pack_arguments(args, kwargs)
        for dep in deps:
            session.pass_on(dep)
        spec = msgspec.structs.replace(spec, needs=session.role.inherit(spec.needs))
        key, dep_keys, nested_keys = next(session.ids), _keys(deps), _keys(nested)
        create = wire.CreateActor(0, key, code.key, spec, interface, data, dep_keys, nested_keys)
        if spec.name:
            found = session.request(create, wire.FoundActor)
            return self._port(found.id, found.spec, HELD), found.interface or interface
        session.send(create)
        return self._port(key, spec, HELD), interface

    def find(self, name: str, namespace: str | None) -> tuple[ActorClient, bytes] | None:
        found = self._session.request(wire.FindActor(0, name, namespace), wire.FoundActor | None)
        return (self._port(found.id, found.spec, HELD), found.interface) if found else None

    def own(self) -> tuple[ActorClient, bytes] | None:
        """An actor's handle to itself does not keep it alive."""
        actor = self._session.role.actor
        return (self._port(actor.id, actor.spec, WEAK), actor.interface) if actor else None

    def _port(self, key: int, spec: ActorSpec, ownership: int) -> ActorClient:
        handle = Ref(self._session, key, ownership, b"", False)
        return ActorClient(handle, not spec.out_of_order, spec.max_pending_calls)

    def channel_to(self, actor: int, in_order: bool) -> Channel:
        session = self._session
        with session.lock:
            if actor not in self.channels:
                session.send(wire.WatchActor(actor))
                self.channels[actor] = Channel(session, actor, in_order)
            return self.channels[actor]

    def cancel(self, key: int, recursive: bool) -> None:
        """Cancel the call of ours that has a result with this key, if it is unfinished."""
        with self._session.lock:
            call = self._session.calls.get(key) or next(
                (call for call in self._session.calls.values() if key in _keys(call.results)), None
            )
            if call is not None:
                call.channel.cancel(call, recursive)

    def cancel_children(self, parent: int) -> None:
        with self._session.lock:
            for call in [call for call in self._session.calls.values() if call.parent == parent]:
                self.cancel(call.id, recursive=True)

    def acknowledge(self, consumed: wire.Consumed) -> None:
        with self._session.lock:
            call = self._session.calls.get(consumed.stream)
            if call is not None:
                call.consumed = consumed
                call.channel.tell(call.id, consumed)

    def _on_up(self, up: wire.ActorUp) -> None:
        if up.id in self.channels:
            self.channels[up.id].on_up(up)

    def _on_down(self, down: wire.ActorDown) -> None:
        if down.id in self.channels:
            self.channels[down.id].on_down(down)
            if down.final:
                del self.channels[down.id]

    def _on_delivered(self, delivered: wire.Delivered) -> None:
        session, call = self._session, self._session.calls.get(delivered.id)
        results, granted = call.results if call else [], delivered.granted or []
        for index in range(len(granted)):
            ref = results[index] if index < len(results) else None
            # Each hold is struck off as it is taken, with no call in between for Ctrl-C.
            if granted[index] and (ref is None or ref.ownership == HELD):
                session.dropped += [delivered.id + index]
            granted[index] = False
            if ref is not None:
                ref.ownership = HELD
        if call is not None:
            call.channel.on_delivered(call, delivered)

    def close(self) -> None:
        """Close every link, after the session has closed or been disowned."""
        for channel in list(self.channels.values()):
            channel.hang_up()
        self.channels.clear()
        self._session.calls.clear()


class ActorClient:
    def __init__(self, handle: Ref, in_order: bool, max_pending_calls: int) -> None:
        self._handle, self._in_order, self._max_pending_calls = handle, in_order, max_pending_calls

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorClient, (self._handle, self._in_order, self._max_pending_calls)

    @property
    def actor_id(self) -> str:
        return self._handle.hex()

    def kill(self, no_restart: bool) -> None:
        self._handle.session.request(wire.KillActor(0, self._handle.key, no_restart))

    def bind(self, spec: MethodSpec, retry_on: RetryOn) -> Submit:
        handle, limit = self._handle, self._max_pending_calls
        session = handle.session
        if session.ended is not None:
            raise session.error()
        actors: Actors = current.engine.actors  # type: ignore[union-attr]
        channel = actors.channel_to(handle.key, self._in_order)
        with session.lock:
            method = channel.methods.get((spec, retry_on)) or channel.methods.setdefault(
                (spec, retry_on), wire.Method(len(channel.methods), spec, pack_retry(retry_on))
            )
        count = spec.num_returns
        pack, running_id, ids = session.values.pack_arguments, session.role.running_id, session.ids
        last_site: Site | None = None

        def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal last_site
            if session.ended is not None:
                raise session.error()
            if limit > 0 and len(channel.sent) + len(channel.unsent) >= limit:
                _refuse_if_still_full(session, channel, limit, spec)
            data, deps, nested = pack(args, kwargs)
            if deps:
                _prepare(session, channel, deps, spec)
            if session.unsynced:
                session.sync()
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
                result = Ref(session, key, PRIVATE, None, True, site)
                refs = [result]
            else:
                key = session.new_ids(count)
                # With num_returns=0 there is still one, unseen, whose error is then reported.
                refs = [
                    Ref(session, key + i, PRIVATE, None, True, site) for i in range(max(count, 1))
                ]
                result = refs[:] if count > 1 else None
                if count == STREAMING:
                    acknowledge = actors.acknowledge if spec.run_ahead > 0 else None
                    result = session.streams[key] = Stream(refs[0], acknowledge)
            call = Call(channel, key, method, data, deps, (handle, nested), refs, running_id())
            for ref in refs:
                ref.call = call
            with session.lock:
                channel.submit(call)
            return result

        return submit


def pack_retry(retry_on: RetryOn) -> bytes:
    return cloudpickle.dumps(retry_on) if retry_on else b""


def _prepare(session: Session, channel: Channel, deps: list[Ref], spec: MethodSpec) -> None:
    """Tell the head of large arguments, unless the actor is sure to find them in our store."""
    goes_now = channel.is_open() and all(dep.value is not None for dep in deps)
    for dep in deps:
        if dep.session is not session:
            raise dep.session.error()
        session.mark_fetched(dep)
        if type(dep.value) is wire.Stored and (
            dep.value.node != channel.node or spec.max_retries or not goes_now
        ):
            session.share(dep)
            session.unsynced = True


def _refuse_if_still_full(session: Session, channel: Channel, limit: int, spec: MethodSpec) -> None:
    if not session.reactor.wait(lambda: len(channel.sent) + len(channel.unsent) < limit, 0):
        raise PendingCallsLimitExceeded(
            f"{spec.name}() was not called: the actor has {limit} unfinished calls from this "
            "process, which is its max_pending_calls. Wait for one of them first."
        )


def _keys(refs: list[Ref]) -> list[int]:
    return [ref.key for ref in refs]
