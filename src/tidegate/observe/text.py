"""A snapshot as text for a terminal. Whatever users wrote stays text: it cannot move the cursor."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tidegate._sizes import format_size
from tidegate.api.context import summed
from tidegate.api.summary import aligned
from tidegate.debugging.wording import amount, amounts, counted, duration

if TYPE_CHECKING:
    from tidegate.engine.records import (
        EventRecord,
        LogRecord,
        MapRecord,
        NodeRecord,
        ProfileRecord,
        Snapshot,
        TaskRecord,
    )

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_ROWS_IN_STATUS, _ROWS_IN_PROFILE = 10, 20
_SHOWN_APART = {
    *("cancelled", "failed", "error_type", "error", "traceback"),
    *("death_cause", "restart_cause", "output", "is_output_cut"),
}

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


def state_of(work: Any) -> str:
    """Tell what the program has brought about from what has gone wrong."""
    if work.state == "DEAD" and not work.failed:
        return "DEAD (ended)"
    return "CANCELLED" if getattr(work, "cancelled", False) else str(work.state)


def _items(record: MapRecord) -> str:
    return f"{record.done:,}" + ("" if record.total is None else f"/{record.total:,}")


def rate(per_s: float) -> str:
    return f"{per_s:,.0f}/s" if per_s >= 100 else f"{per_s:.3g}/s"


def mishaps(record: MapRecord) -> list[str]:
    counts = {name: getattr(record, name) for name in ("reused", "retried", "failed")}
    return [f"{count:,} {name}" for name, count in counts.items() if count]


def map_line(record: MapRecord) -> str:
    parts = [f"{_items(record)} done", *mishaps(record), rate(record.per_s)]
    left = "" if record.left_s is None else f", {duration(record.left_s)} left"
    return f"{plain(record.name)}: {', '.join(parts)}{left}"


def _name_of(task: Any) -> str:
    if task.item_index is not None:
        return f"{task.name}, item {task.item_index:,}" + f": {task.item[:60]}" * bool(task.item)
    return str(task.name + " (batch)" * task.is_batch)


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
    "clusters": {
        "ADDRESS": lambda cluster: cluster["address"],
        "PROGRAMS": lambda c: ", ".join(f"{p.name} (pid {p.pid})" for p in c["clients"]),
    },
    "tasks": {
        "TASK": lambda task: task.task_id,
        "NAME": _name_of,
        "STATE": state_of,
        "NEEDS": lambda task: amounts(task.resources) if task.resources else "",
        "PID": lambda task: task.pid,
        "STARTED": lambda task: _clock(task.started_at),
        "TOOK": lambda task: None if task.duration_s is None else f"{task.duration_s:.3f} s",
        "ATTEMPTS": lambda task: task.attempts or None,
        "LAST ERROR": lambda task: task.error,
    },
    "actors": {
        "ACTOR": lambda actor: actor.actor_id,
        "CLASS": lambda actor: actor.class_name,
        "NAME": lambda actor: actor.name,
        "STATE": state_of,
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
    "maps": {
        "MAP": lambda each: each.name,
        "KIND": lambda each: each.kind + f" x {each.count:,}" * (each.count > 1),
        "STATE": lambda each: each.state,
        "DONE": _items,
        "REUSED": lambda each: f"{each.reused:,}",
        "RETRIED": lambda each: f"{each.retried:,}",
        "FAILED": lambda each: f"{each.failed:,}",
        "RATE": lambda each: rate(each.per_s),
        "TIME LEFT": lambda each: None if each.left_s is None else duration(each.left_s),
    },
    "costs": {
        "FUNCTION": lambda each: each.name,
        "CALLS": lambda each: f"{each.calls:,}",
        "QUEUED": lambda each: duration(each.queued_s / (each.calls or 1)),
        "RUNNING": lambda each: duration(each.run_s),
        "CPU": lambda each: duration(each.cpu_s),
        "SLOWEST": lambda each: duration(each.slowest_s),
        "IN": lambda each: _size(each.argument_bytes),
        "PICKLE IN": lambda c: (
            f"{duration(c.pickle_arguments_s)} + {duration(c.unpickle_arguments_s)}"
        ),
        "OUT": lambda each: _size(each.result_bytes),
        "PICKLE OUT": lambda c: (
            f"{duration(c.pickle_results_s)} + {duration(c.unpickle_results_s)}"
        ),
        "PEAK": lambda each: _size(each.peak_memory_bytes or None),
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
    total = Counter(totals)
    failed = total["tasks_failed"] - total["tasks_cancelled"]
    yield (
        f"Live: {counted(total['tasks'], 'task')} ({total['tasks_running']:,} running, "
        f"{total['tasks'] - total['tasks_running']:,} waiting), "
        f"{counted(total['actors'], 'actor')}, {counted(total['groups'], 'group')}."
    )
    yield (
        f"So far: {counted(total['tasks_finished'], 'task')} done, {failed:,} failed, "
        f"{total['tasks_cancelled']:,} cancelled; {counted(total['actors_failed'], 'actor')} died."
    )
    used, room, spilled = (
        format_size(sum(getattr(store, field) for store in stores))
        for field in ("used_bytes", "capacity_bytes", "spilled_bytes")
    )
    yield f"Stores: {used} of {room} in use, {spilled} spilled"
    sections: dict[str, Sequence[Any]] = {
        "nodes": sorted(taken.nodes, key=lambda node: node.state == "DEAD"),
        **{kind: getattr(taken, kind) for kind in ("clients", "maps", "demand", "training")},
        "events": list(_without_repeats(taken.events)),
    }
    for kind, rows in sections.items():
        if rows:
            yield from ["", *table(kind, rows[:_ROWS_IN_STATUS])]
        if len(rows) > _ROWS_IN_STATUS and kind != "events":
            yield f"... and {len(rows) - _ROWS_IN_STATUS:,} more"
    if taken.demand:
        yield from ["", "`tidegate explain` says why that work waits."]
    if failed or total["actors_failed"]:
        kind = "tasks" if failed else "actors"
        yield from ["", f"`tidegate list {kind} --state FAILED` says what has failed."]


def profile(found: ProfileRecord, failures: Sequence[TaskRecord] = ()) -> Iterator[str]:
    from tidegate.observe.causes import judge

    rows = sorted(found.costs.values(), key=lambda each: -each.run_s)
    verdict = judge(found, failures)
    if rows:
        yield from table("costs", rows[:_ROWS_IN_PROFILE])
        if len(rows) > _ROWS_IN_PROFILE:
            yield f"... and {len(rows) - _ROWS_IN_PROFILE:,} more, which --report shows"
        yield "QUEUED is a call's mean. PICKLE is pickling + unpickling, summed over the calls."
    yield from ["", verdict.busy, plain(verdict.sentence)]


def _without_repeats(events: Sequence[EventRecord]) -> Iterator[EventRecord]:
    """Keep the newest event of a kind for each task or actor, so that one hides no others."""
    alike: dict[tuple[str, str], list[EventRecord]] = {}
    for event in events:
        alike.setdefault((event.kind, event.subject_id or event.message), []).append(event)
    for newest, *older in alike.values():
        line = newest.message.partition("\n")[0]
        yield replace(newest, message=f"{line} (and {len(older):,} before)") if older else newest


def _error_title(work: Any) -> str:
    if work.state != "FAILED":
        return "Error of an earlier attempt"
    return "Error" if work.attempts else "It is not known to have started, and failed with"


def record(work: Any) -> Iterator[str]:
    """Show all of a task's or an actor's record."""
    rows = []
    for name in work.__struct_fields__:
        value: Any = state_of(work) if name == "state" else getattr(work, name)
        if name.endswith("_at"):
            value = _clock(value)
        elif name.endswith("_bytes"):
            value = _size(value)
        elif name == "duration_s" and value is not None:
            value = f"{value:.3f} s"
        elif name == "resources":
            value = amounts(value) if value else None
        if value not in (None, "") and value is not False and name not in _SHOWN_APART:
            label = re.sub(r"_(at|bytes|s|id)$", "", name).replace("_", " ")
            rows.append((label, plain(str(value))))
    yield from aligned(rows)
    blocks = {
        _error_title(work): getattr(work, "traceback", None),
        "Cause of death" if getattr(work, "failed", False) else "How it ended": (
            getattr(work, "death_cause", None)
        ),
        "Cause of its last restart": getattr(work, "restart_cause", None),
        "Output, without its start" if work.is_output_cut else "Output": "\n".join(work.output),
    }
    for title, block in blocks.items():
        if block:
            yield from ["", f"{title}:", plain(block.rstrip(), keep="\n\t")]


def log_line(line: LogRecord) -> str:
    source = f"{line.label} pid={line.pid}".lstrip()
    return plain(f"{_clock(line.at)} ({source}) {line.text}", keep="\t")
