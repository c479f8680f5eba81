"""An actor's last calls, in shared memory. The actor writes them, and its node reads them.

So a call costs no message, and the calls of an actor that is dead or holds the GIL can be seen.
A ring is a header and then `SLOTS` entries, which are used in turn. The header counts the turns,
and the calls that have succeeded.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from time import time

from tidegate._os import meminfo
from tidegate.embedded.wire import CALL_ENTRY, REPORTED, RUNNING

SLOTS = 1024
RING_BYTES = 128 << 10

_HEADER = struct.Struct("QQ")
_WORDS = CALL_ENTRY.size // 8
_STARTED_AT, _DURATION, _PEAK = 1, 2, 3
_MEASURED_FROM_S = 0.005

_pack_entry = CALL_ENTRY.pack_into


class RingWriter:
    def __init__(self, memory: memoryview) -> None:
        self._memory, self._words, self._doubles = memory, memory.cast("Q"), memory.cast("d")
        self._lock = threading.Lock()
        self._left_out = 0
        """How many more calls get no entry, since all were found running."""

    def begin(self, call_id: int, name: bytes, started_at: float) -> int:
        """Return where the call's entry is, or 0 if it has none."""
        with self._lock:
            turn = self._words[0]
            at = (turn % SLOTS + 1) * _WORDS
            if self._doubles[at + _DURATION] == RUNNING:
                turn, at = self._pass_the_running(turn)
                if not at:
                    return 0
            _pack_entry(self._memory, at * 8, call_id, started_at, RUNNING, 0, name)
            self._words[0] = turn + 1
        return at

    def _pass_the_running(self, first: int) -> tuple[int, int]:
        for turn in range(first, first if self._left_out else first + SLOTS):
            at = (turn % SLOTS + 1) * _WORDS
            if self._doubles[at + _DURATION] != RUNNING:
                return turn, at
        self._left_out = (self._left_out or SLOTS) - 1
        return first, 0

    def succeed(self, at: int) -> None:
        self._words[1] += 1
        if at:
            duration_s = abs(time() - self._doubles[at + _STARTED_AT])  # The clock may be set back.
            if duration_s > _MEASURED_FROM_S:
                self._words[at + _PEAK] = peak_bytes(duration_s)
            self._doubles[at + _DURATION] = duration_s

    def strike_out(self, at: int) -> None:
        """For a call whose end is told to the head in a message."""
        if at:
            self._doubles[at + _DURATION] = REPORTED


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
        durations = memoryview(data).cast("d")[_DURATION::_WORDS]
        new = (each % SLOTS for each in range(max(self._turn, turn - SLOTS), turn))
        slots = dict.fromkeys((*self._running, *new))
        self._running = {slot for slot in slots if durations[slot] == RUNNING}
        ended = [slot for slot in slots if durations[slot] >= 0][-max_ended:]
        count, self._turn, self._succeeded = succeeded - self._succeeded, turn, succeeded
        return b"".join(data[n * size : (n + 1) * size] for n in (*self._running, *ended)), count
