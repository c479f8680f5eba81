"""`ray.cluster_utils`: tidegate's clusters, with the arguments that only tune Ray."""

from __future__ import annotations

import os
from typing import Any

from tidegate import cluster_utils
from tidegate.compat._ray.lifecycle import without_tuning

cluster_not_supported = False

_NODE_TUNING = (
    *("dashboard_agent_listen_port", "gcs_server_port", "max_worker_port", "metrics_export_port"),
    *("min_worker_port", "node_ip_address", "node_manager_port", "node_name"),
    *("object_manager_port", "plasma_directory", "redis_password", "temp_dir"),
    *(
        "enable_object_reconstruction",
        "include_log_monitor",
        "no_monitor",
        "ray_client_server_port",
    ),
)


class Cluster(cluster_utils.Cluster):
    """It always ends with its process, and needs no token."""

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: dict[str, Any] | None = None,
        shutdown_at_exit: bool = True,
        enable_token_auth: bool = True,
    ) -> None:
        super().__init__(initialize_head, connect, head_node_args)

    @property
    def gcs_address(self) -> str | None:
        return self.address

    def add_node(self, wait: bool = True, **node_args: Any) -> cluster_utils.ClusterNode:
        return super().add_node(wait, **without_tuning(node_args, _NODE_TUNING))

    def remaining_processes_alive(self) -> bool:
        try:
            self.wait_for_nodes()
        except TimeoutError:
            return False
        return True


class AutoscalingCluster(cluster_utils.AutoscalingCluster):
    def __init__(
        self,
        head_resources: dict[str, Any],
        worker_node_types: dict[str, Any],
        autoscaler_v2: bool = False,
        enable_token_auth: bool = True,
        **config_kwargs: Any,
    ) -> None:
        config = without_tuning(config_kwargs, ("upscaling_speed",))
        super().__init__(head_resources, worker_node_types, **config)

    def start(self, _system_config: Any = None, override_env: dict[str, str] | None = None) -> None:
        """Workers get their driver's environment, so `override_env` is set in this process."""
        os.environ.update(override_env or {})
        super().start()
