"""Watches the private memory of process trees from outside, and stops those over their limit."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Iterator

from tidegate._os import meminfo, processes
from tidegate._sizes import MIB, format_size

_FAST_GROWTH_BYTES_PER_S = 5500 * MIB
"""Looks allow for this. Huge pages can come several times as fast, so between looks come three
glances at the machine's memory, one read for all trees. If it has moved, we look early."""
_SUSPECT_BYTES = 16 * MIB
_TICK_S = 0.004
_LONGEST_GAP_S = 16 * _TICK_S
_RESTING_GAP_S = 4 * _TICK_S
"""With this gap, a tree cannot reach its limit unless the glances see it. If it is idle, it is
left to them for four gaps."""
_MAX_RISE_BYTES = 48 * MIB
"""Once the machine's memory is seen to rise fast, glances come before it can rise by more."""
_MIN_GLANCE_S = 0.001
_HASTE_LASTS_S = 1.0
_MAX_BIRTHS = 64
_SHARED_LOOK_S = 0.25


def next_look(now: float, headroom_bytes: int, longest_s: float = _LONGEST_GAP_S) -> float:
    """Return when to look again."""
    return _on_grid(now, _gap_s(headroom_bytes, longest_s))


def _gap_s(headroom_bytes: int, longest_s: float = _LONGEST_GAP_S) -> float:
    slack_bytes = min(96 * MIB, 24 * MIB + headroom_bytes // 4)  # How far over we let it get.
    safe_s = min(longest_s, max(headroom_bytes + slack_bytes, 0) / _FAST_GROWTH_BYTES_PER_S)
    return _TICK_S * (1 << max(0, int(safe_s / _TICK_S + 1e-9).bit_length() - 1))


def _on_grid(now: float, gap_s: float) -> float:
    """Times fall on a shared grid, so that looks share wake-ups."""
    return (now // gap_s + 1) * gap_s


def over_limit_message(who: str, pid: int, used_bytes: int, limit_bytes: int, during: str) -> str:
    where = f", in {during}()" if during else ""
    return (
        f"{who} (pid {pid}) used {format_size(used_bytes)}, over its max_memory of "
        f"{format_size(limit_bytes)}{where}, and was stopped. Raise max_memory or hold less."
    )


def _shared_memory_message(used_bytes: int, shared_bytes: int, limit_bytes: int) -> str:
    return (
        f"has {format_size(shared_bytes)} of shared memory (mmap or SharedMemory) besides "
        f"{format_size(used_bytes)} of its own, which is over its max_memory of "
        f"{format_size(limit_bytes)}. The limit does not count shared memory, but the worker may "
        "be stopped for it if its node runs short."
    )


def signal_tree(pid: int, number: signal.Signals) -> None:
    processes.signal_all([pid, *processes.descendants(pid)], number)


class _Tree:
    """A process and its descendants."""

    def __init__(self, pid: int, limit_bytes: int | None, inherited_bytes: int) -> None:
        self.pid, self.inherited_bytes = pid, inherited_bytes
        self.limit_bytes = limit_bytes
        self.gauge = meminfo.MemoryGauge(pid)
        self.descendants: list[int] = []
        self.is_listed = False
        self.is_calm = False
        """The gauge's marked reading tells all, and has been checked in full."""
        self.look_at = self.gap_s = 0.0
        self.churn_at_look, self.used_bytes = 0, -1
        self.mapped_bytes = self.shared_bytes = 0
        """What it had mapped when its own shared memory was last counted, and that count."""
        self.shared_look_at, self.was_reported = 0.0, False


class MemoryGuard:
    """Counts the anonymous memory, resident or swapped, of each watched process and all below it.

    It has no thread: its owner calls `check` at `next_check`.
    """

    def __init__(self, warn: Callable[[int, str], object] = lambda *_: None) -> None:
        """`warn` gets a process id, and words that go on from the name of what runs there."""
        self._warn = warn
        self._trees: dict[int, _Tree] = {}
        self._limited: dict[int, _Tree] = {}
        self._has_swap = meminfo.has_swap()
        self._newest_pid = processes.newest_pid()
        self._unborn: list[int] = []
        self.next_check = self._look_at = math.inf
        self._machine, self._machine_bytes, self._glance_s = meminfo.MachineGauge(), 0, _TICK_S
        self._churn_bytes = self._least_churn_at_look = 0
        """The sum of the machine's rises and falls, since one process's end may hide growth."""
        self._glanced_at, self._hasty_until, self._hasty_glance_s = 0.0, 0.0, math.inf

    def watch(self, pid: int, limit_bytes: int | None, inherited_bytes: int = 0) -> None:
        """What it has inherited from the process that forked it is not counted as its own."""
        self.forget(pid)
        try:
            tree = self._trees[pid] = _Tree(pid, limit_bytes, inherited_bytes)
        except (FileNotFoundError, ProcessLookupError):
            return
        if limit_bytes is not None:
            self._limited[pid] = tree
            self.next_check = self._look_at = 0.0

    def forget(self, pid: int) -> None:
        self._limited.pop(pid, None)
        tree = self._trees.pop(pid, None)
        if tree is not None:
            tree.gauge.close()

    def usage(self) -> dict[int, int]:
        """Return each tree's own bytes. Pages that its processes share count for each."""
        self._note_births()
        trees = self._trees.items()
        return {pid: max(0, self._measure(tree) - tree.inherited_bytes) for pid, tree in trees}

    def total_bytes(self, exact: bool) -> int:
        """Return what all trees take. Unless `exact`, a shared page counts for each sharer."""
        self._note_births()
        return sum(map(self._measure_exactly if exact else self._measure, self._trees.values()))

    def shared_usage(self) -> dict[int, int]:
        """Return each tree's own shared mappings, which limits do not count. Call `usage` first."""
        return {pid: self._measure_shared(tree) for pid, tree in self._trees.items()}

    def check(self, now: float) -> Iterator[tuple[int, int]]:
        """Yield the process id and use of each tree over its limit. Call `stop` on each."""
        before, self._machine_bytes = self._machine_bytes, self._machine.anonymous_bytes()
        self._churn_bytes += abs(self._machine_bytes - before)
        self._note_rise(now, self._machine_bytes - before if before else 0)
        churn, due = self._churn_bytes, now + _TICK_S / 2
        if due >= self._look_at or churn > self._least_churn_at_look + _SUSPECT_BYTES:
            self._note_births()
            for tree in list(self._limited.values()):
                if due >= tree.look_at or churn > tree.churn_at_look + _SUSPECT_BYTES:
                    # Most trees are idle. One whose figures are as they were needs no arithmetic.
                    is_alone = tree.is_listed and not tree.descendants
                    is_idle = tree.is_calm and is_alone and tree.gauge.is_as_marked()
                    if not is_idle:
                        yield from self._look(tree, now)
                    can_rest = is_idle and self._machine_bytes and tree.gap_s >= _RESTING_GAP_S
                    gap_s = tree.gap_s * (4 if can_rest else 1)
                    tree.churn_at_look, tree.look_at = churn, _on_grid(due, gap_s)
            trees = self._limited.values()
            self._look_at = min([tree.look_at for tree in trees], default=math.inf)
            self._least_churn_at_look = min([tree.churn_at_look for tree in trees], default=0)
            self._glance_s = max(_TICK_S, min([tree.gap_s for tree in trees], default=0) / 4)
        next_glance = min(_on_grid(due, self._glance_s), now + self._hasty_glance_s)
        self.next_check = next_glance if self._limited else math.inf

    def _note_rise(self, now: float, rise_bytes: int) -> None:
        since_s, self._glanced_at = now - self._glanced_at, now
        if now > self._hasty_until:
            self._hasty_glance_s = math.inf
        if rise_bytes > max(_SUSPECT_BYTES, since_s * _FAST_GROWTH_BYTES_PER_S):
            gap_s = max(_MIN_GLANCE_S, since_s * _MAX_RISE_BYTES / rise_bytes)
            self._hasty_glance_s = min(self._hasty_glance_s, gap_s)
            self._hasty_until = now + _HASTE_LASTS_S

    def _look(self, tree: _Tree, now: float) -> Iterator[tuple[int, int]]:
        assert tree.limit_bytes is not None
        used = self._measure(tree) - tree.inherited_bytes
        if used > tree.limit_bytes and tree.descendants:
            allowed_bytes = tree.limit_bytes + tree.inherited_bytes
            used = self._measure_exactly(tree, allowed_bytes) - tree.inherited_bytes
        elif 0 < used - tree.limit_bytes <= meminfo.counting_error_bytes():
            exact_bytes = meminfo.exact_anonymous_bytes(tree.pid)
            used = exact_bytes - tree.inherited_bytes if exact_bytes else used
        tree.is_calm = False
        if used > tree.limit_bytes:
            yield tree.pid, used
        elif now >= tree.shared_look_at and not tree.was_reported:
            tree.shared_look_at = now + _SHARED_LOOK_S
            tree.is_calm = not (self._has_swap or tree.descendants)
            tree.gauge.mark()
            if used + (shared := self._measure_shared(tree)) > tree.limit_bytes:
                tree.was_reported = True
                self._warn(tree.pid, _shared_memory_message(used, shared, tree.limit_bytes))
        if used != tree.used_bytes:
            tree.used_bytes, tree.gap_s = used, _gap_s(tree.limit_bytes - used)

    def stop(self, pid: int) -> None:
        """SIGKILL a watched process and its descendants, and watch it no longer."""
        signal_tree(pid, signal.SIGKILL)
        self.forget(pid)

    def _note_births(self) -> None:
        """Find the trees that may have grown. Listing one takes a read for each of its threads."""
        last, self._newest_pid = self._newest_pid, processes.newest_pid()
        if last == self._newest_pid != 0 and not self._unborn:
            return
        born = range(last + 1, self._newest_pid + 1)
        few = 0 < last <= self._newest_pid and len(born) <= _MAX_BIRTHS
        parents = {pid: processes.parent_of(pid) for pid in (*self._unborn, *born)} if few else {}
        # An id is handed out a moment before its process shows, so these get a second look.
        self._unborn = [pid for pid in born[-_MAX_BIRTHS:] if parents.get(pid) is None]
        grown = set(parents.values())
        for tree in self._trees.values():
            if not few or tree.pid in grown or not grown.isdisjoint(tree.descendants):
                tree.is_listed = False

    def _measure(self, tree: _Tree) -> int:
        if not tree.is_listed:
            tree.is_listed = True
            tree.descendants = processes.descendants(tree.pid)
        used = meminfo.anonymous_bytes(tree.pid) if self._has_swap else tree.gauge.resident_bytes()
        if not tree.descendants:
            return used
        sizes = list(map(meminfo.anonymous_bytes, tree.descendants))
        tree.is_listed = all(sizes)  # Or else one has ended.
        return used + sum(sizes)

    def _measure_shared(self, tree: _Tree) -> int:
        """This is slow, so it is done again only once the quick figures have changed."""
        if self._has_swap:  # `_measure` has not read the gauge.
            tree.gauge.resident_bytes()
        mapped = tree.gauge.mapped_bytes + sum(map(meminfo.shared_memory_bytes, tree.descendants))
        if abs(mapped - tree.mapped_bytes) > _SUSPECT_BYTES:
            tree.mapped_bytes = mapped
            tree.shared_bytes = sum(map(meminfo.own_shared_bytes, (tree.pid, *tree.descendants)))
        return tree.shared_bytes

    def _measure_exactly(self, tree: _Tree, doubt_above_bytes: int = 0) -> int:
        """Count each page once.

        Shares are read one by one, and a process that ends meanwhile leaves its share to those
        read after it. So a doubted sum is read again: the lesser of a process's two shares is at
        most what it had between the readings.
        """
        self._measure(tree)
        shares = {pid: meminfo.proportional_bytes(pid) for pid in (tree.pid, *tree.descendants)}
        if tree.descendants and sum(shares.values()) > doubt_above_bytes:
            for pid, first in shares.items():
                is_borrowed = pid != tree.pid and meminfo.borrows_parents_memory(pid)
                shares[pid] = 0 if is_borrowed else min(first, meminfo.proportional_bytes(pid))
        return sum(shares.values())
