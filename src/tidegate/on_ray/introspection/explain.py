"""`explain`, as far as Ray's tables tell. They do not say what a task's arguments are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tidegate._sizes import format_size
from tidegate.debugging.wording import amounts, group_title, listed, sentence, unknown_id
from tidegate.engine.records import (
    ActorRecord,
    Explanation,
    GroupRecord,
    NodeRecord,
    Running,
    Snapshot,
    TaskRecord,
)
from tidegate.engine.selection import BRIEF
from tidegate.on_ray.introspection.snapshot import take_snapshot

_TASK_ID_DIGITS = 48
_MAX_SUBJECTS = 10
_Work = TaskRecord | ActorRecord
_KEPT_BY = {
    "LOCAL_REFERENCE": "a reference in",
    "ACTOR_HANDLE": "a handle in",
    "USED_BY_PENDING_TASK": "an argument of a task from",
    "CAPTURED_IN_OBJECT": "its place in an object of",
}


def explain(subject: str | None) -> Explanation:
    running: list[Running] = []
    taken = take_snapshot(["nodes", "tasks", "actors", "groups", "history"], None, BRIEF)
    if subject is None:
        waiting: list[_Work] = [task for task in taken.tasks if task.state != "RUNNING"]
        waiting += [actor for actor in taken.actors if actor.state not in ("ALIVE", "DEAD")]
        kinds = {(_name(work).partition("(")[0], work.state): work for work in reversed(waiting)}
        groups = [group for group in taken.groups if group.state not in ("CREATED", "REMOVED")]
        stories = [_work(taken, work, running) for work in list(kinds.values())[:_MAX_SUBJECTS]]
        stories += [_group(taken, group) for group in groups[:_MAX_SUBJECTS]]
        return Explanation([" ".join(story) for story in stories], running)
    found = [
        *(_node(taken, node) for node in taken.nodes if node.node_id == subject),
        *(_work(taken, actor, running) for actor in taken.actors if actor.actor_id == subject),
        *(_group(taken, group) for group in taken.groups if group.group_id == subject),
        *(
            _work(taken, task, running)
            for task in taken.tasks
            if task.task_id == subject[:_TASK_ID_DIGITS]
        ),
        *(_work(taken, task, running) for task in taken.history if task.task_id == subject),
    ]
    sentences = list(found[0] if found else _object(subject))
    if not sentences:
        raise unknown_id(subject)
    return Explanation(sentences, running)


def _name(work: _Work) -> str:
    if isinstance(work, TaskRecord):
        return f"task {work.name} ({work.task_id})"
    return f"actor {work.class_name} ({work.actor_id})"


def _running(taken: Snapshot) -> list[_Work]:
    everything: list[_Work] = [*taken.tasks, *taken.actors]
    return [work for work in everything if work.state in ("RUNNING", "ALIVE")]


def _work(taken: Snapshot, work: _Work, running: list[Running]) -> Iterator[str]:
    """Add to `running` what is placed in a process."""
    name = sentence(_name(work))
    if isinstance(work, ActorRecord) and work.restarts:
        times = "once" if work.restarts == 1 else f"{work.restarts:,} times"
        yield f"{name} has been restarted {times}."
    if work.state in ("RUNNING", "ALIVE"):
        running.append(Running(work.pid, work.actor_id if isinstance(work, ActorRecord) else None))
        yield f"{name} is {work.state.lower()} in pid {work.pid} on node {work.node_id}."
        if isinstance(work, TaskRecord):
            for actor in (actor for actor in taken.actors if actor.actor_id == work.actor_id):
                yield from _work(taken, actor, running)
    elif isinstance(work, ActorRecord) and work.state == "DEAD":
        yield f"{name} is dead. {work.death_cause}"
    elif work.state in ("FINISHED", "FAILED"):
        yield f"{name} has {work.state.lower()}."
    elif work.state == "WAITING_FOR_ARGUMENTS":
        yield f"{name} waits for a reference among its arguments. Ray does not say which."
    elif isinstance(work, TaskRecord) and work.actor_id:
        yield f"{name} is a call that actor {work.actor_id} has not answered."
        for actor in (actor for actor in taken.actors if actor.actor_id == work.actor_id):
            yield from _work(taken, actor, running)
    else:
        yield f"{name} waits for {amounts(work.resources)}."
        yield from _lack(taken, [work.resources])


def _lack(taken: Snapshot, bundles: list[dict[str, float]]) -> Iterator[str]:
    nodes = [node for node in taken.nodes if node.state == "ALIVE"]
    wanted = {resource for bundle in bundles for resource in bundle}

    def fit(room: str) -> bool:
        rooms = [getattr(node, room) for node in nodes]
        return all(any(all(r.get(k, 0) >= v for k, v in b.items()) for r in rooms) for b in bundles)

    holders = [_name(work) for work in _running(taken) if wanted & work.resources.keys()]
    holders += [
        group_title(group.group_id, group.name)
        for group in taken.groups
        if group.state == "CREATED" and any(wanted & bundle.keys() for bundle in group.bundles)
    ]
    if not fit("total"):
        shapes = Counter(amounts({k: v for k, v in n.total.items() if ":" not in k}) for n in nodes)
        have = (f"{count} x {shape}" for shape, count in shapes.items())
        yield f"The nodes cannot give that: they are {listed(have)}."
    elif holders and (len(bundles) > 1 or not fit("available")):
        yield f"That is held by {listed(holders)}."
    else:
        yield "That much is free, so it waits for a worker to start, or for where it must run."
    yield "`ray status` says whether Ray's autoscaler is starting a node."


def _group(taken: Snapshot, group: GroupRecord) -> Iterator[str]:
    name = sentence(group_title(group.group_id, group.name))
    if group.state == "REMOVED":
        yield f"{name} was removed."
    elif group.state == "CREATED":
        yield f"{name} is placed, on node {listed(dict.fromkeys(map(str, group.bundle_nodes)))}."
    else:
        yield f"{name} waits for {listed(map(amounts, group.bundles))}, as {group.strategy}."
        yield from _lack(taken, group.bundles)


def _node(taken: Snapshot, node: NodeRecord) -> Iterator[str]:
    name = f"Node {node.node_id}"
    if node.state == "DEAD":
        yield f"{name} is gone: {node.reason}."
        return
    yield (
        f"{name} holds the head."
        if node.is_head
        else f"{name} stays until Ray's autoscaler removes it."
    )
    if work := [_name(work) for work in _running(taken) if work.node_id == node.node_id]:
        yield f"It runs {listed(work)}."
    placed = (group for group in taken.groups if group.state == "CREATED")
    if groups := [
        group_title(g.group_id, g.name) for g in placed if node.node_id in g.bundle_nodes
    ]:
        yield f"It holds bundles of {listed(groups)}."


def _object(object_id: str) -> Iterator[str]:
    rows = [row for row in take_snapshot(["objects"], None).objects if row.object_id == object_id]
    if not rows:
        return
    size = max(row.size_bytes or 0 for row in rows)
    yield f"Object {object_id} {f'takes {format_size(size)}' if size else 'is not ready yet'}."
    if site := max(row.made_at for row in rows):
        yield f"It was made at {site}."
    else:
        yield "Ray notes the line that made it only under RAY_record_ref_creation_sites=1."
    holders = (f"{_KEPT_BY[row.kind]} the {row.holder} with pid {row.pid}" for row in rows)
    yield f"What keeps it: {listed(holders)}."
