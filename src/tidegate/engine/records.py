"""What an engine reports about itself."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

Section = Literal[
    "nodes",
    "clients",
    "workers",
    "tasks",
    "actors",
    "groups",
    "objects",
    "demand",
    "events",
    "history",
    "failures",
    "logs",
    "training",
    "maps",
    "timeline",
    "slowest",
    "profiles",
    "usage",
]
"""`usage` fills in the nodes' stores and the actors' memory, which means asking each node."""


class StoreRecord(Struct, frozen=True):
    """One node's object store."""

    capacity_bytes: int = 0
    used_bytes: int = 0
    objects_in_memory: int = 0
    spilled_bytes: int = 0
    objects_spilled: int = 0
    ever_spilled_bytes: int = 0
    objects_ever_spilled: int = 0


class NodeRecord(Struct, frozen=True):
    """One node, alive or dead, with its resources."""

    node_id: str
    state: Literal["STARTING", "ALIVE", "DRAINING", "DEAD"]
    total: dict[str, float]
    available: dict[str, float]
    labels: dict[str, str]
    is_head: bool
    pid: int | None = None
    host: str = "127.0.0.1"
    node_type: str | None = None
    workers: int = 0
    reason: str = ""
    """Why the node is being kept, or why it went."""
    store: StoreRecord = StoreRecord()


class ClientRecord(Struct, frozen=True):
    """A connected driver."""

    job_id: str
    pid: int
    name: str
    namespace: str
    started_at: float
    actors: int
    tasks_finished: int = 0
    tasks_unfinished: int = 0
    """These two leave out actors' calls. Only the embedded engine says."""


MAX_OUTPUT_LINES = 200
"""In the record of one task or actor."""


class TaskRecord(Struct, frozen=True):
    """A task or an actor's call. Its process and its times are those of its last attempt."""

    task_id: str
    name: str
    state: Literal["WAITING_FOR_ARGUMENTS", "QUEUED", "RUNNING", "FINISHED", "FAILED"]
    job_id: str
    resources: dict[str, float] = {}
    node_id: str | None = None
    pid: int | None = None
    started_at: float | None = None
    duration_s: float | None = None
    actor_id: str | None = None
    """Set for an actor's call."""
    attempts: int = 0
    """How many have started."""
    submitted_at: float | None = None
    ended_at: float | None = None
    peak_memory_bytes: int | None = None
    """The most that a task added to its worker, or that an actor had held by its call's end."""
    cancelled: bool = False
    """It is FAILED since the program cancelled it, killed its actor, or ended."""
    error_type: str | None = None
    error: str | None = None
    traceback: str | None = None
    """These three are of its last failed attempt, even if a later one has succeeded."""
    output: list[str] = []
    """The last lines that it printed."""
    is_output_cut: bool = False
    """Earlier lines may have been dropped."""
    item_index: int | None = None
    item: str | None = None
    """For a failed item of a map: its place among the inputs, and a short form of it."""
    is_batch: bool = False
    """It carries items of a map. They are counted and fail in its place."""


BATCH_FUNCTION = "tidegate_batch"
BATCH_ACTORS = frozenset({"PoolProcess", "InstanceProcess", "LoopProcess", "FarJournals"})
"""The function, on Ray, and the classes whose calls are a map's batches, or serve those."""


class SpanRecord(Struct, frozen=True):
    """A stretch of time in which one worker ran tasks of one name. With no name, several did."""

    pid: int
    name: str
    failed: bool
    started_at: float
    ended_at: float
    count: int
    task_id: str | None
    """Set if it was only one."""


class WorkerRecord(Struct, frozen=True):
    """One worker process."""

    worker_id: str
    node_id: str
    pid: int


class ActorRecord(Struct, frozen=True):
    """One actor, alive or dead, as a snapshot shows it."""

    actor_id: str
    class_name: str
    state: Literal["PENDING_CREATION", "ALIVE", "RESTARTING", "DEAD"]
    job_id: str
    name: str | None = None
    namespace: str = ""
    resources: dict[str, float] = {}
    node_id: str | None = None
    pid: int | None = None
    restarts: int = 0
    death_cause: str | None = None
    memory_bytes: int | None = None
    max_memory_bytes: int | None = None
    failed: bool = False
    """It is DEAD, and not because the program killed it, dropped it or ended."""
    restart_cause: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    last_call: str | None = None
    last_call_at: float | None = None
    peak_memory_bytes: int | None = None
    """The most that it was seen to use."""
    output: list[str] = []
    """The last lines that it printed."""
    is_output_cut: bool = False
    """Earlier lines may have been dropped."""


