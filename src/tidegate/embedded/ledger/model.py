"""The ledger's records.

Any part may read any field. Only the file or folder that is named above a field changes it, and the
fields before the first such name never change. Dicts with None values are sets that keep their
order, so that a run can be replayed.
"""

from __future__ import annotations

from collections import OrderedDict, deque

from msgspec import Struct, field

from tidegate.embedded import wire
from tidegate.embedded.ledger.fit_index import FitIndex
from tidegate.embedded.ledger.footprint import Footprint
from tidegate.embedded.ledger.ranked_queue import RankedQueue
from tidegate.embedded.ledger.resources import GpuShares, Resources
from tidegate.embedded.ledger.states import (
    ActorState,
    GroupState,
    Need,
    NodeState,
    TaskState,
    WorkerState,
)
from tidegate.engine.specs import ActorSpec, Demand, GroupSpec, Placement, TaskSpec
from tidegate.serialization.error_text import ErrorText

Request = tuple["Client", int]
"""Who waits for a reply, and the number that it gave its request."""


class ProtocolError(Exception):
    """A peer sent what its role or the ledger's state does not allow. It has changed nothing."""


class Record(Struct, eq=False):
    """Records are equal only to themselves. A Struct is built in C, and each task makes several.

    Those with `gc=False` are quicker to change, and cost the collector nothing. The ledger must
    break each cycle through one of them by itself, which the simulator checks.
    """

    def __repr__(self) -> str:  # The default would follow the references through the whole ledger.
        return f"<{type(self).__name__} {getattr(self, 'id', getattr(self, 'number', id(self))):x}>"


# Members


class Preload(Record):
    """What a job's workers are to be born with."""

    # Owner: workers/
    modules: dict[str, None] = {}
    sent: dict[int, int] = {}
    """By node, how many of those it has been told of."""
    refused: dict[str, str] = {}
    """The packages that a template cannot hold, and why."""


class Scope(Record, weakref=True):
    """What ends together: a driver's job, or a detached actor and all that it started."""

    number: int
    job: int
    """The number of the driver, which is sent the scope's warnings and output."""
    config: wire.JobConfig
    encoded_config: bytes
    """`config` as each new worker is sent it."""
    preload: Preload

    # Owner: members/clients.py
    ended: bool = False

    # Owner: workers/
    has_stdout: bool = True
    """False once nothing reads its driver's standard output."""

    # Owner: work/tasks.py
    tasks: dict[Task, None] = {}
    """The unfinished ones."""
    died_nested: set[str] = set()
    """The functions of which a call has died on top of its parent. None is run that way again."""

    # Owner: work/actors.py
    actors: dict[Actor, None] = {}
    """The living ones."""

    # Owner: scheduling/memory.py
    max_alike: dict[tuple[str, int], int] = {}
    """By class name and node, how many actors may run together since one was preempted."""

    # Owner: scheduling/groups.py
    groups: dict[int, Group] = {}
    """Those that end with it."""
    removed_groups: OrderedDict[int, Group] = field(default_factory=OrderedDict)
    """The last that were removed, which it can still look up."""


class Client(Record, kw_only=True, gc=False):
    """A process that can hold references. One that is no `JobClient` only manages or looks."""

    number: int
    node: Node
    joined_at: float = 0.0

    # Owner: members/clients.py
    pid: int = 0
    """0 until a worker has attached."""
    connected: bool = True
    farewell: wire.Leaving | None = None
    """What a driver said as it shut down."""
    sites: dict[int, str] = {}
    """The lines of its program that make objects, by the numbers that it gave them."""

    # Owner: objects/
    holds: dict[int, int] = {}
    """How many references it has, by the object's id."""
    promised: dict[int, Obj] = {}
    """Shared results of its actor calls, which it has yet to resolve."""

    # Owner: objects/copies.py
    unclaimed: list[int] = []
    """Blobs that it wrote, to free once it has gone if it never told us of them."""

    # Owner: work/tasks.py
    bounded_streams: dict[Task, None] = {}
    """Its unfinished generators that wait for it to read."""

    # Owner: work/callers.py
    watching: dict[int, Actor] = {}
    """The actors that it is told about when they come up or go down."""


class JobClient(Client, kw_only=True):
    """A driver, or a worker. It can start work."""

    scope: Scope


