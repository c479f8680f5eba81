"""The workers of a job, and who holds which shards. Shards belong to the job, not to a worker."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, Literal

import tidegate
from tidegate.state import snapshot
from tidegate.train._attempt import TRAIN, Hook
from tidegate.train._layout import Layout, Shard
from tidegate.train._survey import spread
from tidegate.train._worker import Worker

Key = tuple[str, Shard]
Policy = Literal["hand_over", "wait", "skip_rows"]
Plan = dict["Member", list[Key]]

_SHARDS_PER_WORKER = 6
_LARGEST_SHARD_BYTES = 32 << 20
_TRAINING_FACTOR = 2
"""Training takes up to this many times the shards' own size."""

_Worker = tidegate.remote(concurrency_groups={"news": 1}, scheduling_strategy="SPREAD")(Worker)


@dataclass(eq=False)
class Member:
    slot: int
    handle: Any
    news: Any
    is_replacement: bool
    host: str = ""
    pid: int = 0
    heard_at: float | None = None
    """None until it is known to have been placed."""
    asked: set[Key] = field(default_factory=set)
    held: set[Key] = field(default_factory=set)
    idle_bytes: int = 0
    spare_bytes: int = 0

    def order(self, *message: Any) -> None:
        self.handle.order.remote(*message)


class Crew:
    def __init__(self, size: int, library: str, options: dict[str, Any], hook: Hook | None) -> None:
        self._library, self._options, self._hook = library, options, hook
        self.members = [self._hire(slot, False) for slot in range(size)]
        self.may_take_over = True
        self.hired_at = time.monotonic()
        self._homes: list[list[Key]] = []

    def _hire(self, slot: int, is_replacement: bool) -> Member:
        handle = _Worker.options(**self._options).remote(slot, self._hook)
        if not is_replacement:
            handle.start.remote(self._library)
        return Member(slot, handle, handle.news.remote(), is_replacement)

    def share_out(self, layouts: dict[str, Layout]) -> None:
        """Give each slot a run of each dataset's shards. Slots that get no rows are given up."""
        self._layouts, self._shared = layouts, tidegate.put(layouts)
        for name, layout in layouts.items():
            size = len(self.members)
            needed = int(layout.rows * layout.bytes_per_row / _LARGEST_SHARD_BYTES / size) + 1
            runs = list(spread(layout.shards(size * max(_SHARDS_PER_WORKER, needed)), size))
            if name == TRAIN:
                self.dismiss(keep=len(runs))
                self._homes = [[] for _ in runs]
            for home, run in zip(self._homes, runs, strict=False):
                home += [(name, shard) for shard in run]
        for member in self.members:
            self._ask_for(member, self._homes[member.slot])

    def prepare(self, recipe: Any) -> None:
        self._recipe = tidegate.put(recipe)
        for member in self.members:
            member.handle.prepare.remote(self._recipe)

    def replace(self, member: Member) -> None:
        tidegate.kill(member.handle)
        self.members[member.slot] = self._hire(member.slot, True)

    def start_replacements(self) -> None:
        """Have them load. That takes CPU, so it is put off until the survivors train again."""
        for heir in (member for member in self.members if not member.asked):
            heir.handle.start.remote(self._library)
            heir.handle.prepare.remote(self._recipe)
            heir.heard_at = heir.heard_at and time.monotonic()
            self._ask_for(heir, self._homes[heir.slot])

    def dismiss(self, keep: int = 0) -> None:
        while len(self.members) > keep:
            tidegate.kill(self.members.pop().handle)

    def find_placed(self) -> None:
        """Ask the cluster which of those who have not spoken yet are only slow to start."""
        if unheard := [member for member in self.members if member.heard_at is None]:
            # Ray names a starting actor's process first, and our engine its node.
            placed = {a.actor_id for a in snapshot("actors").actors if a.node_id or a.pid}
            for member in unheard:
                if member.handle._actor_id.hex() in placed:
                    member.heard_at = time.monotonic()

    def ready(self) -> list[Member]:
        return [member for member in self.members if member.held >= set(self._homes[member.slot])]

    def on_loaded(self, member: Member, keys: list[Key], idle_bytes: int, spare_bytes: int) -> None:
        member.held |= member.asked.intersection(keys)
        member.idle_bytes, member.spare_bytes = idle_bytes, spare_bytes

    def has_extra_shards(self, member: Member) -> bool:
        return len(member.asked) > len(self._homes[member.slot])

    def plan(self, policy: Policy) -> Plan | None:
        """Return the shards for each ready worker, or None if they must wait for the others."""
        plan = {member: list(self._homes[member.slot]) for member in self.ready()}
        orphans = [key for m in self.members if m not in plan for key in self._homes[m.slot]]
        if not orphans or policy == "skip_rows":
            return plan or None
        if policy == "wait" or not plan or not self.may_take_over:
            return None
        load = {member: self._bytes(keys) for member, keys in plan.items()}
        for key in sorted(orphans, key=lambda key: not any(key in m.asked for m in plan)):
            heir = min([m for m in plan if key in m.asked] or plan, key=load.__getitem__)
            plan[heir].append(key)
            load[heir] += self._bytes([key])
        limit = self._options.get("max_memory")
        for member, keys in plan.items():
            more = _TRAINING_FACTOR * self._bytes(set(keys) - member.held)
            too_much = limit and member.idle_bytes + _TRAINING_FACTOR * load[member] > limit
            if more and (too_much or more > member.spare_bytes):
                return None
        return plan

    def is_in_place(self, plan: Plan) -> bool:
        """Have each worker load and drop what `plan` asks, and say whether all have."""
        for member, keys in plan.items():
            self._ask_for(member, [key for key in keys if key not in member.asked])
            if surplus := member.held - set(keys):
                member.order("drop", list(surplus))
                member.held -= surplus
                member.asked -= surplus
        return all(member.held.issuperset(keys) for member, keys in plan.items())

    def _ask_for(self, member: Member, keys: list[Key]) -> None:
        if keys:
            member.asked.update(keys)
            member.handle.load.remote(self._shared, keys)

    def _bytes(self, keys: Any) -> int:
        return int(sum((b - a) * self._layouts[name].bytes_per_row for name, (a, b) in keys))