class GroupRecord(Struct, frozen=True):
    """One placement group, and where its bundles are."""

    group_id: str
    name: str
    state: Literal["PENDING", "CREATED", "RESCHEDULING", "REMOVED"]
    strategy: str
    bundles: list[dict[str, float]]
    bundle_nodes: list[str | None]
    job_id: str


class ReferenceRecord(Struct, frozen=True):
    """One holder's claim on one object."""

    object_id: str
    kind: Literal["LOCAL_REFERENCE", "ACTOR_HANDLE", "USED_BY_PENDING_TASK", "CAPTURED_IN_OBJECT"]
    holder: str
    size_bytes: int | None
    place: Literal["pending", "inline", "memory", "disk", "lost"]
    node_id: str | None = None
    pid: int | None = None
    made_at: str = ""
    """The file and line of the call that made it, where that is known."""


class DemandRecord(Struct, frozen=True):
    """Waiting work of one shape."""

    kind: Literal["task", "actor", "group", "request"]
    bundles: list[dict[str, float]]
    count: int
    feasible: bool
    lacks_memory: bool = False
    """All else that it needs is free."""


EventKind = Literal["kill", "death", "scaling", "warning", "exit", "failure"]
"""The last two are the ends of programs: in good order, and not."""


class EventRecord(Struct, frozen=True):
    """Something that happened in the cluster, such as a death, a kill or a warning."""

    at: float
    kind: EventKind
    message: str
    subject_id: str | None = None
    """The task, actor or job that it is about."""


class LogRecord(Struct, frozen=True):
    """One line that a worker printed. They are numbered from 1."""

    number: int
    at: float
    job_id: str
    node_id: str
    pid: int
    label: str
    is_stderr: bool
    text: str
    task_id: str | None = None
    actor_id: str | None = None


class TrainingRecord(Struct, frozen=True):
    """One call of `train.fit`."""

    run_id: str
    job_id: str
    library: str
    rounds: int
    state: Literal["RUNNING", "FINISHED", "FAILED", "LOST"]
    rounds_done: int
    workers: int
    curves: dict[str, list[tuple[int, float]]]
    """By metric, its value at up to about 200 of the rounds."""
    events: list[tuple[int, str]]
    reason: str = ""
    """Why it failed."""


MAX_TRAINING_JOBS = 20


MapKind = Literal["imap", "Pool", "Executor", "joblib"]


class MapRecord(Struct, frozen=True):
    """The items of one function in one `imap`, Pool, Executor or joblib call."""

    map_id: str
    job_id: str
    name: str
    kind: MapKind
    state: Literal["RUNNING", "FINISHED", "STOPPED"]
    total: int | None
    """Unknown while inputs without a length are being read."""
    done: int
    reused: int
    """Those of `done` that came from a cache."""
    retried: int
    failed: int
    started_at: float
    updated_at: float
    per_s: float
    """The items that ran in a second: of late, or once it has ended, over all of it."""
    left_s: float | None = None
    batches: int = 0
    """The tasks and calls that carry its items now."""
    count: int = 1
    """A process's maps of under half a second share a record for each name. It is of so many."""


MAX_MAPS = 200


_Summand = Annotated[int, Meta(ge=-(1 << 56), le=1 << 56)]
"""The head adds these up, and must be able to send the sum."""


class MapNews(Struct):
    """What has changed in one process's maps."""

    maps: list[MapRecord] = []
    failures: list[TaskRecord] = []
    done: _Summand = 0
    failed: _Summand = 0


class Costs(Struct):
    """The sums over the calls of one function, method or map, in a profiled program."""

    name: str
    calls: _Summand = 0
    submitted: _Summand = 0
    """The calls that were made one by one, and not by a map."""
    queued_s: float = 0.0
    pickle_arguments_s: float = 0.0
    unpickle_arguments_s: float = 0.0
    run_s: float = 0.0
    cpu_s: float = 0.0
    pickle_results_s: float = 0.0
    unpickle_results_s: float = 0.0
    argument_bytes: _Summand = 0
    result_bytes: _Summand = 0
    slowest_s: float = 0.0
    peak_memory_bytes: int = 0
    cpus: float = 0.0
    """These three are the most of any call. The memory is that of its whole worker."""

    def add(self, more: Costs) -> None:
        """Add the costs of further calls."""
        for name in self.__struct_fields__[1:]:
            own, other = getattr(self, name), getattr(more, name)
            setattr(self, name, max(own, other) if name in HIGHEST else own + other)