class Node(Record):
    number: int
    config: wire.NodeConfig
    labels: dict[str, str]
    """Those of `config`, and its id."""
    node_type: str | None
    """Set if the autoscaler started it."""
    cpus: int
    """How many it has, rounded up."""

    # Owner: members/nodes.py
    pool: ResourcePool = None  # type: ignore[assignment]
    """Its resources. This is set as soon as there is a node for the pool to refer to."""
    state: NodeState = NodeState.STARTING
    reason: str = ""
    """For people: why it was started, is being kept, drains or has gone."""
    kill_reason: str = ""
    """Why we are having it killed."""
    pid: int | None = None
    arena: wire.Descriptor | None = None
    """The shared memory of its store."""
    silent_checks: int = 0
    """How often we have looked for a heartbeat since its last."""
    short_of_memory: bool = False
    task_room_bytes: int = 1 << 62
    """What its tasks may take together, beside all else that it holds, as it last said."""
    needed_at: float = 0.0
    """When its idle time began."""
    on_start: list[Request] = []
    """To answer once it is up."""
    on_exit: list[Request] = []
    """To answer once its process has gone."""

    # Owner: objects/copies.py
    originals: dict[int, Obj] = {}
    """By blob, the objects whose lasting copy it has."""
    spares: dict[int, Obj] = {}
    """By blob, the objects of which it has a copy that its store may drop."""
    pulls: dict[int, Transfer] = {}
    """By blob, the copies that are on their way to it."""

    # Owner: scheduling/leases.py
    leases: dict[Lease, None] = {}
    """On its own pool and on its bundles."""
    active_tasks: int = 0
    """How many of those are tasks' and not blocked."""
    blocked_tasks: int = 0
    colocation_limits: dict[Lease, int] = {}
    """The `max_colocated_tasks` of the leases that have one."""

    # Owner: scheduling/groups.py
    bundles: dict[ResourcePool, None] = {}

    # Owner: workers/
    workers: dict[int, Worker] = {}
    worker_pools: dict[bytes, WorkerPool] = {}
    """By their encoded kind."""
    short_pools: OrderedDict[WorkerPool, None] = field(default_factory=OrderedDict)
    """Those with leases that wait for a worker. The first has the next turn to start one."""
    starting: int = 0
    """How many of its workers have yet to attach."""
    task_workers: int = 0
    last_spawn_at: float = -1e9
    """When a task worker was last started."""
    idle_life_s: float = 2.0
    """How long it keeps a task worker that is beyond its CPUs and has nothing to do."""
    last_shrink_at: float = -1e9
    last_actor_at: float = -1e9
    """When an actor was last given a worker."""

    # Owner: autoscaler/decisions.py
    kept_for: Need | None = None
    """What the autoscaler found when it last looked."""


# Objects


class Obj(Record, gc=False):
    """Pending (someone will supply it), ready (it has a value), or lost (neither)."""

    id: int

    # Owner: objects/
    refs: int
    """The holds of clients, the unfinished work that takes it, and the objects that contain it."""
    producer: Task | None = None
    """The task that will make it, or could make it again."""
    index: int = 0
    """Its key in the producer's `outputs`."""
    owner: Client | None = None
    """Is sent the value without asking."""
    made_at: str = ""
    """The file and line of the call that made it."""
    call_to: int = 0
    """The actor whose answer it is."""
    pending: bool = True
    value: wire.Value | None = None
    contained: tuple[Obj, ...] = ()
    """The objects that the value refers to."""
    dependents: dict[Work, int] | None = None
    """The work that waits for it, and as how many of its arguments."""
    subscribers: list[Client] | None = None
    """Those who have asked for the value with `Fetch`."""
    readers: list[Request] | None = None
    """Requests to `Localize` that wait for it to be made."""
    lineage_refs: int = 0
    """How often kept tasks name it. With those alone, it keeps only a small value."""
    spares: dict[int, Node] | None = None
    """The nodes with a spare copy."""
    loss: str = ""
    """How it lost its value."""
    role: Role | None = None
    """What it stands for, if it is more than a value."""
    next_generation: int = 0
    """For the first task to take it, if it is a stored result that no task waited for."""
    is_code: bool = False
    """It holds a function or class, and so is not one of the user's objects."""

    # Owner: work/definitions.py
    known_by: dict[int, Worker] | None = None
    """The workers that have been sent this code or definition."""

    # Owner: work/tasks.py
    result_bytes: int = 1 << 20
    """Of code: what its recent tasks stored, leaning to the large side. At first a guess."""

    # Owner: scheduling/memory.py
    footprint: Footprint | None = None
    """Of code: the memory that its tasks have needed, if that was ever notable."""


