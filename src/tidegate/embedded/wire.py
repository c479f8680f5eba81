"""The messages between the embedded engine's processes.

Every driver, worker and node has a number from the head. Objects, tasks, actors, groups and blobs
(values in a store) have ids that their maker forms without asking: its number, then a counter.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import msgspec
from msgspec import Struct

from tidegate.engine.records import ReferenceRecord, Section, StoreRecord, TrainingRecord
from tidegate.engine.specs import ActorSpec, Demand, GroupSpec, MethodSpec, RuntimeEnv, TaskSpec

HEAD = 0
"""The address of the event loop around the ledger."""

COUNTER_BITS = 38
COUNTER_MASK = (1 << COUNTER_BITS) - 1
UNBOUNDED = 1 << 62
"""A count of consumed items that no generator reaches."""

HEARTBEATS_PER_LIMIT = 10
NODE_ID_LABEL = "ray.io/node-id"

_tags = itertools.count()


class Message(Struct, array_like=True, gc=False, tag=lambda _: next(_tags)):
    pass


def cancelled(name: str) -> Failure:
    return Failure("TaskCancelledError", f"{name}() was cancelled.")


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
"""Ends a task before its function is called. The head drops whatever the worker makes of it."""

# Configuration


class NodeConfig(Struct, frozen=True):
    total: Demand
    gpu_devices: tuple[str, ...]
    store_bytes: int
    budget_bytes: int | None
    labels: dict[str, str]
    spill_folder: str


class NodeTypeConfig(Struct, frozen=True):
    node: NodeConfig
    min_workers: int
    max_workers: int


class ScalingConfig(Struct, frozen=True):
    node_types: dict[str, NodeTypeConfig]
    idle_timeout_s: float
    max_workers: int | None
    evacuate_idle_nodes: bool


class ClusterConfig(Struct, frozen=True):
    version: str
    folder: str
    head_node: NodeConfig
    scaling: ScalingConfig | None
    silence_limit_s: float
    most_workers: int


class JobConfig(Struct, frozen=True):
    name: str
    namespace: str
    sys_path: list[bytes]
    cwd: bytes
    environ: dict[bytes, bytes]
    runtime_env: RuntimeEnv
    log_to_driver: bool


class WorkerKind(Struct, frozen=True, array_like=True):
    """What is fixed for a worker's life. Workers of one kind can stand in for each other."""

    scope: int
    runtime_env: RuntimeEnv
    threads: int
    max_memory_bytes: int | None
    for_actor: bool
    gpu_devices: tuple[str, ...] = ()


class Descriptor(Struct, frozen=True, array_like=True):
    """A nameless file or pipe that another process holds open."""

    pid: int
    fd: int
    inode: int


class Seat(Struct, frozen=True):
    """Where a driver or worker sits in the cluster."""

    cluster: str
    number: int
    job: int
    node: int
    node_labels: dict[str, str]
    arena: Descriptor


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


class FlushLogs(Request):
    pass


class StopCluster(Message):
    pass


# Objects


class Share(Message):
    """A reference leaves its process. With no value, the sender will `Resolve` it."""

    id: int
    value: Value | None
    contained: list[int]
    is_code: bool = False
    site: int = 0
    actor: int = 0
    """The actor that owes the value, if any call of its default lane holds this one up."""


class Resolve(Message):
    id: int
    value: Value


class Hold(Message):
    id: int


class Release(Message):
    ids: list[int]


class Fetch(Message):
    ids: list[int]


class Result(Message):
    id: int
    value: Value


class Localize(Request):
    """Bring an object to the sender's node, making it again if it was lost."""

    id: int


# Tasks


class Define(Message):
    """A function with its options. It is an object, so it goes when nothing refers to it."""

    id: int
    code: int
    spec: TaskSpec
    retry_on: bytes


class Submit(Message):
    """With no `args`, the last of `deps` holds them."""

    id: int
    template: int
    args: bytes | None
    deps: list[int]
    nested: list[int]
    parent: int
    site: int = 0


class Load(Message):
    """A template for a worker, with the code unless it was sent before."""

    id: int
    code: int
    code_value: bytes | None
    spec: TaskSpec
    retry_on: bytes


class Forget(Message):
    id: int


