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


def next_look(now: float, headroom_bytes: int, longest_s: float = _LONGEST_GAP_S) -> float:
    """Return when to look again. Times fall on a shared grid, so that looks share wake-ups."""
    slack_bytes = min(96 * MIB, 24 * MIB + headroom_bytes // 4)  # How far over we let it get.
    safe_s = min(longest_s, max(headroom_bytes + slack_bytes, 0) / _FASTEST_GROWTH_BYTES_PER_S)
    gap_s = _TICK_S * (1 << max(0, int(safe_s / _TICK_S + 1e-9).bit_length() - 1))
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
        self.listed_at_pid = b""
        self.look_at = 0.0


class MemoryGuard:
    """Counts the anonymous memory, resident or swapped, of each watched process and all below it.

    It has no thread: its owner calls `check` at `next_check`.
    """

    def __init__(self) -> None:
        self._trees: dict[int, _Tree] = {}
        self._limited: dict[int, _Tree] = {}
        self._has_swap = _linux.has_swap()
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
        newest = _linux.newest_pid()
        if exact:
            return {pid: self._measure_exactly(tree, newest) for pid, tree in self._trees.items()}
        return {pid: self._measure(tree, newest) for pid, tree in self._trees.items()}

    def check(self, now: float) -> Iterator[tuple[int, int]]:
        """Yield the process id and use of each tree over its limit. Call `stop` on each."""
        newest = _linux.newest_pid()
        for tree in [tree for tree in self._limited.values() if tree.look_at <= now]:
            assert tree.limit_bytes is not None
            used = self._measure(tree, newest)
            if used > tree.limit_bytes and tree.descendants:
                used = self._measure_exactly(tree, newest)
            if used > tree.limit_bytes:
                yield tree.pid, used
            tree.look_at = next_look(now, tree.limit_bytes - used)
        self.next_check = min((tree.look_at for tree in self._limited.values()), default=math.inf)

    def stop(self, pid: int) -> None:
        """SIGKILL a watched process and its descendants, and watch it no longer."""
        signal_tree(pid, signal.SIGKILL)
        self.forget(pid)

    def _measure(self, tree: _Tree, newest_pid: bytes) -> int:
        if tree.listed_at_pid != newest_pid:  # Listing is the dear part, and mostly not needed.
            tree.listed_at_pid = newest_pid
            tree.descendants = _linux.descendants(tree.pid)
        used = _linux.anonymous_bytes(tree.pid) if self._has_swap else tree.gauge.resident_bytes()
        return used + sum(map(_linux.anonymous_bytes, tree.descendants))

    def _measure_exactly(self, tree: _Tree, newest_pid: bytes) -> int:
        self._measure(tree, newest_pid)
        return sum(map(_linux.proportional_bytes, [tree.pid, *tree.descendants]))
