"""The Engine protocol, as calls to Ray."""

from __future__ import annotations

import functools
import math
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from operator import attrgetter
from typing import Any, NoReturn

import msgspec
import ray

from tidegate._locks import RLock
from tidegate.engine import current
from tidegate.engine.metrics import Series
from tidegate.engine.protocol import Code, Submit, Waitable
from tidegate.engine.records import (
    MAX_TRAINING_JOBS,
    Context,
    Explanation,
    MapNews,
    ProfileRecord,
    Section,
    Snapshot,
    TrainingRecord,
    mark_if_lost,
)
from tidegate.engine.refs import ObjectRef
from tidegate.engine.selection import (
    EVERYTHING,
    LAST_LIMIT,
    LAST_SECTIONS,
    Selection,
    read_last_snapshot,
    running_first,
)
from tidegate.engine.specs import (
    ActorSpec,
    Demand,
    RetryOn,
    RuntimeEnv,
    Selector,
    TaskSpec,
    to_amounts,
)
from tidegate.exceptions import TidegateWarning
from tidegate.on_ray import driver_messages, metrics
from tidegate.on_ray.buffers import forget_the_store
from tidegate.on_ray.driver import addresses, calls, finishing, groups, options
from tidegate.on_ray.driver.calls import RayActorClient
from tidegate.on_ray.driver.context import ContextReader
from tidegate.on_ray.driver.definitions import Definitions
from tidegate.on_ray.errors import translated
from tidegate.on_ray.flushing import Flusher
from tidegate.on_ray.introspection import endings, maps
from tidegate.on_ray.introspection.explain import explain
from tidegate.on_ray.introspection.logs import Logs
from tidegate.on_ray.introspection.snapshot import take_snapshot
from tidegate.on_ray.introspection.tasks import Counts, await_own_reports
from tidegate.on_ray.kv import KeyValueStore
from tidegate.on_ray.payloads import CodePickler, as_value, dumps
from tidegate.on_ray.refs import RayRef
from tidegate.on_ray.session import Session
from tidegate.on_ray.streams import RayStream
from tidegate.on_ray.worker import debugging, limits
from tidegate.on_ray.worker.actors import interface_of
from tidegate.serialization import serializers
from tidegate.serialization.unsendable import value_error

_inner, _session = attrgetter("inner"), attrgetter("ray_session")
_MAX_CANCELLED = 1000
"""Ray does not say that a running task was cancelled, so this process remembers its own cancels."""
_STILL_RUNS = (
    "It was cancelled, and has not stopped: it may be in C code, have caught the "
    "KeyboardInterrupt, or be an actor's plain method. cancel(force=True) or kill() stops it."
)
_NO_PRIORITIES = (
    "Ray has no priorities. Tasks above 0, at 0 and below 0 get a queue each, so none waits behind "
    "another's backlog, but the queues take turns."
)
_attach_lock = RLock()
_TheirError = ray.exceptions.RayError


