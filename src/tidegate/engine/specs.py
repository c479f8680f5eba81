"""What the API asks of an engine. Everything here has been checked already."""

from __future__ import annotations

import pickle
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

UNIT = 10_000
"""Resources are integers, in 1/10,000 of a unit, so that fractions add up exactly."""

STREAMING = -1
"""The `num_returns` of a generator whose items are handed out as they come."""

MAX_RETURNS = 1_000_000

SYSTEM_GROUP = "_ray_system"
"""A concurrency group that every actor has, for health checks that must not wait in line."""

# The bounds are checked as a message is decoded.
Demand = tuple[tuple[str, Annotated[int, Meta(gt=0)]], ...]
"""Amounts by resource name, sorted, without zeros. Memory is in bytes; all else in UNITs."""

Selector = tuple[tuple[str, str], ...]
"""Labels, each with a condition: `a`, `in(a,b)` or `exists()`, perhaps after a `!`."""

NODE_ID_LABEL = "ray.io/node-id"

Strategy = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]


def to_demand(amounts: dict[str, float]) -> Demand:
    scaled = ((name, round(amount * _scale(name))) for name, amount in amounts.items())
    return tuple(sorted((name, amount) for name, amount in scaled if amount))


def to_amounts(demand: Demand | dict[str, int]) -> dict[str, float]:
    return {name: amount / _scale(name) for name, amount in dict(demand).items()}


def parse_condition(condition: str) -> tuple[bool, list[str] | None]:
    """Return whether it is negated, and the values that it names, or None for any value."""
    wanted = condition.removeprefix("!")
    listed = wanted.startswith("in(") and wanted.endswith(")")
    values = [value.strip() for value in wanted[3:-1].split(",")] if listed else [wanted]
    return wanted != condition, None if wanted == "exists()" else values


def _check_demands(*demands: Demand) -> None:
    if any(len(dict(demand)) < len(demand) for demand in demands):
        raise ValueError("A demand names a resource twice.")


def _scale(name: str) -> int:
    return 1 if name in ("memory", "object_store_memory") else UNIT


STAGE_VARIABLE = "TIDEGATE_STAGE"


class RuntimeEnv(Struct, frozen=True, array_like=True):
    env_vars: tuple[tuple[str, str], ...] = ()
    working_dir: str | None = None
    py_modules: tuple[str, ...] = ()
    pickled_for_ray: bytes = b""
    package_folder: str | None = None
    """Where the embedded engine has installed `pip` or `uv`; "" if nothing was missing."""
    setup_hook: bytes = b""
    """For the embedded engine's workers: a pickled function, or its name."""

    def for_ray(self) -> dict[str, Any]:
        """Return the entries beyond variables and local paths, such as `pip`."""
        return pickle.loads(self.pickled_for_ray) if self.pickled_for_ray else {}

    def under(self, parent: RuntimeEnv) -> RuntimeEnv:
        """Return this environment with what it leaves open filled in from `parent`."""
        return RuntimeEnv(
            tuple(sorted((dict(parent.env_vars) | dict(self.env_vars)).items())),
            self.working_dir or parent.working_dir,
            self.py_modules or parent.py_modules,
            self.pickled_for_ray or parent.pickled_for_ray,
            parent.package_folder if self.package_folder is None else self.package_folder,
            self.setup_hook or parent.setup_hook,
        )

    def as_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"env_vars": dict(self.env_vars), "working_dir": self.working_dir}
        for_ray = self.for_ray()
        fields["py_modules"] = [*self.py_modules, *for_ray.pop("py_modules", ())]
        return {name: value for name, value in fields.items() if value} | for_ray


class GroupSpec(Struct, frozen=True, array_like=True):
    bundles: Annotated[tuple[Demand, ...], Meta(min_length=1)]
    strategy: Strategy
    name: str = ""
    detached: bool = False
    selectors: tuple[Selector, ...] = ()
    """One for each bundle, or none at all."""
    shared_label: str = ""
    """All its nodes must have the same value of this label."""

    def __post_init__(self) -> None:
        _check_demands(*self.bundles)
        if len(self.selectors) not in (0, len(self.bundles)):
            raise ValueError("A group has a selector for each bundle, or for none.")


