"""A snapshot as text for a terminal. Whatever users wrote stays text: it cannot move the cursor."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tidegate._sizes import format_size
from tidegate.api.context import summed
from tidegate.api.summary import aligned
from tidegate.engine.wording import amount, amounts

if TYPE_CHECKING:
    from tidegate.engine.records import LogRecord, NodeRecord, Snapshot

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_ROWS_IN_STATUS = 10

_Columns = dict[str, Callable[[Any], object]]


def plain(text: str, keep: str = "") -> str:
    """Spell out control characters, other than those in `keep`."""
    return _CONTROLS.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )


def _size(size_bytes: int | None) -> str:
    return "" if size_bytes is None else format_size(size_bytes)


def _clock(at: float | None) -> str:
    return "" if at is None else time.strftime("%H:%M:%S", time.localtime(at))


def in_use(nodes: Iterable[NodeRecord]) -> str:
    alive = [node for node in nodes if node.state == "ALIVE"]
    total, free = summed(node.total for node in alive), summed(node.available for node in alive)
    shown = (name for name in total if not name.startswith(("node:", "object_store_memory")))
    return ", ".join(
        f"{name} {amount(name, round(total[name] - free.get(name, 0), 4))}/"
        + amount(name, total[name])
        for name in sorted(shown)
    )


def _bundles(bundles: list[dict[str, float]]) -> str:
    counted = Counter(map(amounts, bundles))
    return ", ".join(shape if n == 1 else f"{n} x {shape}" for shape, n in counted.most_common(4))


def _memory(actor: Any) -> str:
    limit = f" of {format_size(actor.max_memory_bytes)}" if actor.max_memory_bytes else ""
    return f"{_size(actor.memory_bytes) or '?'}{limit}" if actor.state == "ALIVE" else ""


COLUMNS: dict[str, _Columns] = {
    "nodes": {
        "NODE": lambda node: node.node_id,
        "STATE": lambda node: node.state + " (head)" * node.is_head,
        "IN USE": lambda node: in_use([node]),
        "STORE": lambda n: f"{_size(n.store.used_bytes)}/{_size(n.store.capacity_bytes)}",
        "SPILLED": lambda node: _size(node.store.spilled_bytes),
        "WHY": lambda node: node.reason,
    },
    "clients": {
        "CLIENT": lambda client: client.job_id,
        "PID": lambda client: client.pid,
        "SINCE": lambda client: _clock(client.started_at),
        "ACTORS": lambda client: client.actors,
        "PROGRAM": lambda client: client.name,
    },
    "tasks": {
        "TASK": lambda task: task.task_id,
        "NAME": lambda task: task.name,
        "STATE": lambda task: task.state,
        "NEEDS": lambda task: amounts(task.resources) if task.resources else "",
        "PID": lambda task: task.pid,
        "STARTED": lambda task: _clock(task.started_at),
        "TOOK": lambda task: None if task.duration_s is None else f"{task.duration_s:.3f} s",
    },
    "actors": {
        "ACTOR": lambda actor: actor.actor_id,
        "CLASS": lambda actor: actor.class_name,
        "NAME": lambda actor: actor.name,
        "STATE": lambda actor: actor.state,
        "PID": lambda actor: actor.pid,
        "MEMORY": _memory,
        "RESTARTS": lambda actor: actor.restarts,
        "CAUSE OF DEATH": lambda actor: (actor.death_cause or "").partition("\n")[0],
    },
    "groups": {
        "GROUP": lambda group: group.group_id,
        "NAME": lambda group: group.name,
        "STATE": lambda group: group.state,
        "STRATEGY": lambda group: group.strategy,
        "BUNDLES": lambda group: _bundles(group.bundles),
    },
    "objects": {
        "OBJECT": lambda row: row.object_id,
        "SIZE": lambda row: _size(row.size_bytes),
        "PLACE": lambda row: row.place,
        "KIND": lambda row: row.kind,
        "HOLDER": lambda row: row.holder + (f" (pid {row.pid})" if row.pid else ""),
        "MADE AT": lambda row: row.made_at,
    },
    "demand": {
        "WAITING": lambda demand: f"{demand.count:,} x {demand.kind}",
        "NEEDS": lambda demand: _bundles(demand.bundles),
        "": lambda demand: "" if demand.feasible else "no node can give that",
    },
    "training": {
        "TRAINING": lambda job: job.library,
        "STATE": lambda job: job.state,
        "ROUNDS": lambda job: f"{job.rounds_done}/{job.rounds}",
        "WORKERS": lambda job: job.workers,
        "LATEST": lambda job: ", ".join(f"{n} {c[-1][1]:.5g}" for n, c in job.curves.items() if c),
    },
    "events": {
        "TIME": lambda event: _clock(event.at),
        "EVENT": lambda event: event.kind,
        "WHAT AND WHY": lambda event: event.message.partition("\n")[0],
    },
}


def table(kind: str, rows: Sequence[Any]) -> list[str]:
    cells = ([cell(row) for cell in COLUMNS[kind].values()] for row in rows)
    texts = [["" if cell is None else plain(str(cell)) for cell in row] for row in cells]
    return aligned([list(COLUMNS[kind]), *texts])


def status(address: str, taken: Snapshot) -> Iterator[str]:
    totals, stores = taken.totals, [node.store for node in taken.nodes if node.state != "DEAD"]
    yield f"Cluster {plain(address)} at {_clock(taken.taken_at)}"
    yield f"In use: {plain(in_use(taken.nodes)) or 'nothing'}"
    counts = (f"{totals.get(kind, 0):,} {kind}" for kind in ("tasks", "actors", "groups"))
    done = (
        f"{totals.get('tasks_finished', 0):,} tasks done, {totals.get('tasks_failed', 0):,} failed"
    )
    yield f"Live: {', '.join(counts)}. So far: {done}."
    used, room, spilled = (
        format_size(sum(getattr(store, field) for store in stores))
        for field in ("used_bytes", "capacity_bytes", "spilled_bytes")
    )
    yield f"Stores: {used} of {room} in use, {spilled} spilled"
    sections: dict[str, Sequence[Any]] = {
        "nodes": sorted(taken.nodes, key=lambda node: node.state == "DEAD"),
        **{kind: getattr(taken, kind) for kind in ("clients", "demand", "training", "events")},
    }
    for kind, rows in sections.items():
        if rows:
            yield from ["", *table(kind, rows[:_ROWS_IN_STATUS])]
        if len(rows) > _ROWS_IN_STATUS and kind != "events":
            yield f"... and {len(rows) - _ROWS_IN_STATUS:,} more"
    if taken.demand:
        yield from ["", "`tidegate explain` says why that work waits."]


def log_line(line: LogRecord) -> str:
    source = f"{line.label} pid={line.pid}".lstrip()
    return plain(f"{_clock(line.at)} ({source}) {line.text}", keep="\t")