class Transfer(Record):
    """A copy of a stored object, on its way to a node."""

    obj: Obj
    source: int
    """The number of the node that it comes from."""
    keep: bool
    """The copy is to become the original."""

    # Owner: objects/
    readers: list[Request] = []


# Scheduling


class ResourcePool(Record):
    """A node's resources, or one bundle's."""

    resources: Resources
    node: Node
    group: Group | None = None
    index: int = 0
    """The bundle's, in its group."""

    # Owner: scheduling/leases.py
    leases: dict[Lease, None] = {}
    owed: deque[Lease] = field(default_factory=deque)
    """Tasks that woke from a `get` and found their CPU taken. They get the next that frees."""


class Domain(Record):
    """Work that competes for the same pools: those of the nodes, or one group's bundles."""

    # Owner: scheduling/queues.py
    waiting: dict[SchedulingClass, None] = {}
    """The classes whose queues are not empty."""
    reservation: Reservation | None = None

    # Owner: scheduling/groups.py
    waiting_groups: dict[object, GroupQueue] = {}
    """By the strategy and the outlines of the bundles, or for a group that lost some, its id."""


class Reservation(Record):
    """Room that is set aside for something that waits."""

    holder: Work | Group
    room: dict[ResourcePool, set[str]]
    """The resources that others may not take."""
    horizon: int = 0
    """The `order` of the first submission since the holder was seen to wait."""
    bars_only_producers: bool = False
    """The holder takes a new stored result, and only keeps out its job's tasks that make more."""


class GroupQueue(Record):
    """Groups of like bundles queue together, so a failed try serves for many."""

    # Owner: scheduling/groups.py
    queue: OrderedDict[int, Group] = field(default_factory=OrderedDict)
    sizes: FitIndex[Group] = field(default_factory=FitIndex)
    """The same groups, each by its missing bundles laid end to end."""


class SchedulingClass(Record, weakref=True):
    """Work with like needs. It queues together, so there are few queues to look at.

    In a plain class the needs are equal, and one look at the first serves for all. A mixed class
    has what programs may vary for each task: memory, uncommon amounts and kinds of worker.
    """

    scope: Scope
    placement: Placement
    for_actor: bool
    domain: Domain
    group: Group | None
    affinity: int | None
    """The number of the node that its placement names."""
    is_too_large: bool
    """Its work needs more than the bundle or the node that its placement names."""
    depth: int
    generation: int
    """These two are those of its tasks."""
    near: int
    """The node to try first: the one with the arguments, or the caller's."""
    max_colocated_tasks: int
    """If not 0, the most tasks that may run on its node, itself included."""
    wants_cpu_node: bool
    may_prefetch: bool
    """Its tasks may be put in line on a busy worker."""
    is_ranked: bool
    """Its work has priorities other than 0, and its queue is in their order."""

    # Owner: scheduling/queues.py
    sizes: FitIndex[Work] | None
    """In a mixed class, its queue by demand."""
    queue: OrderedDict[int, Work] | RankedQueue[Work]
    stuck_since: float = 0.0
    """When the front of its queue last moved."""

    # Owner: scheduling/leases.py
    prefetch_targets: dict[int, Worker] = {}
    """The workers that run its tasks, and may have room in their line."""

    # Owner: workers/
    unassigned: int = 0
    """How many of its leases wait for a worker."""


class Lease(Record, gc=False):
    """Resources that are taken from a pool, for an actor or for a line of tasks."""

    sched_class: SchedulingClass
    pool: ResourcePool
    gpus: GpuShares
    worker_kind: bytes

    # Owner: scheduling/leases.py
    demand: Demand
    """That of its work. For a line of tasks, it has the memory of the largest."""
    held: Demand
    """`demand` itself, or that without the CPU which it has lent out."""
    work: Work | None
    """Set until a worker is found."""
    worker: Worker | None = None
    blocked: bool = False
    """Its task waits in a `get`."""

    # Owner: workers/
    waits_in: WorkerPool | None = None
    """Where it waits for a worker."""


