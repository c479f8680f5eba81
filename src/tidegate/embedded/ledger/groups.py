"""Placement groups. Reserving or removing a whole group is one step, so none can be half done."""

from __future__ import annotations

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Client, Group, GroupState, Node, Pool, ProtocolError
from tidegate.embedded.ledger.packing import pack, taking_order
from tidegate.embedded.ledger.pool import Resources
from tidegate.engine.records import GroupRecord
from tidegate.engine.specs import to_amounts

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_REMOVED_KEPT = 1000
"""How many of its removed groups a job can still look up."""

_REMOVED = wire.Failure("TaskPlacementGroupRemoved", "The placement group was removed.")


class Groups:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.live: dict[int, Group] = {}
        self.named: dict[tuple[str, str], Group] = {}
        self.pending: dict[object, OrderedDict[int, Group]] = {}
        """Groups of one shape queue together, so a failed try serves for them all."""
        self.changed = False

    def on_create(self, client: Client, create: wire.CreateGroup) -> None:
        ledger, spec, scope = self._ledger, create.spec, client.scope
        assert scope is not None
        if create.id in self.live:
            raise ProtocolError(f"The id {create.id:x} is in use.")
        if (scope.config.namespace, spec.name) in self.named:
            text = f"The name {spec.name!r} is taken by another placement group. Use another."
            ledger.refuse(client.number, create.request, text)
            return
        group = Group(create.id, spec, scope, [None] * len(spec.bundles), ledger.now)
        self.live[group.id] = group
        if spec.name:
            self.named[scope.config.namespace, spec.name] = group
        if not spec.detached:
            scope.groups[group.id] = group
        self._enqueue(group, (spec.bundles, spec.strategy))
        ledger.reply(client.number, create.request)
        if scope.ended and not spec.detached:
            self.remove(group)

    def on_await(self, client: Client, message: wire.AwaitGroup) -> None:
        objects, group = self._ledger.objects, self.live.get(message.group)
        objects.check_new(message.id)
        obj = objects.hold(client, message.id, expected=True)
        obj.owner = client
        if group is None or group.state is GroupState.CREATED:
            objects.supply(obj, _REMOVED if group is None else message.value)
        else:
            obj.role, group.awaited[obj] = group, message.value

    def on_remove(self, _: Client, remove: wire.RemoveGroup) -> None:
        if remove.id in self.live:
            self.remove(self.live[remove.id])

    def on_find(self, client: Client, find: wire.FindGroup) -> None:
        assert client.scope is not None
        if self.changed:
            self.place()
        if find.name is not None:
            group = self.named.get((client.scope.config.namespace, find.name))
        else:
            group = self.live.get(find.id) or client.scope.removed_groups.get(find.id)
        self._ledger.reply(client.number, find.request, group and self.record(group))

    def record(self, group: Group) -> GroupRecord:
        to_hex = self._ledger.hex
        return GroupRecord(
            group_id=to_hex(group.id),
            name=group.spec.name,
            state=group.state.name,  # type: ignore[arg-type]
            strategy=group.spec.strategy,
            bundles=[to_amounts(bundle) for bundle in group.spec.bundles],
            bundle_nodes=[to_hex(pool.node.number) if pool else None for pool in group.pools],
            job_id=to_hex(group.scope.job),
        )

    # Placing

    def first_pending(self) -> list[Group]:
        return [next(iter(queue.values())) for queue in self.pending.values()]

    def place(self) -> None:
        self.changed = False
        general = self._ledger.scheduler.general
        for queue in list(self.pending.values()):
            while queue:
                group = next(iter(queue.values()))
                barred = general.reserved if general.reserved_for is not group else {}
                plan = self.plan(group, functools.partial(_outside, reserved=barred))
                if plan is None:
                    self._ledger.fairness.keep_watch()
                    break
                self._commit(group, plan)

    def plan(self, group: Group, room_in: Callable[[Pool], Resources]) -> dict[int, Node] | None:
        """Return a node for each bundle that has none, given the room in each node's pool."""
        nodes = self._ledger.nodes.schedulable
        missing = [index for index, pool in enumerate(group.pools) if pool is None]
        used = Counter(pool.node for pool in group.pools if pool is not None)
        chosen = pack(
            [group.spec.bundles[index] for index in missing],
            group.spec.strategy,
            [room_in(node.pool) for node in nodes],
            [used[node] for node in nodes],
        )
        if chosen is None:
            return None
        return {index: nodes[place] for index, place in zip(missing, chosen, strict=True)}

    def is_feasible(self, group: Group) -> bool:
        return self.plan(group, lambda pool: pool.resources.emptied()) is not None

    def _commit(self, group: Group, plan: dict[int, Node]) -> None:
        ledger, indexes = self._ledger, list(plan)
        for position in taking_order([group.spec.bundles[index] for index in indexes]):
            index = indexes[position]
            node, bundle = plan[index], group.spec.bundles[index]
            resources = Resources(bundle, node.pool.resources.take(bundle))
            pool = group.pools[index] = Pool(resources, node, group, index)
            node.bundles[pool] = None
        self._dequeue(group)
        group.state = GroupState.CREATED
        self._resolve_awaited(group, None)
        ledger.scheduler.wake(group.domain)

    def _enqueue(self, group: Group, key: object) -> None:
        group.queue_key = key
        self.pending.setdefault(key, OrderedDict())[group.id] = group
        self.changed = True

    def _dequeue(self, group: Group) -> None:
        key, group.queue_key = group.queue_key, None
        if key is not None:
            del self.pending[key][group.id]
            if not self.pending[key]:
                del self.pending[key]
            general = self._ledger.scheduler.general
            if general.reserved_for is group:
                self._ledger.fairness.end_reservation(general)

    def _resolve_awaited(self, group: Group, failure: wire.Failure | None) -> None:
        awaited, group.awaited = group.awaited, {}
        for obj, value in awaited.items():
            obj.role = None
            self._ledger.objects.supply(obj, failure or value)

    # Removing

    def remove(self, group: Group) -> None:
        ledger, scope = self._ledger, group.scope
        if self.live.pop(group.id, None) is None:  # Ending its actors led back here.
            return
        group.state = GroupState.REMOVED
        self.named.pop((scope.config.namespace, group.spec.name), None)
        scope.groups.pop(group.id, None)
        if not scope.ended:
            scope.removed_groups[group.id] = group
            if len(scope.removed_groups) > _REMOVED_KEPT:
                scope.removed_groups.popitem(last=False)
        self._dequeue(group)
        self._resolve_awaited(group, _REMOVED)
        for pool in group.pools:
            if pool is not None:
                self._evict(pool)
                self._give_back(pool)
        ledger.scheduler.wake(group.domain)  # Which fails what is queued there.

    def displace(self, node: Node) -> None:
        """Have the bundles of a node that is going placed again. Their leases have ended."""
        for pool in list(node.bundles):
            group = pool.group
            assert group is not None
            self._give_back(pool)
            self._dequeue(group)
            group.state, group.stuck_since = GroupState.RESCHEDULING, self._ledger.now
            self._enqueue(group, group.id)

    def _evict(self, pool: Pool) -> None:
        ledger = self._ledger
        while pool.leases:
            lease = next(iter(pool.leases))
            worker = lease.worker
            who = "Actor" if lease.shape.for_actor else "Task"
            failure = wire.Failure(
                f"{who}PlacementGroupRemoved",
                f"The {who.lower()} was stopped: its placement group was removed.",
            )
            if worker is None:
                assert lease.work is not None
                ledger.scheduler.refuse(lease.work, failure)
                continue
            ledger.workers.kill(worker, failure)
            ledger.scheduler.release(lease)
            for work in (worker.actor, *worker.tasks.values()):
                if work is not None:
                    ledger.scheduler.refuse(work, failure)

    def _give_back(self, pool: Pool) -> None:
        node, group, resources = pool.node, pool.group, pool.resources
        assert group is not None
        group.pools[pool.index] = None
        del node.bundles[pool]
        node.pool.resources.give(
            tuple(resources.total.items()), tuple(resources.total_gpus.items())
        )
        self._ledger.scheduler.after_giving(node.pool, self._ledger.scheduler.general)
        self._ledger.nodes.touch(node)


def _outside(pool: Pool, reserved: dict[Pool, set[str]]) -> Resources:
    """Return the pool's room, less the resources that are set aside for someone else."""
    if pool not in reserved:
        return pool.resources
    room = pool.resources.copy()
    room.free.update(dict.fromkeys(reserved[pool], 0))
    return room
