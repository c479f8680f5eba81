"""Ids, values, and the messages that open and end a connection.

The tags and fields of `Join`, `Reply` and `Failure` must never change: with those, a cluster and a
process of different versions find that out.
"""

import itertools

from msgspec import Struct

from tidegate.embedded.wire.config import Descriptor, JobConfig

HEAD = 0
"""The address of the event loop around the ledger."""

COUNTER_BITS = 38
COUNTER_MASK = (1 << COUNTER_BITS) - 1
UNBOUNDED = 1 << 62
"""A count of consumed items that no generator reaches."""
ABANDONED = UNBOUNDED + 1
"""The count of a generator whose items and end nobody can read any more."""

INLINE_BYTES = 100 << 10
"""A value up to this size travels in messages. A larger one goes to the store."""
TIGHT_INLINE_BYTES = 2 << 10
"""The same while a queue is over its bound: about what the records of a stored value take."""
MAX_INLINE_ARGUMENTS_BYTES = 4 << 20
"""For the values of one call together. The rest are None, and the worker asks for each."""

MIN_WINDOW_BYTES = 64 << 10
MAX_WINDOW_BYTES = 2 << 20
"""For one caller's calls that wait in one lane of an actor. The caller holds the rest back."""
MAX_OUTPUT_BACKLOG_BYTES = 4 << 20
"""While a link has more than this to write, workers whose output goes that way wait."""

ACTOR_ENDED = "ActorDiedError:ended"
"""The kind of failure of an actor that the program itself ended."""
ACTOR_PREEMPTED = "ActorDiedError:preempted"
"""That of a `preemptible` actor which gave way to its like."""
GROUP_REMOVED_WHILE_RUNNING = "TaskPlacementGroupRemoved@running"
"""That of a task whose worker was killed for it."""
JOB_ENDED = "OwnerDiedError:ended"
"""That of a task which was unfinished when its job ended."""

HEARTBEATS_PER_LIMIT = 10

_tags = itertools.count()


class Message(Struct, array_like=True, gc=False, tag=lambda _: next(_tags)):
    pass


def maker_of(an_id: int) -> int:
    return an_id >> COUNTER_BITS


def to_hex(cluster: str, an_id: int) -> str:
    return f"{cluster}{an_id:016x}"


def from_hex(cluster: str, text: str) -> int:
    """Return the id in `text`, or 0, which nothing has, if it is not from this cluster."""
    try:
        return int(text[len(cluster) :], 16) if to_hex(cluster, int(text[-16:], 16)) == text else 0
    except ValueError:
        return 0


# Values


class Stored(Message):
    """A value in a node's store."""

    blob: int
    size_bytes: int
    node: int


class Failure(Message):
    """An error in place of a value: a class in `tidegate.exceptions`, or a user's, packed."""

    kind: str
    text: str = ""
    packed: bytes | None = None


Value = bytes | Stored | Failure

ARGUMENT_LOST = Failure("ObjectLostError", "An argument was lost. The task will start again.")
"""Answers a `Localize`, and has the worker give its task back unstarted."""


def cancelled(name: str) -> Failure:
    return Failure("TaskCancelledError", f"{name}() was cancelled.")


def in_task(failure: Failure, name: str) -> Failure:
    """Note that it has stopped a task from within. The kind becomes `kind@actor@task`."""
    if failure.kind == "RayTaskError" or failure.kind.count("@") > 1:
        return failure
    kind, _, actor_id = failure.kind.partition("@")
    return Failure(f"{kind}@{actor_id}@{name}", failure.text, failure.packed)


# Joining and leaving


class Join(Message):
    """A driver's first message, or with no job, that of a tool that only manages or looks."""

    version: str
    pid: int
    job: JobConfig | None


class Attach(Message):
    """A worker's or node's first message. Its descriptor is the ticket pipe, or the arena."""

    number: int
    pid: int
    descriptor: Descriptor | None


class Closed(Message):
    """From the head loop: the sender's connection has ended, and all that it sent was handled."""


class Exited(Message):
    """A worker or node has ended. A negative `status` is a signal."""

    number: int
    status: int
    used_bytes: int | None = None
    """Set if the worker was stopped for passing its `max_memory`."""
    overdue_stack: str | None = None
    """Set if it was stopped at its task's `timeout_s`: where that was, if it said."""


class Retire(Message):
    """Exit, once the actor calls that you made are answered."""


class Request(Message):
    """Answered by a Reply with the same number. Number 0 asks for none."""

    request: int


class Reply(Message):
    request: int
    body: bytes
    error: Failure | None = None


class Sync(Request):
    """Once this is answered, the head has handled all that the sender sent before."""


class InlineLimit(Message):
    """From now on, values larger than this go to the store, where they can spill."""

    size_bytes: int


class ReadInBatches(Message):
    """Before you wait for anything, write your number to this pipe. With None: no longer."""

    bell: Descriptor | None


class Relisten(Message):
    """Your socket was deleted. Make it again."""


class FlushLogs(Request):
    pass


class StopCluster(Message):
    pass