class Group(Record, weakref=True):
    """A placement group."""

    id: int
    spec: GroupSpec
    scope: Scope
    domain: Domain
    """Where the work for its bundles waits."""

    # Owner: scheduling/groups.py
    pools: list[ResourcePool | None]
    """For each bundle, its pool once it is placed."""
    stuck_since: float
    """When it began to wait."""
    state: GroupState = GroupState.PENDING
    awaited: dict[Obj, bytes] = {}
    """The objects of its `ready()`, and the value that each gets."""
    queue_key: object = None
    """Its key in `waiting_groups`, while it waits."""


# Workers


class WorkerPool(Record):
    """The workers of one kind on one node, and the leases that wait for one."""

    key: bytes
    """`kind`, encoded."""
    kind: wire.WorkerKind
    scope: Scope
    node: Node

    # Owner: workers/
    size: int = 0
    starting: int = 0
    """How many of its workers have yet to attach."""
    failed_starts: int = 0
    """How many in a row have died before they attached."""
    idle: OrderedDict[int, Worker] = field(default_factory=OrderedDict)
    """The next to work is the last. Those that have never worked, and so are cold, come first."""
    unassigned: OrderedDict[Lease, None] = field(default_factory=OrderedDict)


class KillReason(Struct, frozen=True):
    """Why a worker ends, and so what becomes of the task that it runs."""

    failure: wire.Failure
    may_retry: bool = False
    is_blameless: bool = False
    """The work did nothing wrong, so a task's retry is not counted."""
    is_own_memory: bool = False
    """It had too much memory, with no other task to blame."""
    used_bytes: int = 0
    """What it had, if it was stopped for memory."""


class Worker(JobClient, kw_only=True):
    worker_pool: WorkerPool

    # Owner: workers/
    state: WorkerState = WorkerState.STARTING
    idle_since: float = 0.0
    kill_reason: KillReason | None = None
    """Why we are killing it."""
    leftover_bytes: int = 0
    """What finished tasks have left in it, as it last said."""

    # Owner: scheduling/leases.py
    lease: Lease | None = None

    # Owner: work/definitions.py
    known: dict[int, Obj] = {}
    """The code and definitions that it has been sent."""
    calls: dict[int, int] = {}
    """By code, how many tasks with a `max_calls` it has run."""

    # Owner: work/tasks.py
    tasks: dict[int, Task] = {}
    """Its line: by ticket, in the order in which they run."""
    suspended: list[tuple[int, Task]] = []
    """With their tickets, the tasks that wait in it beneath its running one, the oldest first."""
    next_ticket: int = 1
    last_task_name: str = ""
    """The label of its output."""
    last_ended_task: int = 0

    # Owner: work/actors.py
    actor: Actor | None = None
    actor_name: str = ""
    actor_id: int = 0
    """These two are for its output and its calls, word of which may come after the actor's end."""
    actor_death: wire.Failure | None = None
    running: wire.Running | None = None
    """The calls of its actor to blame if it is stopped for memory."""

    # Owner: work/prefetch.py
    last_prefetched: int = 0
    """The last ticket in its line that another worker could run just as well."""

    # Owner: work/dispatch.py
    pace_s: float = 0.016
    """How long its recent tasks took, leaning to the slow side."""
    progress_at: float = 0.0
    """When it began its running task."""
    stalled: bool = False
    """Its running task has blocked or proved slow, so none should wait behind it."""
    ignored_s: float = 0.0
    """For how long, since it last finished one, it has had tasks and started none."""
    stuck: wire.Stuck | None = None
    """The `get` that has held it up for a while."""

    @property
    def is_unused(self) -> bool:
        """It has never been given a task."""
        return self.next_ticket == 1


# Work


class TaskDefinition(Record):
    """A function with its options."""

    obj: Obj
    """Counts the references to the definition."""
    code: Obj
    spec: TaskSpec
    retry_on: bytes
    """The exceptions that earn a retry, which only workers unpickle."""
    scope: Scope
    result_count: int
    """A generator has one: its end."""
    worker_kind: bytes
    """An encoded `wire.WorkerKind`."""

    # Owner: work/tasks.py
    classes: dict[tuple[int, int, int, int, int], SchedulingClass] = {}
    """A cache, by what else a task's class depends on."""


