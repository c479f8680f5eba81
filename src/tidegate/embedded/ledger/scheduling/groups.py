"""Placement groups. All the bundles of one are placed in one step, so none can be half done."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda, GroupWaits
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import (
    Client,
    Domain,
    Group,
    GroupQueue,
    JobClient,
    Node,
    Obj,
    ProtocolError,
    Reservation,
    ResourcePool,
    Scope,
)
from tidegate.embedded.ledger.objects.references import Objects, check_id
from tidegate.embedded.ledger.resources import Resources, outline
from tidegate.embedded.ledger.scheduling.bundles import pack, pack_by_label, taking_order
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import GroupState
from tidegate.engine.records import GroupRecord
from tidegate.engine.specs import Demand, Selector, to_amounts

MAX_REMOVED_GROUPS = 1000
"""How many of its removed groups a job can still look up."""

_RoomIn = Callable[[ResourcePool], Resources]

_REMOVED = wire.Failure("TaskPlacementGroupRemoved", "The placement group was removed.")


class Groups:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        outbox: Outbox,
        agenda: Agenda,
        nodes: Nodes,
        objects: Objects,
        queues: Queues,
        leases: Leases,
    ) -> None:
        self._ids, self._clock, self._outbox, self._agenda = ids, clock, outbox, agenda
        self._nodes, self._objects, self._queues, self._leases = nodes, objects, queues, leases
        self._general = queues.general
        self.live: dict[int, Group] = {}
        self._named: dict[tuple[str, str], Group] = {}

    def on_create(self, client: JobClient, create: wire.CreateGroup) -> None:
        spec, scope = create.spec, client.scope
        check_id(create.id)
        if create.id in self.live:
            raise ProtocolError(f"The id {create.id:x} is in use.")
        if (scope.config.namespace, spec.name) in self._named:
            text = f"The name {spec.name!r} is taken by another placement group. Use another."
            self._outbox.refuse(client.number, create.request, text)
            return
        group = Group(create.id, spec, scope, Domain(), [None] * len(spec.bundles), self._clock.now)
        self.live[group.id] = group
        if spec.name:
            self._named[scope.config.namespace, spec.name] = group
        if not spec.detached:
            scope.groups[group.id] = group
        rules = spec.strategy, spec.selectors, spec.shared_label
        self._enqueue(group, (tuple(map(outline, spec.bundles)), rules))
        self._outbox.reply(client.number, create.request)
        if scope.ended and not spec.detached:
            self.close(group)

    def on_await(self, client: Client, message: wire.AwaitGroup) -> None:
        objects, group = self._objects, self.live.get(message.group)
        objects.check_new(message.id)
        obj = objects.add_promise(client, message.id)
        if group is None or group.state is GroupState.CREATED:
            objects.supply(obj, _REMOVED if group is None else message.value)
        else:
            objects.set_role(obj, group)
            group.awaited[obj] = message.value

    def stop_awaiting(self, group: Group, obj: Obj) -> None:
        group.awaited.pop(obj, None)

    def on_find(self, client: JobClient, find: wire.FindGroup) -> None:
        if self._agenda.groups_woken:
            self.place()
        if find.name is not None:
            group = self._named.get((client.scope.config.namespace, find.name))
        else:
            group = self.live.get(find.id) or client.scope.removed_groups.get(find.id)
        self._outbox.reply(client.number, find.request, group and self.record(group))

    def record(self, group: Group) -> GroupRecord:
        to_hex = self._ids.hex
        return GroupRecord(
            group_id=to_hex(group.id),
            name=group.spec.name,
            state=group.state.name,  # type: ignore[arg-type]
            strategy=group.spec.strategy,
            bundles=[to_amounts(bundle) for bundle in group.spec.bundles],
            bundle_nodes=[to_hex(pool.node.number) if pool else None for pool in group.pools],
            job_id=to_hex(group.scope.job),
        )

    def domains(self) -> list[Domain]:
        return [self._general, *(group.domain for group in self.live.values())]

    # Placing

    def place(self) -> None:
        self._agenda.groups_woken = False
        general = self._general
        for waiting in list(general.waiting_groups.values()):
            while waiting.queue:
                found = self._next_to_place(waiting)
                if found is None:
                    self._agenda.news.append(GroupWaits())
                    break
                self._commit(*found)

    def _next_to_place(self, waiting: GroupQueue) -> tuple[Group, dict[int, Node]] | None:
        reservation = self._general.reservation
        holder = reservation and reservation.holder
        if isinstance(holder, Group) and holder.id in waiting.queue:
            plan = self.plan(holder, lambda pool: pool.resources)
            if plan is not None:
                return holder, plan
        room_in = functools.partial(_unreserved_room, reservation)
        # The first is tried outright, which mostly saves the search.
        first = next(iter(waiting.queue.values()))
        others = self.fitting(waiting, room_in) if len(waiting.queue) > 1 else ()
        for group in itertools.chain([first], others):
            plan = self.plan(group, room_in)
            if plan is not None:
                return group, plan
        return None

    def fitting(self, waiting: GroupQueue, room_in: _RoomIn) -> Iterator[Group]:
        """Yield in order the groups of a queue for which there is a plan."""
        model = next(iter(waiting.queue.values()))
        ends = list(itertools.accumulate(map(len, missing_bundles(model)), initial=0))

        def fits(laid_out: Demand) -> bool:
            bundles = [laid_out[start:end] for start, end in itertools.pairwise(ends)]
            return self._pack(model, bundles, room_in) is not None

        return waiting.sizes.fitting(fits)

    def plan(self, group: Group, room_in: _RoomIn) -> dict[int, Node] | None:
        """Return a node for each bundle that has none, given the room in each node's pool."""
        chosen = self._pack(group, missing_bundles(group), room_in)
        if chosen is None:
            return None
        nodes = self._nodes.schedulable
        missing = [index for index, pool in enumerate(group.pools) if pool is None]
        return {index: nodes[place] for index, place in zip(missing, chosen, strict=True)}

    def _pack(self, group: Group, bundles: list[Demand], room_in: _RoomIn) -> list[int] | None:
        nodes = self._nodes.schedulable
        used = Counter(pool.node for pool in group.pools if pool is not None)
        rooms = [room_in(node.pool) for node in nodes]
        spec, counts = group.spec, [used[node] for node in nodes]
        if not (spec.selectors or spec.shared_label):
            return pack(bundles, spec.strategy, rooms, counts)
        wanted = list(zip(bundles, missing_selectors(group), strict=True))
        bins = [(room, node.labels) for room, node in zip(rooms, nodes, strict=True)]
        return pack_by_label(spec, wanted, bins, counts)

    def is_feasible(self, group: Group) -> bool:
        return self.plan(group, lambda pool: pool.resources.emptied()) is not None

    def _commit(self, group: Group, plan: dict[int, Node]) -> None:
        indexes = list(plan)
        for position in taking_order([group.spec.bundles[index] for index in indexes]):
            index = indexes[position]
            node, bundle = plan[index], group.spec.bundles[index]
            resources = Resources(bundle, node.pool.resources.take(bundle))
            pool = group.pools[index] = ResourcePool(resources, node, group, index)
            node.bundles[pool] = None
        self._dequeue(group)
        group.state = GroupState.CREATED
        self._resolve_awaited(group, None)
        self._queues.wake(group.domain)

    def _enqueue(self, group: Group, key: object) -> None:
        queues, group.queue_key = self._general.waiting_groups, key
        waiting = queues.get(key) or queues.setdefault(key, GroupQueue())
        waiting.queue[group.id] = group
        waiting.sizes.add(group, tuple(itertools.chain(*missing_bundles(group))))
        self._agenda.groups_woken = True

    def _dequeue(self, group: Group) -> None:
        key, group.queue_key, general = group.queue_key, None, self._general
        if key is not None:
            waiting = general.waiting_groups[key]
            del waiting.queue[group.id]
            waiting.sizes.remove(group)
            if not waiting.queue:
                del general.waiting_groups[key]
            if general.reservation is not None and general.reservation.holder is group:
                self._queues.end_reservation(general)

    def _resolve_awaited(self, group: Group, failure: wire.Failure | None) -> None:
        awaited, group.awaited = group.awaited, {}
        for obj, value in awaited.items():
            self._objects.set_role(obj, None)
            self._objects.supply(obj, failure or value)

    # Removing

    def close(self, group: Group) -> None:
        """Strike a group off. The caller clears its bundles, and gives each back."""
        scope = group.scope
        del self.live[group.id]
        group.state = GroupState.REMOVED
        self._named.pop((scope.config.namespace, group.spec.name), None)
        scope.groups.pop(group.id, None)
        if not scope.ended:
            scope.removed_groups[group.id] = group
            if len(scope.removed_groups) > MAX_REMOVED_GROUPS:
                scope.removed_groups.popitem(last=False)
        self._dequeue(group)
        self._resolve_awaited(group, _REMOVED)

    def forget_removed(self, scope: Scope) -> None:
        scope.removed_groups.clear()

    def displace(self, node: Node) -> None:
        """Have the bundles of a node that is going placed again. Their leases have ended."""
        for pool in list(node.bundles):
            group = pool.group
            assert group is not None
            self.give_back(pool)
            self._dequeue(group)
            group.state, group.stuck_since = GroupState.RESCHEDULING, self._clock.now
            self._enqueue(group, group.id)

    def give_back(self, bundle: ResourcePool) -> None:
        node, group, resources = bundle.node, bundle.group, bundle.resources
        assert group is not None
        group.pools[bundle.index] = None
        del node.bundles[bundle]
        node.pool.resources.give(
            tuple(resources.total.items()), tuple(resources.total_gpus.items())
        )
        self._leases.offer_room(node.pool, self._general)
        self._nodes.note_use(node)


def missing_bundles(group: Group) -> list[Demand]:
    return [each for each, pool in zip(group.spec.bundles, group.pools, strict=True) if not pool]


def missing_selectors(group: Group) -> list[Selector]:
    """Return one for each of `missing_bundles`."""
    spec = group.spec
    shared = ((spec.shared_label, "exists()"),) if spec.shared_label else ()
    selectors = zip(spec.selectors or [()] * len(spec.bundles), group.pools, strict=True)
    return [(*each, *shared) for each, pool in selectors if not pool]


def _unreserved_room(reservation: Reservation | None, pool: ResourcePool) -> Resources:
    if reservation is None or reservation.bars_only_producers or pool not in reservation.room:
        return pool.resources
    room = pool.resources.copy()
    room.free.update(dict.fromkeys(reservation.room[pool], 0))
    return room