HIGHEST = "slowest_s", "peak_memory_bytes", "cpus"
MAX_PROFILES, MAX_PROFILED, OTHERS = 20, 500, "others"
"""Functions and lines beyond so many are summed under that name."""


class ProfileRecord(Struct):
    """Where the time of one profiled program went, since its `init`."""

    job_id: str = ""
    costs: dict[str, Costs] = {}
    wall_s: float = 0.0
    capacity_s: float = 0.0
    """`wall_s` times the cluster's CPUs."""
    memory_wait_s: float = 0.0
    """How long work has waited for nothing but memory."""
    driver_s: dict[str, float] = {}
    """By line, the time that the driver spent outside tidegate."""

    def add(self, more: ProfileRecord) -> None:
        """Add what has been measured since."""
        self.wall_s += more.wall_s
        self.capacity_s += more.capacity_s
        self.memory_wait_s += more.memory_wait_s
        for name, costs in more.costs.items():
            name = name if name in self.costs or len(self.costs) < MAX_PROFILED else OTHERS
            self.costs.setdefault(name, Costs(name)).add(costs)
        for line, spent_s in more.driver_s.items():
            line = line if line in self.driver_s or len(self.driver_s) < MAX_PROFILED else OTHERS
            self.driver_s[line] = self.driver_s.get(line, 0.0) + spent_s


def mark_if_lost(record: TrainingRecord, live_jobs: set[str]) -> TrainingRecord:
    """A driver that is killed cannot say that its training has ended."""
    lost = record.state == "RUNNING" and record.job_id not in live_jobs
    return structs.replace(record, state="LOST") if lost else record


class Running(Struct):
    pid: int | None
    actor_id: str | None = None


class Explanation(Struct):
    sentences: list[str]
    running: list[Running] = []
    """The tasks and actors that the sentences place in a process."""


class Snapshot(Struct):
    """The cluster at one moment. Sections that were not asked for are empty."""

    taken_at: float
    nodes: list[NodeRecord] = []
    clients: list[ClientRecord] = []
    workers: list[WorkerRecord] = []
    tasks: list[TaskRecord] = []
    actors: list[ActorRecord] = []
    groups: list[GroupRecord] = []
    objects: list[ReferenceRecord] = []
    demand: list[DemandRecord] = []
    events: list[EventRecord] = []
    history: list[TaskRecord] = []
    logs: list[LogRecord] = []
    training: list[TrainingRecord] = []
    """These last four are bounded, and have the newest first."""
    totals: dict[str, int] = {}
    """Full counts, which the lists may have been cut short of."""
    failures: list[TaskRecord] = []
    """The failed ones of `history`: causes before their consequences, and the newest first, but
    with one of each name and error type before all others."""
    cut: list[str] = []
    """The sections that had more rows than the limit."""
    has_autoscaler: bool = False
    """Only the embedded engine says."""
    failure_counts: list[tuple[str, str | None, int]] = []
    """With `failures`: each name and error type, and how many such failures are kept."""
    maps: list[MapRecord] = []
    """Those that run, and then the newest. `totals` count each item as a task, and no batch."""
    timeline: list[SpanRecord] = []
    slowest: list[TaskRecord] = []
    """These two cover all ended tasks and calls, also those that `history` has forgotten."""
    profiles: list[ProfileRecord] = []
    """Of the last programs that ran under `tidegate run --profile`."""


class Context(Struct, frozen=True):
    """Where the calling code runs."""

    job_id: str
    node_id: str
    worker_id: str
    namespace: str
    address: str
    runtime_env: dict[str, object]
    node_labels: dict[str, str]
    host: str = "127.0.0.1"
    task_id: str | None = None
    task_name: str | None = None
    actor_id: str | None = None
    actor_name: str | None = None
    restarted: bool = False
    cancelled: bool = False
    group_id: str | None = None
    captures_children: bool = False
    resources: dict[str, float] = {}
    gpu_ids: list[str] = []
    function_name: str | None = None
    session_name: str = ""
    temp_dir: str = ""
