"""Placement groups, and helpers that are built on the API."""

from typing import TYPE_CHECKING

from tidegate.util import scheduling_strategies
from tidegate.util.actor_pool import ActorPool
from tidegate.util.helpers import as_completed, map_unordered
from tidegate.util.lookup import get_node_ip_address, list_named_actors
from tidegate.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from tidegate.util.serialization import (
    deregister_serializer,
    inspect_serializability,
    register_serializer,
)

if TYPE_CHECKING:
    from tidegate.util.executor import Executor

__all__ = [
    "ActorPool",
    "Executor",
    "as_completed",
    "deregister_serializer",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "map_unordered",
    "placement_group",
    "placement_group_table",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
]


def __getattr__(name: str) -> object:
    """Load on first use what needs asyncio, multiprocessing or joblib."""
    import importlib

    if name == "Executor":
        return importlib.import_module(f"{__name__}.executor").Executor
    if name in ("joblib", "multiprocessing", "queue", "state"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
