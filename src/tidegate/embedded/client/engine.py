"""The Engine protocol, built from the parts in this package."""

from __future__ import annotations

import math
import os
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from tidegate.debugging.wording import unknown_id
from tidegate.embedded import wire
from tidegate.embedded.client import codec, finishing, interrupts, runtime_envs
from tidegate.embedded.client.actors import ActorClient, Actors
from tidegate.embedded.client.context import ExecutionContext
from tidegate.embedded.client.encoding import Packer
from tidegate.embedded.client.futures import Futures
from tidegate.embedded.client.head import HeadClient
from tidegate.embedded.client.loading import Loader
from tidegate.embedded.client.reactor import Reactor
from tidegate.embedded.client.refs import HELD, Ref, References
from tidegate.embedded.client.services import Services
from tidegate.embedded.client.sites import Sites
from tidegate.embedded.client.store import StoreClient
from tidegate.embedded.client.streams import Stream, Streams
from tidegate.embedded.client.tasks import Tasks
from tidegate.embedded.client.waiting import Waiter
from tidegate.embedded.forking.launch import HeadProcess, warn_if_memory_is_unclear
from tidegate.embedded.transport import folder
from tidegate.embedded.transport.link import Link
from tidegate.engine.metrics import Series
from tidegate.engine.protocol import Code, Submit, Waitable
from tidegate.engine.records import (
    Context,
    Explanation,
    GroupRecord,
    MapNews,
    ProfileRecord,
    Section,
    Snapshot,
    TrainingRecord,
)
from tidegate.engine.refs import ObjectRef
from tidegate.engine.selection import EVERYTHING, Selection
from tidegate.engine.specs import ActorSpec, Demand, GroupSpec, RetryOn, Selector, TaskSpec
from tidegate.exceptions import GetTimeoutError, RayError, TaskPlacementGroupRemoved
from tidegate.usercode import calls

_FAREWELL_S = 2.0
_CANCELLED_CALL = (
    "The call was cancelled. A plain method that has started runs to its end, unless it looks at "
    "is_canceled(). kill() stops the actor."
)
_Spec = TypeVar("_Spec", TaskSpec, ActorSpec)

_from_parent: weakref.WeakSet[References] = weakref.WeakSet()

preemptible_bases: set[str] = set()
"""The full names of the classes whose actors are `preemptible`."""


def _resolved(spec: _Spec) -> _Spec:
    needs = spec.needs
    if needs.max_memory_bytes is not None:
        warn_if_memory_is_unclear("max_memory")
    env = runtime_envs.resolve(needs.runtime_env)
    return (
        spec if env is needs.runtime_env else replace(spec, needs=replace(needs, runtime_env=env))
    )


