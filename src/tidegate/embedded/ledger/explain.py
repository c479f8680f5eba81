"""Says in plain words why work waits, why a node stays, and why an object lives."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tidegate._sizes import format_size
from tidegate.embedded import wire
from tidegate.embedded.ledger.deadlocks import describe_cycle, name_of
from tidegate.embedded.ledger.model import (
    Actor,
    ActorState,
    Client,
    Group,
    GroupState,
    Lease,
    Node,
    NodeState,
    Obj,
    Pool,
    Shape,
    Task,
    Worker,
)
from tidegate.embedded.ledger.pool import describe
from tidegate.engine.records import ReferenceRecord
from tidegate.engine.wording import listed, sentence

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_MAX_SUBJECTS = 10


class Explainer:
    """Each method yields sentences."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def about(self, an_id: int) -> Iterator[str]:
        """Yield nothing if the head knows nothing of that id."""
        ledger, text = self._ledger, self._ledger.hex(an_id)
        obj = ledger.objects.all.get(an_id)
        task = ledger.tasks.unfinished.get(an_id) or (obj.producer if obj and obj.pending else None)
        if an_id in ledger.nodes.all:
            yield from self._node(ledger.nodes.all[an_id])
        elif task is not None:
            yield from self._work(task)
        elif an_id in ledger.actors.living:
            yield from self._work(ledger.actors.living[an_id])
        elif an_id in ledger.groups.live:
            yield from self._group(ledger.groups.live[an_id])
        elif dead := [row for row in ledger.actors.recently_dead if row.actor_id == text]:
            yield f"Actor {dead[0].class_name} ({text}) is dead. {dead[0].death_cause}"
        elif obj is not None:
            yield from self._object(obj)
        elif any(
            c.scope and an_id in c.scope.removed_groups for c in ledger.clients.drivers.values()
        ):
            yield f"Placement group {text} was removed."
        elif past := [row for row in ledger.reports.history if row[0] == an_id]:
            yield f"Task {past[-1][1]} ({text}) has {'failed' if past[-1][-1] else 'finished'}."

    def overview(self) -> Iterator[str]:
        """Explain the first of each kind of work that waits, and each deadlock."""
        ledger, scheduler = self._ledger, self._ledger.scheduler
        stuck = (worker for worker in ledger.workers.all.values() if worker.stuck)
        cycles = (describe_cycle(ledger, worker) for worker in itertools.islice(stuck, 100))
        yield from itertools.islice(filter(None, cycles), 1)
        shapes = [s for d in {scheduler.general: None, **scheduler.busy_domains} for s in d.waiting]
        for shape in shapes[:_MAX_SUBJECTS]:
            more = f" {len(shape.queue) - 1:,} more like it wait." if len(shape.queue) > 1 else ""
            yield " ".join(self._work(next(iter(shape.queue.values())))) + more
        queues = list(ledger.groups.pending.values())
        for queue in queues[:_MAX_SUBJECTS]:
            more = f" {len(queue) - 1:,} more like it wait." if len(queue) > 1 else ""
            yield " ".join(self._group(next(iter(queue.values())))) + more
        if left_out := len(shapes[_MAX_SUBJECTS:]) + len(queues[_MAX_SUBJECTS:]):
            yield f"{left_out:,} other kinds of work wait too."
        oldest = itertools.islice(ledger.tasks.unfinished.values(), 1000)
        for task in itertools.islice((task for task in oldest if task.missing), 1):
            yield " ".join(self._work(task))

    # Tasks and actors

    def _work(self, work: Task | Actor) -> Iterator[str]:
        ledger = self._ledger
        for depth in itertools.count():
            name, worker = sentence(name_of(ledger, work)), work.worker
            if worker is not None:
                yield from self._on_worker(name, work, worker)
            elif work.lease is not None:
                yield f"{name} has its resources, and waits for a worker to start."
            elif not work.missing and work.shape is not None:
                yield from self._queued(name, work, work.shape)
            missing = [(n, obj) for n, obj in enumerate(work.deps, 1) if obj.value is None]
            if not (work.missing and missing):
                return
            position, obj = missing[0]
            others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            if depth < 2:
                which = f"reference {position} of {len(work.deps)} among its arguments"
                yield f"{name} waits for {which}, object {ledger.hex(obj.id)}{others}."
            elif depth == 2:
                yield "That chain of arguments goes on, and ends at this:"
            if obj.producer is None:
                yield from self._object(obj)
                return
            work = obj.producer

    def _on_worker(self, name: str, work: Task | Actor, worker: Worker) -> Iterator[str]:
        ledger = self._ledger
        where = f"pid {worker.pid} on node {ledger.hex(worker.node.number)}"
        if isinstance(work, Actor):
            doing = "is alive" if work.state is ActorState.ALIVE else "runs its constructor"
            yield f"{name} {doing} in {where}."
            holders = (
                "its lifetime is 'detached'" if work.spec.detached else self._holders(work.handle)
            )
            yield f"What keeps it: {holders}."
        elif work is (running := next(iter(worker.tasks.values()))):
            yield f"{name} has been running for {ledger.now - worker.progress_at:.1f} s in {where}."
        else:
            yield f"{name} is next in line in {where}, after {name_of(ledger, running)}."
            return
        if worker.stuck is not None:
            actor = ledger.actors.living.get(worker.stuck.actor)
            what = f"a call to {name_of(ledger, actor)}" if actor else ledger.hex(worker.stuck.id)
            yield describe_cycle(ledger, worker) or f"It is held up in a get() of {what}."

    def _queued(self, name: str, work: Task | Actor, shape: Shape) -> Iterator[str]:
        ledger, group = self._ledger, shape.group
        ahead = next((n for n, other in enumerate(shape.queue) if other == work.id), 0)
        needs = "a node with CPUs" if shape.wants_cpu_node else describe(shape.demand)
        labels = f" and labels {dict(shape.placement.labels)}" if shape.placement.labels else ""
        inside = f" in placement group {ledger.hex(group.id)}" if group else ""
        behind = f", behind {ahead:,} like it" if ahead else ""
        yield f"{name} waits for {needs}{labels}{inside}{behind}."
        if group is not None and group.state is not GroupState.CREATED:
            yield from self._group(group)
            return
        pools = [
            p for p in ledger.scheduler.candidates(shape) if p.resources.could_fit(shape.demand)
        ]
        if not pools:
            yield self._no_such_node()
        elif roomy := [pool for pool in pools if pool.resources.fits(shape.demand)]:
            if any(pool.node.short_of_memory or pool.node.crowd_limits for pool in roomy):
                yield "That is free, but memory is short, so running tasks must end first."
            elif shape.domain.reserved_for not in (None, shape):
                yield "That is free, but set aside for larger work that has waited longer."
            else:
                yield "That is free, and workers are being started for those before it."
            return
        else:
            yield self._held(pools, {resource for resource, _ in shape.demand})
        if group is None:
            yield self._outlook(shape)

    def _no_such_node(self) -> str:
        shapes = Counter(describe(node.config.total) for node in self._ledger.nodes.schedulable)
        have = (f"{count} x {shape}" for shape, count in shapes.items())
        return f"The nodes cannot give that: they are {listed(have)}."

    def _held(self, pools: Iterable[Pool], wanted: set[str]) -> str:
        holders: Counter[str] = Counter()
        for pool in pools:
            for lease in pool.leases:
                if wanted.intersection(dict(lease.held)):
                    holders[self._lessee(lease)] += 1
            for bundle in pool.node.bundles if pool.group is None else ():
                if bundle.group is not None and wanted.intersection(bundle.resources.total):
                    holders[f"placement group {self._ledger.hex(bundle.group.id)}"] = 1
        return f"That is held by {listed(holders)}." if holders else "That is being given back."

    def _lessee(self, lease: Lease) -> str:
        worker = lease.worker
        work = lease.work or (worker and (worker.actor or next(iter(worker.tasks.values()), None)))
        return name_of(self._ledger, work) if work else "a worker that is leaving"

    def _outlook(self, stuck: Shape | Group) -> str:
        ledger = self._ledger
        starting = [n for n in ledger.nodes.living.values() if n.state is NodeState.STARTING]
        if starting:
            return f"A node is coming: {listed(ledger.hex(node.number) for node in starting)}."
        if ledger.config.scaling is None:
            return "No node is coming: this cluster has no autoscaler."
        if ledger.autoscaler.could_serve(stuck):
            return "The autoscaler is about to start a node for it."
        return "No node is coming: no node type would fit it, or each is at its max_workers."

    # Groups, nodes and objects

    def _group(self, group: Group) -> Iterator[str]:
        ledger, spec = self._ledger, group.spec
        name = f"Placement group {ledger.hex(group.id)}"
        if group.state is GroupState.CREATED:
            nodes = dict.fromkeys(ledger.hex(pool.node.number) for pool in group.pools if pool)
            yield f"{name} is placed, on node {listed(nodes)}. It stays until it is removed."
            return
        lost = "has lost a node, and " if group.state is GroupState.RESCHEDULING else ""
        yield f"{name} {lost}waits for {listed(map(describe, spec.bundles))}, as {spec.strategy}."
        if ledger.groups.is_feasible(group):
            wanted = {resource for bundle in spec.bundles for resource, _ in bundle}
            yield self._held((node.pool for node in ledger.nodes.schedulable), wanted)
        else:
            yield self._no_such_node()
        yield self._outlook(group)

    def _node(self, node: Node) -> Iterator[str]:
        ledger = self._ledger
        name = f"Node {ledger.hex(node.number)}"
        if node.state is not NodeState.ALIVE:
            state = {"STARTING": "starting", "DRAINING": "draining", "DEAD": "gone"}[
                node.state.name
            ]
            yield f"{name} is {state}: {node.reason or 'it was added by hand'}."
        elif node is ledger.nodes.head:
            yield f"{name} holds the head, and stays as long as the cluster does."
        elif node.node_type is None:
            yield f"{name} was added by hand, and stays until it is drained or removed."
        else:
            yield f"{name} has not been removed: {node.reason}."
        if node.state is NodeState.DEAD:
            return
        if node.leases:
            yield f"It runs {listed(map(self._lessee, node.leases))}."
        if groups := dict.fromkeys(ledger.hex(b.group.id) for b in node.bundles if b.group):
            yield f"It holds bundles of placement group {listed(groups)}."
        if node.originals:
            objects = (
                f"{ledger.hex(o.id)} from {o.made_at or '?'}" for o in node.originals.values()
            )
            yield f"It holds the lasting copy of object {listed(objects)}."

    def _object(self, obj: Obj) -> Iterator[str]:
        ledger, value = self._ledger, obj.value
        name = f"Object {ledger.hex(obj.id)}"
        actor = ledger.actors.living.get(obj.call_to)
        if isinstance(obj.role, Group):
            yield from self._group(obj.role)
        elif isinstance(value, wire.Stored):
            yield f"{name} takes {format_size(value.size_bytes)} on node {ledger.hex(value.node)}."
        elif isinstance(value, bytes):
            yield f"{name} is ready, and takes {format_size(len(value))}."
        elif value is not None:
            yield f"{name} holds an error: {value.text.strip().rpartition(chr(10))[2]}"
        elif not obj.pending:
            yield f"{name} has no value: {obj.loss}."
        elif actor is None:
            yield f"{name} is the result of an actor's call, which has not been answered."
        else:
            yield f"{name} is the result of a call that {name_of(ledger, actor)} has not answered."
            if not actor.missing:  # Its arguments might lead back here.
                yield from self._work(actor)
        if obj.made_at:
            yield f"It was made at {obj.made_at}."
        if value is not None:
            yield f"What keeps it: {self._holders(obj)}."

    def _holders(self, obj: Obj) -> str:
        ledger = self._ledger
        clients = (c for c in ledger.clients.connected.values() if obj.id in c.holds)
        all_work: Iterable[Task | Actor]
        all_work = itertools.chain(ledger.tasks.unfinished.values(), ledger.actors.living.values())
        users = (w for w in all_work if obj in w.deps or obj in w.nested)
        outers = (outer for outer in ledger.objects.all.values() if obj in outer.contained)
        holders = itertools.chain(
            (f"a reference in {self._client(client)}" for client in clients),
            (f"an argument of {name_of(ledger, work)}" for work in users),
            (
                "a function's closure"
                if outer.is_code
                else f"its place in object {ledger.hex(outer.id)}"
                for outer in outers
            ),
        )
        return listed(holders) or "only the wish to make other objects again from it"

    def _client(self, client: Client) -> str:
        if isinstance(client, Worker):
            who = name_of(self._ledger, client.actor) if client.actor else "a worker"
        else:
            who = f"the driver {client.scope.config.name if client.scope else ''}".rstrip()
        return f"{who} (pid {client.pid})"


def describe_private(row: ReferenceRecord) -> str:
    """Explain an object that the head has not been told of."""
    state = "is the result of an actor's call, which has not been answered"
    if row.size_bytes is not None:
        state = f"is ready, and takes {format_size(row.size_bytes)}"
    made = f" It was made at {row.made_at}." if row.made_at else ""
    holder = f"a reference in the {row.holder} (pid {row.pid})"
    return f"Object {row.object_id} {state}.{made} What keeps it: {holder}."
