"""What each of a map's own processes holds: how many more fit, and whether one is in the way."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import Needs, to_amounts
from tidegate.jobs.backends import capacity, fitting
from tidegate.jobs.calls import Batch

LOOK_EVERY_S = 0.25


class Share:
    def __init__(self, engine: Engine, needs: Needs) -> None:
        self._engine, self._demand = engine, needs.demand
        self._look_at = {"room": 0.0, "others": 0.0}
        self._amounts, placement = to_amounts(needs.demand), needs.placement
        self._awaited: list[ObjectRef[Any]] = []
        self._group = placement if placement and placement.group_id else None

    def _may_look(self, what: str) -> bool:
        if is_due := time.monotonic() >= self._look_at[what]:
            self._look_at[what] = time.monotonic() + LOOK_EVERY_S
        return is_due

    def note_giving_way(self, batches: Iterable[Batch]) -> None:
        """The next look must find that the other work has had its chance."""
        refs = _inputs_of(batches)
        self._awaited += self._engine.wait(refs, len(refs), 0, False)[1] if refs else []
        at = time.monotonic() + 3 * LOOK_EVERY_S + self._engine.snapshot_lag_s
        self._look_at = dict.fromkeys(self._look_at, at)

    def may_take(self) -> bool:
        """Not while the calls that gave it up still wait, or their inputs might never get it."""
        if self._awaited and self._engine.wait(list(set(self._awaited)), 1, 0, False)[0]:
            self._awaited = []
        return not self._awaited

    def more_that_fit(self, busy_with: list[Batch]) -> int:
        """Beside the processes, which have a batch each. None while one waits for an input."""
        if not (self._may_look("room") and self.may_take()):
            return 0
        if any(self.all_wait([batch]) for batch in busy_with):
            return 0
        if (place := self._group) is None:
            return capacity(self._engine, self._demand)[1]
        counts = (
            fitting(self._amounts, bundle)
            for group in self._engine.snapshot(["groups"]).groups
            if group.group_id == place.group_id
            for index, bundle in enumerate(group.bundles)
            if place.bundle_index in (-1, index)
        )
        return sum(counts) - len(busy_with)  # What is free inside a group is not to be seen.

    def is_in_the_way(self) -> bool:
        if not self._may_look("others"):
            return False
        seen = self._engine.snapshot(["nodes", "demand"])
        free = [node.available for node in seen.nodes if node.state == "ALIVE"]
        return any(
            self._group is not None or all(room.get(name, 0) < bundle[name] for room in free)
            for waiting in seen.demand
            if waiting.feasible and waiting.kind != "request"
            for bundle in waiting.bundles
            for name in self._amounts.keys() & bundle.keys()
        )

    def all_wait(self, batches: Iterable[Batch]) -> bool:
        """Say whether each has an input still to be made, which may need this very share."""
        wanted = (_inputs_of([batch]) for batch in batches)
        return all(refs and self._engine.wait(refs, len(refs), 0, False)[1] for refs in wanted)


def _inputs_of(batches: Iterable[Batch]) -> list[ObjectRef[Any]]:
    return list({ref: None for batch in batches for call in batch.calls for ref in call.refs})
