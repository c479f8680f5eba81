"""The workers of a job, and who holds which shards. Shards belong to the job, not to a worker."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

import tidegate
from tidegate.state import snapshot
from tidegate.train._data.discovery import spread
from tidegate.train._data.layout import Layout
from tidegate.train._elastic.attempt import TRAIN, Hook
from tidegate.train._elastic.clock import WakingClock
from tidegate.train._elastic.worker import Worker
from tidegate.train._schema import Shard

Key = tuple[str, Shard]
Policy = Literal["hand_over", "wait", "skip_rows"]
Plan = dict["Member", list[Key]]

_SHARDS_PER_WORKER = 6
_MAX_SHARD_BYTES = 32 << 20
_TRAINING_FACTOR = 2
"""Training takes up to this many times the shards' own size."""

_Worker = tidegate.remote(concurrency_groups={"news": 1}, scheduling_strategy="SPREAD")(Worker)


@dataclass(eq=False)
class Member:
    slot: int
    handle: Any
    """None for the place of a dead worker, until its replacement is started."""
    news: Any
    is_replacement: bool
    host: str = ""
    pid: int = 0
    heard_at: float | None = None
    """None until it is known to have been placed."""
    groups: dict[int, list[Key]] = field(default_factory=dict)
    """The shards that it was asked to load. Those of a group are binned, and dropped, together."""
    loaded: set[int] = field(default_factory=set)
    idle_bytes: int = 0
    available_bytes: int = 0

    @property
    def asked(self) -> set[Key]:
        return {key for keys in self.groups.values() for key in keys}

    @property
    def held(self) -> set[Key]:
        return {key for group in self.loaded for key in self.groups[group]}

    def order(self, *message: Any) -> None:
        self.handle.order.remote(*message)


class WorkerPool:
    def __init__(self, size: int, library: str, options: dict[str, Any], hook: Hook | None) -> None:
        self._library, self._options, self._hook = library, options, hook
        self.clock = WakingClock()
        self.members = [self._start_worker(slot, False) for slot in range(size)]
        self.may_take_over = True
        self.created_at = self.clock.now()
        self._homes: list[list[Key]] = []
        self._group_numbers = itertools.count()

    def _start_worker(self, slot: int, is_replacement: bool) -> Member:
        handle = _Worker.options(**self._options).remote(slot, self._hook)
        handle.start.remote(self._library)
        return Member(slot, handle, handle.news.remote(), is_replacement)

    def share_out(self, layouts: dict[str, Layout]) -> None:
        """Give each slot a run of each dataset's shards. Slots that get no rows are given up."""
        self._layouts, self._shared = layouts, tidegate.put(layouts)
        for name, layout in layouts.items():
            size = len(self.members)
            needed = int(layout.rows * layout.bytes_per_row / _MAX_SHARD_BYTES / size) + 1
            runs = list(spread(layout.shards(size * max(_SHARDS_PER_WORKER, needed)), size))
            if self._replicates:
                runs = [[shard for run in runs for shard in run]] * size
            if name == TRAIN:
                self.stop_workers(keep=len(runs))
                self._homes = [[] for _ in runs]
            for home, run in zip(self._homes, runs, strict=False):
                home += [(name, shard) for shard in run]
        for member in self.members:
            self._ask_for(member, self._homes[member.slot], self._threads)

    def prepare(self, recipe: Any) -> None:
        self._recipe, self._threads = tidegate.put(recipe), recipe.threads
        self._replicates = recipe.replicates_rows
        for member in self.members:
            member.handle.prepare.remote(self._recipe)

    def remove(self, member: Member) -> None:
        tidegate.kill(member.handle)
        self.members[member.slot] = Member(member.slot, None, None, True)

    def started(self) -> list[Member]:
        return [member for member in self.members if member.handle is not None]

    def start_replacements(self) -> None:
        """That takes CPU, so it is put off until the survivors train again, if they can."""
        for slot in [member.slot for member in self.members if member.handle is None]:
            member = self.members[slot] = self._start_worker(slot, True)
            member.handle.prepare.remote(self._recipe)
            self._ask_for(member, self._homes[member.slot], self._threads)

    def stop_workers(self, keep: int = 0) -> None:
        while len(self.members) > keep:
            if (handle := self.members.pop().handle) is not None:
                tidegate.kill(handle)

    def find_placed(self) -> None:
        """Ask the cluster which of those who have not spoken yet are only slow to start."""
        if unheard := [member for member in self.started() if member.heard_at is None]:
            # Ray names a starting actor's process first, and our engine its node.
            placed = {a.actor_id for a in snapshot("actors").actors if a.node_id or a.pid}
            for member in unheard:
                if member.handle._actor_id.hex() in placed:
                    member.heard_at = self.clock.now()

    def ready(self) -> list[Member]:
        return [member for member in self.members if member.held >= set(self._homes[member.slot])]

    def on_loaded(self, member: Member, group: int, idle_bytes: int, available_bytes: int) -> None:
        member.loaded |= member.groups.keys() & {group}
        member.idle_bytes, member.available_bytes = idle_bytes, available_bytes

    def has_extra_shards(self, member: Member) -> bool:
        return len(member.asked) > len(self._homes[member.slot])

    def plan(self, policy: Policy) -> Plan | None:
        """Return the shards for each ready worker, or None if they must wait for the others."""
        plan = {member: list(self._homes[member.slot]) for member in self.ready()}
        orphans = [key for m in self.members if m not in plan for key in self._homes[m.slot]]
        if policy == "wait" and len(plan) < len(self.members):
            return None
        if policy == "skip_rows":  # But metrics stay those of whole datasets.
            orphans = [key for key in orphans if key[0] != TRAIN]
        if not orphans or self._replicates:
            return plan or None
        if not plan or not self.may_take_over:
            return None
        load = {member: self._bytes(keys) for member, keys in plan.items()}
        holders = {key: member for member in plan for key in member.asked}
        for key in sorted(orphans, key=lambda key: key not in holders):
            member = holders.get(key) or min(plan, key=load.__getitem__)
            plan[member].append(key)
            load[member] += self._bytes([key])
        limit = self._options.get("max_memory")
        for member, keys in plan.items():
            more = _TRAINING_FACTOR * self._bytes(set(keys) - member.held)
            too_much = limit and member.idle_bytes + _TRAINING_FACTOR * load[member] > limit
            if more and (too_much or more > member.available_bytes):
                return None
        return plan

    def threads_in(self, plan: Plan) -> int:
        """A missing worker leaves CPUs idle, which the others use to take over its rows."""
        return int(self._threads * len(self.members) // len(plan))

    def is_in_place(self, plan: Plan) -> bool:
        """Have each worker load and drop what `plan` asks, and say whether all have."""
        threads = self.threads_in(plan)
        for member, keys in plan.items():
            for group in [g for g, own in member.groups.items() if not set(own) <= set(keys)]:
                member.handle.drop.remote(group)
                member.loaded.discard(group)
                del member.groups[group]
            lacking = set(keys) - member.asked
            for home in (
                self._homes if lacking else ()
            ):  # So that each can go when its worker is back.
                self._ask_for(member, [key for key in home if key in lacking], threads)
        return all(len(member.loaded) == len(member.groups) for member in plan)

    def _ask_for(self, member: Member, keys: list[Key], threads: int) -> None:
        if keys:
            group = next(self._group_numbers)
            member.groups[group] = keys
            member.handle.load.remote(
                self._shared, group, keys, threads, keys == self._homes[member.slot]
            )

    def _bytes(self, keys: Any) -> int:
        return int(sum((b - a) * self._layouts[name].bytes_per_row for name, (a, b) in keys))