class Placement(Struct, frozen=True, array_like=True):
    """Where work may run."""

    spread: bool = False
    node_id: str | None = None
    soft: bool = False
    labels: Selector = ()
    group_id: str | None = None
    bundle_index: int = -1
    capture_children: bool = False
    fallbacks: tuple[Selector, ...] = ()
    """Each stands in for `labels` if no node could run the work under those before it."""
    preferred_labels: Selector = ()


class Needs(Struct, frozen=True, array_like=True):
    """What a task or an actor needs of the worker that runs it."""

    demand: Demand = ()
    placement: Placement | None = None
    """None: anywhere, or the parent's group if that captures its children."""
    runtime_env: RuntimeEnv = RuntimeEnv()
    max_memory_bytes: int | None = None
    priority: int | None = None
    """Higher goes first. None: the parent's, or 0."""

    def __post_init__(self) -> None:
        _check_demands(self.demand)


class TaskSpec(Struct, frozen=True, array_like=True):
    name: str
    needs: Needs
    num_returns: Annotated[int, Meta(ge=STREAMING, le=MAX_RETURNS)] = 1
    max_retries: int = 3
    max_calls: int = 0
    run_ahead: int = -1
    """How many items a generator may make beyond those taken; -1 for no bound."""
    retry_over_limit: bool = False
    timeout_s: Annotated[float, Meta(gt=0)] | None = None
    retry_timeout: bool = False
    is_dynamic: bool = False
    """Its one result is a `DynamicObjectRefGenerator` of what it yields."""
    retry_backoff_s: Annotated[float, Meta(ge=0)] | None = None
    is_batch: bool = False
    """It carries items of a map, which are counted in its place."""


class MethodSpec(Struct, frozen=True, array_like=True):
    method: str
    name: str
    num_returns: int = 1
    max_retries: int = 0
    concurrency_group: str | None = None
    run_ahead: int = -1
    is_dynamic: bool = False


class ActorSpec(Struct, frozen=True, array_like=True):
    class_name: str
    needs: Needs
    wants_cpu_node: bool = False
    """An actor with no stated resources holds none, but starts only on a node with CPUs."""
    name: str | None = None
    namespace: str | None = None
    detached: bool = False
    get_if_exists: bool = False
    max_restarts: int = 0
    max_pending_calls: int = -1
    max_concurrency: int = 1
    concurrency_groups: tuple[tuple[str, int], ...] = ()
    is_async: bool = False
    out_of_order: bool = False
    preemptible: bool = False
    """Its maker replaces it if it is preempted, and does not need its like to run beside it."""
    keeps_state: bool = False
    """It has a checkpoint, and itself fails a call that keeps killing it."""


RetryOn = bool | tuple[type[BaseException], ...]
"""Which of the user's exceptions earn a retry: none, all, or those of some classes."""


class NodeSpec(Struct, frozen=True):
    """A node to start. What is None is taken from the machine."""

    num_cpus: float | None = None
    num_gpus: int | None = None
    resources: dict[str, float] = {}
    object_store_bytes: int | None = None
    memory_bytes: int | None = None
    labels: dict[str, str] = {}
    spill_folder: str | None = None


class NodeType(Struct, frozen=True):
    node: NodeSpec
    min_workers: int = 0
    max_workers: int = 0


class ScalingSpec(Struct, frozen=True):
    node_types: dict[str, NodeType]
    idle_timeout_s: float = 300.0
    max_workers: int | None = None
    evacuate_idle_nodes: bool = False


class InitSpec(Struct, frozen=True):
    address: str | None = None
    node: NodeSpec = NodeSpec()
    namespace: str | None = None
    runtime_env: RuntimeEnv = RuntimeEnv()
    log_to_driver: bool = True
    preload: bool | tuple[str, ...] = True
    """Whether workers are born with the libraries in use, or with just which modules."""
