"""One region of shared memory, and which parts of it are free."""

from __future__ import annotations

import bisect

from tidegate._os import pages


def whole_pages(size_bytes: int) -> int:
    return -(-size_bytes // pages.PAGE_BYTES) * pages.PAGE_BYTES


class Arena:
    """First fit from the bottom, so that pages that were used before, and are fast, go first."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = whole_pages(capacity_bytes)
        self.fd = pages.anonymous_file("tidegate-store", self.capacity_bytes)
        self._mapping = pages.map_store(self.fd)
        self._must_reserve = pages.is_overcommit_strict()
        self._starts, self._lengths = [0], [self.capacity_bytes]
        self._taken: dict[int, int] = {}
        self._recent_top = 0
        self._dirty_top = 0

    def allocate(self, size_bytes: int) -> int | None:
        size_bytes = whole_pages(size_bytes)
        for index, length in enumerate(self._lengths):
            if length >= size_bytes:
                offset = self._starts[index]
                if self._must_reserve and not pages.reserve(self.fd, offset, size_bytes):
                    return None
                self._starts[index] += size_bytes
                self._lengths[index] -= size_bytes
                if length == size_bytes:
                    del self._starts[index], self._lengths[index]
                self._taken[offset] = size_bytes
                self._recent_top = max(self._recent_top, offset + size_bytes)
                return offset
        return None

    def free(self, offset: int) -> None:
        starts, lengths = self._starts, self._lengths
        length = self._taken.pop(offset)
        self._dirty_top = max(self._dirty_top, offset + length)
        index = bisect.bisect(starts, offset)
        if index < len(starts) and starts[index] == offset + length:
            length += lengths[index]
            del starts[index], lengths[index]
        if index and starts[index - 1] + lengths[index - 1] == offset:
            lengths[index - 1] += length
        else:
            starts.insert(index, offset)
            lengths.insert(index, length)

    def has_room(self, size_bytes: int) -> bool:
        return max(self._lengths, default=0) >= size_bytes

    def return_idle_pages(self) -> None:
        """Give back the free pages that lie above all that was allocated since the last call."""
        low, self._recent_top = self._recent_top, 0
        if low < self._dirty_top:
            for start, length in zip(self._starts, self._lengths, strict=True):
                begin, end = max(start, low), min(start + length, self._dirty_top)
                pages.discard_pages(self._mapping, begin, end - begin)
            self._dirty_top = low

    def view(self, offset: int, size_bytes: int) -> memoryview:
        return memoryview(self._mapping)[offset : offset + size_bytes]
