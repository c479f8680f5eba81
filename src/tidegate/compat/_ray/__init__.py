"""Ray Core's modules, and where each of their names is in tidegate."""

from __future__ import annotations

from tidegate import exceptions
from tidegate.compat._finder import names
from tidegate.compat._ray import accelerators

_HERE = __name__
_TEST_UTILS = names(
    f"{_HERE}.test_utils", "SignalActor async_wait_for_condition wait_for_condition"
)
_RUNTIME_ENV = names(f"{_HERE}.runtime_env", "RuntimeEnv RuntimeEnvConfig")
_POOL = names("tidegate.util.multiprocessing", "JoinableQueue Pool TimeoutError")
_STATE = names(
    "tidegate.util.state",
    "get_actor get_job get_node get_placement_group get_task list_actors list_cluster_events",
    "get_log get_objects get_worker list_logs summarize_actors summarize_objects summarize_tasks",
    "list_jobs list_nodes list_objects list_placement_groups list_tasks list_workers",
)
_GROUPS = (
    "get_current_placement_group get_placement_group placement_group placement_group_table "
    "remove_placement_group"
)
_DAG = names(
    "tidegate.api.graphs",
    "ClassMethodNode ClassNode DAGInputData DAGNode FunctionNode InputAttributeNode InputNode",
    "MultiOutputNode",
)
_LOG_ONCE = names(
    f"{_HERE}.log_once", "disable_log_once_globally enable_periodic_logging log_once reset_log_once"
)
_CONSTANTS = names(f"{_HERE}.settings", "REDIS_DEFAULT_PASSWORD")
_MEMORY = names(f"{_HERE}.memory", "memory_summary")