class Task(Record, gc=False):
    id: int
    definition: TaskDefinition
    args: bytes | None
    """With None, the last of `deps` holds them."""
    deps: tuple[Obj, ...]
    """The references among its arguments, whose values it waits for."""
    nested: tuple[Obj, ...]
    """The references inside its arguments."""
    owner: Client
    """Who submitted it."""
    parent: int
    """The task or actor call that submitted it, or 0."""
    depth: int
    """How many tasks lie between it and a driver or actor."""
    order: int
    """Its place among all submissions."""
    demand: Demand
    worker_kind: bytes
    """These two are its definition's. Scheduling goes by these alone."""

    # Owner: work/tasks.py
    retries_left: int
    """Negative for no limit."""
    submitted_at: float = 0.0
    attempts: int = 0
    """How many have ended."""
    error: ErrorText | None = None
    """That of its last failed attempt."""
    state: TaskState = TaskState.WAITING
    worker: Worker | None = None
    line_bytes: int = 0
    """What it was sent with, and what it is likely to add to the store or keeps in there."""
    max_colocated_tasks: int = 0
    """Set once it was twice stopped for its node's memory, so that it next runs among fewer."""
    weight: int = 0
    """Not 0 once it was kept out by its learned need: that need's bit length. Its like queue apart,
    so that lighter tasks can pass them."""
    needs_clean_worker: bool = False
    """It was once stopped for memory in a worker with leftovers."""
    cancel: wire.Cancel | None = None
    rerun: bool = False
    """It has finished before, and runs for results that were lost."""

    # Owner: work/streams.py
    yielded: int = 0
    """How many items its generator has made, in any try."""
    consumed: int = 0
    """How many of those the reader has taken."""

    # Owner: objects/
    outputs: dict[int, Obj] = {}
    """By index, those that still name it as their producer. A generator's end is at 0."""
    missing: int = 0
    """How many of its `deps` it waits for."""
    generation: int = 0
    """If it takes a stored result that is new, one more than that of the task which made it."""
    args_bytes: int = 0
    """What its `args` count for against the budget for inline values."""
    lineage_bytes: int = 0
    """Not 0 while it is kept, after its end, to make its results again."""

    # Owner: scheduling/memory.py
    stopped_at_bytes: int = 0
    """The most that it had when it was stopped for its node's memory."""
    times_stopped: int = 0

    # Owner: scheduling/queues.py
    sched_class: SchedulingClass | None = None
    """Where it queues, or last did."""

    # Owner: scheduling/leases.py
    lease: Lease | None = None
    """Set while it has resources and no worker."""


class Actor(Record):
    id: int
    spec: ActorSpec
    interface: bytes
    """Its methods, which only clients unpickle."""
    scope: Scope
    namespace: str
    handle: Obj
    """Counts the handles to it."""
    code: Obj
    order: int
    """Its place among all submissions."""
    near: int
    """The node of its creator."""
    demand: Demand
    worker_kind: bytes
    """An encoded `wire.WorkerKind`."""

    # Owner: work/actors.py
    args: bytes | None
    deps: tuple[Obj, ...]
    nested: tuple[Obj, ...]
    """These three are as a task's."""
    holds_arguments: bool = True
    """It may yet start or restart, and so needs them and its code."""
    state: ActorState = ActorState.WAITING
    worker: Worker | None = None
    restarts: int = 0
    started_at: float | None = None
    """When it was first given a worker."""
    alive_since: float | None = None
    """When its constructor returned in its present process."""
    quick_deaths: int = 0
    """How many of its processes in a row have died soon after their start."""
    has_crash_looped: bool = False
    """It has had to back off, and its driver has been told."""
    restart_at: float = 0.0
    """When it stops backing off."""
    restart_cause: str = ""
    """How its last process ended."""
    death: wire.Failure | None = None

    # Owner: work/callers.py
    watchers: dict[int, Client] = {}
    """Those who are told when it comes up or goes down."""

    # Owner: objects/
    missing: int = 0
    """How many of its `deps` it waits for."""

    # Owner: scheduling/queues.py
    sched_class: SchedulingClass | None = None
    """Where it queues, or last did."""

    # Owner: scheduling/leases.py
    lease: Lease | None = None
    """Set while it has resources and no worker."""


Work = Task | Actor
Role = TaskDefinition | Actor | Group | Task
"""An object may be a definition, a handle, a group's `ready()`, or a bounded generator's end."""