class RayEngine:
    name = "ray"
    snapshot_lag_s = 1.2
    """Ray's processes report their tasks once a second."""
    pickler: type = CodePickler
    is_in_a_fork = False
    """Ray's threads do not survive a fork, so any call to it there would hang."""

    def __init__(
        self, owns_ray: bool, base_env: RuntimeEnv | None = None, shows_bars: bool = True
    ) -> None:
        self._owns_ray, self._base_env = owns_ray, base_env or RuntimeEnv()
        self._ray_context = ray.get_runtime_context()
        self.is_driver = self._ray_context.worker.mode != ray.WORKER_MODE
        self.only_looks = self._has_failed = False
        self.program: endings.ProgramNote | None = None
        self._watch: endings.Watch | None = None
        self._flusher = Flusher() if owns_ray else None
        self.session = Session()
        job_id = self._ray_context.get_job_id()
        self._mailbox = driver_messages.Mailbox(job_id, shows_bars) if self.is_driver else None
        self._context = ContextReader(self._base_env)
        self._definitions = Definitions(self, attach)
        self._cancelled: deque[str] = deque(maxlen=_MAX_CANCELLED)
        self._logs, self._task_counts = Logs(), Counts()
        ray.util.register_serializer(RayRef, serializer=_inner, deserializer=_load_ref)
        ray.util.register_serializer(RayActorClient, serializer=_inner, deserializer=_load_client)
        metrics.listen()
        if not self.is_driver:
            debugging.enter_worker()
        for cls in list(serializers.custom):
            self.update_serializer(cls)

    @property
    def debug_folder(self) -> str:
        return debugging.debug_folder()

    @property
    def owns_cluster(self) -> bool:
        node = ray._private.worker._global_node
        return self.is_driver and node is not None and bool(node.is_head())

    def shutdown(self) -> None:
        try:
            is_normal_end = not (self._has_failed or self.only_looks or self.session.ended)
            if is_normal_end and self._owns_ray and ray.is_initialized():
                with suppress(_TheirError, OSError, ImportError):  # The counts need grpcio.
                    addresses.reach(self._ray_context.gcs_address)
                    if line := finishing.finish_calls(self.session.dropped):
                        print(f"(tidegate) {line}", file=sys.stderr, flush=True)
        finally:
            self._leave()

    def _leave(self) -> None:
        self.session.end()
        if self._mailbox is not None:
            self._mailbox.close()
        groups.group_of.cache_clear()
        forget_the_store()
        if self._flusher is not None:
            self._flusher.flush_workers()
        if self._owns_ray:
            endings.see_watchers_off(self._last_snapshot)
            ray.shutdown()
            if os.environ.get("PYTHONBREAKPOINT", "").startswith("ray."):  # It fails with no Ray.
                del os.environ["PYTHONBREAKPOINT"]
        if self._watch is not None:
            self._watch.close()

    def disown(self) -> None:
        self.session.ended = RayEngine.is_in_a_fork = True

    def update_serializer(self, cls: type) -> None:
        if cls in serializers.custom:
            dump, load = serializers.custom[cls]
            ray.util.register_serializer(cls, serializer=dump, deserializer=load)
        else:
            ray.util.deregister_serializer(cls)

    def context(self) -> Context:
        return self._context.read()

    def snapshot(
        self,
        sections: Sequence[Section],
        limit: int | None = None,
        selection: Selection = EVERYTHING,
    ) -> Snapshot:
        self.session.check()
        if self.only_looks:  # Ray would wait a minute for a head that is gone, and then abort.
            addresses.reach(self._ray_context.gcs_address)
        return self._snapshot(sections, limit, selection)

    def _snapshot(
        self, sections: Sequence[Section], limit: int | None, selection: Selection
    ) -> Snapshot:
        return take_snapshot(sections, limit, selection, self._task_counts, self._logs)

    def _last_snapshot(self) -> Snapshot:
        await_own_reports(self.snapshot_lag_s)
        taken = self._snapshot(LAST_SECTIONS, LAST_LIMIT, EVERYTHING)
        taken.clients = []
        taken.training = [mark_if_lost(job, set()) for job in taken.training]
        taken.maps = running_first(taken.maps, lambda _: False)
        return taken

    def await_end(self) -> Callable[[], Snapshot | None]:
        self._watch = self._watch or endings.Watch()
        return functools.partial(read_last_snapshot, self._watch.path)

    def tell_of_end(self, error: str | None) -> None:
        self._has_failed = error is not None
        if self.program is not None and ray.is_initialized():
            self.program.end(error)

    def explain(self, subject: ObjectRef[Any] | str | None) -> Explanation:
        self.session.check()
        if subject == "workers":
            return Explanation(
                ["On Ray, each worker is a new interpreter, and imports its own libraries."]
            )
        text = subject.hex() if isinstance(subject, ObjectRef) else subject
        explanation = explain(text)
        is_running = any(each.actor_id is None for each in explanation.running)
        if text and text.startswith(tuple(self._cancelled)) and is_running:
            explanation.sentences.append(_STILL_RUNS)
        return explanation

    def tell_of_training(self, record: TrainingRecord) -> None:
        kv = KeyValueStore()
        try:
            kv.put("training", record.run_id, msgspec.msgpack.encode(record))
            for old in kv.keys("training")[:-MAX_TRAINING_JOBS]:
                kv.delete("training", old)
        except _TheirError as error:
            raise translated(error) from None

    def tell_of_maps(self, news: MapNews) -> None:
        context = self._context.read()
        maps.publish(news, context.node_id, context.worker_id)

    def tell_of_profile(self, news: ProfileRecord) -> None:
        driver_messages.post(driver_messages.Profile(news), news.job_id)

    def tell_driver(self, kind: str, line: str) -> None:
        driver_messages.post(driver_messages.Incident(kind, line))

    def show_bars(self, lines: list[str]) -> None:
        driver_messages.post_bars(lines)

    def send_log_record(self, pickled: bytes) -> None:
        driver_messages.post(driver_messages.LogRecord(pickled))

    def print_bare(self, is_bare: bool) -> None:
        pass  # Ray adds the prefix itself.

    def flush_output(self) -> None:
        pass

    def add_metrics(self, changes: list[Series]) -> None:
        driver_messages.post(driver_messages.Metrics(changes))

    def read_metrics(self) -> list[Series]:
        self.session.check()
        return metrics.read()

    # Objects

    def put(self, value: Any) -> RayRef:
        try:
            return RayRef(self.session, ray.put(as_value(value)))
        except _TheirError as error:
            raise translated(error) from None
        except TypeError as error:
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
        if len(items) == 1 and items[0].ray_session is self.session and not self.session.ended:
            return [items[0].inner]
        for session in set(map(_session, items)):
            session.check()
        return list(map(_inner, items))

    # Tasks and actors

    def bind(self, code: Code, spec: TaskSpec, retry_on: RetryOn) -> Submit:
        if spec.needs.priority:
            warnings.warn(_NO_PRIORITIES, TidegateWarning, stacklevel=1)
        function = self._definitions.function(code, spec, retry_on)
        chosen = options.for_task(spec, retry_on, self._base_env)
        # Ray would warn that "dynamic" is deprecated, at a line of ours.
        with warnings.catch_warnings(action="ignore") if spec.is_dynamic else nullcontext():
            remote = function.options(**chosen).remote
        return calls.submitter(self.session, remote, spec)

    def cancel(self, item: Waitable, force: bool, recursive: bool) -> None:
        (inner,) = self._inner_of([item])
        self.session.on_rays_thread(lambda: ray.cancel(inner, force=force, recursive=recursive))
        if isinstance(item, RayStream):
            item.stop_when_dropped()
        elif isinstance(item, ObjectRef):
            self._cancelled.append(inner.task_id().hex())

    def cancel_all(self, force: bool) -> None:
        self.session.check()
        calls.cancel_all(self.session, force)

    def create_actor(
        self,
        code: Code,
        spec: ActorSpec,
        interface: bytes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[RayActorClient, bytes]:
        if spec.needs.priority:
            raise ValueError(
                f"{spec.class_name} has a priority, and Ray starts actors in its own order. Leave "
                "it out, or reserve room with a placement group."
            )
        cls = self._definitions.actor_class(code, spec, interface)
        remote = cls.options(**options.for_actor(spec, self._base_env)).remote
        return self._client(calls.call(self.session, remote, args, kwargs))

    def get_actor(self, name: str, namespace: str | None) -> tuple[RayActorClient, bytes] | None:
        try:
            handle = ray.get_actor(name, namespace)
        except ValueError:
            return None
        return self._client(handle)

    def current_actor(self) -> tuple[RayActorClient, bytes] | None:
        theirs = self._ray_context
        return None if theirs.worker.actor_id.is_nil() else self._client(theirs.current_actor)

    def _client(self, handle: Any) -> tuple[RayActorClient, bytes]:
        interface = interface_of(handle)
        if interface is None:
            raise ValueError(f"{handle!r} was made with ray.remote. Reach it through Ray itself.")
        return RayActorClient(self.session, handle), interface

    def exit_actor(self) -> NoReturn:
        ray.actor.exit_actor()
        raise AssertionError("Ray's exit_actor() always raises")

    def run_timed(
        self, name: str, timeout_s: float, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        return limits.run_timed(name, timeout_s, function, args)

    # Placement groups and scaling

    create_group = staticmethod(groups.create)
    remove_group = staticmethod(groups.remove)
    find_group = staticmethod(groups.find)

    def group_ready(self, group_id: str, value: Any) -> RayRef:
        return RayRef(self.session, groups.ready(group_id, value))

    def wait_for_group(self, group_id: str, timeout_s: float | None) -> bool:
        return groups.wait(group_id, _finite(timeout_s))

    def request_resources(self, bundles: Sequence[Demand], selectors: dict[int, Selector]) -> None:
        from ray.autoscaler.sdk import request_resources

        amounts = [to_amounts(bundle) for bundle in bundles]
        whole = [{name: math.ceil(amount) for name, amount in each.items()} for each in amounts]
        labels = [dict(selectors.get(index, ())) for index in range(len(bundles))]
        request_resources(bundles=whole, **{"bundle_label_selectors": labels} if selectors else {})

    def drain_node(self, node_id: str, deadline_s: float | None) -> None:
        raise NotImplementedError(
            "drain_node() is not on the Ray engine, which cannot move objects off a node. "
            "Use `ray drain-node`."
        )


def _finite(timeout_s: float | None) -> float | None:
    return None if timeout_s is None or timeout_s > 1e9 else timeout_s


def attach() -> RayEngine:
    """Return the engine of a process that Ray has connected, and make it the current one."""
    engine = current.engine
    if isinstance(engine, RayEngine):
        return engine
    attached = RayEngine(owns_ray=False)
    with _attach_lock:
        engine = current.engine = current.engine or attached
    return engine if isinstance(engine, RayEngine) else attached


def _load_ref(inner: Any) -> RayRef:
    return RayRef(attach().session, inner)


def _load_client(inner: Any) -> RayActorClient:
    return RayActorClient(attach().session, inner)