MODULES: dict[str, dict[str, str]] = {
    "ray": names(
        "tidegate",
        "ActorID DynamicObjectRefGenerator JobID NodeID ObjectRef ObjectRefGenerator",
        "PlacementGroupID TaskID WorkerID available_resources cancel cluster_resources get",
        "get_actor get_gpu_ids kill method nodes remote",
        "timeline wait",
    )
    | names(f"{_HERE}.lifecycle", "get_runtime_context init is_initialized put shutdown")
    | names(
        f"{_HERE}.settings",
        "ActorClassID ClusterID FunctionID Language LoggingConfig SCRIPT_MODE UniqueID WORKER_MODE",
    )
    | names(f"{_HERE}.version", "__commit__ __version__")
    | {"__file__": f"{_HERE}.version:file"}
    | names(f"{_HERE}.refused", "ClientBuilder client cpp_function java_actor_class java_function")
    | {"ObjectID": "tidegate:ObjectRef"},
    "ray.actor": names(
        "tidegate.actor",
        "ActorClass ActorClassInheritanceException ActorHandle ActorMethod exit_actor method",
    )
    | {"ActorProxy": "tidegate.actor:ActorHandle"},
    "ray.autoscaler": {},
    "ray.autoscaler.sdk": names("tidegate", "request_resources"),
    "ray.cloudpickle": names("cloudpickle", "CloudPickler dump load loads register_pickle_by_value")
    | names("cloudpickle", "unregister_pickle_by_value")
    | names(f"{_HERE}.lifecycle", "dumps"),
    "ray.cluster_utils": names(
        f"{_HERE}.clusters", "AutoscalingCluster Cluster cluster_not_supported"
    ),
    "ray.dag": _DAG,
    **{f"ray.dag.{part}_node": _DAG for part in ("class", "dag", "function", "input", "output")},
    "ray.data": names(f"{_HERE}.lifecycle", "from_pandas_refs"),
    "ray.exceptions": names("tidegate.exceptions", *exceptions.__all__)
    | names(
        f"{_HERE}.refused",
        "ActorHandleNotFoundError AuthenticationError CrossLanguageError GcsPassiveError",
        "OufOfBandObjectRefSerializationException PlasmaObjectNotAvailable",
        "RayCgraphCapacityExceeded RayChannelError RayChannelTimeoutError RayDirectTransportError",
        "ReferenceCountingAssertionError RpcError StreamingGeneratorReplayInconsistentError",
        "UserCodeException",
    ),
    "ray.experimental": {},
    "ray.experimental.tqdm_ray": names(f"{_HERE}.tqdm_ray", "safe_print tqdm"),
    "ray.job_config": names(f"{_HERE}.settings", "JobConfig"),
    "ray.ray_constants": _CONSTANTS,
    "ray.remote_function": names("tidegate", "RemoteFunction"),
    "ray.runtime_context": names("tidegate.api.context", "RuntimeContext get_runtime_context"),
    "ray.runtime_env": _RUNTIME_ENV,
    "ray.tests": {},
    "ray.tests.conftest": names(
        "tidegate.pytest_plugin", "ray_start_cluster ray_start_regular shutdown_only"
    ),
    "ray.types": names("tidegate", "ObjectRef"),
    "ray.util": names(
        "tidegate.util",
        _GROUPS,
        "ActorPool as_completed deregister_serializer get_node_ip_address inspect_serializability",
        "list_named_actors map_unordered register_serializer",
    )
    | _LOG_ONCE
    | names(f"{_HERE}.settings", "get_node_instance_id")
    | names(f"{_HERE}.refused", "connect disconnect"),
    "ray.util.accelerators": names(
        f"{_HERE}.accelerators", *filter(str.isupper, vars(accelerators))
    ),
    "ray.util.actor_pool": names("tidegate.util", "ActorPool"),
    "ray.util.annotations": names(f"{_HERE}.settings", "Deprecated DeveloperAPI PublicAPI"),
    "ray.util.check_serialize": names(
        "tidegate.util.serialization", "FailureTuple inspect_serializability"
    ),
    "ray.util.debug": _LOG_ONCE,
    "ray.util.helpers": names("tidegate.util", "as_completed map_unordered"),
    "ray.util.joblib": names("tidegate.util.joblib", "register_ray"),
    "ray.util.metrics": names(f"{_HERE}.metrics", "Counter Gauge Histogram Metric"),
    "ray.util.multiprocessing": _POOL,
    "ray.util.multiprocessing.pool": _POOL,
    "ray.util.pdb": names("tidegate.debugging.breakpoints", "set_trace"),
    "ray.util.placement_group": names("tidegate.api.placement", "PlacementGroup", _GROUPS),
    "ray.util.queue": names("tidegate.util.queue", "Empty Full Queue"),
    "ray.util.scheduling_strategies": names(
        "tidegate.util.scheduling_strategies",
        "In NodeAffinitySchedulingStrategy NodeLabelSchedulingStrategy NotIn",
        "DoesNotExist Exists PlacementGroupSchedulingStrategy",
    )
    | names(f"{_HERE}.settings", "SchedulingStrategyT"),
    "ray.util.serialization": names("tidegate.util", "deregister_serializer register_serializer"),
    "ray.util.state": _STATE,
    "ray.util.state.api": _STATE,
    "ray._raylet": names("tidegate", "DynamicObjectRefGenerator ObjectRef ObjectRefGenerator"),
    "ray._common": {},
    "ray._common.test_utils": _TEST_UTILS,
    "ray._private": {},
    "ray._private.internal_api": _MEMORY,
    "ray._private.ray_constants": _CONSTANTS,
    "ray._private.services": names("tidegate.util", "get_node_ip_address"),
    "ray._private.test_utils": _TEST_UTILS,
}

NEVER_REAL = {"ray.job_submission", "ray.llm", "ray.serve", "ray.workflow"}
"""These need Ray's own processes. All else that the tables lack comes from the installed Ray."""


def missing(name: str) -> str:
    if name not in NEVER_REAL:
        return f"No module named {name!r}: it is neither tidegate's nor that of an installed Ray."
    return (
        f"{name} is a part of Ray that tidegate lacks: the embedded engine runs Core, Tune, Train, "
        "Data and RLlib. For the real Ray, use the Ray engine: `tidegate run --engine ray ...`."
    )
