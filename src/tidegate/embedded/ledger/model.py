"""The ledger's records. Dicts with None values are sets that keep their order, for replay."""

from __future__ import annotations

import enum
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from tidegate.embedded import wire
from tidegate.embedded.ledger.pool import GpuShares, Resources
from tidegate.engine.specs import ActorSpec, Demand, GroupSpec, Placement, TaskSpec


class ProtocolError(Exception):
    """A peer sent what its role or the ledger's state does not allow. The head hangs up on it."""


class TaskState(enum.Enum):
    WAITING = enum.auto()
    """For arguments. Becomes QUEUED or DONE, or SENT behind the task that makes them."""
    QUEUED = enum.auto()
    """For resources, or with a lease, for a worker. Becomes SENT or DONE."""
    SENT = enum.auto()
    """Running, or in line on a worker. Becomes DONE, or if it comes back, QUEUED or WAITING."""
    DONE = enum.auto()
    """Becomes WAITING if a result is lost and wanted."""


class ActorState(enum.Enum):
    WAITING = enum.auto()
    QUEUED = enum.auto()
    """Becomes WAITING again if an argument is lost meanwhile."""
    STARTING = enum.auto()
    """Its constructor runs. This and ALIVE become QUEUED on a restart."""
    ALIVE = enum.auto()
    DEAD = enum.auto()


class WorkerState(enum.Enum):
    STARTING = enum.auto()
    IDLE = enum.auto()
    BUSY = enum.auto()
    LEAVING = enum.auto()
    """Told to retire, being killed, or cut off. It gets no more work."""


class NodeState(enum.Enum):
    STARTING = enum.auto()
    ALIVE = enum.auto()
    DRAINING = enum.auto()
    DEAD = enum.auto()


class GroupState(enum.Enum):
    PENDING = enum.auto()
    CREATED = enum.auto()
    RESCHEDULING = enum.auto()
    REMOVED = enum.auto()


@dataclass(eq=False, slots=True)
class Scope:
    """What ends together: a driver's job, or a detached actor and all that it started."""

    number: int
    job: int
    config: wire.JobConfig
    encoded_config: bytes
    ended: bool = False
    groups: dict[int, Group] = field(default_factory=dict)
    removed_groups: OrderedDict[int, Group] = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class Client:
    """A process that can hold references."""

    number: int
    scope: Scope | None
    node: Node
    pid: int = 0
    connected: bool = True
    joined_at: float = 0.0
    holds: dict[int, int] = field(default_factory=dict)
    promised: dict[int, Obj] = field(default_factory=dict)
    """Shared results of its actor calls, which it has yet to resolve."""
    watching: dict[int, Actor] = field(default_factory=dict)
    unclaimed: list[int] = field(default_factory=list)
    sites: dict[int, str] = field(default_factory=dict)


@dataclass(eq=False, slots=True, kw_only=True)
class Worker(Client):
    crew: Crew
    state: WorkerState = WorkerState.STARTING
    lease: Lease | None = None
    actor: Actor | None = None
    tasks: dict[int, Task] = field(default_factory=dict)
    """By ticket, in the order in which they run."""
    next_ticket: int = 1
    last_fed: int = 0
    """The last ticket queued ahead that another worker could run just as well."""
    pace_s: float = 0.016
    """How long its recent tasks took, leaning to the slow side."""
    progress_at: float = 0.0
    stalled: bool = False
    known: dict[int, Obj] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)
    label: str = ""
    running: wire.Running | None = None
    stuck: wire.Stuck | None = None
    fate: wire.Failure | None = None
    """Why we are killing it."""
    retry_freely: bool = False
    """Its task is not at fault, and runs again without using up a retry."""
    leftover_bytes: int = 0
    """What finished tasks have left in it, as it last said."""
    short_of_memory: bool = False
    """It is being stopped for its own memory, with no other task to blame."""


@dataclass(eq=False, slots=True)
class Crew:
    """The workers of one kind on one node, and the leases that wait for one."""

    kind: bytes
    config: wire.WorkerKind
    scope: Scope
    node: Node
    size: int = 0
    starting: int = 0
    failed_starts: int = 0
    idle: dict[int, Worker] = field(default_factory=dict)
    unstaffed: OrderedDict[Lease, None] = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class Node:
    number: int
    config: wire.NodeConfig
    labels: dict[str, str]
    node_type: str | None
    pool: Pool = field(init=False)
    state: NodeState = NodeState.STARTING
    pid: int | None = None
    arena: wire.Descriptor | None = None
    workers: dict[int, Worker] = field(default_factory=dict)
    crews: dict[bytes, Crew] = field(default_factory=dict)
    short_crews: OrderedDict[Crew, None] = field(default_factory=OrderedDict)
    starting: int = 0
    task_workers: int = 0
    last_spawn_at: float = -1e9
    last_actor_at: float = -1e9
    leases: dict[Lease, None] = field(default_factory=dict)
    active_tasks: int = 0
    """Task leases that are not blocked."""
    blocked_tasks: int = 0
    crowd_limits: dict[Lease, int] = field(default_factory=dict)
    short_of_memory: bool = False
    bundles: dict[Pool, None] = field(default_factory=dict)
    originals: dict[int, Obj] = field(default_factory=dict)
    spares: dict[int, Obj] = field(default_factory=dict)
    pulls: dict[int, Transfer] = field(default_factory=dict)
    silent_checks: int = 0
    needed_at: float = 0.0
    was_needed: bool = False
    reason: str = ""
    verdict: str = ""
    """Why we are killing it."""
    on_start: list[tuple[int, int]] = field(default_factory=list)
    on_exit: list[tuple[int, int]] = field(default_factory=list)
    """Requests to answer then, as (client, request)."""