class EmbeddedEngine:
    name = "embedded"
    snapshot_lag_s = 0.0
    pickler: type = codec.ValuePickler

    def __init__(
        self,
        link: Link,
        identity: wire.ClientIdentity,
        cluster_folder: str,
        context: ExecutionContext,
        process: HeadProcess | None = None,
    ) -> None:
        """`process` is the head's, if the cluster ends with us. Start the reactor when ready."""
        self.folder, self._identity, self._context = cluster_folder, identity, context
        self._process, self._has_failed = process, False
        reactor = self.reactor = Reactor()
        head = self.head = HeadClient(reactor, link, identity, context)
        sites = Sites(head)
        refs = self.refs = References(head, sites)
        self._store = StoreClient(refs, cluster_folder)
        self.packer, self.loader = Packer(refs, self._store), Loader(head, self._store)
        waiter, streams = Waiter(refs, self.loader), Streams(refs)
        self.streams = streams
        Futures(refs, self.loader)
        self._tasks = Tasks(refs, self.packer, streams, sites)
        self.actors = Actors(refs, self.packer, streams, sites, cluster_folder)
        self.services = Services(refs)
        # Bound here, which saves each of the three a call.
        self.put = self.packer.put
        self.get: Any = waiter.get
        self.wait = waiter.wait
        reactor.before_poll = self._send_what_is_due
        interrupts.protect_finalizers()
        if context.job is not None:
            refs.way_in = folder.address_of(cluster_folder), context.job.namespace
        if not context.is_worker:
            for inherited in [table for table in _from_parent if table.cluster == refs.cluster]:
                _from_parent.discard(inherited)
                refs.adopt(inherited)

    def _send_what_is_due(self) -> None:
        if not self.actors.calls and not self.refs.awaited:
            self._store.give_up_guess()
        self._store.flush()
        if self.head.releases:
            self.head.post_releases()

    def recover_from_lost_interrupt(self) -> bool:
        """Say whether an interrupt that a finalizer has swallowed should be sent again."""
        self._context.expect_interrupt()
        self.reactor.recover()
        return self.reactor.ended is None

    @property
    def is_driver(self) -> bool:
        return self._identity.number == self._identity.job

    @property
    def owns_cluster(self) -> bool:
        return self._process is not None

    def own_pids(self) -> set[int]:
        """Return the children that this process has for the engine's sake."""
        return {self._process.pid} if self._process else set()

    def own_fds(self) -> set[int]:
        """Return its descriptors, but for shared memory. `disown` closes them in a child."""
        return self.reactor.poller.descriptors() | self.head.descriptors()

    @property
    def debug_folder(self) -> str:
        return self.folder

    def shutdown(self) -> None:
        try:
            if self._context.job is not None:
                if self._process is None and self.reactor.ended is None:
                    self.actors.hand_over_all(_FAREWELL_S)
                if not self._has_failed:
                    finishing.finish_calls(self.head, of_all_jobs=self._process is not None)
                self._flush_workers(of_all_jobs=self._process is not None)
                self.flush_output()
        except RayError:
            pass
        finally:
            self.reactor.close()
            with self.reactor.lock:
                self.refs.close()
                self.head.console.close()
                self._store.close()
                self._close_links()
            if self._process is not None:
                self._process.stop()

    def _flush_workers(self, of_all_jobs: bool) -> None:
        flushed = self.head.ask(wire.FlushWorkers(0, of_all_jobs))
        deadline = time.monotonic() + wire.FLUSH_TIMEOUT_S + _FAREWELL_S
        self.head.wait(flushed.is_answered, deadline, math.inf)

    def flush_output(self) -> None:
        """Return once what workers have printed so far has been passed on."""
        flushed = self.head.ask(wire.FlushLogs(0))
        self.head.wait(flushed.is_answered, time.monotonic() + _FAREWELL_S, math.inf)

    def disown(self) -> None:
        self._process = None
        self.reactor.disown()
        self.refs.disown()
        _from_parent.add(self.refs)
        self._store.disown()
        self._close_links()

    def _close_links(self) -> None:
        self.loader.close()
        self.actors.close()
        self.head.close()

    def update_serializer(self, cls: type) -> None:
        pass  # Our pickler looks at the table itself.

    def context(self) -> Context:
        context, identity = self._context, self._identity
        return Context(
            job_id=self._hex(identity.job),
            node_id=self._hex(identity.node),
            worker_id=self._hex(identity.number),
            namespace=context.job.namespace if context.job else "",
            address=folder.address_of(self.folder),
            node_labels=identity.node_labels,
            session_name=f"session_{identity.cluster}",
            temp_dir=os.path.dirname(self.folder),
            **context.describe(),
        )

    def snapshot(
        self,
        sections: Sequence[Section],
        limit: int | None = None,
        selection: Selection = EVERYTHING,
    ) -> Snapshot:
        self._store.give_up_guess()
        self._store.flush()
        inspect = wire.Inspect(0, list(sections), limit, selection)
        snapshot: Snapshot = self.head.request(inspect, Snapshot)
        return snapshot

    def await_end(self) -> Callable[[], Snapshot | None]:
        last = self.head.ask(wire.AwaitEnd(0))
        self.head.sync()
        return lambda: last.answer and msgspec.msgpack.decode(last.answer.body, type=Snapshot)

    def tell_of_end(self, error: str | None) -> None:
        self._has_failed = error is not None
        self.head.post(wire.Leaving(error))

    def explain(self, subject: ObjectRef[Any] | str | None) -> Explanation:
        if subject == "workers":
            return Explanation(self.head.request(wire.ExplainWorkers(0), list[str]))
        if isinstance(subject, Ref):
            self.refs.share(subject)
        text = subject.hex() if isinstance(subject, ObjectRef) else subject
        explain = wire.Explain(0, None if text is None else self._id(text))
        explanation: Explanation = self.head.request(explain, Explanation)
        if text is not None and not explanation.sentences:
            raise unknown_id(text)
        call = subject.call if isinstance(subject, Ref) else None
        if call and (unfinished := self.actors.calls.get(call.id)) and unfinished.cancelled:
            explanation.sentences.append(_CANCELLED_CALL)
        return explanation

    def tell_of_training(self, record: TrainingRecord) -> None:
        self.head.send(wire.Training(record))

    def tell_of_maps(self, news: MapNews) -> None:
        replace, ids = msgspec.structs.replace, self.head.ids
        news.failures = [replace(each, task_id=self._hex(next(ids))) for each in news.failures]
        self.head.send(wire.Maps(news))

    def tell_of_profile(self, news: ProfileRecord) -> None:
        self.head.send(wire.Profile(news))

    def tell_driver(self, kind: str, line: str) -> None:
        self.head.tell_driver(kind, line)

    def show_bars(self, lines: list[str]) -> None:
        self.head.post(wire.Bars(self._identity.number, lines))

    def send_log_record(self, pickled: bytes) -> None:
        self.head.post(wire.LogRecord(pickled))

    def print_bare(self, is_bare: bool) -> None:
        self._context.print_bare(is_bare)

    def add_metrics(self, changes: list[Series]) -> None:
        self.head.send(wire.AddMetrics(changes))

    def read_metrics(self) -> list[Series]:
        return list(self.head.request(wire.ReadMetrics(0), list[Series]))

    # Tasks and actors

    def _exported(self, code: Code) -> Ref:
        exported: Ref = calls.export(code, self, self.packer.export)
        return exported

    def bind(self, code: Code, spec: TaskSpec, retry_on: RetryOn) -> Submit:
        spec = _resolved(spec)
        return self._tasks.bind(self._exported(code), spec, retry_on)

    def cancel(self, item: Waitable, force: bool, recursive: bool) -> None:
        ref = item.end if isinstance(item, Stream) else item
        assert isinstance(ref, Ref)
        if ref.table is not self.refs:
            raise ref.table.reactor.error()
        if (call := ref.call) is not None:
            if force:
                raise ValueError(
                    "force=True cannot be used on an actor's call. Use kill() to stop the actor."
                )
            self.actors.cancel(call.id, recursive)
        elif ref.value is None:
            self.head.send(wire.Cancel(ref.key, force, recursive))

    def cancel_all(self, force: bool) -> None:
        self.actors.cancel_children(0)
        self.head.request(wire.CancelAll(0, force))

    def create_actor(
        self,
        code: Code,
        spec: ActorSpec,
        interface: bytes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[ActorClient, bytes]:
        spec = _resolved(spec)
        bases = (f"{base.__module__}.{base.__name__}" for base in code.target.__mro__)
        if preemptible_bases and not preemptible_bases.isdisjoint(bases):
            spec = replace(spec, preemptible=True)
        return self.actors.create(self._exported(code), spec, interface, args, kwargs)

    def get_actor(self, name: str, namespace: str | None) -> tuple[ActorClient, bytes] | None:
        return self.actors.find(name, namespace)

    def current_actor(self) -> tuple[ActorClient, bytes] | None:
        return self.actors.own()

    def exit_actor(self) -> NoReturn:
        self._context.exit_actor()

    def run_timed(
        self, name: str, timeout_s: float, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        return self._context.stopwatch().run(timeout_s, function, args, {})

    # Placement groups and scaling

    def create_group(self, spec: GroupSpec) -> str:
        head = self.head
        create = wire.CreateGroup(0, next(head.ids), spec)
        if spec.name:
            head.request(create)
        else:
            head.send(create)
            head.relied_on += 1
        return self._hex(create.id)

    def group_ready(self, group_id: str, value: Any) -> Ref:
        ref = Ref(self.refs, next(self.head.ids), HELD, None, True)
        message = wire.AwaitGroup(ref.key, self._id(group_id), pickle.dumps(value, 5))
        self.head.send(message, self.refs.awaited.__setitem__, ref.key, ref)
        return ref

    def wait_for_group(self, group_id: str, timeout_s: float | None) -> bool:
        try:
            self.get([self.group_ready(group_id, None)], timeout_s)
        except TaskPlacementGroupRemoved:
            return False
        except GetTimeoutError:
            record = self.find_group(group_id, None)
            return record is not None and record.state == "CREATED"
        return True

    def remove_group(self, group_id: str) -> None:
        self.head.send(wire.RemoveGroup(self._id(group_id)))
        self.head.relied_on += 1

    def find_group(self, group_id: str | None, name: str | None) -> GroupRecord | None:
        find = wire.FindGroup(0, self._id(group_id or ""), name)
        record: GroupRecord | None = self.head.request(find, GroupRecord | None)
        return record

    def request_resources(self, bundles: Sequence[Demand], selectors: dict[int, Selector]) -> None:
        self.head.request(wire.RequestResources(0, list(bundles), selectors))

    def drain_node(self, node_id: str, deadline_s: float | None) -> None:
        self.head.request(wire.DrainNode(0, self._id(node_id), deadline_s))

    # For whoever manages the cluster

    def add_node(self, config: wire.NodeConfig) -> tuple[str, int]:
        """Return the id and process id of a new node, once it is ready."""
        started: tuple[str, int] = self.head.request(wire.AddNode(0, config), tuple[str, int])
        return started

    def remove_node(self, node_id: str) -> None:
        self.head.request(wire.RemoveNode(0, self._id(node_id)))

    def detach(self) -> None:
        """Disconnect, and leave a cluster that we started running."""
        self._process = None
        self.shutdown()

    def stop_cluster(self) -> None:
        """Stop a cluster that we joined, and return when its processes are gone."""
        self._flush_workers(of_all_jobs=True)
        self.head.send(wire.StopCluster())
        self.shutdown()
        folder.wait_until_stopped(self.folder)

    def _hex(self, an_id: int) -> str:
        return wire.to_hex(self._identity.cluster, an_id)

    def _id(self, text: str) -> int:
        return wire.from_hex(self._identity.cluster, text)
