"""Waits on many descriptors, and finishes the writes that a link could not take at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tidegate._os import descriptors
from tidegate._os.descriptors import READABLE, WRITABLE
from tidegate.embedded.link import Link
from tidegate.embedded.wire import Message


class Poller:
    def __init__(self) -> None:
        self._poller = descriptors.Epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._backlogged: dict[int, Link] = {}

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        known = fd in self._readers
        self._readers[fd] = on_readable
        if not known:
            self._poller.register(fd, READABLE)

    def unwatch(self, fd: int) -> None:
        self._backlogged.pop(fd, None)
        if self._readers.pop(fd, None) is not None:
            self._poller.unregister(fd)

    def hang_up(self, link: Link) -> None:
        if link.socket.fileno() >= 0:
            self.unwatch(link.fd)
            link.close()

    def send(self, link: Link, messages: Sequence[Message]) -> None:
        if not link.send(messages) and link.fd not in self._backlogged:
            self._poller.modify(link.fd, READABLE | WRITABLE)
            self._backlogged[link.fd] = link

    def poll(self, timeout_s: float) -> list[tuple[int, int]]:
        timeout_s = -1 if timeout_s == math.inf else min(max(timeout_s, 0), 86_400)
        return self._poller.poll(timeout_s, 64)

    def dispatch(self, events: list[tuple[int, int]]) -> None:
        for fd, event in events:
            if event & WRITABLE and fd in self._backlogged and self._backlogged[fd].flush():
                del self._backlogged[fd]
                self._poller.modify(fd, READABLE)
            if event != WRITABLE and fd in self._readers:
                self._readers[fd]()

    def close(self) -> None:
        """Close without unregistering, which in a forked child would act on the parent's set."""
        self._readers.clear()
        self._backlogged.clear()
        self._poller.close()
