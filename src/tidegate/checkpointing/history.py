"""Which calls a saved state counts, what they replied, and which were cut short by a death.

A caller numbers its calls to an actor, and the engine sends those again that have no reply after a
death. Nobody says that a reply has arrived, so the latest are kept, up to a bound.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict

Key = tuple[int, int]
"""A caller, and its number for the call."""
Replies = list[tuple[Key, bytes]]
"""An empty one could not be kept."""
Flat = tuple[list[tuple[Key, int]], list[tuple[int, list[int]]], Replies, int]

MAX_REPLIES_BYTES = 4 << 20
_MIN_REPLIES = 2
_REPLY_OVERHEAD_BYTES = 300
_MAX_CALLERS = 10_000


class History:
    def __init__(self, flat: Flat = ([], [], [], 0)) -> None:
        self.attempts = dict(flat[0])
        """How often each call has begun that has not ended."""
        self._counted = OrderedDict(flat[1])
        """By caller, the starts and the ends of the runs of numbers that are saved, in turn."""
        self.replies = OrderedDict(flat[2])
        self._replies_bytes = sum(len(reply) + _REPLY_OVERHEAD_BYTES for _, reply in flat[2])
        self.unsaved_count = flat[3]
        """The calls that were answered since the last save."""

    def flat(self) -> Flat:
        attempts, counted = list(self.attempts.items()), list(self._counted.items())
        return attempts, counted, list(self.replies.items()), self.unsaved_count

    def counts(self, key: Key) -> bool:
        return bool(bisect_right(self._counted.get(key[0], ()), key[1]) % 2)

    def next_number(self, caller: int) -> int:
        return self._counted.get(caller, [0])[-1]

    def begin(self, key: Key) -> None:
        self.attempts[key] = self.attempts.get(key, 0) + 1

    def end_unsaved(self, key: Key) -> None:
        self.attempts.pop(key, None)
        self.unsaved_count += 1

    def save(self, replies: Replies) -> None:
        self.unsaved_count = 0
        for key, reply in replies:
            self.attempts.pop(key, None)
            self._count(*key)
            self.replies[key] = reply
            self._replies_bytes += len(reply) + _REPLY_OVERHEAD_BYTES
        least = max(_MIN_REPLIES, len(replies))
        while self._replies_bytes > MAX_REPLIES_BYTES and len(self.replies) > least:
            self._replies_bytes -= len(self.replies.popitem(last=False)[1]) + _REPLY_OVERHEAD_BYTES

    def _count(self, caller: int, number: int) -> None:
        edges = self._counted.setdefault(caller, [])
        self._counted.move_to_end(caller)
        if len(self._counted) > _MAX_CALLERS:
            self._counted.popitem(last=False)
        at = bisect_right(edges, number)
        if at % 2 == 0:  # An edge that two runs share is none.
            edges[max(at - 1, 0) : at + 1] = sorted(
                {*edges[max(at - 1, 0) : at + 1]} ^ {number, number + 1}
            )
