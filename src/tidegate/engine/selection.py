"""Which records a snapshot is to have, and in how much detail."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct, structs

from tidegate.engine.records import ActorRecord, LogRecord, Section, Snapshot, TaskRecord

OF_WORK: tuple[Section, ...] = "tasks", "history", "failures", "actors", "logs"
"""The sections that a selection narrows."""
LAST_SECTIONS: tuple[Section, ...] = (
    *OF_WORK,
    *("nodes", "clients", "groups", "demand", "events", "training", "usage"),
)
LAST_LIMIT = 2000
"""What is kept of a cluster that ends, for the dashboard and for reports."""


class Selection(Struct, frozen=True):
    state: str | None = None
    """An actor whose death was a failure counts as "FAILED" too."""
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

    def takes(self, row: TaskRecord | ActorRecord | LogRecord) -> bool:
        if self.id not in (None, getattr(row, "task_id", None), row.actor_id, row.job_id):
            return False
        if isinstance(row, LogRecord):
            return self.takes_name(row.label)
        if isinstance(row, TaskRecord):
            return self.takes_state(row.state) and self.takes_name(row.name)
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


def fill(taken: Snapshot, section: str, rows: Iterable[Any], limit: int | None) -> None:
    """Set a section to its first rows, and note if there were more."""
    rest = iter(rows)
    setattr(taken, section, list(islice(rest, limit)))
    if next(rest, None) is not None and section not in taken.cut:
        taken.cut.append(section)


def narrowed(whole: Snapshot, selection: Selection, limit: int | None) -> Snapshot:
    taken = structs.replace(whole, cut=list(whole.cut))
    for section in OF_WORK:
        fill(taken, section, selection.of(getattr(whole, section)), limit)
    return taken
