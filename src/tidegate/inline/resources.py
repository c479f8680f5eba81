"""The one node's resources, and its placement groups. Call these with the session's lock held."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Callable

from tidegate.debugging import user_tools
from tidegate.engine.records import DemandRecord, GroupRecord
from tidegate.engine.specs import UNIT, Demand, GroupSpec, Placement, to_amounts
from tidegate.inline.refs import Ref
from tidegate.inline.session import Session, new_id


class Lease:
    """A request for resources, and once it is granted, the hold on them."""

    def __init__(self, node: Node, demand: Demand, placement: Placement) -> None:
        self.priority = 0
        self._node, self.demand, self.placement = node, demand, placement
        self.pool: Counter[str] | None = None
        self.on_grant: Callable[[], object] | None = None
        self._waiters, self.gpu_ids = 0, list[str]()

    def lend(self, change: int) -> None:
        was_lent, self._waiters = self._waiters > 0, self._waiters + change
        if self.pool is not None and was_lent != (self._waiters > 0):
            self.pool["CPU"] += change * dict(self.demand).get("CPU", 0)
            self._node.grant()

    def release(self) -> None:
        self.on_grant = None
        if self.pool is not None:
            self.pool.update({n: a for n, a in self.demand if n != "CPU" or not self._waiters})
            self.pool = None
            self._node.grant()


class Group:
    def __init__(self, node: Node, spec: GroupSpec) -> None:
        self.id, self.spec, self.is_removed = new_id(), spec, False
        self.pools: list[Counter[str]] = []
        self.ready = Ref(node.session)
        total = sum((Counter(dict(bundle)) for bundle in spec.bundles), Counter[str]())
        self.lease = node.request("A placement group", tuple(sorted(total.items())), Placement())

    def record(self, node_id: str, job_id: str) -> GroupRecord:
        spec, is_placed = self.spec, bool(self.pools) and not self.is_removed
        return GroupRecord(
            self.id,
            spec.name,
            "REMOVED" if self.is_removed else "CREATED" if is_placed else "PENDING",
            spec.strategy,
            list(map(to_amounts, spec.bundles)),
            [node_id if is_placed else None] * len(spec.bundles),
            job_id,
        )


class Node:
    def __init__(self, session: Session, total: Demand) -> None:
        self.session, self.total, self.free = session, dict(total), Counter(dict(total))
        self.groups: dict[str, Group] = {}
        self._waiting: dict[tuple[int, Demand, Placement], deque[Lease]] = {}
        self._too_large: set[Demand] = set()
        self._gpu_holders: list[list[Lease]] = [[] for _ in range(self.free["GPU"] // UNIT)]

    def request(self, who: str, demand: Demand, placement: Placement) -> Lease:
        """Nothing is granted until `enqueue`."""
        if demand not in self._too_large and any(self.total.get(n, 0) < a for n, a in demand):
            self._too_large.add(demand)
            line = (
                f"{who} needs {to_amounts(demand)} and will wait for ever, since the inline engine "
                f"has {to_amounts(self.total)}. Give init() those resources: they need not exist."
            )
            print(f"(tidegate) {line}", file=sys.stderr)
            user_tools.show_past_capture(user_tools.STOP, line)
        return Lease(self, demand, placement)

    def enqueue(self, lease: Lease, on_grant: Callable[[], object]) -> None:
        lease.on_grant = on_grant
        key = lease.priority, lease.demand, lease.placement
        self._waiting.setdefault(key, deque()).append(lease)
        self.grant()

    def grant(self) -> None:
        for key, line in sorted(self._waiting.items(), key=lambda item: -item[0][0]):
            while line and (line[0].on_grant is None or self._take(line[0])):
                lease = line.popleft()
                on_grant, lease.on_grant = lease.on_grant, None
                if on_grant is not None:
                    on_grant()
            if not line and self._waiting.get(key) is line:
                del self._waiting[key]

    def demand(self) -> list[DemandRecord]:
        """A lease does not know what it is for, so each counts as a task's."""
        return [
            DemandRecord("task", [to_amounts(demand)], count, demand not in self._too_large)
            for (_, demand, _), line in self._waiting.items()
            if (count := sum(lease.on_grant is not None for lease in line))
        ]

    def _take(self, lease: Lease) -> bool:
        pools, index = [self.free], lease.placement.bundle_index
        if lease.placement.group_id is not None:
            pools = self.groups[lease.placement.group_id].pools
            pools = pools if index < 0 else pools[index : index + 1]
        for pool in pools:
            if all(pool[name] >= amount for name, amount in lease.demand):
                pool.subtract(dict(lease.demand))
                lease.pool = pool
                return True
        return False

    def assign_gpus(self, lease: Lease) -> None:
        """The ids are only what `get_gpu_ids` says: a thread cannot be kept from other GPUs."""
        for holders in self._gpu_holders:
            holders[:] = (each for each in holders if each.pool is not None)
        by_load = sorted(enumerate(self._gpu_holders), key=lambda gpu: len(gpu[1]))
        for number, holders in by_load[: -(-dict(lease.demand).get("GPU", 0) // UNIT)]:
            holders.append(lease)
            lease.gpu_ids.append(str(number))
