"""While workers have a backlog, the head reads every few milliseconds, and not at each message.

Waking a process costs many times what a message does. A worker with tasks in line needs no answer
to a result, and a task that is submitted meanwhile would only queue. A client that is read this way
rings a bell before it waits for anything, and is then read at once.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable

from tidegate._os import descriptors
from tidegate.embedded import wire
from tidegate.embedded.transport import fileio
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.poller import Poller

_EVERY_S = 0.01
_FROM_LINE_LENGTH = 3


class Batching:
    def __init__(
        self,
        poller: Poller,
        line_length: Callable[[int], int],
        read: Callable[[int, Link], None],
    ) -> None:
        self._poller, self._line_length, self._read = poller, line_length, read
        self.workers: dict[int, Link] = {}
        self.submitters: dict[int, Link] = {}
        self.next_due = math.inf
        self._bell = descriptors.two_way_pipe()
        self._start = wire.ReadInBatches(fileio.describe(self._bell))
        poller.register(self._bell, self._on_ring)

    def consider_worker(self, number: int, link: Link, messages: list[wire.Message]) -> None:
        """Call this before a worker is sent these tasks."""
        if number not in self.workers and self._line_length(number) >= _FROM_LINE_LENGTH:
            if self.submitters.pop(number, None) is None:
                self._poller.mute(link, True)
                messages.insert(0, self._start)
            self.workers[number] = link

    def add_submitter(self, number: int, link: Link) -> None:
        if number not in self.submitters and number not in self.workers:
            self.submitters[number] = link
            self._poller.mute(link, True)
            self._poller.send(link, [self._start])

    def review(self, now: float) -> None:
        """Go back to reading at once those who no longer have a backlog."""
        for number in [n for n in self.workers if self._line_length(n) < _FROM_LINE_LENGTH - 1]:
            self._stop(self.workers.pop(number))
        while self.submitters and not self.workers:
            self._stop(self.submitters.popitem()[1])
        if not self.workers:
            self.next_due = math.inf
        elif self.next_due == math.inf:
            self.next_due = now + _EVERY_S

    def _stop(self, link: Link) -> None:
        if not link.ended:
            self._poller.mute(link, False)
            self._poller.send(link, [wire.ReadInBatches(None)])

    def read_all(self, now: float) -> None:
        self.next_due = now + _EVERY_S
        for number, link in [*self.workers.items(), *self.submitters.items()]:
            self._catch_up(number, link)

    def _on_ring(self) -> None:
        try:
            data = os.read(self._bell, 1 << 16)
        except BlockingIOError:
            return
        for number in set(struct.unpack_from(f"{len(data) // 8}Q", data)):
            self.read_now(number)

    def read_now(self, number: int) -> None:
        if link := self.workers.get(number) or self.submitters.get(number):
            self._catch_up(number, link)

    def _catch_up(self, number: int, link: Link) -> None:
        if link.socket.fileno() < 0:
            self.submitters.pop(number, None)
            return
        for _ in range(16):
            if not link.receive():
                break
        self._read(number, link)
