"""Messages that report on a cluster, and change nothing in it."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from tidegate.embedded.wire.base import Message, Request
from tidegate.engine.metrics import Series
from tidegate.engine.records import ReferenceRecord, Section, StoreRecord, TrainingRecord


class Inspect(Request):
    sections: list[Section]
    limit: Annotated[int, Meta(ge=0)] | None


class Explain(Request):
    """With no id, about whatever waits."""

    id: int | None


class ExplainWorkers(Request):
    pass


class NameSite(Message):
    """What the sender means by a `site`: a file and a line."""

    number: int
    text: str


class MadeAt(Message):
    """Where the call was made whose result an actor has published."""

    id: int
    site: int


class Stuck(Message):
    """A `get` of this object, or of a call to this actor, holds the whole worker up. 0: no more."""

    id: int
    actor: int


class Training(Message):
    record: TrainingRecord


class Incident(Message):
    """A line for a job's driver, which sums up repeats of one `kind`."""

    kind: str
    line: str


class Bars(Message):
    """All the progress bars that a worker has now, for its job's driver."""

    worker: int
    lines: list[str]


class AddMetrics(Message):
    changes: list[Series]


class ReadMetrics(Request):
    pass


class Probe(Message):
    number: int
    objects: bool
    flush: bool


class NodeReport(Message):
    probe: int
    store: StoreRecord
    on_disk: list[int]
    usage: dict[int, int]


class ClientReport(Message):
    """The references that only this process knows of."""

    probe: int
    references: list[ReferenceRecord]
