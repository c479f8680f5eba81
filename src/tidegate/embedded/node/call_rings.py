"""The rings in which a node's actors note their calls: one file, to spare descriptors."""

from __future__ import annotations

import os

from tidegate._os import pages
from tidegate.embedded import wire
from tidegate.embedded.transport import fileio
from tidegate.embedded.transport.call_ring import RING_BYTES, SLOTS, RingReader

_MAX_ENDED = 10_000
"""In one report of all actors. The head would keep no more."""


class CallRings:
    def __init__(self) -> None:
        self._fd = pages.anonymous_file("tidegate-calls", 0)
        self._file = fileio.describe(self._fd)
        self._rings: dict[int, tuple[int, RingReader]] = {}
        self._free: list[int] = []

    def open(self, worker: int) -> tuple[wire.Descriptor, int] | None:
        """Return the file and the offset of a new actor's ring, if `ulimit -f` has room for it."""
        offset = self._free.pop() if self._free else len(self._rings) * RING_BYTES
        if offset == os.fstat(self._fd).st_size:
            if offset + RING_BYTES > pages.largest_file_bytes():
                return None
            os.ftruncate(self._fd, offset + RING_BYTES)
        reader = RingReader(lambda size, at: os.pread(self._fd, size, offset + at))
        self._rings[worker] = offset, reader
        return self._file, offset

    def close(self, worker: int) -> tuple[bytes, int]:
        """Return the last news of a worker that has ended."""
        if worker not in self._rings:
            return b"", 0
        offset, reader = self._rings.pop(worker)
        news = reader.take_news(SLOTS)
        pages.discard_in_file(self._fd, offset, RING_BYTES)
        self._free.append(offset)
        return news

    def take_news(self) -> dict[int, tuple[bytes, int]]:
        busy = {worker: ring for worker, (_, ring) in self._rings.items() if ring.has_news()}
        return {
            worker: ring.take_news(1 + _MAX_ENDED // len(busy)) for worker, ring in busy.items()
        }
