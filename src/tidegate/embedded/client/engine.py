"""The Engine protocol, on a session with the head."""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from tidegate.embedded import folder, wire
from tidegate.embedded.client import tasks
from tidegate.embedded.client.actors import ActorClient, Actors
from tidegate.embedded.client.ref import HELD, Ref
from tidegate.embedded.client.session import Session
from tidegate.embedded.client.stream import Stream
from tidegate.embedded.launch import HeadProcess
from tidegate.engine.protocol import Code, Submit, Waitable
from tidegate.engine.records import Context, GroupRecord, Section, Snapshot, TrainingRecord
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import ActorSpec, Demand, GroupSpec, RetryOn, RuntimeEnv, TaskSpec
from tidegate.engine.wording import unknown_id
from tidegate.exceptions import GetTimeoutError, RayError, TaskPlacementGroupRemoved

_FAREWELL_S = 2.0


def check_environment(env: RuntimeEnv) -> None:
    # `excludes` and `config` only tune the copying and installing, which we do not do.
    if lacking := sorted(env.for_ray().keys() - {"excludes", "config"}):
        what = [
            f"{key} as a URI" if key in ("working_dir", "py_modules") else key for key in lacking
        ]
        raise ValueError(
            f"The embedded engine has no runtime_env with {', '.join(what)}. Install what is "
            "needed on this machine and leave that out, or use engine='ray'."
        )


class EmbeddedEngine:
    name = "embedded"

    def __init__(self, session: Session, head: HeadProcess | None = None) -> None:
        self.session = session
        self.actors = Actors(session)
        self._head = head
        # Bound here, which saves each of the three a call.
        self.put = session.values.put
        self.get: Any = session.values.get
        self.wait = session.values.wait
        session.handlers[wire.CancelCall] = lambda m: self.actors.cancel(m.id, m.recursive)

    @property
    def is_driver(self) -> bool:
        return self.session.identity.number == self.session.identity.job

    def shutdown(self) -> None:
        session = self.session
        try:
            if session.role.job is not None:
                self.flush_output()
        except RayError:
            pass
        finally:
            session.close()
            self.actors.close()
            if self._head is not None:
                self._head.stop()

    def flush_output(self) -> None:
        """Return once what workers have printed so far has been passed on."""
        self.session.answer(self.session.ask(wire.FlushLogs(0)), time.monotonic() + _FAREWELL_S)

    def disown(self) -> None:
        self._head = None
        self.session.disown()
        self.actors.close()

    def update_serializer(self, cls: type) -> None:
        pass  # Our pickler looks at the table itself.

    def context(self) -> Context:
        session, identity = self.session, self.session.identity
        return Context(
            job_id=self._hex(identity.job),
            node_id=self._hex(identity.node),
            worker_id=self._hex(identity.number),
            namespace=session.role.job.namespace if session.role.job else "",
            address=folder.address_of(session.folder),
            node_labels=identity.node_labels,
            **session.role.describe(),
        )

    def snapshot(self, sections: Sequence[Section], limit: int | None = None) -> Snapshot:
        self.session.values.store.give_up_guess()
        self.session.values.store.flush()
        snapshot: Snapshot = self.session.request(wire.Inspect(0, list(sections), limit), Snapshot)
        return snapshot

    def explain(self, subject: ObjectRef[Any] | str | None) -> list[str]:
        if isinstance(subject, Ref):
            self.session.share(subject)
        text = subject.hex() if isinstance(subject, ObjectRef) else subject
        explain = wire.Explain(0, None if text is None else self._id(text))
        sentences: list[str] = self.session.request(explain, list[str])
        if text is not None and not sentences:
            raise unknown_id(text)
        return sentences

    def tell_of_training(self, record: TrainingRecord) -> None:
        self.session.send(wire.Training(record))

    # Tasks and actors

    def _exported(self, code: Code) -> Ref:
        if code.engine is not self:
            code.exported, code.engine = self.session.values.export(code.target, code.name), self
        exported: Ref = code.exported
        return exported

    def bind(self, code: Code, spec: TaskSpec, retry_on: RetryOn) -> Submit:
        check_environment(spec.needs.runtime_env)
        return tasks.bind(self.session, self._exported(code), spec, retry_on)

    def cancel(self, item: Waitable, force: bool, recursive: bool) -> None:
        ref = item.end if isinstance(item, Stream) else item
        assert isinstance(ref, Ref)
        if ref.session is not self.session:
            raise ref.session.error()
        if ref.call is not None:
            if force:
                raise ValueError(
                    "force=True cannot be used on an actor's call. Use kill() to stop the actor."
                )
            self.actors.cancel(ref.call.id, recursive)
        elif ref.value is None:
            self.session.send(wire.Cancel(ref.key, force, recursive))

    def create_actor(
        self,
        code: Code,
        spec: ActorSpec,
        interface: bytes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[ActorClient, bytes]:
        check_environment(spec.needs.runtime_env)
        return self.actors.create(self._exported(code), spec, interface, args, kwargs)

    def get_actor(self, name: str, namespace: str | None) -> tuple[ActorClient, bytes] | None:
        return self.actors.find(name, namespace)

    def current_actor(self) -> tuple[ActorClient, bytes] | None:
        return self.actors.own()

    def exit_actor(self) -> NoReturn:
        self.session.role.exit_actor()

    # Placement groups and scaling

    def create_group(self, spec: GroupSpec) -> str:
        session = self.session
        create = wire.CreateGroup(0, next(session.ids), spec)
        if spec.name:
            session.request(create)
        else:
            session.send(create)
            session.unsynced = True
        return self._hex(create.id)

    def group_ready(self, group_id: str, value: Any) -> Ref:
        session, key = self.session, next(self.session.ids)
        ref = session.awaited[key] = Ref(session, key, HELD, None, True)
        session.send(wire.AwaitGroup(key, self._id(group_id), pickle.dumps(value, 5)))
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
        self.session.send(wire.RemoveGroup(self._id(group_id)))
        self.session.unsynced = True

    def find_group(self, group_id: str | None, name: str | None) -> GroupRecord | None:
        find = wire.FindGroup(0, self._id(group_id or ""), name)
        record: GroupRecord | None = self.session.request(find, GroupRecord | None)
        return record

    def request_resources(self, bundles: Sequence[Demand]) -> None:
        self.session.request(wire.RequestResources(0, list(bundles)))

    def drain_node(self, node_id: str, deadline_s: float | None) -> None:
        self.session.request(wire.DrainNode(0, self._id(node_id), deadline_s))

    # For whoever manages the cluster

    def add_node(self, config: wire.NodeConfig) -> tuple[str, int]:
        """Return the id and process id of a new node, once it is ready."""
        started: tuple[str, int] = self.session.request(wire.AddNode(0, config), tuple[str, int])
        return started

    def remove_node(self, node_id: str) -> None:
        self.session.request(wire.RemoveNode(0, self._id(node_id)))

    def detach(self) -> None:
        """Disconnect, and leave a cluster that we started running."""
        self._head = None
        self.shutdown()

    def stop_cluster(self) -> None:
        """Stop a cluster that we joined, and return when its processes are gone."""
        self.session.send(wire.StopCluster())
        self.shutdown()
        folder.wait_until_stopped(self.session.folder)

    def _hex(self, an_id: int) -> str:
        return wire.to_hex(self.session.identity.cluster, an_id)

    def _id(self, text: str) -> int:
        return wire.from_hex(self.session.identity.cluster, text)
