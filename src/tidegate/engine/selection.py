"""Which records a snapshot is to have, and in how much detail."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from msgspec import Struct, msgpack, structs

from tidegate.engine.records import ActorRecord, LogRecord, MapRecord, Section, Snapshot, TaskRecord

OF_WORK: tuple[Section, ...] = "tasks", "history", "failures", "slowest", "actors", "logs"
"""The sections that a selection narrows."""
LAST_SECTIONS: tuple[Section, ...] = (
    *OF_WORK,
    *("nodes", "clients", "groups", "demand", "events", "training", "maps", "usage"),
    *("timeline", "profiles"),
)
LAST_LIMIT = 2000
"""What is kept of a cluster that ends, for the dashboard and for reports."""

MAX_KINDS = 50
"""Of failures, on the page."""

_Row = TypeVar("_Row")
_Kind = tuple[str, str | None]
_Counts = list[tuple[str, str | None, int]]


class Selection(Struct, frozen=True):
    state: str | None = None
    """An actor that died counts as "FAILED" too, and a cancelled task only as "CANCELLED"."""
    name: str | None = None
    """A part of the name of a task, or of an actor or its class, in any case."""
    id: str | None = None
    """Of a task; or of an actor, with its calls; or of a job, with all that it started."""
    is_brief: bool = False
    """Leave out tracebacks and output."""

    def takes_name(self, *names: str | None) -> bool:
        part = (self.name or "").casefold()
        return not part or any(part in name.casefold() for name in names if name)

    def takes_state(self, state: str) -> bool:
        return self.state is None or self.state == state

    def takes_task(self, state: str, is_batch: bool) -> bool:
        """A batch's failure is none of the program's: its item is retried, or has a record."""
        return self.takes_state(state) and not (is_batch and self.state == "FAILED")

    def takes(self, row: TaskRecord | ActorRecord | LogRecord) -> bool:
        if self.id not in (None, getattr(row, "task_id", None), row.actor_id, row.job_id):
            return False
        if isinstance(row, LogRecord):
            return self.takes_name(row.label)
        if isinstance(row, TaskRecord):
            state = "CANCELLED" if row.cancelled else row.state
            return self.takes_task(state, row.is_batch) and self.takes_name(row.name)
        is_in_state = self.takes_state(row.state) or (row.failed and self.state == "FAILED")
        return is_in_state and self.takes_name(row.class_name, row.name)

    def of(self, rows: Iterable[Any]) -> Iterator[Any]:
        for row in filter(self.takes, rows):
            if self.is_brief and isinstance(row, TaskRecord):
                row = structs.replace(row, traceback=None, output=[])
            elif self.is_brief and isinstance(row, ActorRecord):
                row = structs.replace(row, output=[])
            yield row


EVERYTHING, BRIEF = Selection(), Selection(is_brief=True)


def read_last_snapshot(path: str) -> Snapshot | None:
    try:
        with open(path, "rb") as file:
            return msgpack.decode(file.read(), type=Snapshot)
    except OSError:
        return None


def rare_first(
    failures: Iterable[_Row], kind: Callable[[_Row], _Kind]
) -> tuple[list[_Row], _Counts]:
    """Move the first of each kind to the front, so that no limit hides one. Count each kind.

    If the kinds are too many to show, the commonest come first.
    """
    counts: Counter[_Kind] = Counter()
    firsts: list[_Row] = []
    others: list[_Row] = []
    for row in failures:
        counts[its_kind := kind(row)] += 1
        (firsts if counts[its_kind] == 1 else others).append(row)
    if len(firsts) > MAX_KINDS:
        firsts.sort(key=lambda row: -counts[kind(row)])
    return firsts + others, [(*each, counts[each]) for each in map(kind, firsts[:LAST_LIMIT])]


def running_first(
    maps: Iterable[MapRecord], is_live: Callable[[MapRecord], bool]
) -> list[MapRecord]:
    """A process that is killed cannot say that its map has stopped."""
    stopped: dict[str, Any] = {"state": "STOPPED", "left_s": None, "batches": 0}
    true = (
        m if m.state != "RUNNING" or is_live(m) else structs.replace(m, **stopped) for m in maps
    )
    return sorted(true, key=lambda each: (each.state != "RUNNING", -each.updated_at))


def count_waiting_items(maps: Iterable[MapRecord]) -> int:
    """Return how many more unfinished items there are than batches."""
    running = (each for each in maps if each.state == "RUNNING" and each.total)
    return sum(max(0, (m.total or 0) - m.done - m.failed - m.batches) for m in running)


def fill(taken: Snapshot, section: str, rows: Iterable[Any], limit: int | None) -> None:
    """Set a section to its first rows, and note if there were more."""
    rest, limit = (
        iter(rows),
        None if section == "timeline" else limit,
    )  # Which is whole, and bounded.
    setattr(taken, section, list(islice(rest, limit)))
    if next(rest, None) is not None and section not in taken.cut:
        taken.cut.append(section)


def narrowed(whole: Snapshot, selection: Selection, limit: int | None) -> Snapshot:
    taken = structs.replace(whole, cut=list(whole.cut))
    for section in OF_WORK:
        fill(taken, section, selection.of(getattr(whole, section)), limit)
    return taken
