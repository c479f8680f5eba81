"""One process's ownership with the head: its requests, and the references that it holds."""

from __future__ import annotations

import gc
import itertools
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import msgspec

from tidegate._locks import RLock
from tidegate.embedded import wire
from tidegate.embedded.client import console, interrupts
from tidegate.embedded.client.channel import Call
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.futures import Futures
from tidegate.embedded.client.reactor import Condition, Handlers, Reactor
from tidegate.embedded.client.ref import HELD, PRIVATE, Ref, take_all
from tidegate.embedded.client.role import ExecutionContext
from tidegate.embedded.client.sites import Sites, describe
from tidegate.embedded.client.stream import Stream
from tidegate.embedded.client.values import Values
from tidegate.embedded.link import Link
from tidegate.engine.records import ReferenceRecord
from tidegate.exceptions import ENDED_SESSION, RaySystemError

_STUCK_AFTER_S = 1.0
_HEAD_DIED = (
    "The cluster is gone: its head process died or was stopped. Call tidegate.shutdown() and "
    "tidegate.init() to start again."
)


class Session:
    def __init__(
        self, head: Link, identity: wire.ClientIdentity, cluster_folder: str, role: ExecutionContext
    ) -> None:
        self.head, self.identity, self.folder, self.role = head, identity, cluster_folder, role
        self.reactor = Reactor(self._before_poll)
        self.lock = self.reactor.lock
        self.ended: str | None = None
        self.ids = itertools.count((identity.number << wire.COUNTER_BITS) + 1)
        self.awaited: dict[int, Ref] = {}
        self.calls: dict[int, Call] = {}
        """Our unfinished actor calls."""
        self.settled = 0
        """Counts values that have come, so that a waiter knows when to look again."""
        self.failures_seen = 0
        self.dropped: list[int] = []
        self.kept_for_good: set[Ref] = set()
        self.unsynced = False
        """The head may not yet have read something that a direct message would rely on."""
        self.values = Values(self)
        self.futures = Futures(self)
        self.sites = Sites(self)
        self.streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self._chores: deque[tuple[Callable[[Any], object], object]] = deque()
        self._failed: dict[int, wire.Failure] = {}
        self._replies: dict[int, Any] = {}
        self._requests = itertools.count(1)
        self._sending = RLock()
        self._rung = False
        self.handlers: Handlers = {
            wire.Result: self._on_result,
            wire.Yielded: self._on_yielded,
            wire.Reply: self.on_reply,
            wire.Probe: self._on_probe,
            wire.Output: console.show_output,
            wire.Notice: console.show_notice,
            wire.InlineLimit: lambda _: None,
        }
        self.reactor.add(head, self.handlers, self._on_head_gone)
        interrupts.keep()

    # Talking to the head

    def send(self, *messages: wire.Message) -> None:
        """Return once the head's socket has the messages, and any releases due before them."""
        with self._sending:
            if self.ended is not None:
                raise self.error()
            if self.dropped:
                messages = (wire.Release(take_all(self.dropped)), *messages)
            if not self.head.send(messages):
                self.head.drain()

    def post(self, *messages: wire.Message) -> None:
        """Like `send`, for handlers, to which an ended session is no error."""
        try:
            self.send(*messages)
        except RaySystemError:
            pass

    def ask(self, request: wire.Request, send: Callable[[Any], object] | None = None) -> int:
        """Send a request, and return the number with which to claim its answer."""
        request.request = next(self._requests)
        self._replies[request.request] = None
        (send or self.send)(request)
        return request.request

    def answer(
        self, number: int, deadline: float = math.inf, lend_after_s: float = math.inf
    ) -> Any:
        """Return the message that answers a request, or None at `deadline`."""
        try:
            self.wait(lambda: self._replies[number], deadline, lend_after_s)
            return self._replies[number]
        finally:
            del self._replies[number]

    def forget_request(self, number: int) -> None:
        del self._replies[number]

    def request(self, request: wire.Request, kind: Any = None) -> Any:
        """Ask the head, and return its answer as a `kind`, or raise its error."""
        reply = self.answer(self.ask(request))
        if reply.error is not None:
            raise to_exception(reply.error)
        return msgspec.msgpack.decode(reply.body, type=kind)

    def sync(self) -> None:
        self.unsynced = False
        self.request(wire.Sync(0))

    def on_reply(self, reply: wire.Reply | wire.Place | wire.Refused) -> bool:
        """Return whether anyone still waits for it."""
        wanted = reply.request in self._replies
        if wanted:
            self._replies[reply.request] = reply
        return wanted

    def wait(self, condition: Condition, deadline: float, lend_after_s: float = 0.0) -> bool:
        """Wait for `condition`. After `lend_after_s`, a task lends out its CPU meanwhile."""
        role, wait = self.role, self.reactor.wait
        if not role.lends_cpu or lend_after_s == math.inf:
            met = wait(condition, deadline)
        else:
            met = lend_after_s > 0 and wait(condition, min(deadline, monotonic() + lend_after_s))
            if not met and deadline <= monotonic():
                met = wait(condition, deadline)
            elif not met:
                with role.blocked():
                    met = wait(condition, deadline)
        if not met and self.reactor.closed:
            raise self.error()
        return met

    def wait_reporting_deadlock(self, ref: Ref, condition: Condition, lend_after_s: float) -> bool:
        """In a worker: wait for ever, and if that is long, let the head look for a deadlock."""
        if self.wait(condition, monotonic() + _STUCK_AFTER_S, lend_after_s):
            return True
        if not self.role.is_held_up_by_caller():
            return self.wait(condition, math.inf, lend_after_s)
        try:
            self.post(wire.Stuck(ref.key, ref.owed_by()))
            return self.wait(condition, math.inf, lend_after_s)
        finally:
            self.post(wire.Stuck(0, 0))

    def new_ids(self, count: int) -> int:
        """Return the first of `count` consecutive ids."""
        # One C call takes them all, so no other thread gets in between.
        return min(itertools.islice(self.ids, max(count, 1)))

    # References

    def hold(self, key: int) -> Ref:
        """Return a new reference to an object that something else keeps alive just now."""
        self.send(wire.Hold(key))
        self.unsynced = True
        return Ref(self, key, HELD, None, False)

    def share(self, ref: Ref, is_code: bool = False) -> None:
        """Have the head account for an object, and so know of it."""
        if ref.session is not self or self.ended is not None:
            raise ref.session.error()
        if ref.ownership == PRIVATE:
            with self.lock:
                if ref.ownership == PRIVATE:
                    contained = [inner.key for inner in ref.contained or ()]
                    site = self.sites.number(*ref.site) if ref.site else 0
                    self.send(
                        wire.Share(ref.key, ref.value, contained, is_code, site, ref.owed_by())
                    )
                    ref.ownership, ref.contained = HELD, None

    def pass_on(self, ref: Ref) -> None:
        """Prepare a reference that is about to leave us. Whoever gets it gets its error too."""
        self.share(ref)
        if ref.unreported:
            self.mark_fetched(ref)

    def pass_nested(self, refs: list[Ref]) -> None:
        for ref in refs:
            self.pass_on(ref)
        self.unsynced = True

    def expect(self, refs: Sequence[Ref]) -> bool:
        """See that each reference's value will come. Return whether we had to ask for any."""
        keys = []
        with self.lock:
            for ref in refs:
                if ref.session is not self:
                    raise ref.session.error()
                if ref.value is None and not ref.expected:
                    twin = self.awaited.setdefault(ref.key, ref)
                    if twin is ref:
                        keys.append(ref.key)
                    else:
                        _add_callback(twin, _Copy(self, twin, ref))
                    ref.expected = True
            if keys:
                self.send(wire.Fetch(keys))
        return bool(keys)

    def when_ready(self, ref: Ref, callback: Callable[[], object]) -> None:
        """Run `callback`, with the lock and at least once, when `ref` has its value."""
        with self.lock:
            self.expect([ref])
            if ref.value is not None:
                callback()
                return
            _add_callback(ref, callback)
            self.reactor.urgent.add(id(ref))
        self.reactor.hurry()

    def settle(self, ref: Ref, value: wire.Value) -> None:
        ref.value, ref.call = value, None
        self.settled += 1
        if type(value) is wire.Failure:
            self.failures_seen += 1
            if ref.unreported:
                self._failed[ref.key] = value
        callbacks = ref.callbacks
        if callbacks is not None:
            self.reactor.urgent.discard(id(ref))
            while callbacks:
                callbacks[0]()
                del callbacks[0]

    def _on_result(self, result: wire.Result) -> None:
        ref = self.awaited.get(result.id)
        if ref is not None:
            self.settle(ref, result.value)
            del self.awaited[result.id]

    def _on_yielded(self, item: wire.Yielded) -> None:
        stream = self.streams.get(item.stream)
        if stream is None or not stream.receive(item):
            # No call between these, so Ctrl-C cannot have its hold dropped twice.
            self.dropped += [item.id]
            del self.head.inbox[0]

    def later(self, action: Callable[[Any], object], argument: object) -> None:
        """From a finalizer: have the reactor do something that takes a lock."""
        self._chores.append((action, argument))
        self.reactor.ring()

    def ring_once(self) -> None:
        """From a finalizer: have the reactor send what is due, unless it is about to anyway."""
        if self.reactor.polling and not self._rung:
            self._rung = True
            self.reactor.ring()

    def _before_poll(self) -> None:
        self._rung = False
        if not self.calls and not self.awaited:
            self.values.store.give_up_guess()
        self.values.store.flush()
        while self._chores:
            action, argument = self._chores.popleft()
            action(argument)
        if self.dropped:
            self.post()

    # Errors that nobody fetched

    def mark_fetched(self, ref: Ref) -> None:
        ref.unreported = False
        self._failed.pop(ref.key, None)

    def report_unfetched(self, ref: Ref) -> None:
        failure = self._failed.pop(ref.key, None)
        if failure is not None:
            console.show_unfetched(failure)

    def _on_probe(self, probe: wire.Probe) -> None:
        # Only a walk of the heap finds them, but it keeps every `put` and call free of a table.
        refs = [found for found in gc.get_objects() if type(found) is Ref]
        rows = [
            ReferenceRecord(
                ref.hex(),
                "LOCAL_REFERENCE",
                self.role.title,
                len(ref.value) if isinstance(ref.value, bytes) else None,
                "pending" if ref.value is None else "inline",
                pid=os.getpid(),
                made_at=describe(ref.site),
            )
            for ref in refs
            if getattr(ref, "session", None) is self and ref.ownership == PRIVATE
        ]
        self.post(wire.ClientReport(probe.number, rows))

    # The end

    def error(self) -> RaySystemError:
        return RaySystemError(self.ended or ENDED_SESSION)

    def _on_head_gone(self) -> None:
        self.role.on_head_gone()
        self.end(_HEAD_DIED)

    def end(self, why: str = ENDED_SESSION) -> None:
        """Make every wait, now or later, raise."""
        self.ended = self.ended or why
        self.reactor.close()
        self.futures.fail_all()

    def close(self) -> None:
        self.end()
        self.ended = ENDED_SESSION
        self.reactor.join()
        with self.lock, self._sending:
            self.reactor.board.close()
            self.head.close()
            self.values.store.close()
            while self._failed:
                console.show_unfetched(self._failed.popitem()[1])
            self.awaited.clear()
            self.kept_for_good.clear()

    def disown(self) -> None:
        """In a forked child: let go of the parent's sockets without a word, taking no lock."""
        self.ended, self.reactor.closed, self.reactor.polling = ENDED_SESSION, True, False
        self.lock = self.reactor.lock = self._sending = RLock()
        self._failed.clear()
        self.reactor.board.close()
        self.head.close()
        self.values.store.disown()


class _Copy:
    """Passes a value from one instance of a reference to another."""

    def __init__(self, session: Session, source: Ref, target: Ref) -> None:
        self._session, self._source, self._target = session, source, target

    def __call__(self) -> None:
        assert self._source.value is not None
        self._session.settle(self._target, self._source.value)


def _add_callback(ref: Ref, callback: Callable[[], object]) -> None:
    if ref.callbacks is None:
        ref.callbacks = []
    ref.callbacks.append(callback)
