"""Small questions about the cluster."""

from __future__ import annotations

from typing import Any

from tidegate.api.lifecycle import engine
from tidegate.engine import current


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """Return the names in this namespace, or with `all_namespaces`, dicts of name and namespace."""
    actors = engine().snapshot(["actors"]).actors
    named = [actor for actor in actors if actor.name and actor.state != "DEAD"]
    if all_namespaces:
        return [{"name": actor.name, "namespace": actor.namespace} for actor in named]
    namespace = engine().context().namespace
    return [actor.name for actor in named if actor.namespace == namespace]


def get_node_ip_address(address: str | None = None) -> str:
    """Return the address of this process's node. `address` is for Ray's form of the call."""
    return "127.0.0.1" if current.engine is None else current.engine.context().host
