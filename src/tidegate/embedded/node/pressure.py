"""Tells the head when the node's memory runs short: of its budget, container or machine."""

from __future__ import annotations

from collections.abc import Mapping, Set

from tidegate._os import cgroups, meminfo
from tidegate.embedded import wire
from tidegate.limits.guard import MemoryGuard, next_look

_SHORT_FROM = 0.85
_SHORT_UNTIL = 0.80
_CRITICAL_FROM = 0.95
_CRITICAL_FROM_IF_FATAL = 0.9
"""Where the kernel would kill the whole container, and not the one worker, we act sooner."""
_PLANNED_MARGIN = 0.05
_ROOM_EVERY_S = 1.0
_OURS_AT_LEAST = 0.1
"""If our workers hold less than this share, the shortage is not theirs to relieve."""


class PressureGauge:
    def __init__(self, guard: MemoryGuard, budget_bytes: int | None) -> None:
        self._guard, self._budget_bytes = guard, budget_bytes
        self._machine_bytes = meminfo.machine_memory_bytes()
        limits = cgroups.Cgroups()
        container = limits.memory_limit()
        self._critical_from = (
            _CRITICAL_FROM_IF_FATAL if limits.dies_as_a_whole() else _CRITICAL_FROM
        )
        self._container = container if container and container[0] < self._machine_bytes else None
        self._short = False
        self._room_bytes = -1
        self.next_check = self.next_room_check = 0.0

    def check(self, now: float, workers_by_pid: Mapping[int, int]) -> wire.Pressure | None:
        """Measure, and return a report if there is news."""
        gauges = self._outer_gauges()
        if self._budget_bytes is not None:
            gauges.append((self._workers_bytes(self._budget_bytes), self._budget_bytes))
        headroom = min(int(limit * self._critical_from) - used for used, limit in gauges)
        self.next_check = next_look(now, headroom, longest_s=1.1)

        used, limit = max(gauges, key=lambda gauge: gauge[0] / gauge[1])
        was_short = self._short
        short = used > limit * (_SHORT_UNTIL if was_short else _SHORT_FROM)
        by_pid = self._usage() if short else {}
        self._short = sum(by_pid.values()) >= limit * _OURS_AT_LEAST
        usage = {}
        if short and not self._short:
            self.next_check = max(self.next_check, now + 0.1)
        elif used > limit * self._critical_from:
            usage = {workers_by_pid[pid]: size for pid, size in by_pid.items()}
        if usage or self._short != was_short:
            return wire.Pressure(self._short, usage, used, limit)
        return None

    def check_task_room(self, now: float, actor_pids: Set[int]) -> wire.TaskRoom | None:
        """Return a report if the room for tasks has changed by much."""
        self.next_room_check = now + _ROOM_EVERY_S
        usage = self._guard.usage()
        actors_bytes = sum(used for pid, used in usage.items() if pid in actor_pids)
        tasks_bytes = sum(usage.values()) - actors_bytes
        others = [(used - tasks_bytes, limit) for used, limit in self._outer_gauges()]
        if self._budget_bytes is not None:
            others.append((actors_bytes, self._budget_bytes))
        share = self._critical_from - _PLANNED_MARGIN
        room = max(0, min(int(limit * share) - used for used, limit in others))
        if abs(room - self._room_bytes) <= room // 50:
            return None
        self._room_bytes = room
        return wire.TaskRoom(room)

    def _outer_gauges(self) -> list[tuple[int, int]]:
        """Return the use and the limit of the machine, and of the container if it has one."""
        gauges = [(self._machine_bytes - meminfo.machine_available_bytes(), self._machine_bytes)]
        if self._container is not None:
            limit, group = self._container
            gauges.append((cgroups.Cgroups.memory_in_use(group), limit))
        return gauges

    def _workers_bytes(self, budget_bytes: int) -> int:
        # The quick count has each worker's share of the fork server's pages in full.
        used = self._guard.total_bytes(exact=False)
        shared = sum(self._guard.shared_usage().values())
        if used + shared > budget_bytes * _SHORT_UNTIL:
            used = self._guard.total_bytes(exact=True)
        return used + shared

    def _usage(self) -> dict[int, int]:
        own, shared = self._guard.usage(), self._guard.shared_usage()
        return {pid: used + shared[pid] for pid, used in own.items()}