class Run(Message):
    """Run this task, if its ticket is still in your pipe when its turn comes."""

    ticket: int
    id: int
    template: int
    args: bytes | None
    deps: list[int]
    values: list[Value | None]


class Done(Message):
    ticket: int
    values: list[Value]
    contained: list[list[int]] | None
    wants_retry: bool
    started_at: float
    duration_s: float


class Blocked(Message):
    blocked: bool


class Cancel(Message):
    id: int
    force: bool
    recursive: bool


class CancelCall(Message):
    """To the maker of an actor call, from a process that it gave the reference to."""

    id: int
    recursive: bool


class Yielded(Message):
    """A generator's item: to the head, and from there to the consumer with a hold on it."""

    stream: int
    index: int
    id: int
    value: Value
    contained: list[int]


class Consumed(Message):
    stream: int
    count: int


class TakeBack(Message):
    """To the head loop: empty this worker's ticket pipe."""

    worker: int


class TookBack(Message):
    tickets: list[int]


# Actors


class CreateActor(Request):
    id: int
    code: int
    spec: ActorSpec
    interface: bytes
    args: bytes | None
    deps: list[int]
    nested: list[int]


class FoundActor(Struct, frozen=True):
    """The reply to a look-up by name. It comes with a hold."""

    id: int
    spec: ActorSpec
    interface: bytes


class FindActor(Request):
    name: str
    namespace: str | None


class Become(Message):
    id: int
    spec: ActorSpec
    interface: bytes
    code_value: bytes
    args: bytes | None
    deps: list[int]
    values: list[Value | None]
    restarted: bool


class ActorStarted(Message):
    failure: Failure | None


class ActorExiting(Message):
    pass


class Running(Message):
    """From an actor with a memory limit: the calls to blame if it is stopped."""

    calls: list[int]
    method: str


class WatchActor(Message):
    id: int


class ActorUp(Message):
    id: int
    worker: int
    node: int


class ActorDown(Message):
    id: int
    failure: Failure
    final: bool
    blamed: list[int] = []
    blame: Failure | None = None


class KillActor(Request):
    id: int
    no_restart: bool


class Method(Message):
    """Caller to actor, once a connection: what calls with this number mean."""

    number: int
    spec: MethodSpec
    retry_on: bytes


class Call(Message):
    id: int
    method: int
    args: bytes | None
    deps: list[int]
    values: list[Value | None]


class Answer(Message):
    """Actor to caller, for results that are small and hold no references."""

    id: int
    values: list[Value]
    wants_retry: bool = False


class Publish(Message):
    """Any other result goes by way of the head, which then accounts for it."""

    id: int
    values: list[Value]
    contained: list[list[int]] | None
    wants_retry: bool


class Delivered(Message):
    """`granted` says, for each value, whether a hold comes with it.

    It is None for an error that may earn a retry, of which the head has kept nothing.
    """

    id: int
    values: list[Value]
    granted: list[bool] | None


# Placement groups


class CreateGroup(Request):
    id: int
    spec: GroupSpec


class AwaitGroup(Message):
    """Make an object that takes `value` once the group is placed."""

    id: int
    group: int
    value: bytes


class RemoveGroup(Message):
    id: int


class FindGroup(Request):
    id: int
    name: str | None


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


class Heartbeat(Message):
    pass


class Pressure(Message):
    """`short`: start nothing more. With `usage`, in bytes by worker: one of them must go."""

    short: bool
    usage: dict[int, int]
    used_bytes: int
    limit_bytes: int


class Output(Message):
    worker: int
    pid: int
    label: str
    is_stderr: bool
    lines: list[str]


class Notice(Message):
    text: str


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
    size_bytes: int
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


class WorkerStart(Struct, frozen=True):
    seat: Seat
    folder: str
    job_config: bytes
    kind: bytes
    stdout: Descriptor
    stderr: Descriptor


# Looking in


class Inspect(Request):
    sections: list[Section]
    limit: int | None


class Explain(Request):
    """With no id, about whatever waits."""

    id: int | None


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


def _descendants(cls: type[Message]) -> list[type[Message]]:
    return [found for sub in cls.__subclasses__() for found in (sub, *_descendants(sub))]


_ANY_MESSAGE: Any = functools.reduce(operator.or_, _descendants(Message))

encode = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(list[_ANY_MESSAGE]).decode
