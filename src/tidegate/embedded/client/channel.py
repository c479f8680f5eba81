"""A process's calls to one actor: sent straight to it, in order, and again after a restart."""

from __future__ import annotations

import errno
import functools
import math
from collections.abc import Callable
from typing import Any

from tidegate._os import descriptors
from tidegate.debugging.incidents import describe_retry
from tidegate.embedded import wire
from tidegate.embedded.client.calls import Call, Lane
from tidegate.embedded.client.failures import of_actor
from tidegate.embedded.client.refs import INLINE_BUDGET_BYTES, PRIVATE, Ref, References
from tidegate.embedded.transport import sockets
from tidegate.embedded.transport.link import Link, frames
from tidegate.embedded.wire import TIGHT_INLINE_BYTES
from tidegate.serialization.error_text import MAX_CHARACTERS, shortened

_RECORD_BYTES = 400
"""What a waiting call takes in the actor besides its message."""
_RECONNECT_S = 0.2
_NOT_USABLE = type(None), wire.Failure
_LOOSE, _TIGHT = (frames([wire.InlineLimit(n)]) for n in (wire.INLINE_BYTES, TIGHT_INLINE_BYTES))


class Channel:
    """Every method expects the lock to be held, and is safe to repeat."""

    def __init__(
        self,
        refs: References,
        cluster_folder: str,
        actor: int,
        in_order: bool,
        all_calls: dict[int, Call],
        free_a_descriptor: Callable[[], bool],
    ) -> None:
        self._refs, self._reactor, self._folder = refs, refs.reactor, cluster_folder
        self._in_order, self._all_calls = in_order, all_calls
        self._free_a_descriptor = free_a_descriptor
        self.actor = actor
        self.node = 0
        self.methods: dict[Any, wire.Method] = {}
        self.lanes: dict[str | None, Lane] = {}
        self.window_bytes: float = wire.MIN_WINDOW_BYTES
        """The actor says how much more, once it knows how many callers it has."""
        self._sent: dict[int, Call] = {}
        self._waiting: dict[int, Call] = {}
        """Calls that lack an argument, and that later ones may pass."""
        self._death: wire.Failure | None = None
        self._address: wire.ActorUp | None = None
        self._link: Link | None = None
        self._is_open = False
        self._introduced: dict[int, None] = {}
        self._wants_stored_results = False
        self._advancing: Lane | None = None

    @property
    def has_address(self) -> bool:
        return self._address is not None

    def would_send_now(self, lane: Lane) -> bool:
        """This needs no lock."""
        return self._is_open and not lane.unsent and not lane.is_full(self.window_bytes)

    def count_unfinished(self) -> int:
        """This needs no lock."""
        unsent = (lane.unsent for lane in list(self.lanes.values()))
        return sum(map(len, (self._sent, self._waiting, *unsent)))

    def lacks_link(self) -> bool:
        """Say whether calls wait for the actor to be reached. This needs no lock."""
        return not self._is_open and self.count_unfinished() > 0

    # Sending

    def submit(self, call: Call) -> None:
        """The caller must have the reactor recover, if this raises."""
        lane = call.lane
        if self._is_open and not (call.deps or lane.unsent or lane.sent_bytes > self.window_bytes):
            self._transmit(call)
            self._flush()
            return
        if self._death is not None:
            self._fail(call, self._death)
            return
        queue: dict[int, Call] = lane.unsent
        for dep in call.deps:
            if dep.value is None:
                self._refs.when_ready(dep, functools.partial(self._on_argument, call.id))
                queue = lane.unsent if self._in_order else self._waiting
        self._all_calls[call.id] = queue[call.id] = call
        self._refs.inline_bytes += call.charged_bytes
        call.queue = queue
        if self._is_open:
            self._advance(lane)
        else:
            self._reactor.urgent.add(self.actor)
            self._reactor.hurry()
            self.advance()

    def _on_argument(self, call_id: int) -> None:
        call = self._all_calls.get(call_id)
        if call is None:
            return
        if call.queue is self._waiting:
            first = next((d.value for d in call.deps if type(d.value) in _NOT_USABLE), b"")
            if first is not None:
                self._stop_waiting(call)
        self._advance(call.lane)

    def _stop_waiting(self, call: Call) -> None:
        if call.queue is self._waiting:
            del self._waiting[call.id]
            call.queue, call.lane.unsent[call.id] = call.lane.unsent, call

    def advance(self) -> None:
        """Send or fail every call that need wait no longer."""
        if self._address is not None and not self._is_open and self.count_unfinished():
            self._connect()
        for lane in list(self.lanes.values()):
            self._advance(lane)
        if self._is_open or not self.count_unfinished():
            self._reactor.urgent.discard(self.actor)

    def _advance(self, lane: Lane) -> None:
        if self._advancing is not None:  # A call that failed just now is another's argument.
            if self._advancing is not lane:
                self._reactor.later(self.advance)
            return
        try:
            self._advancing, unsent = lane, lane.unsent
            while unsent and self._try(next(iter(unsent.values()))):
                pass
        finally:
            self._advancing = None
        self._flush()

    def _try(self, call: Call) -> bool:
        failure = self._death or (wire.cancelled(call.method.spec.name) if call.cancelled else None)
        if failure is not None:
            self._fail(call, failure)
            return True
        for dep in call.deps:
            if dep.value is None:
                return False
            if type(dep.value) is wire.Failure:
                # The argument keeps the references inside its error alive.
                inner = dep.contained if dep.ownership == PRIVATE else [dep]
                self._fail_with(call, wire.in_task(dep.value, call.method.spec.name), inner)
                return True
        if not self._is_open or call.lane.is_full(self.window_bytes):
            return False
        self._transmit(call)
        return True

    def _transmit(self, call: Call) -> None:
        key, lane, method, link = call.id, call.lane, call.method, self._link
        assert link is not None
        message = wire.Call(key, method.number, call.args, [], [], call.attempt)
        if call.deps:
            message.deps, message.values = [dep.key for dep in call.deps], _values_of(call)
        messages: list[wire.Message] = [message]
        if method.number not in self._introduced:
            messages.insert(0, method)
        if call.consumed is not None:
            messages.append(call.consumed)
        data = frames(messages)
        size = len(data) + _RECORD_BYTES
        if call.sent_bytes:  # By a finalizer that uses the cluster.
            return
        if call.queue is None:
            self._refs.inline_bytes += call.charged_bytes
        else:
            del call.queue[key]
        self._all_calls[key] = self._sent[key] = call
        self._introduced[method.number] = None
        call.queue, call.sent_bytes = self._sent, size
        lane.sent_bytes += size
        lane.sent_count += 1
        link.out += data
        if self._wants_stored_results and self._refs.inline_bytes < INLINE_BUDGET_BYTES // 2:
            self._wants_stored_results = False
            link.out += _LOOSE

    def _flush(self) -> None:
        link = self._link
        if link is not None and not link.flush():
            self._reactor.poller.flush_later(link)

    def tell(self, call: Call, message: wire.Cancel | wire.Consumed) -> None:
        """Pass word about an unfinished call to the actor, if it has that."""
        if self._link is not None and call.sent_bytes:
            self._reactor.post(self._link, frames([message]))

    def cancel(self, call: Call, recursive: bool) -> None:
        if call.cancelled:
            return
        if call.sent_bytes and self._link is not None:
            data = frames([wire.Cancel(call.id, False, recursive)])
            self._reactor.post(self._link, data, setattr, call, "cancelled", True)
            return
        call.cancelled = True
        if not call.sent_bytes:
            self._stop_waiting(call)
            self._reactor.later(self.advance)  # Which also wakes those who wait for it.
            self._try(call)

    def hand_over_all(self, timeout_s: float) -> None:
        """We are leaving, so the actor gets what its window has held back."""
        self.window_bytes = math.inf
        self.advance()
        if self._link is not None:
            self._link.drain(timeout_s)

    # Answers

    def on_answer(self, answer: wire.Answer | wire.Delivered, by_head: bool = False) -> None:
        call = self._sent.get(answer.id)
        if call is None:
            return
        lane = call.lane
        if answer.wants_retry and call.retries_left and not call.cancelled:
            self._requeue(call, answer)
            if answer.values and isinstance(error := answer.values[-1], wire.Failure):
                who = f"Call {call.method.spec.name}"
                self._refs.head.tell_driver(*describe_retry(who, error.text))
        else:
            self._conclude(call, answer.values, tell_head=not by_head)
        if lane.unsent and not lane.is_full(self.window_bytes / 2):  # Few and large writes.
            self._advance(lane)

    def _fail(self, call: Call, failure: wire.Failure) -> None:
        if failure.kind.startswith("Actor"):
            failure = of_actor(failure, wire.to_hex(self._refs.cluster, self.actor))
        self._fail_with(call, failure, None)

    def _fail_with(self, call: Call, failure: wire.Failure, inner: list[Ref] | None) -> None:
        self._conclude(call, [failure] * len(call.results), inner=inner)
        told = wire.Failure(failure.kind, shortened(failure.text, 2 * MAX_CHARACTERS))
        name = call.method.spec.name
        self._refs.head.post(wire.CallUnanswered(call.id, name, call.attempt, self.actor, told))

    def _conclude(
        self,
        call: Call,
        values: list[wire.Value],
        tell_head: bool = True,
        inner: list[Ref] | None = None,
    ) -> None:
        table, key, lane = self._refs, call.id, call.lane
        for ref, value in zip(call.results, values, strict=False):
            if ref.ownership == PRIVATE:
                ref.contained = inner
            elif tell_head:
                table.head.post(wire.Resolve(ref.key, value, [each.key for each in inner or ()]))
            if type(value) is bytes and len(value) > TIGHT_INLINE_BYTES:
                table.charge(ref, len(value))
                self._mind_budget()
            table.resolve(ref, value)
        queue, call.queue = call.queue, None
        if queue is not None:
            del self._all_calls[key], queue[key]
            table.inline_bytes -= call.charged_bytes
            if call.sent_bytes:
                lane.sent_bytes -= call.sent_bytes
                lane.sent_count -= 1

    def _mind_budget(self) -> None:
        is_over = self._refs.inline_bytes > INLINE_BUDGET_BYTES
        if is_over and not self._wants_stored_results and self._link is not None:
            self._reactor.post(self._link, _TIGHT, setattr, self, "_wants_stored_results", True)

    def _requeue(self, call: Call, answer: wire.Answer | wire.Delivered | None) -> None:
        """Use up a retry, in one step: last in line after an error, and first after a restart."""
        lane = call.lane
        del self._sent[call.id]
        lane.sent_bytes -= call.sent_bytes
        lane.sent_count -= 1
        call.queue, call.sent_bytes = lane.unsent, 0
        call.retries_left -= call.retries_left > 0
        call.attempt += 1
        lane.unsent[call.id] = call
        if answer is None:
            lane.unsent.move_to_end(call.id, last=False)
        else:
            answer.id = 0  # It is no answer to the next try.
            self._advance(lane)

    # The link

    def on_up(self, up: wire.ActorUp) -> None:
        self._address, self.node = up, up.node
        if not self._is_open:
            self._connect()
        self.advance()

    def _connect(self) -> None:
        assert self._address is not None
        try:
            link = self._link or Link(sockets.connect(self._folder, self._address.worker))
        except OSError as error:
            self._on_no_link(error)
            return
        if self._link is None:
            self._link, self._introduced, self._wants_stored_results = link, {}, False
        handlers: Any = {
            wire.Answer: self.on_answer,
            wire.Window: self._on_window,
            wire.Reply: self._on_turned_away,
        }
        self._reactor.add(link, handlers, functools.partial(self._on_link_end, link))
        self._is_open = True

    def _on_no_link(self, error: OSError) -> None:
        if error.errno in (errno.ENOENT, errno.ECONNREFUSED):
            # It has died, and the head will say so; or its socket was deleted, and is made again.
            self._reactor.after(_RECONNECT_S, self.advance)
        elif error.errno == errno.EMFILE and self._free_a_descriptor():
            self._connect()
        else:
            why = descriptors.explain_shortage(error, "This process")
            text = f"The actor is alive, but the call could not be sent. {why}"
            self._fail_all(wire.Failure("ActorUnavailableError", text))

    def _fail_all(self, failure: wire.Failure) -> None:
        for call in [c for c in self._all_calls.values() if c.lane.actor == self.actor]:
            self._fail(call, failure)

    def _on_window(self, window: wire.Window) -> None:
        if self.window_bytes < math.inf:
            self.window_bytes = window.size_bytes
        self.advance()

    def _on_turned_away(self, refusal: wire.Reply) -> None:
        """The actor has no descriptor for us, and has read nothing. The next call tries again."""
        assert refusal.error is not None
        self._is_open = False
        self._fail_all(wire.Failure("ActorUnavailableError", refusal.error.text))
        self.hang_up()

    def _on_link_end(self, link: Link) -> None:
        if link is self._link:  # The actor has died, and the head will say what follows.
            self._address = None
            self.hang_up()

    def on_down(self, down: wire.ActorDown) -> None:
        link, self._is_open, self._address = self._link, False, None
        if link is not None:  # What it answered before it died still counts.
            while link.receive():
                pass
            while link.inbox:
                if isinstance(answer := link.inbox[0], wire.Answer):
                    self.on_answer(answer)
                del link.inbox[0]
            self.hang_up()
        for call in list(self._sent.values()):
            if call.cancelled:
                self._fail(call, wire.cancelled(call.method.spec.name))
            elif down.final or not call.retries_left:
                is_blamed = down.blame is not None and call.id in down.blamed
                self._fail(call, down.blame if down.blame and is_blamed else down.failure)
        for call in reversed(list(self._sent.values())):
            self._requeue(call, None)
        if down.final:
            self._death = down.failure
            for call in list(self._waiting.values()):
                self._stop_waiting(call)
        self.advance()

    def hang_up_if_idle(self) -> bool:
        is_idle = self._is_open and not self.count_unfinished()
        if is_idle:
            self.hang_up()
        return is_idle

    def hang_up(self) -> None:
        self._is_open = False
        if self._link is not None:
            self._reactor.hang_up(self._link)
            self._link = None


def _values_of(call: Call) -> list[wire.Value | None]:
    """Past the bound for one call, the actor asks the head for each value that the head has."""
    values, room = [], wire.MAX_INLINE_ARGUMENTS_BYTES
    for dep in call.deps:
        value = dep.value
        if type(value) is bytes and len(value) > TIGHT_INLINE_BYTES:
            room -= len(value)
            value = None if room < 0 and dep.ownership != PRIVATE else value
        values.append(value)
    return values
