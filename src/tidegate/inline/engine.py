"""The `Engine` protocol, on threads."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import tempfile
import time
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil
from msgspec.structs import replace

from tidegate import _libraries, exceptions
from tidegate.engine import metrics, records, specs
from tidegate.engine.protocol import ActorClient, Code, Engine, Submit, Waitable
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator
from tidegate.engine.selection import EVERYTHING, Selection, narrowed
from tidegate.inline import tasks
from tidegate.inline.actors import Actor, Client
from tidegate.inline.calls import Call, Unfinished, own_ref
from tidegate.inline.refs import Ref, Stream
from tidegate.inline.resources import Group, Node
from tidegate.inline.session import Session, new_id, running
from tidegate.inline.values import Copy
from tidegate.serialization.pickler import Pickler
from tidegate.usercode.function_names import full_name

_NOTHING_IS_SENT = SimpleNamespace(is_stale=lambda: False)
_REMOVED = "The placement group was removed."


def connect(spec: specs.InitSpec) -> Engine:
    if spec.address is not None:
        raise ValueError(
            f"The inline engine runs in this process, and cannot join {spec.address!r}. Leave out "
            "the address, and unset TIDEGATE_ADDRESS."
        )
    return InlineEngine(spec)


def watch(address: str | None = None) -> NoReturn:
    raise ConnectionError("The inline engine has no cluster that another process could look at.")


addresses = watch


class InlineEngine:
    name, owns_cluster, snapshot_lag_s, pickler, debug_folder = "inline", True, 0.0, Pickler, ""

    def __init__(self, spec: specs.InitSpec) -> None:
        node, self._spec, self._session = spec.node, spec, Session()
        amounts = node.resources | {
            "CPU": len(os.sched_getaffinity(0)) if node.num_cpus is None else node.num_cpus,
            "GPU": node.num_gpus or 0,
            "memory": node.memory_bytes or psutil.virtual_memory().total,
            "object_store_memory": node.object_store_bytes or psutil.virtual_memory().total,
        }
        self._node = Node(self._session, specs.to_demand(amounts))
        self._lock, self._id = self._session.lock, new_id()
        self._namespace = spec.namespace or new_id()
        self._labels = node.labels | {specs.NODE_ID_LABEL: self._id}
        self._unfinished: Unfinished = {}
        self._actors: dict[str, Actor] = {}
        self._named: dict[tuple[str, str], Actor] = {}
        self._detached: list[Client] = []
        self._metrics, self._warned = metrics.Table(), set[str]()
        self.warn_once(
            memory=node.memory_bytes,
            object_store_memory=node.object_store_bytes,
            runtime_env=spec.runtime_env.as_dict(),
        )

    def warn_once(self, **options: object) -> None:
        for name in [name for name, value in options.items() if value and name not in self._warned]:
            self._warned.add(name)
            text = (
                f"The inline engine runs everything in this process, so {name} has no effect. "
                "Test that on the embedded engine."
            )
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
            ours = list(itertools.takewhile(_libraries.is_our_file, files))
            warnings.warn(text, exceptions.TidegateWarning, stacklevel=len(ours) + 1)

    @property
    def is_driver(self) -> bool:
        return running.get() is None

    def shutdown(self) -> None:
        ended = functools.partial(exceptions.RaySystemError, exceptions.ENDED_SESSION)
        with self._lock:
            for call in list(self._unfinished.values()):
                if call.lease is not None:
                    call.lease.on_grant = None
            for actor in self._actors.values():
                actor.end(ended)
            for call in list(self._unfinished.values()):
                call.abort(ended)
        self._session.end()

    def disown(self) -> None:
        self._session.has_ended = True

    def update_serializer(self, cls: type) -> None:
        """All code here has the one table."""

    # Objects

    def put(self, value: Any) -> ObjectRef[Any]:
        return Ref(self._session, None, Copy.of(value, "the value given to put()", "value"))

    def get(self, refs: Sequence[ObjectRef[Any]], timeout_s: float | None) -> list[Any]:
        own = [own_ref(self._session, ref) for ref in refs]
        failed: list[Ref] = []
        left = set(own)

        def on_ready(ref: Ref) -> None:
            left.discard(ref)
            failed.extend([ref] if callable(ref.outcome) else [])

        for ref in list(left):
            ref.when_ready(functools.partial(on_ready, ref))
        if not self._session.wait(lambda: failed or not left, timeout_s):
            raise exceptions.GetTimeoutError(
                f"get() timed out after {timeout_s:g} s, with {len(left)} of {len(own)} not ready."
            )
        return [ref.value() for ref in own if ref.outcome is not None]

    def wait(
        self, items: list[Any], count: int, timeout_s: float | None, fetch_local: bool
    ) -> tuple[list[Any], list[Any]]:
        for item in items:
            if not isinstance(item, ObjectRef | ObjectRefGenerator):
                raise TypeError(f"wait() takes a list of ObjectRefs, and this one holds {item!r}.")
            own_ref(self._session, item.completed() if isinstance(item, Stream) else item)
        if len(set(items)) < len(items):
            raise ValueError("wait() takes a list of unique references, and this one has a repeat.")

        def ready() -> list[Any]:
            return [i for i in items if (i.outcome if isinstance(i, Ref) else i.next_ready())]

        self._session.wait(lambda: len(ready()) >= count, timeout_s)
        first = dict.fromkeys(ready()[:count])
        return list(first), [item for item in items if item not in first]

    # Tasks and actors

    def _inherited(self, needs: specs.Needs) -> specs.Needs:
        parents = getattr(running.get(), "needs", specs.Needs())
        above = parents.placement
        if needs.priority is None and parents.priority:
            needs = replace(needs, priority=parents.priority)
        if needs.placement is None and above is not None and above.capture_children:
            return replace(needs, placement=replace(above, bundle_index=-1))
        return needs

    def _check_needs(self, needs: specs.Needs) -> None:
        placement = needs.placement or specs.Placement()
        self.warn_once(
            max_memory=needs.max_memory_bytes,
            runtime_env=needs.runtime_env.as_dict(),
            label_selector=placement.labels,
        )

    def _obstacle(self, needs: specs.Needs, who: str) -> Callable[[], BaseException] | None:
        placement = needs.placement or specs.Placement()
        group = self._node.groups.get(placement.group_id or "")
        if placement.group_id is not None and (group is None or group.is_removed):
            return functools.partial(getattr(exceptions, f"{who}PlacementGroupRemoved"), _REMOVED)
        if placement.node_id not in (None, self._id) and not placement.soft:
            text = f"There is no node {placement.node_id}: the inline engine has only one."
            return functools.partial(getattr(exceptions, f"{who}UnschedulableError"), text)
        return None

    def bind(self, code: Code, spec: specs.TaskSpec, retry_on: specs.RetryOn) -> Submit:
        self._check_needs(spec.needs)
        self.warn_once(timeout_s=spec.timeout_s)
        code.export, code.engine = _NOTHING_IS_SENT, self

        def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            call = Call(self._session, self._unfinished, spec, retry_on, args, kwargs)
            call.needs, call.function_name = self._inherited(spec.needs), full_name(code.target)
            with self._lock:
                if (obstacle := self._obstacle(call.needs, "Task")) is not None:
                    call.end(obstacle)
                else:
                    tasks.submit(self._node, call, code.target)
            return call.returned()

        return submit

    def cancel(self, item: Waitable, force: bool, recursive: bool) -> None:
        ref = own_ref(self._session, item.completed() if isinstance(item, Stream) else item)
        with self._lock:
            if (call := self._unfinished.get(ref.task_id().hex())) is not None:
                if force and call.actor is not None:
                    raise ValueError("force=True cannot be used on an actor's call. Use kill().")
                call.cancel(force, recursive)

    def cancel_all(self, force: bool) -> None:
        with self._lock:
            for call in reversed(list(self._unfinished.values())):
                if getattr(call.spec, "method", None) != "__init__":
                    call.cancel(force and call.actor is None, recursive=False)

    def create_actor(
        self,
        code: Code,
        spec: specs.ActorSpec,
        interface: bytes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[ActorClient, bytes]:
        self._check_needs(spec.needs)
        with self._lock:
            if spec.name and (found := self.get_actor(spec.name, spec.namespace)):
                if spec.get_if_exists:
                    return found
                raise exceptions.ActorAlreadyExistsError(
                    f"The name {spec.name!r} is already taken by a live actor. Use another name, "
                    "get_actor(), or get_if_exists=True."
                )
            needs = self._inherited(spec.needs)
            actor = Actor(self._node, self._unfinished, code.target, spec, needs)
            client = Client(actor)
            actor.client, actor.interface = weakref.ref(client), interface
            if (obstacle := self._obstacle(needs, "Actor")) is not None:
                actor.end(obstacle)
            else:
                actor.start(args, kwargs)
            self._actors[actor.id] = actor
            self._detached += [client] if spec.detached else []
            if spec.name:
                self._named[spec.namespace or self._namespace, spec.name] = actor
            return client, interface

    def get_actor(self, name: str, namespace: str | None) -> tuple[ActorClient, bytes] | None:
        return _handle_of(self._named.get((namespace or self._namespace, name)))

    def current_actor(self) -> tuple[ActorClient, bytes] | None:
        return _handle_of(getattr(running.get(), "actor", None))

    def exit_actor(self) -> NoReturn:
        actor: Actor | None = getattr(running.get(), "actor", None)
        if actor is None:
            raise TypeError("exit_actor() can be called only inside an actor.")
        actor.exit()

    def run_timed(
        self, name: str, timeout_s: float, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        return function(*args)

    # Placement groups

    def create_group(self, spec: specs.GroupSpec) -> str:
        with self._lock:
            if spec.name and self.find_group(None, spec.name):
                raise ValueError(f"The name {spec.name!r} is taken by another placement group.")
            group = Group(self._node, spec)
            self._node.groups[group.id] = group

            def place() -> None:
                group.pools = [Counter(dict(bundle)) for bundle in spec.bundles]
                group.ready.settle(Copy(None))
                self._node.grant()

            self._node.enqueue(group.lease, place)
            return group.id

    def group_ready(self, group_id: str, value: Any) -> ObjectRef[Any]:
        group, ref, copy = self._node.groups[group_id], Ref(self._session), Copy(value)
        removed = functools.partial(exceptions.TaskPlacementGroupRemoved, _REMOVED)
        group.ready.when_ready(lambda: ref.settle(removed if group.is_removed else copy))
        return ref

    def wait_for_group(self, group_id: str, timeout_s: float | None) -> bool:
        group = self._node.groups[group_id]
        return self._session.wait(lambda: group.ready.outcome, timeout_s) and not group.is_removed

    def remove_group(self, group_id: str) -> None:
        with self._lock:
            if (group := self._node.groups.get(group_id)) is None:
                return
            group.is_removed, group.pools = True, []
            group.ready.settle(Copy(None))
            for actor in self._actors.values():
                if obstacle := self._obstacle(actor.needs, "Actor"):
                    actor.end(obstacle)
            stopped = functools.partial(exceptions._StoppedWithItsGroup, _REMOVED)
            for call in list(self._unfinished.values()):
                if obstacle := self._obstacle(call.needs, "Task"):
                    call.abort(stopped if call.attempts else obstacle)
            group.lease.release()

    def find_group(self, group_id: str | None, name: str | None) -> records.GroupRecord | None:
        for group in list(self._node.groups.values()):
            if group.id == group_id or (group.spec.name == name and not group.is_removed):
                return group.record(self._id, self._id)
        return None

    def request_resources(self, bundles: object, selectors: object) -> None:
        self.warn_once(request_resources=True)

    def drain_node(self, node_id: str, deadline_s: float | None) -> None:
        raise ValueError("The inline engine has one node, which cannot be drained.")

    # Looking in

    def context(self) -> records.Context:
        environment = self._spec.runtime_env.as_dict()
        own = records.Context(
            *(self._id, self._id, self._id, self._namespace, "inline", environment, self._labels),
            session_name=f"inline-{self._id[:8]}",
            temp_dir=tempfile.gettempdir(),
        )
        call: Call | None = running.get()
        if call is None:
            return own
        placement, actor = call.needs.placement or specs.Placement(), call.actor
        return replace(
            own,
            task_id=call.id,
            task_name=call.spec.name,
            function_name=call.function_name,
            actor_id=actor and actor.id,
            actor_name=actor and actor.spec.name,
            restarted=bool(actor and actor.restarts),
            cancelled=call.is_cancelled,
            group_id=placement.group_id,
            captures_children=placement.capture_children,
            resources=specs.to_amounts(call.needs.demand),
            gpu_ids=list(call.lease.gpu_ids) if call.lease else [],
        )

    def snapshot(
        self,
        sections: Sequence[records.Section],
        limit: int | None = None,
        selection: Selection = EVERYTHING,
    ) -> records.Snapshot:
        """It has what is there now, and no history."""
        taken, node = records.Snapshot(time.time()), self._node
        with self._lock:
            if "nodes" in sections:
                amounts = map(specs.to_amounts, (node.total, +node.free))
                total, free = amounts
                record = records.NodeRecord(self._id, "ALIVE", total, free, self._labels, True)
                taken.nodes = [replace(record, pid=os.getpid())]
            if "demand" in sections:
                taken.demand = node.demand()
            if "groups" in sections:
                taken.groups = [each.record(self._id, self._id) for each in node.groups.values()]
            if "tasks" in sections:
                taken.tasks = list(map(self._task_record, list(self._unfinished.values())))
            if "actors" in sections:
                taken.actors = list(map(self._actor_record, self._actors.values()))
        return narrowed(taken, selection, limit)

    def _task_record(self, call: Call) -> records.TaskRecord:
        return records.TaskRecord(
            call.id,
            call.spec.name,
            "RUNNING"
            if call.attempts
            else "QUEUED"
            if call.has_inputs
            else "WAITING_FOR_ARGUMENTS",
            self._id,
            specs.to_amounts(call.needs.demand),
            actor_id=call.actor and call.actor.id,
            attempts=call.attempts,
            submitted_at=call.submitted_at,
        )

    def _actor_record(self, actor: Actor) -> records.ActorRecord:
        spec = actor.spec
        return records.ActorRecord(
            *(actor.id, spec.class_name, actor.state, self._id, spec.name),
            namespace=spec.namespace or self._namespace,
            resources=specs.to_amounts(actor.needs.demand),
            node_id=self._id,
            pid=os.getpid(),
            restarts=actor.restarts,
            death_cause=str(actor.death()) if actor.death else None,
        )

    def explain(self, subject: ObjectRef[Any] | str | None) -> records.Explanation:
        wanted = subject.task_id().hex() if isinstance(subject, ObjectRef) else subject
        sentences = [
            f"{task.name}() is {task.state.lower().replace('_', ' ')}."
            for task in self.snapshot(["tasks"]).tasks
            if wanted in (None, task.task_id, task.actor_id)
        ]
        return records.Explanation(sentences or ["Nothing waits."])

    def tell_driver(self, kind: str, line: str) -> None:
        print(f"(tidegate) {line}", file=sys.stderr)

    def send_log_record(self, pickled: bytes) -> None:
        pass  # Calls have the caller's own handlers, and its own output.

    def print_bare(self, is_bare: bool) -> None:
        pass

    def flush_output(self) -> None:
        pass

    def add_metrics(self, changes: list[metrics.Series]) -> None:
        with self._lock:
            self._metrics.add(changes)

    def read_metrics(self) -> list[metrics.Series]:
        return self._metrics.all()

    # These serve other processes that look in, and there can be none.

    def await_end(self) -> Callable[[], records.Snapshot | None]:
        return lambda: None

    def tell_of_end(self, error: str | None) -> None:
        pass

    def tell_of_training(self, record: records.TrainingRecord) -> None:
        pass

    def tell_of_maps(self, news: records.MapNews) -> None:
        pass

    def tell_of_profile(self, news: records.ProfileRecord) -> None:
        pass

    def show_bars(self, lines: list[str]) -> None:
        pass


def _handle_of(actor: Actor | None) -> tuple[ActorClient, bytes] | None:
    if actor is None or actor.state == "DEAD" or (client := actor.client()) is None:
        return None
    return client, actor.interface
