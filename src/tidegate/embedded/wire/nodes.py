"""Messages about nodes, their stores and their fork servers."""

from typing import Annotated

from msgspec import Meta, Struct, field

from tidegate.embedded.wire.base import Failure, Message, Request, Stored
from tidegate.embedded.wire.config import ClientIdentity, Descriptor, NodeConfig
from tidegate.engine.specs import Demand, Selector

# Nodes


class AddNode(Request):
    config: NodeConfig


class RemoveNode(Request):
    node: int


class DrainNode(Request):
    node: int
    deadline_s: float | None


class RequestResources(Request):
    bundles: list[Demand]
    selectors: dict[int, Selector] = field(default_factory=dict)
    """By the index of a bundle."""


class LaunchNode(Message):
    node: int
    config: NodeConfig


class Kill(Message):
    """To a node, about a worker; to the head loop, about a node."""

    number: int


class Spawn(Message):
    worker: int
    job: int
    job_config: bytes
    kind: bytes
    modules: list[str] = field(default_factory=list)
    """Further ones that the job's workers are to be born with."""


class Heartbeat(Message):
    pass


class Pressure(Message):
    """`short`: start nothing more. With `usage`, in bytes by worker: one of them must go."""

    short: bool
    usage: dict[int, int]
    used_bytes: int
    limit_bytes: int


class TaskRoom(Message):
    """What the node's tasks may take together, beside its actors and other programs."""

    size_bytes: int


class Output(Message):
    worker: int
    pid: int
    label: str
    is_stderr: bool
    lines: list[str]
    task: int = 0
    is_bare: bool = False
    """It is a pool's or an executor's, and is printed with no prefix."""


class HoldOutput(Message):
    """To a node: this job's driver is behind, so let its workers wait as they print."""

    job: int
    held: bool


class Notice(Message):
    text: str


class WorkerWarning(Message):
    """From a node, for the worker's driver. `text` goes on from the name of what it runs."""

    worker: int
    text: str


class WatchDeadlines(Message):
    """From a worker to its node: the file in which `engine.timeouts` keeps its deadlines."""

    worker: int
    file: Descriptor


# Stores: between the head and a node


class Pull(Message):
    source: Stored
    keep: bool


class Copied(Message):
    blob: int
    kept: bool


class CopyFailed(Message):
    blob: int
    source: int
    failure: Failure | None
    """None: the source no longer has it."""


class CopyGone(Message):
    blob: int
    reason: str


class Free(Message):
    blobs: list[int]


class Unclaimed(Message):
    """A writer has left, perhaps before it told the head of some of these."""

    writer: int
    blobs: list[int]


# Stores: between a client and a node


class Greet(Message):
    number: int
    name: str


class Create(Request):
    blob: int
    size_bytes: Annotated[int, Meta(gt=0, le=1 << 46)]
    ahead: bool = False
    """Asked on a guess, and so refused unless there is plenty of room."""


class Seal(Message):
    """The blob is written, and its writer's pin is dropped. One in a file has a checksum."""

    blob: int
    checksum: int


class Read(Request):
    blob: int
    restore: bool
    """Whether a spilled blob should come back into the arena, or be read where it lies."""


class Unpin(Message):
    blobs: list[int]


class Place(Message):
    """Where a blob lies, pinned for the asker: in `file`, or with none, in the arena."""

    request: int
    offset: int
    file: Descriptor | None


class Delayed(Message):
    """The answer to this `Read` takes work: the blob is on disk, or still being written."""

    request: int


class Refused(Message):
    request: int
    failure: Failure | None
    """None: the store does not have the blob."""


# Fork servers


class Fork(Message):
    number: int
    payload: bytes


class Forked(Message):
    number: int
    pid: int
    inherited_bytes: int = 0
    """The server's own memory, which the child begins by sharing."""


class WorkerStart(Struct, frozen=True):
    identity: ClientIdentity
    folder: str
    job_config: bytes
    kind: bytes
    stdout: Descriptor
    stderr: Descriptor
    call_ring: tuple[Descriptor, int] | None = None
    """For an actor: the file and the offset at which it notes its calls."""


# Templates


class Imported(Message):
    """From a driver or worker: modules of libraries that the job's workers are going to need."""

    modules: list[str]


class NotPreloaded(Message):
    job: int
    package: str
    why: str


class JobEnded(Message):
    job: int


class TemplateStart(Struct, frozen=True):
    """With no `job_config`, it starts a new interpreter, and imports nothing."""

    folder: str
    node: int
    job_config: bytes
    kind: bytes
    modules: list[str]


class TemplateStarted(Message):
    number: int


class Importing(Message):
    package: str


class TemplateReady(Message):
    obstacle: str | None
    """Why it cannot be forked, after what it imported last."""
