"""The ledger's invariants, worked out afresh from its records. The simulator runs this."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import (
    ActorState,
    GroupState,
    Node,
    NodeState,
    Obj,
    Pool,
    TaskState,
    WorkerState,
)

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger


def validate(ledger: Ledger) -> None:
    """Raise AssertionError if the settled state contradicts itself."""
    for node in ledger.nodes.all.values():
        _check_node(node)
    _check_groups(ledger)
    _check_references(ledger)
    _check_copies(ledger)
    _check_work(ledger)


def _check_node(node: Node) -> None:
    if node.state is NodeState.DEAD:
        left = node.leases or node.bundles or node.workers or node.originals or node.crews
        assert not left, f"dead node {node.number} still has {left}"
    pools = [node.pool, *node.bundles]
    for pool in pools:
        _check_pool(pool, list(node.bundles) if pool is node.pool else [])
    assert set(node.leases) == {lease for pool in pools for lease in pool.leases}
    tasks = [lease for lease in node.leases if not lease.shape.for_actor]
    assert node.blocked_tasks == sum(lease.blocked for lease in tasks)
    assert node.active_tasks == len(tasks) - node.blocked_tasks
    assert node.starting == sum(w.state is WorkerState.STARTING for w in node.workers.values())
    for lease in node.leases:
        if lease.worker is None:
            assert lease.crew is not None and lease in lease.crew.unstaffed, "a lease is adrift"
        else:
            worker = lease.worker
            assert worker.lease is lease and worker.number in node.workers
            in_use = worker.tasks or worker.actor or worker.state is WorkerState.LEAVING
            assert in_use, f"worker {worker.number} holds a lease for nothing"
    for crew in node.crews.values():
        assert crew.size == sum(worker.crew is crew for worker in node.workers.values())
        assert not (crew.idle and crew.unstaffed), "a lease waits beside an idle worker"


def _check_pool(pool: Pool, bundles: list[Pool]) -> None:
    taken: defaultdict[str | int, int] = defaultdict(int)  # By resource, and by GPU.
    claims: list[tuple[str | int, int]] = []
    for lease in pool.leases:
        claims += lease.held
        claims += lease.gpus
    for bundle in bundles:
        claims += bundle.resources.total.items()
        claims += bundle.resources.total_gpus.items()
    for key, amount in claims:
        taken[key] += amount
    resources = pool.resources
    for name, total in resources.total.items():
        assert 0 <= resources.free[name] == total - taken[name], f"{name} is unaccounted for"
    for index, total in resources.total_gpus.items():
        assert 0 <= resources.free_gpus[index] == total - taken[index], "a GPU is unaccounted for"


def _check_groups(ledger: Ledger) -> None:
    placed = set()
    for group in ledger.groups.live.values():
        pools = [pool for pool in group.pools if pool is not None]
        placed.update(pools)
        assert (group.state is GroupState.CREATED) == (len(pools) == len(group.pools))
        assert (group.state is GroupState.CREATED) == (group.queue_key is None)
        assert group.state is not GroupState.PENDING or not pools, "a group is half reserved"
        nodes = {pool.node for pool in pools}
        assert group.spec.strategy != "STRICT_SPREAD" or len(nodes) == len(pools)
        assert group.spec.strategy != "STRICT_PACK" or len(nodes) <= 1
    assert placed == {pool for node in ledger.nodes.living.values() for pool in node.bundles}


def _check_references(ledger: Ledger) -> None:
    everything = ledger.objects.all
    held: list[Obj] = []
    remembered: list[Obj] = []
    for client in ledger.clients.connected.values():
        held += [everything[key] for key, count in client.holds.items() for _ in range(count)]
    for task in ledger.tasks.unfinished.values():
        held += (task.template.obj, *task.deps, *task.nested)
    for task in ledger.lineage.kept.values():
        held.append(task.template.obj)
        remembered += (*task.deps, *task.nested)
    for actor in ledger.actors.living.values():
        if actor.holds_arguments:
            held += (actor.code, *actor.deps, *actor.nested)
        held += [actor.handle] * actor.spec.detached
    for obj in everything.values():
        held += obj.contained
    refs, lineage = Counter(held), Counter(remembered)
    assert {*refs, *lineage} <= set(everything.values()), "a freed object is in use"
    for obj in everything.values():
        assert obj.refs == refs[obj], f"{obj.id:x} counts {obj.refs} references of {refs[obj]}"
        assert obj.lineage_refs == lineage.get(obj, 0)
        assert obj.refs or obj.lineage_refs, f"{obj.id:x} has leaked"
        if obj.value is None and (obj.dependents or obj.readers) and obj.refs:
            assert obj.pending, f"{obj.id:x} is awaited, but nothing will make it"
    kept = ledger.lineage
    assert kept.size_bytes == sum(task.lineage_bytes for task in kept.kept.values())
    assert kept.size_bytes <= kept.budget_bytes


def _check_copies(ledger: Ledger) -> None:
    stored = {}
    for obj in ledger.objects.all.values():
        if isinstance(obj.value, wire.Stored):
            blob = obj.value.blob
            stored[blob] = obj
            assert ledger.nodes.living[obj.value.node].originals[blob] is obj
            assert all(node.spares[blob] is obj for node in (obj.spares or {}).values())
    assert stored == ledger.copies.by_blob
    assert len(stored) == sum(len(node.originals) for node in ledger.nodes.living.values())


def _check_work(ledger: Ledger) -> None:
    for task in ledger.tasks.unfinished.values():
        if task.state is TaskState.WAITING:
            awaited = sum((obj.dependents or {}).get(task, 0) for obj in set(task.deps))
            assert task.missing == awaited > 0, f"task {task.id:x} waits for nothing"
        elif task.state is TaskState.QUEUED:
            assert task.shape is not None and (task.lease or task.id in task.shape.queue)
        else:
            assert task.worker is not None and task in task.worker.tasks.values()
            assert task.worker.number in ledger.workers.all
    for actor in ledger.actors.living.values():
        if actor.state is ActorState.QUEUED:
            assert actor.shape is not None and (actor.lease or actor.id in actor.shape.queue)
        elif actor.state is not ActorState.WAITING:
            assert actor.worker is not None and actor.worker.actor is actor
