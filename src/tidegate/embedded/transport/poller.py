"""Waits on many descriptors, and finishes the writes that a link could not take at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from os import sched_yield
from time import monotonic

from tidegate._os.descriptors import READABLE, WRITABLE, Epoll
from tidegate.embedded.transport.link import Link
from tidegate.embedded.wire import Message

_SPIN_S = 0.0002
_QUICK_S = 0.0004
_SLOW_TURN_S = 0.001
_MIN_CROWDED_S, _MAX_CROWDED_S = 0.002, 0.1
"""How long not to spin. It grows while the cores stay busy, so a passing process costs little."""


class Poller:
    def __init__(self) -> None:
        self._epoll = Epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._backlogged: dict[int, Link] = {}
        self._muted: set[int] = set()
        self._spins_from, self._crowded_until = math.inf, 0.0
        self._crowded_s = _MIN_CROWDED_S

    def register(self, fd: int, on_readable: Callable[[], object]) -> None:
        known = fd in self._readers
        self._readers[fd] = on_readable
        if not known:
            self._epoll.register(fd, READABLE)

    def descriptors(self) -> set[int]:
        return {self._epoll.fileno(), *self._readers}

    def unregister(self, fd: int) -> None:
        self._backlogged.pop(fd, None)
        self._muted.discard(fd)
        if fd in self._readers:
            del self._readers[fd]
            self._epoll.unregister(fd)

    def hang_up(self, link: Link) -> None:
        if link.socket.fileno() >= 0:
            self.unregister(link.fd)
            link.close()

    def send(self, link: Link, messages: Sequence[Message]) -> None:
        if not link.send(messages):
            self.flush_later(link)

    def flush_later(self, link: Link) -> None:
        """Write what is left in `link.out` as the socket takes it."""
        if link.fd not in self._backlogged and link.fd in self._readers:
            reading = 0 if link.fd in self._muted else READABLE
            self._backlogged[link.fd] = link
            self._epoll.modify(link.fd, reading | WRITABLE)

    def mute(self, link: Link, is_muted: bool) -> None:
        """A muted link wakes us only when its peer hangs up."""
        (self._muted.add if is_muted else self._muted.discard)(link.fd)
        writing = WRITABLE if link.fd in self._backlogged else 0
        self._epoll.modify(link.fd, writing if is_muted else writing | READABLE)

    def poll(self, timeout_s: float) -> list[tuple[int, int]]:
        if timeout_s > 86_400:
            return self._epoll.poll(-1, 64)
        return self._epoll.poll(timeout_s if timeout_s > 0 else 0, 64)

    def poll_eagerly(self, timeout_s: float) -> list[tuple[int, int]]:
        """While messages come in quick succession, look for the next a moment before sleeping.

        To wake a core from its sleep costs more than a call does.
        """
        poll, now = self._epoll.poll, monotonic()
        began = now
        if self._spins_from < now and timeout_s > 0:
            until = now + _SPIN_S
            while not (events := poll(0, 64)) and now < until:
                sched_yield()
                now = monotonic()
            if now > until + _SLOW_TURN_S:  # Others want the core, and a sleeper would go first.
                is_lasting = began < self._crowded_until + _MAX_CROWDED_S / 10
                self._crowded_s = (
                    min(4 * self._crowded_s, _MAX_CROWDED_S) if is_lasting else _MIN_CROWDED_S
                )
                self._spins_from = self._crowded_until = now + self._crowded_s
            if events:
                return events
        events = self.poll(timeout_s)
        self._spins_from = self._crowded_until if monotonic() < began + _QUICK_S else math.inf
        return events

    def dispatch(self, events: list[tuple[int, int]]) -> None:
        for fd, event in events:
            if event & WRITABLE and fd in self._backlogged and self._backlogged[fd].flush():
                del self._backlogged[fd]
                self._epoll.modify(fd, 0 if fd in self._muted else READABLE)
            if event != WRITABLE and fd in self._readers:
                self._readers[fd]()

    def close(self) -> None:
        """Close without unregistering, which in a forked child would act on the parent's set."""
        self._readers.clear()
        self._backlogged.clear()
        self._epoll.close()
