"""Where each running task and each actor is in the user's code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from tidegate.debugging import probing
from tidegate.debugging.stacks import Stack
from tidegate.debugging.wording import listed
from tidegate.engine.protocol import Engine
from tidegate.engine.records import NodeRecord, Snapshot
from tidegate.engine.selection import BRIEF


class Process(msgspec.Struct):
    kind: Literal["task", "actor", "worker"]
    """A "worker" runs the user's code, but no task that the engine lists."""
    name: str
    id: str
    pid: int
    host: str
    stacks: list[Stack] = []
    holds_gil: bool = False
    problem: str | None = None
    actor_name: str | None = None


def _processes(taken: Snapshot) -> list[Process]:
    hosts = {node.node_id: node.host for node in taken.nodes}
    names = {actor.actor_id: actor.name for actor in taken.actors}
    found: dict[tuple[str | None, int], Process] = {}
    known: list[tuple[Literal["task", "actor", "worker"], str, str, str | None, int | None]] = [
        *(("worker", "", each.worker_id, each.node_id, each.pid) for each in taken.workers),
        *(
            ("task", t.name, t.task_id, t.node_id, t.pid)
            for t in taken.tasks
            if t.state == "RUNNING"
        ),
        *(
            ("actor", actor.class_name, actor.actor_id, actor.node_id, actor.pid)
            for actor in taken.actors
            if actor.state != "DEAD"
        ),
    ]
    for kind, name, an_id, node_id, pid in known:  # A later one knows better.
        if pid and node_id in hosts:
            found[node_id, pid] = Process(
                kind, name, an_id, pid, hosts[node_id], actor_name=names.get(an_id)
            )
    return sorted(found.values(), key=lambda each: (each.kind != "task", each.name, each.pid))


def _ask_far(
    processes: list[Process], nodes: Sequence[NodeRecord]
) -> dict[str, dict[int, probing.Report]]:
    """Return the reports by host. Only Ray has other hosts."""
    from tidegate.on_ray.introspection.far_calls import call_on_nodes

    one_of = {node.host: node.node_id for node in nodes if node.state == "ALIVE"}
    hosts = {one_of[each.host]: each.host for each in processes if each.host in one_of}
    pids = {node: [p.pid for p in processes if p.host == host] for node, host in hosts.items()}
    return {hosts[node]: found for node, found in call_on_nodes(probing.ask, pids).items()}


def _fill_in(
    watcher: Engine, processes: list[Process], far_nodes: Sequence[NodeRecord] = ()
) -> None:
    host = watcher.context().host
    reports = {host: probing.ask([each.pid for each in processes if each.host == host])}
    if far_nodes and (far := [each for each in processes if each.host != host]):
        reports |= _ask_far(far, far_nodes)
    for each in processes:
        if each.host not in reports:
            each.problem = f"It is on {each.host}. Run `tidegate stack` there."
        elif (report := reports[each.host].get(each.pid)) is None:
            each.problem = (
                "It does not answer. It may be starting, stopped, gone or another user's."
            )
        else:
            each.stacks, each.holds_gil = report.stacks, report.holds_gil


def take(watcher: Engine, subjects: Sequence[str] = ()) -> list[Process]:
    """Each of `subjects` is a name, an id or a pid. With none, take all."""
    taken = watcher.snapshot(["nodes", "workers", "tasks", "actors"], None, BRIEF)
    processes = _processes(taken)
    if subjects:
        processes = [
            each
            for each in processes
            if {each.name, each.actor_name, each.id, str(each.pid)} & {*subjects}
        ]
    _fill_in(watcher, processes, taken.nodes)
    return [each for each in processes if each.kind != "worker" or each.stacks]


def lines(process: Process) -> Iterator[str]:
    name = f"{process.name} ({process.id})" if process.name else f"({process.id})"
    name = name.replace(" (", f" {process.actor_name!r} (", 1) if process.actor_name else name
    title = f"{process.kind.capitalize()} {name}, pid {process.pid}"
    if process.problem:
        yield f"{title}: {process.problem}"
    elif not process.stacks:
        yield f"{title}, is {'idle' if process.kind == 'actor' else 'in no Python code of yours'}."
    else:
        yield f"{title}{', in C code that holds the GIL' if process.holds_gil else ''}:"
    for number, stack in enumerate(process.stacks):
        if stack.count > 1:
            yield f"  {stack.count:,} threads or coroutines:"
        elif number:
            yield "  Another thread or coroutine:"
        for frame in stack.frames:
            yield f'    File "{frame.file}", line {frame.line}, in {frame.function}'
            if frame.source:
                yield f"      {frame.source}"


def what_actors_run(watcher: Engine, actor_ids: set[str]) -> Iterator[str]:
    """Yield a sentence for each of them that lives."""
    actors = _processes(watcher.snapshot(["nodes", "actors"], None, BRIEF))
    actors = [each for each in actors if each.id in actor_ids]
    _fill_in(watcher, actors)
    for actor in (each for each in actors if not each.problem):
        calls = [_call(actor.name, stack) for stack in actor.stacks]
        yield f"Actor {actor.name} {f'is in {listed(calls)}' if calls else 'is idle'}."


def _call(class_name: str, stack: Stack) -> str:
    """A decorator's wrapper may come before the method."""
    own = (frame for frame in stack.frames if frame.function.split(".")[-2:-1] == [class_name])
    frame = next(own, stack.frames[0])
    times = f" ({stack.count:,} calls)" if stack.count > 1 else ""
    return f"{frame.function.rpartition('.')[2]}() at {frame.file}:{frame.line}{times}"
