"""Settings and addresses that messages carry."""

from typing import Literal

from msgspec import Struct

from tidegate.engine.specs import Demand, RuntimeEnv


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
    max_workers: int
    is_forked_from_driver: bool = False


class WarmStart(Struct, frozen=True):
    """How a job's workers come by their libraries."""

    way: Literal["driver", "template", "named", "off"] = "off"
    why: str = ""
    """For "template": why not "driver"."""
    modules: tuple[str, ...] = ()
    """Those named, or the packages that the driver had."""


class JobConfig(Struct, frozen=True):
    name: str
    namespace: str
    sys_path: list[bytes]
    cwd: bytes
    environ: dict[bytes, bytes]
    runtime_env: RuntimeEnv
    log_to_driver: bool
    warm_start: WarmStart = WarmStart()
    priority: int = 0
    """The work of a job with a higher one goes first."""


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


class ClientIdentity(Struct, frozen=True):
    """Where a driver or worker sits in the cluster."""

    cluster: str
    number: int
    job: int
    node: int
    node_labels: dict[str, str]
    arena: Descriptor
