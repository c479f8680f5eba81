"""`tidegate status`, `list`, `show`, `memory`, `logs` and `explain`. They only look."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from tidegate._sizes import format_size
from tidegate.api import lifecycle
from tidegate.api.summary import aligned
from tidegate.api.watching import watching
from tidegate.cli.finding import Command, cluster_options, where_options
from tidegate.debugging.wording import counted
from tidegate.engine.protocol import Engine
from tidegate.engine.records import LogRecord, Section
from tidegate.engine.selection import BRIEF, Selection
from tidegate.exceptions import RayError
from tidegate.observe import text
from tidegate.observe.explain import NOTHING_WAITS, sentences_on
from tidegate.observe.records import record

_STATUS: list[Section] = ["nodes", "usage", "clients", "demand", "events", "training", "maps"]
_KINDS = ("tasks", "actors", "maps", "nodes", "groups", "objects", "clients", "clusters")
_STATES = {
    "tasks": ("WAITING_FOR_ARGUMENTS", "QUEUED", "RUNNING", "FINISHED", "FAILED", "CANCELLED"),
    "actors": ("PENDING_CREATION", "ALIVE", "RESTARTING", "DEAD", "FAILED"),
}
_MAX_IN_STATUS = 1000
_HOW_TO_CHOOSE = "`tidegate list clusters` names their programs, and --address chooses one."
_EXITS = "Exits with 1 if no cluster is found, and with 2 for a wrong argument."


def _command(
    name: str, options: Callable[[Command], Command] = cluster_options
) -> Callable[[Command], click.Command]:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, one value a line.")
    return lambda command: click.command(name, epilog=_EXITS)(options(as_json(command)))


def _print(as_json: bool, value: object, lines: Callable[[], Iterable[str]]) -> None:
    if as_json:  # By way of msgspec, which turns NaN into null. `json` escapes all but ASCII.
        click.echo(json.dumps(msgspec.json.decode(msgspec.json.encode(value))))
    else:
        click.echo("\n".join(lines()))


@_command("status")
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@click.argument("job_name", required=False, metavar="[JOB]")
def status(address: str | None, engine: str | None, as_json: bool, watch: bool) -> None:
    """Show nodes, resources, clients, maps, waiting work, stores and recent events."""
    with watching(address, engine) as watcher:
        found = watcher.context().address
        others = [a for a in lifecycle.engine_module(watcher.name).addresses() if a != found]
        while True:
            taken = watcher.snapshot(_STATUS, _MAX_IN_STATUS, BRIEF)
            taken.totals |= watcher.snapshot(["tasks"], 0, BRIEF).totals  # With actors' calls.
            fields = {
                name: getattr(taken, name)
                for name in ("taken_at", "totals", *_STATUS)
                if name != "usage"
            }
            if watch and not as_json:
                click.clear()
            _print(as_json, {"address": found, **fields}, lambda: text.status(found, taken))  # noqa: B023
            if others and not (address or as_json):
                click.echo(f"\nAlso running: {', '.join(others)}. {_HOW_TO_CHOOSE}")
            if not watch:
                return
            _pause(1)


def _pause(seconds: float) -> None:
    try:
        time.sleep(seconds)
    except KeyboardInterrupt:
        sys.exit(0)


@_command("list")
@click.argument("kind", type=click.Choice(_KINDS))
@click.option(
    "--limit", type=click.IntRange(1), default=100, show_default=True, help="The most rows."
)
@click.option("--state", help="Only tasks or actors in this state, such as FAILED.")
@click.option("--name", help="Only tasks or actors with this in their name or class.")
def list_(
    address: str | None,
    engine: str | None,
    as_json: bool,
    kind: Any,
    limit: int,
    state: str | None,
    name: str | None,
) -> None:
    """List one kind of thing. Live ones come before those that have ended."""
    selection = _selection(kind, state, name)
    rows: list[Any]
    forgotten = 0
    if kind == "clusters":
        rows = _clusters(address, engine)
    else:
        ended: Section = "failures" if selection.state in ("FAILED", "CANCELLED") else "history"
        with watching(address, engine) as watcher:
            sections: list[Section] = [kind, ended if kind == "tasks" else "usage"]
            taken = watcher.snapshot(sections, limit + 1, selection)
        rows = [*getattr(taken, kind), *getattr(taken, ended)]
        if kind == "tasks" and selection.state in (None, "FINISHED"):
            forgotten = taken.totals["tasks_forgotten"]
        elif kind == "tasks" and selection == replace(BRIEF, state="FAILED"):
            forgotten = taken.totals["tasks_failed"] - taken.totals["tasks_cancelled"] - len(rows)
    _print(
        as_json, rows[:limit], lambda: text.table(kind, rows[:limit]) if rows else [f"No {kind}."]
    )
    if len(rows) > limit:
        click.echo(f"There are more than these {limit}. Raise --limit to see them.", err=True)
    elif forgotten > 0:
        click.echo(f"The cluster has forgotten {counted(forgotten, 'older task')}.", err=True)


def _selection(kind: str, state: str | None, name: str | None) -> Selection:
    if kind not in _STATES and (state, name) != (None, None):
        raise click.UsageError(f"--state and --name are for tasks and actors, not for {kind}.")
    state = None if state is None else state.strip().upper()
    if state is not None and state not in _STATES[kind]:
        raise click.UsageError(
            f"The states of {kind} are {', '.join(_STATES[kind])}: not {state!r}."
        )
    return Selection(state, name, is_brief=True)


def _clusters(address: str | None, engine: str | None) -> list[dict[str, Any]]:
    found = []
    addresses = [] if address else lifecycle.engine_module(engine).addresses()
    for each in addresses or [address]:
        try:
            with watching(each, engine) as watcher:
                clients = watcher.snapshot(["clients"]).clients
                found.append({"address": watcher.context().address, "clients": clients})
        except (ConnectionError, RayError):  # It has ended just now, or is of another version.
            if not addresses:
                raise
    return found


@_command("show")
@click.argument("subject", metavar="ID")
def show(address: str | None, engine: str | None, as_json: bool, subject: str) -> None:
    """Show one task, actor call or actor: its attempts, times, memory, traceback and output."""
    found = record(subject, address=address, engine=engine)
    _print(as_json, found, lambda: text.record(found))


@_command("memory")
@click.option(
    "--limit", type=click.IntRange(1), default=20, show_default=True, help="The most rows a table."
)
def memory(address: str | None, engine: str | None, as_json: bool, limit: int) -> None:
    """Show where the memory went: stores, actors, the lines that made objects, and the largest."""
    with watching(address, engine) as watcher:
        taken = watcher.snapshot(["nodes", "actors", "objects", "usage"], None, BRIEF)
    alive = (actor for actor in taken.actors if actor.state == "ALIVE")
    actors = sorted(alive, key=lambda actor: -(actor.memory_bytes or 0))[:limit]
    objects = sorted(taken.objects, key=lambda row: -(row.size_bytes or 0))
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for row in {row.object_id: row for row in objects if row.kind != "ACTOR_HANDLE"}.values():
        sizes[row.made_at] += row.size_bytes or 0
        counts[row.made_at] += 1
    sites = [
        {"made_at": s, "size_bytes": n, "objects": counts[s]} for s, n in sizes.most_common(limit)
    ]
    nodes = [node for node in taken.nodes if node.state != "DEAD"]

    def lines() -> Iterable[str]:
        yield from text.table("nodes", nodes)
        yield from ["", *text.table("actors", actors)] if actors else []
        by_site = [
            (format_size(n), str(counts[s]), text.plain(s) or "?")
            for s, n in sizes.most_common(limit)
        ]
        yield from ["", *aligned([("SIZE", "OBJECTS", "MADE AT"), *by_site])] if by_site else []
        yield from ["", *(text.table("objects", objects[:limit]) if objects else ["No objects."])]

    _print(
        as_json,
        {"nodes": nodes, "actors": actors, "sites": sites, "objects": objects[:limit]},
        lines,
    )


@_command("logs", where_options)
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines, until Ctrl-C.")
@click.option("--tail", type=click.IntRange(0), help="How many past lines. [1000; of a job, all]")
@click.argument("job_name", required=False, metavar="[JOB]")
def logs(
    address: str | None,
    engine: str | None,
    job: str | None,
    job_name: str | None,
    as_json: bool,
    follow: bool,
    tail: int | None,
) -> None:
    """Print all of a submitted job's output, or else what a cluster's workers have printed.

    On Ray, those are the workers of this host.
    """
    if name := job_name or job:
        from tidegate.cli.jobs import print_log

        print_log(name, as_json, follow, tail)
        return
    with watching(address, engine) as watcher:
        taken = watcher.snapshot(["logs"], 1000 if tail is None else tail)
        lines, seen = taken.logs, taken.totals["log_lines"]
        while True:
            for line in reversed(lines):
                _print(as_json, line, lambda: [text.log_line(line)])  # noqa: B023
            if not follow:
                return
            _pause(0.2)
            lines = _lines_after(watcher, seen)
            if lines and lines[-1].number > seen + 1:
                click.echo(f"{lines[-1].number - seen - 1:,} lines went by too fast.", err=True)
            seen = lines[0].number if lines else seen


def _lines_after(watcher: Engine, seen: int) -> list[LogRecord]:
    lines = watcher.snapshot(["logs"], 100).logs
    if len(lines) == 100 and lines[-1].number > seen + 1:
        lines = watcher.snapshot(["logs"]).logs
    return [line for line in lines if line.number > seen]


@_command("explain")
@click.argument("subject", required=False, metavar="[ID]")
def explain(address: str | None, engine: str | None, as_json: bool, subject: str | None) -> None:
    """Say why a task, actor or group waits, a node stays, or an object lives.

    With no ID, say why anything waits. An ID that the cluster does not know exits with 1.
    """
    with watching(address, engine) as watcher:
        sentences = sentences_on(watcher, subject)
    said = {"id": subject, "explanation": sentences}
    _print(
        as_json,
        said,
        lambda: [text.plain(each, keep="\n") for each in sentences or [NOTHING_WAITS]],
    )
