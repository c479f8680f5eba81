"""Where the calling code runs, as Ray tells it."""

from __future__ import annotations

import functools
from typing import Any

import ray

from tidegate.engine.records import Context
from tidegate.engine.specs import RuntimeEnv
from tidegate.on_ray.worker import names


class ContextReader:
    def __init__(self, base_env: RuntimeEnv) -> None:
        self._base_env, self._theirs = base_env, ray.get_runtime_context()

    def read(self) -> Context:
        theirs = self._theirs
        return Context(
            job_id=theirs.get_job_id(),
            node_id=theirs.get_node_id(),
            worker_id=theirs.get_worker_id(),
            namespace=theirs.namespace,
            address=theirs.gcs_address,
            runtime_env=self._base_env.as_dict() | dict(theirs.runtime_env),
            node_labels=self._node_labels,
            host=theirs.worker.node_ip_address,
            session_name=theirs.worker.node.session_name,
            temp_dir=theirs.worker.node.get_temp_dir_path(),
            **(_running(theirs) if theirs.worker.mode == ray.WORKER_MODE else {}),
        )

    @functools.cached_property
    def _node_labels(self) -> dict[str, str]:
        # Ray 2.52's `get_node_labels` fails in a driver that started its node.
        own = (node for node in ray.nodes() if node["NodeID"] == self._theirs.get_node_id())
        return dict(next(own, {"Labels": {}})["Labels"])


def _running(theirs: Any) -> dict[str, Any]:
    actor_id, worker = theirs.get_actor_id(), theirs.worker
    is_async = worker.core_worker.current_actor_is_asyncio()
    return {
        "task_id": theirs.get_task_id(),
        "task_name": theirs.get_task_name(),
        "function_name": names.translate(theirs.get_task_function_name()),
        "actor_id": actor_id,
        "actor_name": actor_id and theirs.get_actor_name(),
        "restarted": bool(actor_id) and _has_restarted(actor_id),
        "cancelled": not is_async and getattr(worker, "is_canceled", False),
        "group_id": theirs.get_placement_group_id(),
        "captures_children": theirs.should_capture_child_tasks_in_placement_group,
        "resources": theirs.get_assigned_resources(),
        "gpu_ids": [str(gpu) for gpu in ray.get_gpu_ids()],
    }


@functools.cache
def _has_restarted(actor_id: str) -> bool:
    """Ray's own way of asking prints a warning about Ray's own code."""
    return bool(ray._private.state.actors(actor_id)["NumRestarts"])
