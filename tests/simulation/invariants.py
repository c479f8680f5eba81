"""The ledger's invariants, worked out afresh from its records."""

from collections import Counter, defaultdict

from tidegate.embedded import wire
from tidegate.embedded.ledger.states import (
    ActorState,
    GroupState,
    NodeState,
    TaskState,
    WorkerState,
)


def validate(ledger):
    """Raise AssertionError if the settled state contradicts itself."""
    parts = ledger.parts
    for node in parts.nodes.all.values():
        _check_node(node)
    _check_groups(parts)
    _check_references(parts)
    _check_sizes(parts)
    _check_copies(parts)
    _check_work(parts)
    _check_queues(parts)


def _check_node(node):
    if node.state is NodeState.DEAD:
        left = node.leases or node.bundles or node.workers or node.originals or node.worker_pools
        assert not left, f"dead node {node.number} still has {left}"
    pools = [node.pool, *node.bundles]
    for pool in pools:
        _check_pool(pool, list(node.bundles) if pool is node.pool else [])
    assert set(node.leases) == {lease for pool in pools for lease in pool.leases}
    tasks = [lease for lease in node.leases if not lease.sched_class.for_actor]
    assert node.blocked_tasks == sum(lease.blocked for lease in tasks)
    assert node.active_tasks == len(tasks) - node.blocked_tasks
    assert node.starting == sum(w.state is WorkerState.STARTING for w in node.workers.values())
    for lease in node.leases:
        if lease.worker is None:
            assert lease.waits_in is not None and lease in lease.waits_in.unassigned, (
                "a lease is adrift"
            )
        else:
            worker = lease.worker
            assert worker.lease is lease and worker.number in node.workers
            in_use = worker.tasks or worker.actor or worker.state is WorkerState.LEAVING
            assert in_use, f"worker {worker.number} holds a lease for nothing"
            line = worker.tasks.values()
            assert not line or lease.demand == max(task.demand for task in line)
            assert all(task.worker_kind == lease.worker_kind for task in line)
    for pool in node.worker_pools.values():
        assert pool.size == sum(worker.worker_pool is pool for worker in node.workers.values())
        assert not (pool.idle and pool.unassigned), "a lease waits beside an idle worker"


def _check_pool(pool, bundles):
    taken = defaultdict(int)  # By resource, and by GPU.
    claims = []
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


def _check_groups(parts):
    placed = set()
    for group in parts.groups.live.values():
        pools = [pool for pool in group.pools if pool is not None]
        placed.update(pools)
        assert (group.state is GroupState.CREATED) == (len(pools) == len(group.pools))
        assert (group.state is GroupState.CREATED) == (group.queue_key is None)
        assert group.state is not GroupState.PENDING or not pools, "a group is half reserved"
        nodes = {pool.node for pool in pools}
        assert group.spec.strategy != "STRICT_SPREAD" or len(nodes) == len(pools)
        assert group.spec.strategy != "STRICT_PACK" or len(nodes) <= 1
    assert placed == {pool for node in parts.nodes.living.values() for pool in node.bundles}


def _check_references(parts):
    everything = parts.objects.all
    held = []
    remembered = []
    for client in parts.clients.connected.values():
        held += [everything[key] for key, count in client.holds.items() for _ in range(count)]
    for task in parts.tasks.unfinished.values():
        held += (task.definition.obj, *task.deps, *task.nested)
        held += [task.definition.code] * task.rerun
    for task in parts.lineage.kept.values():
        remembered += (task.definition.obj, task.definition.code, *task.deps, *task.nested)
    for actor in parts.actors.living.values():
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
        assert obj.refs or not obj.known_by, "a worker keeps code that only lineage needs"


def _check_sizes(parts):
    objects, lineage, inline = parts.objects.all.values(), parts.lineage, parts.inline
    tasks_bytes = sum(task.lineage_bytes for task in lineage.kept.values())
    assert lineage.size_bytes == tasks_bytes + sum(lineage.code_bytes.values())
    code = [obj.value for obj in objects if not obj.refs and obj.is_code]
    args = [task.args for task in lineage.kept.values()]
    assert _bytes_in(code + args) <= lineage.size_bytes <= lineage.budget_bytes

    work = [*parts.tasks.unfinished.values(), *parts.actors.living.values()]
    held = [obj.value for obj in objects if not obj.is_code] + [each.args for each in work]
    assert inline.size_bytes == _bytes_in(held, over=wire.TIGHT_INLINE_BYTES)
    assert inline.is_tight or inline.size_bytes <= inline.budget_bytes
    assert not inline.is_tight or inline.size_bytes > inline.budget_bytes / 2


def _bytes_in(values, over=0):
    return sum(len(value) for value in values if isinstance(value, bytes) and len(value) > over)


def _check_copies(parts):
    stored = {}
    for obj in parts.objects.all.values():
        if isinstance(obj.value, wire.Stored):
            blob = obj.value.blob
            stored[blob] = obj
            assert parts.nodes.living[obj.value.node].originals[blob] is obj
            assert all(node.spares[blob] is obj for node in (obj.spares or {}).values())
    assert stored == parts.copies.by_blob
    assert len(stored) == sum(len(node.originals) for node in parts.nodes.living.values())


def _check_work(parts):
    for task in parts.tasks.unfinished.values():
        if task.state is TaskState.WAITING:
            awaited = sum((obj.dependents or {}).get(task, 0) for obj in set(task.deps))
            assert task.missing == awaited > 0, f"task {task.id:x} waits for nothing"
        elif task.state is TaskState.QUEUED:
            assert task.sched_class is not None and (
                task.lease or task.id in task.sched_class.queue
            )
        elif task.state is TaskState.BACKING_OFF:
            assert task.worker is None and task.lease is None
        else:
            assert task.worker is not None
            assert task in (*task.worker.tasks.values(), *dict(task.worker.suspended).values())
            assert task.worker.number in parts.workers.all
    for actor in parts.actors.living.values():
        if actor.state is ActorState.QUEUED:
            assert actor.sched_class is not None and (
                actor.lease or actor.id in actor.sched_class.queue
            )
        elif actor.state is ActorState.BACKING_OFF:
            assert actor.worker is None and actor.lease is None
        elif actor.state is not ActorState.WAITING:
            assert actor.worker is not None and actor.worker.actor is actor


def _check_queues(parts):
    for domain in parts.groups.domains():
        for waiting in (*domain.waiting, *domain.waiting_groups.values()):
            queue = list(waiting.queue.values())
            assert queue, "an empty queue is listed"
            if waiting.sizes is None:
                assert len({(work.demand, work.worker_kind) for work in queue}) == 1
            elif getattr(waiting, "is_ranked", False):
                assert set(waiting.sizes.fitting(lambda _: True)) == set(queue)
            else:
                assert list(waiting.sizes.fitting(lambda _: True)) == queue
        if domain.reservation is not None:
            holder = domain.reservation.holder
            queues = (*domain.waiting, *domain.waiting_groups.values())
            assert any(each.queue.get(holder.id) is holder for each in queues)
