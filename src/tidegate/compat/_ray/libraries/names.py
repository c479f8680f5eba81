"""Which of Ray's names are replaced, and by what."""

from __future__ import annotations

from tidegate.compat._finder import names

_HERE = __name__.rpartition(".")[0]
_CORE = _HERE.rpartition(".")[0]
_STAY_RAYS = tuple(f"{_CORE}.{name}:" for name in ("refused", "runtime_env", "settings", "version"))
"""What these stand in for needs no cluster, so the originals serve."""

_PICKLING = {
    "CloudPickler": "tidegate.serialization.pickler:Pickler",
    "Pickler": "tidegate.serialization.pickler:Pickler",
    "dump": f"{_HERE}.serialization:dump",
    "dumps": f"{_CORE}.lifecycle:dumps",
}

PRIVATE: dict[str, dict[str, str]] = {
    "ray.autoscaler.sdk": names(f"{_HERE}.cluster", "request_resources"),
    "ray.cloudpickle": _PICKLING,
    "ray.cloudpickle.cloudpickle": _PICKLING,
    "ray.job_config": names(f"{_CORE}.settings", "JobConfig"),
    "ray.experimental.internal_kv": {
        "global_gcs_client": f"{_HERE}.key_values:client",
        "_internal_kv_initialized": "tidegate:is_initialized",
    },
    "ray.experimental.locations": names(
        f"{_HERE}.objects", "get_local_object_locations get_object_locations"
    ),
    "ray.train._internal.session": {"ray_queue": f"{_HERE}.result_queue"},
    "ray.util.rpdb": names("tidegate.debugging.breakpoints", "set_trace"),
    "ray._private.internal_api": names(
        f"{_HERE}.cluster",
        "get_local_ongoing_lineage_reconstruction_tasks get_memory_info_reply",
        "free get_state_from_address",
    ),
    "ray._private.state": names(f"{_HERE}.cluster", "actors state total_resources_per_node"),
    "ray._private.worker": names(f"{_HERE}.process", "global_worker"),
}

AFTER_IMPORT = {
    "ray.data._internal.execution.operators.actor_pool_map_operator": (
        f"{_HERE}.pools:make_preemptible"
    ),
    "ray.train.v2._internal.execution.controller.controller": f"{_HERE}.train:poll_often",
    "ray.train.v2._internal.execution.controller.placement_group_cleaner": (
        f"{_HERE}.train:stop_cleaner_at_once"
    ),
    "ray.train.v2._internal.execution.scaling_policy.elastic": (
        f"{_HERE}.train:leave_out_lost_nodes"
    ),
}
"""Each is called with its module."""


def public_names(table: dict[str, str]) -> dict[str, str]:
    return {name: source for name, source in table.items() if not source.startswith(_STAY_RAYS)}
