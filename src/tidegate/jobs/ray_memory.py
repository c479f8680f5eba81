"""On Ray, declares `memory=` for a map's later batches, from the peaks of its earlier ones."""

from __future__ import annotations

from tidegate._sizes import MIB
from tidegate.engine.protocol import Engine
from tidegate.engine.specs import UNIT, Needs

_STEP_BYTES = 32 * MIB
"""Ray queues each amount apart, so there should be few."""


def can_learn(engine: Engine, needs: Needs) -> bool:
    """Ray reserves what is declared. So a bundle would lack it, and a task that waited for its own
    map could hold what that map needs."""
    is_in_group = needs.placement is not None and needs.placement.group_id is not None
    is_open = "memory" not in dict(needs.demand) and not is_in_group
    return engine.name == "ray" and engine.is_driver and is_open


class LearnedMemory:
    def __init__(self, engine: Engine, needs: Needs) -> None:
        cpus = dict(needs.demand).get("CPU", 0) / UNIT or 1
        nodes = [
            (node.available["memory"], max(1, node.total["CPU"] // cpus))
            for node in engine.snapshot(["nodes"]).nodes
            if node.state == "ALIVE" and node.total.get("CPU") and node.available.get("memory")
        ]
        self._max_bytes = int(max((free for free, _ in nodes), default=0))
        self._harmless_bytes = min((free / tasks for free, tasks in nodes), default=0)
        self.size_bytes = 0
        """What to declare. It stays 0 while a task on each CPU would fit."""

    def note_peak(self, peak_bytes: int) -> None:
        if peak_bytes > max(self._harmless_bytes, self.size_bytes):
            self.size_bytes = min(peak_bytes + -peak_bytes % _STEP_BYTES, self._max_bytes)
