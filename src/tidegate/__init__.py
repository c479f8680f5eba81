"""Ray's API on a runtime that stays up when memory runs short or machines come and go."""

from tidegate import actor, exceptions, util
from tidegate._version import __version__
from tidegate.api.actors import get_actor, kill, method
from tidegate.api.context import (
    available_resources,
    cluster_resources,
    drain_node,
    get_gpu_ids,
    get_runtime_context,
    nodes,
    request_resources,
)
from tidegate.api.functions import RemoteFunction
from tidegate.api.lifecycle import init, is_initialized, shutdown
from tidegate.api.objects import cancel, cancel_all, get, put, wait
from tidegate.api.remote import remote
from tidegate.api.summary import MemorySummary, memory_summary
from tidegate.engine.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID
from tidegate.engine.refs import DynamicObjectRefGenerator, ObjectRef, ObjectRefGenerator
from tidegate.jobs.mapping import imap
from tidegate.observe.explain import explain
from tidegate.observe.progress import progress
from tidegate.observe.report import write_report
from tidegate.observe.timeline import timeline

__all__ = [
    "ActorID",
    "DynamicObjectRefGenerator",
    "JobID",
    "MemorySummary",
    "NodeID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "RemoteFunction",
    "TaskID",
    "WorkerID",
    "__version__",
    "actor",
    "available_resources",
    "cancel",
    "cancel_all",
    "cluster_resources",
    "drain_node",
    "exceptions",
    "explain",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "imap",
    "init",
    "is_initialized",
    "kill",
    "memory_summary",
    "method",
    "nodes",
    "progress",
    "put",
    "remote",
    "request_resources",
    "shutdown",
    "timeline",
    "util",
    "wait",
    "write_report",
]


def __getattr__(name: str) -> object:
    """Load a public module on first use, so that `import tidegate` stays quick."""
    if name in ("cluster_utils", "compat", "dag", "memory", "state", "train"):
        import importlib

        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
