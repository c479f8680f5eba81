"""One process's connection to the head: its messages, its requests and its waits."""

from __future__ import annotations

import itertools
import math
import os
import sys
from time import monotonic
from typing import Any

import msgspec

from tidegate._os import descriptors
from tidegate.embedded import wire
from tidegate.embedded.client.console import Console
from tidegate.embedded.client.context import ExecutionContext
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.reactor import Condition, Handlers, IdQueue, Reactor
from tidegate.embedded.client.requests import Pending, Requests
from tidegate.embedded.transport.link import ATOMIC_BYTES, FLAGS, Link, frames

ROUND_TRIP_TIMEOUT_S = 1.0
"""An answer that takes no work gets this long, however short the caller's timeout."""

_HEAD_DIED = (
    "The cluster is gone: its head process died or was stopped. Call tidegate.shutdown() and "
    "tidegate.init() to start again."
)


class HeadClient:
    def __init__(
        self,
        reactor: Reactor,
        link: Link,
        identity: wire.ClientIdentity,
        context: ExecutionContext,
    ) -> None:
        self.reactor, self.link, self.identity, self.context = reactor, link, identity, context
        self.ids = itertools.count((identity.number << wire.COUNTER_BITS) + 1)
        self.releases = IdQueue(wire.Release)
        self.inline_bytes = wire.INLINE_BYTES
        """The largest value that the head wants in a message just now."""
        self.relied_on = 0
        """Counts the times that a direct message came to rely on what we had sent the head."""
        self.synced = 0
        """How many of those the head is known to have read. Until all, call `sync` first."""
        self._requests = Requests(reactor)
        self._bell_fd: int | None = None
        self._has_written = False
        """Since we last rang the head's bell."""
        console = self.console = Console(reactor.after, lambda: self.post(wire.StdoutClosed()))
        self.handlers: Handlers = {
            wire.Reply: self._requests.on_answer,
            wire.InlineLimit: self._on_inline_limit,
            wire.ReadInBatches: self._on_read_in_batches,
            wire.Output: console.show_output,
            wire.Bars: console.show_bars,
            wire.LogRecord: console.pass_on_log_record,
            wire.Notice: console.show_notice,
            wire.Incident: console.show_incident,
        }
        reactor.add(link, self.handlers, self._on_gone)

    def new_ids(self, count: int) -> int:
        """Return the first of `count` consecutive ids."""
        # One C call takes them all, so no other thread gets in between.
        return min(itertools.islice(self.ids, max(count, 1)))

    # Messages

    def send(self, message: wire.Message, change: Any = None, *arguments: object) -> None:
        """Return once the socket has the message, and any releases due before it.

        `change` is as for `Reactor.post`, which is written out here to save each task a call.
        """
        reactor, link, data = self.reactor, self.link, frames((message,))
        if reactor.ended is not None:
            raise reactor.error()
        is_small, self._has_written = len(data) < ATOMIC_BYTES, True
        try:
            with reactor.lock:
                if self.releases:
                    self.releases.move_to(link)
                elif is_small and not link.out:
                    try:  # Unlike a call, the first fetch of a loop does not end a step.
                        for _ in map(link.send_now, (data,), FLAGS):
                            return change and change(*arguments)  # type: ignore[no-any-return]
                    except OSError:
                        pass
                link.out += data
                if change is not None:
                    change(*arguments)
                if link.flush():
                    return
            if reactor.before_wait is not None:
                self._ring()
            reactor.drain(link)
        except BaseException:
            reactor.recover()
            raise

    def send_urgently(self, message: wire.Message, change: Any = None, *arguments: object) -> None:
        """The head reads this at once, even while it reads us in batches."""
        self.send(message, change, *arguments)
        self._ring()

    def post(self, message: wire.Message, change: Any = None, *arguments: object) -> None:
        """Like `send`, but it never waits, and does nothing once the session has ended."""
        if self.reactor.ended is None:
            self.reactor.post(self.link, frames((message,)), change, *arguments)
            self._has_written = True

    def tell_driver(self, kind: str, line: str) -> None:
        incident = wire.Incident(kind, line.encode(errors="backslashreplace").decode())
        if self.context.is_worker:
            self.post(incident)
        else:
            self.console.show_incident(incident)

    def post_releases(self) -> None:
        reactor = self.reactor
        if self.releases and reactor.ended is None:
            try:
                with reactor.lock:
                    self.releases.move_to(self.link)
                    reactor.post(self.link, b"")
            except BaseException:
                reactor.recover()
                raise

    # Requests

    def ask(self, request: wire.Request, pending: Pending | None = None) -> Pending:
        pending = pending or Pending()
        self.post_releases()
        self._requests.post(self.link, request, pending)
        self._has_written = True
        return pending

    def request(self, request: wire.Request, kind: Any = None) -> Any:
        """Ask the head, and return its answer as a `kind`, or raise its error."""
        pending = self.ask(request)
        self.wait(pending.is_answered, math.inf, math.inf)
        if pending.answer.error is not None:
            raise to_exception(pending.answer.error)
        return msgspec.msgpack.decode(pending.answer.body, type=kind)

    def sync(self, deadline: float = math.inf) -> None:
        """Wait until the head has read all that we have sent, or until `deadline`."""
        count = self.relied_on
        pending = self.ask(wire.Sync(0))
        deadline = max(deadline, monotonic() + ROUND_TRIP_TIMEOUT_S)
        if self.wait(pending.is_answered, deadline, math.inf) and count > self.synced:
            self.synced = count

    def wait(self, condition: Condition, deadline: float, lend_after_s: float = 0.0) -> bool:
        """Wait for `condition`. After `lend_after_s`, a task lends out its CPU meanwhile."""
        context, wait = self.context, self.reactor.wait
        if not context.lends_cpu or lend_after_s == math.inf:
            met = wait(condition, deadline)
        else:
            met = lend_after_s > 0 and wait(condition, min(deadline, monotonic() + lend_after_s))
            if not met and deadline <= monotonic():
                met = wait(condition, deadline)
            elif not met:
                with context.blocked():
                    met = wait(condition, deadline)
        if not met and self.reactor.ended is not None:
            raise self.reactor.error()
        return met

    # News

    def _on_inline_limit(self, limit: wire.InlineLimit) -> None:
        self.inline_bytes = limit.size_bytes

    def _on_read_in_batches(self, news: wire.ReadInBatches) -> None:
        if news.bell is not None and self._bell_fd is None:
            try:
                where = news.bell.pid, news.bell.fd, news.bell.inode
                self._bell_fd = descriptors.borrow_descriptor(*where, os.O_RDWR | os.O_NONBLOCK)
            except OSError:  # The head will still read us within a few milliseconds.
                return
        self.reactor.before_wait = None if news.bell is None else self._ring

    def _ring(self) -> None:
        if self._has_written and self._bell_fd is not None:
            self._has_written = False
            try:
                os.write(self._bell_fd, self.identity.number.to_bytes(8, sys.byteorder))
            except OSError:
                pass

    def descriptors(self) -> set[int]:
        return {self.link.fd} if self._bell_fd is None else {self.link.fd, self._bell_fd}

    def _on_gone(self) -> None:
        self.reactor.end(_HEAD_DIED)

    def close(self) -> None:
        self.link.close()
        fd, self._bell_fd = self._bell_fd, None
        if fd is not None:
            os.close(fd)
        self._requests.clear()
