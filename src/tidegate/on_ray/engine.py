"""The Engine protocol, as calls to Ray."""

from __future__ import annotations

import concurrent.futures
import functools
import inspect
import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NoReturn

import msgspec
import ray
import ray.cloudpickle

from tidegate.engine import current, serializers
from tidegate.engine.protocol import Code, Submit, Waitable
from tidegate.engine.records import (
    MAX_TRAINING_JOBS,
    Context,
    Section,
    Snapshot,
    TrainingRecord,
)
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import (
    ActorSpec,
    Demand,
    RetryOn,
    RuntimeEnv,
    TaskSpec,
    to_amounts,
)
from tidegate.engine.unsendable import value_error
from tidegate.exceptions import ENDED_SESSION, RaySystemError
from tidegate.on_ray import calls, groups, hosts, options, state
from tidegate.on_ray.calls import RayPort
from tidegate.on_ray.errors import translated
from tidegate.on_ray.explain import explain
from tidegate.on_ray.logs import Logs
from tidegate.on_ray.notes import Notes
from tidegate.on_ray.payloads import Payload
from tidegate.on_ray.refs import RayRef

_inner, _engine = attrgetter("inner"), attrgetter("engine")
_TheirError = ray.exceptions.RayError


class RayEngine:
    name = "ray"
    is_in_a_fork = False
    """Ray's threads do not survive a fork, so any call to it there would hang."""

    def __init__(self, owns_ray: bool, base_env: RuntimeEnv | None = None) -> None:
        self._owns_ray, self._base_env = owns_ray, base_env or RuntimeEnv()
        self._ray_context = ray.get_runtime_context()
        self.is_driver = self._ray_context.worker.mode != ray.WORKER_MODE
        self.ended = self.only_looks = False
        self._logs = Logs()
        self.is_resolving = False
        """Ray's own thread may not yet have seen a call that has references as arguments."""
        self._node_labels: dict[str, str] | None = None
        ray.util.register_serializer(RayRef, serializer=_inner, deserializer=_load_ref)
        ray.util.register_serializer(RayPort, serializer=_inner, deserializer=_load_port)
        for cls in serializers.custom:
            self.update_serializer(cls)

    def check(self) -> None:
        if self.ended or not ray.is_initialized():
            raise RaySystemError(ENDED_SESSION)

    def shutdown(self) -> None:
        self.ended = True
        groups.group_of.cache_clear()
        if self._owns_ray:
            ray.shutdown()

    def disown(self) -> None:
        self.ended = RayEngine.is_in_a_fork = True

    def update_serializer(self, cls: type) -> None:
        if cls in serializers.custom:
            dump, load = serializers.custom[cls]
            ray.util.register_serializer(cls, serializer=dump, deserializer=load)
        else:
            ray.util.deregister_serializer(cls)

    def context(self) -> Context:
        theirs = self._ray_context
        if self._node_labels is None:
            # Ray 2.52's `get_node_labels` fails in a driver that started its node.
            own = (node for node in ray.nodes() if node["NodeID"] == theirs.get_node_id())
            self._node_labels = dict(next(own, {"Labels": {}})["Labels"])
        return Context(
            job_id=theirs.get_job_id(),
            node_id=theirs.get_node_id(),
            worker_id=theirs.get_worker_id(),
            namespace=theirs.namespace,
            address=theirs.gcs_address,
            runtime_env=self._base_env.as_dict() | dict(theirs.runtime_env),
            node_labels=self._node_labels,
            host=theirs.worker.node_ip_address,
            **({} if self.is_driver else _running(theirs)),
        )

    def snapshot(self, sections: Sequence[Section], limit: int | None = None) -> Snapshot:
        self.check()
        taken = state.snapshot([section for section in sections if section != "logs"], limit)
        if "logs" in sections:
            taken.logs = self._logs.newest_first()[:limit]
            taken.totals["log_lines"] = self._logs.lines_seen
        if self.only_looks:
            own = self._ray_context.get_job_id()
            taken.clients = [client for client in taken.clients if client.job_id != own]
        return taken

    def explain(self, subject: ObjectRef[Any] | str | None) -> list[str]:
        self.check()
        return explain(subject.hex() if isinstance(subject, ObjectRef) else subject)

    def tell_of_training(self, record: TrainingRecord) -> None:
        notes = Notes()
        try:
            notes.put("training", record.run_id, msgspec.msgpack.encode(record))
            for old in notes.keys("training")[:-MAX_TRAINING_JOBS]:
                notes.delete("training", old)
        except _TheirError as error:
            raise translated(error) from None

    # Objects

    def put(self, value: Any) -> RayRef:
        try:
            return RayRef(self, ray.put(value))
        except _TheirError as error:
            raise translated(error) from None
        except TypeError as error:
            dumps = ray.cloudpickle.dumps
            raise value_error("the value of put()", "value", value, error, dumps) from error

    def get(self, refs: Sequence[Any], timeout_s: float | None) -> list[Any]:
        inner = self._inner_of(refs)
        try:
            return ray.get(inner, timeout=_finite(timeout_s))  # type: ignore[no-any-return]
        except _TheirError as error:
            failure = translated(error, inner)
        try:
            raise failure
        finally:
            del failure  # Or this frame and its traceback would keep each other, and `refs`.

    def wait(
        self, items: list[Any], count: int, timeout_s: float | None, fetch_local: bool
    ) -> tuple[list[Any], list[Any]]:
        try:
            inner = self._inner_of(items)
        except AttributeError:
            raise TypeError("wait() takes a list of ObjectRefs or ObjectRefGenerators.") from None
        timeout_s = _finite(timeout_s)
        ready, _ = ray.wait(inner, num_returns=count, timeout=timeout_s, fetch_local=fetch_local)
        if len(ready) == 1:
            index = inner.index(ready[0])
            return [items[index]], items[:index] + items[index + 1 :]
        chosen = set(ready)
        return (
            [item for item in items if item.inner in chosen],
            [item for item in items if item.inner not in chosen],
        )

    def _inner_of(self, items: Sequence[Any]) -> list[Any]:
        if len(items) == 1 and items[0].engine is self and not self.ended:
            return [items[0].inner]
        for engine in set(map(_engine, items)):
            engine.check()
        return list(map(_inner, items))

    # Tasks and actors

    def _exported(self, code: Code) -> tuple[Payload, dict[object, Any]]:
        """Return the pickled code, and Ray's functions or classes for it by their fixed options."""
        if code.engine is not self:
            code.exported, code.engine = (Payload.of(code), {}), self
        return code.exported  # type: ignore[no-any-return]

    def bind(self, code: Code, spec: TaskSpec, retry_on: RetryOn) -> Submit:
        payload, made = self._exported(code)
        key = spec.max_calls, spec.needs.max_memory_bytes, retry_on
        if key not in made:
            yields = inspect.isgeneratorfunction(code.target)
            made[key] = hosts.task_host(payload, yields, spec, retry_on)
        remote = made[key].options(**options.for_task(spec, retry_on, self._base_env)).remote
        return calls.submitter(self, remote, spec.num_returns)

    def cancel(self, item: Waitable, force: bool, recursive: bool) -> None:
        (inner,) = self._inner_of([item])
        if self.is_resolving:
            # Ray 2.61 aborts the process if such a call is cancelled before that thread has seen
            # it. The thread works in order, and also completes futures.
            self.is_resolving = False
            concurrent.futures.wait([ray.put(None).future()], timeout=1)
        ray.cancel(inner, force=force, recursive=recursive)

    def create_actor(
        self,
        code: Code,
        spec: ActorSpec,
        interface: bytes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[RayPort, bytes]:
        payload, made = self._exported(code)
        key = spec.concurrency_groups, spec.needs.max_memory_bytes, interface
        if key not in made:
            made[key] = hosts.actor_host(payload, code.methods, spec, interface)
        remote = made[key].options(**options.for_actor(spec, self._base_env)).remote
        return self._port(calls.call(self, remote, args, kwargs))

    def get_actor(self, name: str, namespace: str | None) -> tuple[RayPort, bytes] | None:
        try:
            handle = ray.get_actor(name, namespace)
        except ValueError:
            return None
        return self._port(handle)

    def current_actor(self) -> tuple[RayPort, bytes] | None:
        theirs = self._ray_context
        return None if theirs.worker.actor_id.is_nil() else self._port(theirs.current_actor)

    def _port(self, handle: Any) -> tuple[RayPort, bytes]:
        interface = hosts.interface_of(handle)
        if interface is None:
            raise ValueError(f"{handle!r} was made with ray.remote. Reach it through Ray itself.")
        return RayPort(self, handle), interface

    def exit_actor(self) -> NoReturn:
        ray.actor.exit_actor()
        raise AssertionError("Ray's exit_actor() always raises")

    # Placement groups and scaling

    create_group = staticmethod(groups.create)
    remove_group = staticmethod(groups.remove)
    find_group = staticmethod(groups.find)

    def group_ready(self, group_id: str, value: Any) -> RayRef:
        return RayRef(self, groups.ready(group_id, value))

    def wait_for_group(self, group_id: str, timeout_s: float | None) -> bool:
        return groups.wait(group_id, _finite(timeout_s))

    def request_resources(self, bundles: Sequence[Demand]) -> None:
        from ray.autoscaler.sdk import request_resources

        amounts = [to_amounts(bundle) for bundle in bundles]
        request_resources(bundles=[{k: math.ceil(v) for k, v in each.items()} for each in amounts])

    def drain_node(self, node_id: str, deadline_s: float | None) -> None:
        raise NotImplementedError(
            "drain_node() is not on the Ray engine, which cannot move objects off a node. "
            "Use `ray drain-node`."
        )


def _finite(timeout_s: float | None) -> float | None:
    return None if timeout_s is None or timeout_s > 1e9 else timeout_s


def _running(theirs: Any) -> dict[str, Any]:
    actor_id, worker = theirs.get_actor_id(), theirs.worker
    is_async = worker.core_worker.current_actor_is_asyncio()
    return {
        "task_id": theirs.get_task_id(),
        "task_name": theirs.get_task_name(),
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


def attach() -> RayEngine:
    """Return the engine of a process that Ray has connected, and make it the current one."""
    engine = current.engine
    if isinstance(engine, RayEngine):
        return engine
    attached = RayEngine(owns_ray=False)
    if engine is None:
        current.engine = attached
    return attached


def _load_ref(inner: Any) -> RayRef:
    return RayRef(attach(), inner)


def _load_port(inner: Any) -> RayPort:
    return RayPort(attach(), inner)
