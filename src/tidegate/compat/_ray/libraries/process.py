"""This process as Ray's libraries see it: `global_worker`, its node, and the hooks after `init`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tidegate
from tidegate.api import context, lifecycle
from tidegate.compat._ray.libraries import objects, trials
from tidegate.compat._ray.libraries.connection import embedded
from tidegate.compat._ray.libraries.serialization import SerializationContext
from tidegate.compat._ray.settings import SCRIPT_MODE, WORKER_MODE
from tidegate.embedded.worker import generators
from tidegate.engine import current


class _Node:
    def __init__(self) -> None:
        self._folder = os.path.join(embedded().folder, "ray")
        self.cluster_id = embedded().refs.cluster
        self.session_name = embedded().context().session_name

    def get_session_dir_path(self) -> str:
        os.makedirs(os.path.join(self._folder, "logs"), exist_ok=True)
        return self._folder

    def get_logs_dir_path(self) -> str:
        return os.path.join(self.get_session_dir_path(), "logs")


class _CoreWorker:
    def add_object_out_of_scope_callback(self, ref: Any, callback: Callable[[bytes], None]) -> bool:
        embedded().services.when_freed(ref, functools.partial(callback, ref.binary()))
        return True

    def get_local_memory_store_bytes_used(self) -> int:
        return embedded().refs.inline_bytes

    def get_disable_job_level_lineage_reconstruction(self) -> bool:
        """The engine always makes lost objects again."""
        return False


class _Worker:
    core_worker = _CoreWorker()
    get_serialization_context = SerializationContext

    @property
    def connected(self) -> bool:
        return current.engine is not None

    @property
    def mode(self) -> int | None:
        if current.engine is None:
            return None
        return SCRIPT_MODE if current.engine.is_driver else WORKER_MODE

    @property
    def node(self) -> _Node | None:
        return _Node() if self.connected else None

    @property
    def actor_id(self) -> tidegate.ActorID:
        found = tidegate.get_runtime_context().actor_id if self.connected else None
        return found or tidegate.ActorID.nil()

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return tidegate.get_runtime_context().should_capture_child_tasks_in_placement_group


global_worker = _Worker()


class _WorkerModule(ModuleType):
    @property
    def _global_node(self) -> _Node | None:
        return global_worker.node

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


def attach() -> None:
    """Call this once, when the real `ray` has been imported."""
    worker = sys.modules["ray._private.worker"]
    worker.__class__ = _WorkerModule
    lifecycle.after_init.append(lambda: [hook() for hook in worker._post_init_hooks])
    # Before 2.54, Data's generators expect nothing back.
    if stats := getattr(sys.modules["ray._raylet"], "StreamingGeneratorStats", None):
        generators.replies_by_package["ray.data"] = stats
    trials.make_preemptible()
    trials.check_launches()
    methods = objects.METHODS | {context.RuntimeContext: {"worker": global_worker}}
    for cls, members in methods.items():
        for name, member in members.items():
            setattr(cls, name, member)
    if importlib.util.find_spec("pyarrow"):  # Plain pickle sends a slice with its whole table.
        arrow = importlib.import_module("ray._private.arrow_serialization")
        arrow._register_custom_datasets_serializers(SerializationContext())
