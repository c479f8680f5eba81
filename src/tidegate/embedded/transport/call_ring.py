"""An actor's last calls, in shared memory. The actor writes them, and its node reads them.

So a call costs no message, and the calls of an actor that is dead or holds the GIL can be seen.
A ring is a header and then `SLOTS` entries, which are used in turn. The header counts the turns,
and the calls that have succeeded.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from time import time

from tidegate._os import meminfo
from tidegate.embedded.wire import CALL_ENTRY, DURATION, PEAK, REPORTED, RUNNING, STARTED_AT

SLOTS = 1024
RING_BYTES = 128 << 10

_HEADER = struct.Struct("QQ")
_WORDS = CALL_ENTRY.size // 8
_MEASURED_FROM_S = 0.005

_pack_entry = CALL_ENTRY.pack_into


class RingWriter:
    def __init__(self, memory: memoryview) -> None:
        self._memory, self._words, self._doubles = memory, memory.cast("Q"), memory.cast("d")
        self._turn = 0
        self._left_out = 0
        """How many more calls get no entry, since all were found running."""

    def begin(self, call_id: int, name: bytes, started_at: float) -> int:
        """Return where the call's entry is, or 0 if it has none."""
        tries = 0 if self._left_out else SLOTS
        while tries:
            # No call stands between taking a turn and writing its entry, so threads need no lock.
            at = (self._turn % SLOTS + 1) * _WORDS
            self._turn += 1
            if self._doubles[at + DURATION] != RUNNING:
                _pack_entry(self._memory, at * 8, call_id, started_at, RUNNING, 0, name)
                self._words[0] = self._turn
                return at
            tries -= 1
        self._left_out = (self._left_out or SLOTS) - 1
        return 0

    def succeed(self, at: int) -> bool:
        """Return whether the call was slow."""
        self._words[1] += 1
        if at:
            duration_s = abs(time() - self._doubles[at + STARTED_AT])  # The clock may be set back.
            if duration_s > _MEASURED_FROM_S:
                self._words[at + PEAK] = peak_bytes(duration_s)
            self._doubles[at + DURATION] = duration_s
            return duration_s > _MEASURED_FROM_S
        return False

    def strike_out(self, at: int) -> None:
        """For a call whose end is told to the head in a message."""
        if at:
            self._doubles[at + DURATION] = REPORTED


def peak_bytes(duration_s: float) -> int:
    """The high-water mark is not reset, as the actor's own `getrusage` would show that."""
    return max(0, meminfo.own_peak_bytes()) if duration_s > _MEASURED_FROM_S else 0


class RingReader:
    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        """`read` takes a size and an offset."""
        self._read = read
        self._turn = self._succeeded = 0
        self._running: set[int] = set()

    def has_news(self) -> bool:
        header = _HEADER.unpack(self._read(_HEADER.size, 0))
        return bool(self._running) or header != (self._turn, self._succeeded)

    def take_news(self, max_ended: int) -> tuple[bytes, int]:
        """Return the entries that are running or have ended since, and how many have succeeded."""
        turn, succeeded = _HEADER.unpack(self._read(_HEADER.size, 0))
        size = CALL_ENTRY.size
        data = self._read(min(turn, SLOTS) * size, size)
        durations = memoryview(data).cast("d")[DURATION::_WORDS].tolist()
        running = {slot for slot, duration in enumerate(durations) if duration == RUNNING}
        new = min(turn - self._turn, SLOTS, max_ended)
        first = (turn - new) % SLOTS
        older = (slot for slot in running | self._running if (slot - first) % SLOTS >= new)
        entries = [data[slot * size : (slot + 1) * size] for slot in older]
        entries.append((data + data)[first * size : (first + new) * size])
        count, self._succeeded = succeeded - self._succeeded, succeeded
        self._turn, self._running = turn, running
        return b"".join(entries), count
