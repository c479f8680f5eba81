"""Waits on many descriptors, and finishes the writes that a link could not take at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tidegate._os.descriptors import READABLE, WRITABLE, Epoll
from tidegate.embedded.link import Link
from tidegate.embedded.wire import Message


class Poller:
    def __init__(self) -> None:
        self._epoll = Epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._backlogged: dict[int, Link] = {}

    def register(self, fd: int, on_readable: Callable[[], object]) -> None:
        known = fd in self._readers
        self._readers[fd] = on_readable
        if not known:
            self._epoll.register(fd, READABLE)

    def unregister(self, fd: int) -> None:
        self._backlogged.pop(fd, None)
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
            self._backlogged[link.fd] = link
            self._epoll.modify(link.fd, READABLE | WRITABLE)

    def poll(self, timeout_s: float) -> list[tuple[int, int]]:
        timeout_s = -1 if timeout_s == math.inf else min(max(timeout_s, 0), 86_400)
        return self._epoll.poll(timeout_s, 64)

    def dispatch(self, events: list[tuple[int, int]]) -> None:
        for fd, event in events:
            if event & WRITABLE and fd in self._backlogged and self._backlogged[fd].flush():
                del self._backlogged[fd]
                self._epoll.modify(fd, READABLE)
            if event != WRITABLE and fd in self._readers:
                self._readers[fd]()

    def close(self) -> None:
        """Close without unregistering, which in a forked child would act on the parent's set."""
        self._readers.clear()
        self._backlogged.clear()
        self._epoll.close()
