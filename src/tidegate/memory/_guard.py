"""Watches the private memory of process trees from outside, and stops those over their limit."""

from __future__ import annotations

import math
import os
import signal
from collections.abc import Iterator

from tidegate import _linux
from tidegate._sizes import MIB, format_size

_FASTEST_GROWTH_BYTES_PER_S = 6000 * MIB
_TICK_S = 0.004
_LONGEST_GAP_S = 16 * _TICK_S
_MOST_BIRTHS = 64


def next_look(now: float, headroom_bytes: int, longest_s: float = _LONGEST_GAP_S) -> float:
    """Return when to look again. Times fall on a shared grid, so that looks share wake-ups."""
    slack_bytes = min(96 * MIB, 24 * MIB + headroom_bytes // 4)  # How far over we let it get.
    safe_s = min(longest_s, max(headroom_bytes + slack_bytes, 0) / _FASTEST_GROWTH_BYTES_PER_S)
    gap_s = _TICK_S * (1 << max(0, int(safe_s / _TICK_S + 1e-9).bit_length() - 1))
    if gap_s * 1.5 <= safe_s and gap_s >= 8 * _TICK_S:  # Idle workers are mostly this far off.
        gap_s *= 1.5
    return (now // gap_s + 1) * gap_s


def over_limit_message(who: str, pid: int, used_bytes: int, limit_bytes: int, during: str) -> str:
    where = f", in {during}()" if during else ""
    return (
        f"{who} (pid {pid}) used {format_size(used_bytes)}, over its max_memory of "
        f"{format_size(limit_bytes)}{where}, and was stopped. Raise max_memory or hold less."
    )


def signal_tree(pid: int, number: signal.Signals) -> None:
    for each in [pid, *_linux.descendants(pid)]:
        try:
            os.kill(each, number)
        except (ProcessLookupError, PermissionError):
            pass


class _Tree:
    """A process and its descendants."""

    def __init__(self, pid: int, limit_bytes: int | None) -> None:
        self.pid = pid
        self.limit_bytes = limit_bytes
        self.gauge = _linux.MemoryGauge(pid)
        self.descendants: list[int] = []
        self.is_listed = False
        self.look_at = 0.0


class MemoryGuard:
    """Counts the anonymous memory, resident or swapped, of each watched process and all below it.

    It has no thread: its owner calls `check` at `next_check`.
    """

    def __init__(self) -> None:
        self._trees: dict[int, _Tree] = {}
        self._limited: dict[int, _Tree] = {}
        self._has_swap = _linux.has_swap()
        self._newest_pid = _linux.newest_pid()
        self._unborn: list[int] = []
        self.next_check = math.inf

    def watch(self, pid: int, limit_bytes: int | None) -> None:
        self.forget(pid)
        try:
            tree = self._trees[pid] = _Tree(pid, limit_bytes)
        except (FileNotFoundError, ProcessLookupError):
            return
        if limit_bytes is not None:
            self._limited[pid] = tree
            self.next_check = 0.0

    def forget(self, pid: int) -> None:
        self._limited.pop(pid, None)
        tree = self._trees.pop(pid, None)
        if tree is not None:
            tree.gauge.close()

    def usage(self, exact: bool = False) -> dict[int, int]:
        """Return bytes by process id. Unless `exact`, pages shared after a fork count for each."""
        self._note_births()
        measure = self._measure_exactly if exact else self._measure
        return {pid: measure(tree) for pid, tree in self._trees.items()}

    def check(self, now: float) -> Iterator[tuple[int, int]]:
        """Yield the process id and use of each tree over its limit. Call `stop` on each."""
        self._note_births()
        for tree in [tree for tree in self._limited.values() if tree.look_at <= now]:
            assert tree.limit_bytes is not None
            used = self._measure(tree)
            if used > tree.limit_bytes and tree.descendants:
                used = self._measure_exactly(tree)
            if used > tree.limit_bytes:
                yield tree.pid, used
            tree.look_at = next_look(now, tree.limit_bytes - used)
        self.next_check = min((tree.look_at for tree in self._limited.values()), default=math.inf)

    def stop(self, pid: int) -> None:
        """SIGKILL a watched process and its descendants, and watch it no longer."""
        signal_tree(pid, signal.SIGKILL)
        self.forget(pid)

    def _note_births(self) -> None:
        """Find the trees that may have grown. Listing one takes a read for each of its threads."""
        last, self._newest_pid = self._newest_pid, _linux.newest_pid()
        if last == self._newest_pid and not self._unborn:
            return
        born = range(last + 1, self._newest_pid + 1)
        few = last <= self._newest_pid and len(born) <= _MOST_BIRTHS
        parents = {pid: _linux.parent_of(pid) for pid in (*self._unborn, *born)} if few else {}
        # An id is handed out a moment before its process shows, so these get a second look.
        self._unborn = [pid for pid in born[-_MOST_BIRTHS:] if parents.get(pid) is None]
        grown = set(parents.values())
        for tree in self._trees.values():
            if not few or tree.pid in grown or not grown.isdisjoint(tree.descendants):
                tree.is_listed = False

    def _measure(self, tree: _Tree) -> int:
        if not tree.is_listed:
            tree.is_listed = True
            tree.descendants = _linux.descendants(tree.pid)
        used = _linux.anonymous_bytes(tree.pid) if self._has_swap else tree.gauge.resident_bytes()
        sizes = list(map(_linux.anonymous_bytes, tree.descendants))
        tree.is_listed = all(sizes)  # Or else one has ended.
        return used + sum(sizes)

    def _measure_exactly(self, tree: _Tree) -> int:
        self._measure(tree)
        return sum(map(_linux.proportional_bytes, [tree.pid, *tree.descendants]))