@dataclass(eq=False, slots=True)
class Pool:
    """A node's resources, or one bundle's."""

    resources: Resources
    node: Node
    group: Group | None = None
    index: int = 0
    leases: dict[Lease, None] = field(default_factory=dict)
    owed: deque[Lease] = field(default_factory=deque)
    """Tasks that woke from a `get` and found their CPU taken. They get the next that frees."""


@dataclass(eq=False, slots=True)
class Domain:
    """Work that competes for the same pools: those of the nodes, or one group's bundles."""

    waiting: dict[Shape, None] = field(default_factory=dict)
    reserved_for: Shape | Group | None = None
    reserved: dict[Pool, set[str]] = field(default_factory=dict)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Shape:
    """Work with equal needs. It queues together, so one look at the first serves for all."""

    scope: Scope
    demand: Demand
    placement: Placement
    kind: bytes
    for_actor: bool
    domain: Domain
    group: Group | None
    affinity: int | None
    depth: int
    near: int
    """The node to try first: the one with the arguments, or the caller's."""
    crowd: int
    """If not 0, the most tasks that may run on its node, itself included."""
    wants_cpu_node: bool
    may_queue_ahead: bool
    queue: OrderedDict[int, Task | Actor] = field(default_factory=OrderedDict)
    hungry: dict[int, Worker] = field(default_factory=dict)
    unstaffed: int = 0
    stuck_since: float = 0.0
    warned: bool = False


@dataclass(eq=False, slots=True)
class Lease:
    shape: Shape
    pool: Pool
    held: Demand
    gpus: GpuShares
    work: Task | Actor | None
    """Set until a worker is found."""
    crew: Crew | None = None
    worker: Worker | None = None
    blocked: bool = False


@dataclass(eq=False, slots=True)
class Obj:
    """Pending (someone will supply it), ready (it has a value), or lost (neither)."""

    id: int
    refs: int
    producer: Task | None = None
    index: int = 0
    owner: Client | None = None
    """Is sent the value without asking."""
    made_at: str = ""
    call_to: int = 0
    """The actor whose answer it is."""
    pending: bool = True
    value: wire.Value | None = None
    contained: tuple[Obj, ...] = ()
    dependents: dict[Task | Actor, int] | None = None
    subscribers: list[Client] | None = None
    readers: list[tuple[Client, int]] | None = None
    """Requests to `Localize` that wait for it to be made."""
    lineage_refs: int = 0
    spares: dict[int, Node] | None = None
    loss: str = ""
    role: Template | Actor | Group | None = None
    known_by: dict[int, Worker] | None = None
    is_code: bool = False
    """It holds a function or class, and so is not one of the user's objects."""


@dataclass(eq=False, slots=True)
class Transfer:
    obj: Obj
    source: int
    keep: bool
    readers: list[tuple[Client, int]]


@dataclass(eq=False, slots=True)
class Template:
    obj: Obj
    code: Obj
    spec: TaskSpec
    retry_on: bytes
    scope: Scope
    shapes: dict[tuple[int, int, int], Shape] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Task:
    id: int
    template: Template
    args: bytes | None
    deps: tuple[Obj, ...]
    nested: tuple[Obj, ...]
    owner: Client
    parent: int
    depth: int
    order: int
    retries_left: int
    outputs: dict[int, Obj]
    """By index, those that still name this task as their producer."""
    state: TaskState = TaskState.WAITING
    missing: int = 0
    shape: Shape | None = None
    lease: Lease | None = None
    worker: Worker | None = None
    crowd: int = 0
    cancel: wire.Cancel | None = None
    yielded: int = 0
    consumed: int = 0
    lineage_bytes: int = 0
    """Not 0 while it is kept, after its end, to make its results again."""
    rerun: bool = False
    needs_clean_worker: bool = False
    """It was once stopped for memory in a worker with leftovers."""


@dataclass(eq=False, slots=True)
class Actor:
    id: int
    spec: ActorSpec
    interface: bytes
    scope: Scope
    namespace: str
    handle: Obj
    code: Obj
    args: bytes | None
    deps: tuple[Obj, ...]
    nested: tuple[Obj, ...]
    order: int
    near: int
    state: ActorState = ActorState.WAITING
    holds_arguments: bool = True
    missing: int = 0
    shape: Shape | None = None
    lease: Lease | None = None
    worker: Worker | None = None
    restarts: int = 0
    watchers: dict[int, Client] = field(default_factory=dict)
    death: wire.Failure | None = None


@dataclass(eq=False, slots=True)
class Group:
    id: int
    spec: GroupSpec
    scope: Scope
    pools: list[Pool | None]
    stuck_since: float
    state: GroupState = GroupState.PENDING
    domain: Domain = field(default_factory=Domain)
    awaited: dict[Obj, bytes] = field(default_factory=dict)
    queue_key: object = None
    warned: bool = False
