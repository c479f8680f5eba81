"""Ray's private views of a cluster, from the engine's snapshots."""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace
from typing import Any

import tidegate
from tidegate.compat._ray.libraries.connection import embedded


@functools.wraps(tidegate.request_resources, assigned=["__doc__"])
def request_resources(*args: Any, **kwargs: Any) -> None:
    # Data and Train ask on any cluster. Only a program that asks itself should hear it is in vain.
    is_librarys = sys._getframe(1).f_globals.get("__name__", "").startswith("ray.")
    if not is_librarys or embedded().snapshot([]).has_autoscaler:
        tidegate.request_resources(*args, **kwargs)


def total_resources_per_node() -> dict[str, dict[str, float]]:
    nodes = embedded().snapshot(["nodes"]).nodes
    return {node.node_id: node.total for node in nodes if node.state in ("ALIVE", "DRAINING")}


def actors() -> dict[str, dict[str, Any]]:
    return {
        actor.actor_id: {"State": actor.state, "Address": {"NodeID": actor.node_id}}
        for actor in embedded().snapshot(["actors"]).actors
    }


class _GlobalState:
    total_resources_per_node = staticmethod(total_resources_per_node)

    def get_draining_nodes(self) -> dict[str, int]:
        """Return their deadlines. 0 is Ray's word for one that is not known."""
        nodes = embedded().snapshot(["nodes"]).nodes
        return {node.node_id: 0 for node in nodes if node.state == "DRAINING"}

    def get_cluster_config(self) -> None:
        """As in a Ray without its autoscaler, libraries go by the nodes that are there."""

    get_max_resources_from_cluster_config = get_cluster_config


state = _GlobalState()


def get_state_from_address(address: str | None = None) -> _GlobalState:
    return state


def get_memory_info_reply(state: _GlobalState) -> SimpleNamespace:
    """The engine does not time spills or count restores. Libraries test times only against 0."""
    nodes = embedded().snapshot(["nodes", "usage"]).nodes
    spilled_bytes = sum(node.store.ever_spilled_bytes for node in nodes)
    stats = SimpleNamespace(
        spilled_bytes_total=spilled_bytes,
        spill_time_total_s=float(spilled_bytes > 0),
        restore_time_total_s=0.0,
    )
    return SimpleNamespace(store_stats=stats)


def get_local_ongoing_lineage_reconstruction_tasks() -> list[Any]:
    """The head makes lost objects again, so no client has such tasks of its own."""
    return []


def free(object_refs: Any, local_only: bool = False) -> None:
    """Before 2.59, Data calls this on blocks that it is about to drop. Dropping frees them."""
