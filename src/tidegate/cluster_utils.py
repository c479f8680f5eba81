"""Clusters of several nodes on this machine. Each node is a real process with its own store."""

from __future__ import annotations

import atexit
from typing import Any, NamedTuple, Self

from tidegate.api import checks, cluster_config, lifecycle
from tidegate.embedded.client.engine import EmbeddedEngine
from tidegate.embedded.forking.launch import HeadProcess, node_config
from tidegate.embedded.startup import connect
from tidegate.embedded.transport import folder
from tidegate.engine import current
from tidegate.engine.specs import NodeSpec, ScalingSpec

__all__ = ["AutoscalingCluster", "Cluster", "ClusterNode"]

_NODE_OPTIONS = (
    "labels",
    "memory",
    "num_cpus",
    "num_gpus",
    "object_spilling_directory",
    "object_store_memory",
    "resources",
)


class ClusterNode(NamedTuple):
    """A node that `Cluster.add_node` started: its id, and the pid of its process."""

    node_id: str
    pid: int

    @property
    def unique_id(self) -> str:
        """Ray's name for `node_id`."""
        return self.node_id

    @property
    def node_ip_address(self) -> str:
        """Always 127.0.0.1, as all nodes are on this machine."""
        return "127.0.0.1"


class _Owner:
    """Runs a cluster, which ends with `shutdown` or with this process."""

    _manager: EmbeddedEngine | None = None

    @property
    def address(self) -> str | None:
        """What to give `tidegate.init`. None while the cluster is not running."""
        return self._manager and folder.address_of(self._manager.folder)  # type: ignore[return-value]

    def shutdown(self) -> None:
        """Stop every node, and this process's session if it is connected to them."""
        address, manager, self._manager = self.address, self._manager, None
        if manager is not None:
            atexit.unregister(self.shutdown)
            if current.engine is not None and current.engine.context().address == address:
                lifecycle.shutdown()
            manager.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _start(self, head: NodeSpec, scaling: ScalingSpec | None, port: int | None) -> None:
        self._manager = connect.own(HeadProcess(head, scaling, port, "object"))
        atexit.register(self.shutdown)

    def _running(self) -> EmbeddedEngine:
        if self._manager is None:
            raise RuntimeError("The cluster is not running. Call add_node() or start() first.")
        return self._manager


class Cluster(_Owner):
    """A cluster to which nodes are added by hand. The first one holds the head.

    Args:
        initialize_head: Add the first node now, with `head_node_args`.
        connect: Also call `tidegate.init` with this cluster's address.
        port: The port in the address. By default, any that is free.
    """

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: dict[str, Any] | None = None,
        *,
        port: int | None = None,
    ) -> None:
        if (connect or head_node_args) and not initialize_head:
            raise ValueError("connect and head_node_args need initialize_head=True.")
        self._port = None if port is None else folder.port_of(f":{port}")
        self.head_node: ClusterNode | None = None
        self.worker_nodes: set[ClusterNode] = set()
        if initialize_head:
            self.add_node(**(head_node_args or {}))
        if connect:
            self.connect()

    def connect(self, namespace: str | None = None) -> None:
        """Call `tidegate.init` with this cluster's address."""
        self._running()
        lifecycle.init(self.address, namespace=namespace, engine="embedded")

    def add_node(self, wait: bool = True, **node_args: Any) -> ClusterNode:
        """Start a node, and return when it is ready, which is too soon for `wait` to matter.

        It takes `num_cpus` (1), `num_gpus` (0), `resources`, `labels`, `object_store_memory`
        (150 MiB), `memory` and `object_spilling_directory`, as `tidegate.init` does.
        """
        checks.known_names(node_args, _NODE_OPTIONS, "add_node()")
        defaults: dict[str, Any] = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": "150MiB"}
        spec = lifecycle.node_spec(**defaults | node_args)
        if self._manager is not None:
            node = ClusterNode(*self._manager.add_node(node_config(spec)))
            self.worker_nodes.add(node)
            return node
        self._start(spec, None, self._port)
        head = self._running().snapshot(["nodes"]).nodes[0]
        self.head_node, self.worker_nodes = ClusterNode(head.node_id, head.pid or 0), set()
        return self.head_node

    def remove_node(self, node: ClusterNode, allow_graceful: bool = True) -> None:
        """Kill a node, as in Ray, losing what only it holds. `tidegate.drain_node` loses nothing.

        With `allow_graceful`, its workers' last output still reaches their drivers.
        """
        if allow_graceful:
            self._running().flush_output()
        self._running().remove_node(node.node_id)
        self.worker_nodes.discard(node)

    def list_all_nodes(self) -> list[ClusterNode]:
        """Return the nodes that were added and not removed."""
        return [self.head_node, *self.worker_nodes] if self.head_node else []

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Raise TimeoutError unless every node that was added, and not removed, is alive."""
        checks.timeout(timeout)
        records = self._running().snapshot(["nodes"]).nodes
        alive = {record.node_id for record in records if record.state != "DEAD"}
        # `add_node` has waited already, so one that is not alive now never will be.
        if dead := [node.node_id for node in self.list_all_nodes() if node.node_id not in alive]:
            raise TimeoutError(f"These nodes have died: {', '.join(dead)}. Remove them.")


class AutoscalingCluster(_Owner):
    """A cluster that starts nodes for waiting work, and removes them when they are idle.

    Args:
        head_resources: Such as `{"CPU": 0}`.
        worker_node_types: By name: `resources`, `max_workers`, and optionally `min_workers` and
            `labels`. Among the resources, `object_store_memory` sizes the store.
        config: `idle_timeout_minutes` (5), `max_workers` (over all types), `evacuate_idle_nodes`
            (False) and `object_spilling_directory`.
    """

    def __init__(
        self,
        head_resources: dict[str, Any],
        worker_node_types: dict[str, Any],
        idle_timeout_minutes: float = 5,
        **config: Any,
    ) -> None:
        self._specs = cluster_config.parse(
            {
                "head_resources": head_resources,
                "worker_node_types": worker_node_types,
                "idle_timeout_minutes": idle_timeout_minutes,
                **config,
            }
        )

    def start(self) -> None:
        """Start the head. Join it with `tidegate.init(cluster.address)` or `init("auto")`."""
        if self._manager is not None:
            raise RuntimeError("The cluster is running already.")
        self._start(*self._specs, None)

    def decisions(self) -> list[str]:
        """Return the recent decisions to start, keep or remove a node, each with its reason."""
        events = self._running().snapshot(["events"]).events
        return [event.message for event in reversed(events) if event.kind == "scaling"]
