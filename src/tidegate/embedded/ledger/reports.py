"""Answers questions about the cluster, with what only its nodes and clients can tell."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tidegate.embedded import wire
from tidegate.embedded.ledger.explain import Explainer, describe_private
from tidegate.embedded.ledger.model import (
    Actor,
    ActorState,
    Client,
    Node,
    NodeState,
    Obj,
    Task,
    TaskState,
    Template,
    Worker,
)
from tidegate.engine import records
from tidegate.engine.specs import to_amounts

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_TIMEOUT_S = 0.5
"""A process that is frozen, or holds the GIL, is left out of the answer after this long."""

_Finished = tuple[int, str, int, int, int, float, float, bool]


@dataclass(eq=False)
class _Survey:
    silent: set[int]
    conclude: Callable[[_Survey], None]
    asker: int
    stores: dict[int, records.StoreRecord] = field(default_factory=dict)
    on_disk: set[tuple[int, int]] = field(default_factory=set)
    usage: dict[int, int] = field(default_factory=dict)
    references: list[records.ReferenceRecord] = field(default_factory=list)


class Reports:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.history: deque[_Finished] = deque(maxlen=10_000)
        self._surveys: dict[int, _Survey] = {}

    # Asking around

    def on_flush_logs(self, client: Client, flush: wire.FlushLogs) -> None:
        # A node sends on all the output that it has before it answers a probe.
        probe = wire.Probe(0, objects=False, flush=True)
        self._survey(client, probe, lambda _: self._ledger.reply(client.number, flush.request))

    def on_inspect(self, client: Client, inspect: wire.Inspect) -> None:
        def conclude(survey: _Survey) -> None:
            self._ledger.reply(client.number, inspect.request, self._snapshot(inspect, survey))

        probe = wire.Probe(0, objects="objects" in inspect.sections, flush=False)
        asks_around = probe.objects or "usage" in inspect.sections
        self._survey(client, probe if asks_around else None, conclude)

    def on_explain(self, client: Client, explain: wire.Explain) -> None:
        ledger, an_id = self._ledger, explain.id

        def answer(_: _Survey) -> None:
            explainer = Explainer(ledger)
            sentences = list(explainer.overview() if an_id is None else explainer.about(an_id))
            if sentences or an_id is None:
                ledger.reply(client.number, explain.request, sentences)
            else:  # It may be a small value that only its holder knows of.
                self._survey(
                    client, wire.Probe(0, objects=True, flush=False), answer_for_its_holder
                )

        def answer_for_its_holder(survey: _Survey) -> None:
            rows = [row for row in survey.references if row.object_id == ledger.hex(an_id or 0)]
            ledger.reply(client.number, explain.request, list(map(describe_private, rows[:1])))

        self._survey(client, None, answer)

    def _survey(
        self, asker: Client, probe: wire.Probe | None, conclude: Callable[[_Survey], None]
    ) -> None:
        ledger, asked = self._ledger, []
        number = ledger.next_order()
        if probe is not None:
            probe.number = number
            asked = [node.number for node in ledger.nodes.living.values() if node.pid]
            if probe.objects:
                asked += [c.number for c in ledger.clients.connected.values() if c.pid and c.scope]
            for receiver in asked:
                ledger.send(receiver, probe)
        self._surveys[number] = _Survey(set(asked), conclude, asker.number)
        if asker.number not in asked:  # Its own report is awaited however long it takes.
            self._conclude_in(_TIMEOUT_S if asked else 0, number)

    def _conclude_in(self, delay_s: float, number: int) -> None:
        # Always by a timer, which runs after placing: the answer shows all asked for before it.
        def conclude() -> None:
            survey = self._surveys.pop(number)
            survey.conclude(survey)

        ledger = self._ledger
        ledger.timers.at(ledger.now + delay_s, conclude, ("survey", number))

    def on_report(self, peer: Client | Node, report: wire.NodeReport | wire.ClientReport) -> None:
        survey = self._surveys.get(report.probe)
        if survey is None:
            return
        if isinstance(report, wire.NodeReport):
            survey.stores[peer.number] = report.store
            survey.on_disk.update((peer.number, blob) for blob in report.on_disk)
            survey.usage.update(report.usage)
        else:
            survey.references += report.references
        self._heard(report.probe, peer.number)

    def on_silence(self, peer: int) -> None:
        for number in self._surveys:
            self._heard(number, peer)

    def _heard(self, number: int, peer: int) -> None:
        survey = self._surveys[number]
        survey.silent.discard(peer)
        if not survey.silent or peer == survey.asker:
            self._conclude_in(_TIMEOUT_S if survey.silent else 0, number)

    # The snapshot

    def _snapshot(self, inspect: wire.Inspect, survey: _Survey) -> records.Snapshot:
        ledger = self._ledger
        makers: dict[str, Callable[[], Iterable[Any]]] = {
            "nodes": lambda: (self._node_record(n, survey) for n in ledger.nodes.all.values()),
            "clients": self._client_records,
            "workers": lambda: (
                records.WorkerRecord(ledger.hex(w.number), ledger.hex(w.node.number), w.pid)
                for w in ledger.workers.all.values()
                if w.pid
            ),
            "tasks": self._task_records,
            "actors": lambda: itertools.chain(
                (self.actor_record(actor, survey.usage) for actor in ledger.actors.living.values()),
                reversed(ledger.actors.recently_dead),
            ),
            "groups": self._group_records,
            "objects": lambda: itertools.chain(self._references(survey), survey.references),
            "demand": self._demand_records,
            "events": lambda: reversed(ledger.events),
            "history": self._history_records,
            "logs": ledger.journal.logs,
            "training": ledger.journal.training,
        }
        snapshot = records.Snapshot(ledger.now)
        for section in makers.keys() & inspect.sections:
            setattr(snapshot, section, list(itertools.islice(makers[section](), inspect.limit)))
        snapshot.totals = {
            "tasks": len(ledger.tasks.unfinished),
            "tasks_finished": ledger.tasks.finished_count,
            "tasks_failed": ledger.tasks.failed_count,
            "actors": len(ledger.actors.living),
            "groups": len(ledger.groups.live),
            "objects": len(ledger.objects.all),
            "workers": len(ledger.workers.all),
            "log_lines": ledger.journal.lines_seen,
        }
        return snapshot

    def _node_record(self, node: Node, survey: _Survey) -> records.NodeRecord:
        resources = node.pool.resources
        return records.NodeRecord(
            node_id=self._ledger.hex(node.number),
            state=node.state.name,  # type: ignore[arg-type]
            total=to_amounts(resources.total),
            available=to_amounts(resources.free) if node.state is NodeState.ALIVE else {},
            labels=node.labels,
            is_head=node is self._ledger.nodes.head,
            pid=node.pid,
            node_type=node.node_type,
            workers=len(node.workers),
            reason=node.reason,
            store=survey.stores.get(node.number, records.StoreRecord(node.config.store_bytes)),
        )

    def _client_records(self) -> Iterator[records.ClientRecord]:
        ledger = self._ledger
        actors = Counter(a.scope.job for a in ledger.actors.living.values() if a.worker)
        for driver in ledger.clients.drivers.values():
            assert driver.scope is not None
            config = driver.scope.config
            yield records.ClientRecord(
                job_id=ledger.hex(driver.number),
                pid=driver.pid,
                name=config.name,
                namespace=config.namespace,
                started_at=driver.joined_at,
                actors=actors[driver.number],
            )

    def _task_records(self) -> Iterator[records.TaskRecord]:
        ledger = self._ledger
        workers = [worker for worker in ledger.workers.all.values() if worker.tasks]
        running = {next(iter(worker.tasks.values())): worker for worker in workers}
        others = (task for task in ledger.tasks.unfinished.values() if task not in running)
        for task in itertools.chain(running, others):
            worker, spec = running.get(task), task.template.spec
            waiting = task.state is TaskState.WAITING
            yield records.TaskRecord(
                task_id=ledger.hex(task.id),
                name=spec.name,
                state="RUNNING" if worker else "WAITING_FOR_ARGUMENTS" if waiting else "QUEUED",
                job_id=ledger.hex(task.template.scope.job),
                resources=to_amounts(spec.needs.demand),
                node_id=ledger.hex(worker.node.number) if worker else None,
                pid=worker.pid if worker else None,
                started_at=worker.progress_at if worker else None,
            )

    def _history_records(self) -> Iterator[records.TaskRecord]:
        to_hex = self._ledger.hex
        for task, name, job, node, pid, started_at, duration_s, failed in reversed(self.history):
            yield records.TaskRecord(
                task_id=to_hex(task),
                name=name,
                state="FAILED" if failed else "FINISHED",
                job_id=to_hex(job),
                node_id=to_hex(node),
                pid=pid,
                started_at=started_at,
                duration_s=duration_s,
            )

    def actor_record(self, actor: Actor, usage: dict[int, int]) -> records.ActorRecord:
        to_hex, worker, spec = self._ledger.hex, actor.worker, actor.spec
        state = "RESTARTING" if actor.restarts else "PENDING_CREATION"
        if actor.state in (ActorState.ALIVE, ActorState.DEAD):
            state = actor.state.name
        return records.ActorRecord(
            actor_id=to_hex(actor.id),
            class_name=spec.class_name,
            state=state,  # type: ignore[arg-type]
            job_id=to_hex(actor.scope.job),
            name=spec.name,
            namespace=actor.namespace,
            resources=to_amounts(spec.needs.demand),
            node_id=to_hex(worker.node.number) if worker else None,
            pid=worker.pid if worker else None,
            restarts=actor.restarts,
            death_cause=actor.death.text if actor.death else None,
            memory_bytes=usage.get(worker.number) if worker else None,
            max_memory_bytes=spec.needs.max_memory_bytes,
        )

    def _group_records(self) -> Iterator[records.GroupRecord]:
        ledger = self._ledger
        yield from map(ledger.groups.record, ledger.groups.live.values())
        for driver in ledger.clients.drivers.values():
            assert driver.scope is not None
            yield from map(ledger.groups.record, driver.scope.removed_groups.values())

    def _demand_records(self) -> Iterator[records.DemandRecord]:
        ledger, scheduler = self._ledger, self._ledger.scheduler
        for domain in {scheduler.general: None, **scheduler.busy_domains}:
            for shape in domain.waiting:
                pools = scheduler.candidates(shape)
                yield records.DemandRecord(
                    "actor" if shape.for_actor else "task",
                    [to_amounts(shape.demand)],
                    len(shape.queue),
                    any(pool.resources.could_fit(shape.demand) for pool in pools),
                )
        for queue in ledger.groups.pending.values():
            group = next(iter(queue.values()))
            bundles = [to_amounts(bundle) for bundle in group.spec.bundles]
            yield records.DemandRecord(
                "group", bundles, len(queue), ledger.groups.is_feasible(group)
            )
        for bundle, count in Counter(ledger.autoscaler.requested).items():
            yield records.DemandRecord("request", [to_amounts(bundle)], count, True)

    def _references(self, survey: _Survey) -> Iterator[records.ReferenceRecord]:
        ledger = self._ledger
        everything = ledger.objects.all
        row = functools.partial(self._reference, survey)
        internal = {obj for obj in everything.values() if obj.is_code}
        for client in ledger.clients.connected.values():
            for obj in map(everything.__getitem__, client.holds):
                if obj not in internal and not isinstance(obj.role, Template):
                    kind = "ACTOR_HANDLE" if isinstance(obj.role, Actor) else "LOCAL_REFERENCE"
                    yield row(obj, kind, describe_client(client), client.pid)
        all_work: list[Task | Actor] = [*ledger.tasks.unfinished.values()]
        all_work += ledger.actors.living.values()
        for work in all_work:
            name = work.template.spec.name if isinstance(work, Task) else work.spec.class_name
            for obj in (*work.deps, *work.nested):
                yield row(obj, "USED_BY_PENDING_TASK", name, None)
        for outer in everything.values():
            for obj in outer.contained:
                if obj not in internal:
                    holder = "a function" if outer in internal else ledger.hex(outer.id)
                    yield row(obj, "CAPTURED_IN_OBJECT", holder, None)

    def _reference(
        self, survey: _Survey, obj: Obj, kind: Any, holder: str, pid: int | None
    ) -> records.ReferenceRecord:
        ledger, value = self._ledger, obj.value
        place: Any = "inline" if value is not None else "pending" if obj.pending else "lost"
        size, node = len(value) if isinstance(value, bytes) else None, None
        if isinstance(value, wire.Stored):
            place = "disk" if (value.node, value.blob) in survey.on_disk else "memory"
            size, node = value.size_bytes, ledger.hex(value.node)
        object_id = ledger.hex(obj.id)
        return records.ReferenceRecord(object_id, kind, holder, size, place, node, pid, obj.made_at)


def describe_client(client: Client) -> str:
    if not isinstance(client, Worker):
        return "driver"
    return f"actor {client.label}" if client.actor else "worker"
