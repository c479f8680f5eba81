"""Messages that report on a cluster, and change nothing in it."""

import struct
from typing import Annotated

from msgspec import Meta, Struct, field

from tidegate.embedded.wire.base import Failure, Message, Request
from tidegate.engine.metrics import Series
from tidegate.engine.records import (
    MapNews,
    ProfileRecord,
    ReferenceRecord,
    Section,
    StoreRecord,
    TrainingRecord,
)
from tidegate.engine.selection import EVERYTHING, Selection

MARK_WRITES, MARK_BEGINS, MARK_FAILED, MARK_BARE = 1, 2, 3, 4
"""The kinds of mark in a worker's output, each of which names a task."""

CALL_ENTRY = struct.Struct("QddQ64s")
"""In an actor's ring: a call's id, start, duration, peak of memory, and name."""
STARTED_AT, DURATION, PEAK = 1, 2, 3
"""Which of an entry's words those are."""
RUNNING, REPORTED = -1.0, -2.0
"""In place of a duration. A `CallEnded` has told of the second kind."""


class Inspect(Request):
    sections: list[Section]
    limit: Annotated[int, Meta(ge=0)] | None
    selection: Selection = EVERYTHING


class AwaitEnd(Request):
    """Answered with a snapshot, when the cluster ends."""


class Leaving(Message):
    """From a driver that shuts down, with the traceback if an exception is the cause."""

    error: str | None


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


class Maps(Message):
    news: MapNews


class Profile(Message):
    news: ProfileRecord


class Incident(Message):
    """A line for a job's driver, which sums up repeats of one `kind`."""

    kind: str
    line: str


class Bars(Message):
    """All the progress bars that a worker has now, for its job's driver."""

    worker: int
    lines: list[str]


class LogRecord(Message):
    """From a worker, for the handlers of its job's driver."""

    pickled: bytes


class AddMetrics(Message):
    changes: list[Series]


class ReadMetrics(Request):
    pass


class Probe(Message):
    number: int
    objects: bool
    flush: bool
    calls: bool = False
    usage: bool = False


class RingNews(Message):
    """From a node: an actor's calls that run, and those that have succeeded since its last news."""

    worker: int
    entries: bytes
    succeeded: int
    inherited_bytes: int


class CallEnded(Message):
    """From an actor, of a call that has failed, or is not at its first attempt."""

    id: int
    name: str
    attempt: int
    at: float | None
    """When it started, if it did."""
    peak_bytes: int
    failure: Failure | None
    is_final: bool


class CallUnanswered(Message):
    """From a caller, of a call that it has failed without an answer from the actor."""

    id: int
    name: str
    attempt: int
    actor: int
    failure: Failure


class ListCalls(Message):
    number: int
    limit: int


class CountCalls(Message):
    """See `CountUnfinished`."""

    number: int
    round: int


class ListedCall(Struct, array_like=True, gc=False):
    id: int
    name: str
    attempt: int
    actor: int
    lacks_argument: bool


class CallsListed(Message):
    """From a caller: how many of its calls are unanswered, and the oldest of them."""

    probe: int
    count: int
    calls: list[ListedCall]
    by_actor: dict[int, int] = field(default_factory=dict)
    """In answer to `CountCalls`."""


class NodeReport(Message):
    probe: int
    store: StoreRecord
    on_disk: list[int]
    usage: dict[int, int]


class ClientReport(Message):
    """The references that only this process knows of."""

    probe: int
    references: list[ReferenceRecord]
