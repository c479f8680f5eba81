"""All that the API knows about an engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from tidegate.engine.records import Explanation
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator
from tidegate.engine.selection import EVERYTHING, Selection
from tidegate.engine.specs import (
    ActorSpec,
    Demand,
    GroupSpec,
    MethodSpec,
    RetryOn,
    Selector,
    TaskSpec,
)

if TYPE_CHECKING:
    from tidegate.engine.metrics import Series
    from tidegate.engine.records import (
        Context,
        GroupRecord,
        MapNews,
        ProfileRecord,
        Section,
        Snapshot,
        TrainingRecord,
    )

T = TypeVar("T")

Submit = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Starts one call. Returns a reference, a list of them, a generator or None, by `num_returns`."""

Waitable = ObjectRef[Any] | ObjectRefGenerator[Any]
Binding = tuple["Engine", Submit, Callable[[], bool]]
"""With what says whether the code has changed since it was sent."""


class Code:
    """A function or class, and the place where an engine keeps what it sent of it."""

    OBJECTS, REFERENCES = 1, 2

    __slots__ = (
        *("bindings", "engine", "export", "exported", "is_carrier", "is_given"),
        *("methods", "name", "target"),
    )

    def __init__(self, target: Any, name: str, methods: dict[str, bool] | None = None) -> None:
        self.target = target
        self.name = name
        self.methods = methods or {}
        """A class's methods that can be called remotely, and whether each is a generator."""
        self.engine: Engine | None = None
        self.exported: Any = None
        self.export: Any = None
        """`usercode`'s note of what went with it."""
        self.is_given = 0
        """The most that its calls have had as arguments, beyond numbers and text."""
        self.is_carrier = False
        """It runs calls that each bring their caller's folder and environment."""
        self.bindings: dict[object, Binding] = {}
        """The API's own note of what an engine's `bind` has returned for this code."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.target, self.name, self.methods)


class ActorClient(Protocol):
    """The engine's half of an actor handle. It can be pickled, and keeps the actor alive.

    A pickle made by hand pins the actor for good, unless the pickler prefers the `reduce_unpinned`
    that this or one of its parts may have.
    """

    @property
    def actor_id(self) -> str: ...

    def bind(self, spec: MethodSpec, retry_on: RetryOn) -> Submit: ...

    def kill(self, no_restart: bool) -> None: ...


class Engine(Protocol):
    """One process's connection to a cluster."""

    @property
    def name(self) -> str: ...

    @property
    def is_driver(self) -> bool: ...

    @property
    def owns_cluster(self) -> bool:
        """Whether the cluster ends with this process."""

    @property
    def snapshot_lag_s(self) -> float:
        """How long it can take until snapshots have a task's end."""

    @property
    def pickler(self) -> type:
        """The cloudpickle that it sends values with. Another would make twins of classes."""

    @property
    def debug_folder(self) -> str:
        """Where workers on this host have their sockets while they wait for a debugger."""

    def shutdown(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: let go of the parent's connection without disturbing it."""

    def update_serializer(self, cls: type) -> None:
        """Take note that `serializers.custom` has changed for this class."""

    def context(self) -> Context: ...

    def snapshot(
        self,
        sections: Sequence[Section],
        limit: int | None = None,
        selection: Selection = EVERYTHING,
    ) -> Snapshot: ...

    def await_end(self) -> Callable[[], Snapshot | None]:
        """Ask for a last snapshot when the cluster ends. Return what gives it, once it has come."""

    def tell_of_end(self, error: str | None) -> None:
        """The program is about to shut down. `error` is the traceback, if an exception is why."""

    def explain(self, subject: ObjectRef[Any] | str | None) -> Explanation:
        """Return sentences on a reference or an id, or with None, on whatever waits."""

    def tell_of_training(self, record: TrainingRecord) -> None:
        """Keep it for snapshots, in place of the last with its `run_id`."""

    def tell_of_maps(self, news: MapNews) -> None:
        """Keep it for snapshots. The engine gives each failed item its id."""

    def tell_of_profile(self, news: ProfileRecord) -> None:
        """Add it to its job's profile."""

    def tell_driver(self, kind: str, line: str) -> None:
        """Have the job's driver print a line. Repeats of one `kind` are summed up."""

    def show_bars(self, lines: list[str]) -> None:
        """From a worker: have the driver draw these in place of its earlier progress bars."""

    def send_log_record(self, pickled: bytes) -> None:
        """From a worker: have the driver pass this to `log_records.receive`."""

    def print_bare(self, is_bare: bool) -> None:
        """In a worker: whether what it prints from now on reaches the driver with no prefix."""

    def flush_output(self) -> None:
        """Return once what workers have printed so far has been passed on, if that can be told."""

    def add_metrics(self, changes: list[Series]) -> None:
        """Add what this process has recorded since the last call."""

    def read_metrics(self) -> list[Series]:
        """Return the sums of what all programs have recorded."""

    # Objects

    def put(self, value: Any) -> ObjectRef[Any]: ...

    def get(self, refs: Sequence[ObjectRef[Any]], timeout_s: float | None) -> list[Any]: ...

    def wait(
        self, items: list[Any], count: int, timeout_s: float | None, fetch_local: bool
    ) -> tuple[list[Any], list[Any]]:
        """Split `items`, in their order, into at most `count` ready ones and the rest."""

    # Tasks and actors

    def bind(self, code: Code, spec: TaskSpec, retry_on: RetryOn) -> Submit: ...

    def cancel(self, item: Waitable, force: bool, recursive: bool) -> None: ...

    def cancel_all(self, force: bool) -> None:
        """In a driver: cancel its tasks and its calls to actors, and all that those started."""

    def create_actor(
        self,
        code: Code,
        spec: ActorSpec,
        interface: bytes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[ActorClient, bytes]:
        """Start an actor, or find it under `get_if_exists`.

        `interface` is the API's own note of the actor's methods. The engine keeps it, and hands it
        back with every client that it makes.
        """

    def get_actor(self, name: str, namespace: str | None) -> tuple[ActorClient, bytes] | None: ...

    def current_actor(self) -> tuple[ActorClient, bytes] | None: ...

    def exit_actor(self) -> NoReturn: ...

    def run_timed(
        self, name: str, timeout_s: float, function: Callable[..., T], args: tuple[Any, ...]
    ) -> T:
        """In an actor's call: run it as a task with `timeout_s`. The actor ends if it is late."""

    # Placement groups and scaling

    def create_group(self, spec: GroupSpec) -> str: ...

    def group_ready(self, group_id: str, value: Any) -> ObjectRef[Any]:
        """Return a reference that takes `value` once the group is placed."""

    def wait_for_group(self, group_id: str, timeout_s: float | None) -> bool:
        """Return whether the group is placed in time. One that was removed is not."""

    def remove_group(self, group_id: str) -> None: ...

    def find_group(self, group_id: str | None, name: str | None) -> GroupRecord | None: ...

    def request_resources(self, bundles: Sequence[Demand], selectors: dict[int, Selector]) -> None:
        """`selectors` has those of some bundles, by their index."""

    def drain_node(self, node_id: str, deadline_s: float | None) -> None: ...
