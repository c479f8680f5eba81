"""Keeps what finished tasks have left in a worker from counting against later ones."""

from __future__ import annotations

import gc
import os

from tidegate._os import meminfo, pages
from tidegate._sizes import MIB

_NOTABLE_BYTES = 32 * MIB
"""For a worker with no limit."""
_COLLECT_FROM_BYTES = 128 * MIB
"""A busy worker with no limit collects once it has grown by this much, or has doubled."""


class Leftovers:
    def __init__(self, limit_bytes: int | None) -> None:
        self._gauge, self._is_limited = meminfo.MemoryGauge(os.getpid()), limit_bytes is not None
        self._notable_bytes = max(4 * MIB, limit_bytes // 64) if limit_bytes else _NOTABLE_BYTES
        self._clean_bytes = self._collected_at_bytes = self._gauge.resident_bytes()
        self.look_after_s = 0.002 if limit_bytes else 0.01
        """Tasks that take less than this, all together, cannot have left a notable amount."""
        self.size_bytes = 0
        """What the worker holds beyond a new one, as of the last look; 0 if that is little."""
        self.resident_bytes = self._clean_bytes
        self.may_have_garbage = False

    def look(self) -> None:
        """Call this between tasks."""
        used = self._gauge.resident_bytes()
        grown = used - self._collected_at_bytes
        if self._is_limited:
            is_due = grown > self._notable_bytes
        else:
            is_due = grown > max(_COLLECT_FROM_BYTES, self._collected_at_bytes)
        if is_due:
            self.collect()
        else:
            self._note(used)
            self._collected_at_bytes = min(self._collected_at_bytes, used)
            self.may_have_garbage = grown > self._notable_bytes // 4

    def collect(self) -> None:
        pages.release_free_heap()
        # With large libraries loaded a collection takes tens of milliseconds, so only if need be.
        if self._gauge.resident_bytes() - self._collected_at_bytes > self._notable_bytes // 4:
            gc.collect()
            pages.release_free_heap()
        self._collected_at_bytes, self.may_have_garbage = self._gauge.resident_bytes(), False
        self._note(self._collected_at_bytes)

    def _note(self, used_bytes: int) -> None:
        self.resident_bytes, extra = used_bytes, used_bytes - self._clean_bytes
        self.size_bytes = extra if extra > self._notable_bytes else 0
