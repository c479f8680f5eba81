"""The cluster at one moment, as tables."""

from __future__ import annotations

import itertools
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

from tidegate.embedded import wire
from tidegate.embedded.ledger.autoscaler.decisions import Autoscaler
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.job_output import Journal
from tidegate.embedded.ledger.base.task_log import TaskLog
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Node
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.ranked_queue import RankedQueue
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import NodeState
from tidegate.embedded.ledger.views.holders import Holders
from tidegate.embedded.ledger.views.shortages import lacks_only_memory
from tidegate.embedded.ledger.views.surveys import Survey
from tidegate.embedded.ledger.views.work_records import WorkRecords
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.calls import Calls
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.processes import Workers
from tidegate.engine import records
from tidegate.engine.selection import fill
from tidegate.engine.specs import to_amounts

_MAX_TALLIED = 1000

_Item = TypeVar("_Item")


class Snapshots:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        history: History,
        journal: Journal,
        log: TaskLog,
        nodes: Nodes,
        clients: Clients,
        objects: Objects,
        queues: Queues,
        groups: Groups,
        placer: Placer,
        workers: Workers,
        tasks: Tasks,
        actors: Actors,
        calls: Calls,
        autoscaler: Autoscaler,
        holders: Holders,
    ) -> None:
        self._hex, self._clock, self._history, self._journal = ids.hex, clock, history, journal
        self._finished_by_job = log.finished_by_job
        self._nodes, self._clients, self._objects = nodes, clients, objects
        self._queues, self._groups, self._placer = queues, groups, placer
        self._workers, self._actors = workers, actors
        self._work_parts = ids, history, journal, log, workers, tasks, actors, calls
        self._autoscaler, self._holders = autoscaler, holders

    def take(self, inspect: wire.Inspect, survey: Survey) -> records.Snapshot:
        holders, work = self._holders, WorkRecords(*self._work_parts, inspect.selection, survey)
        makers: dict[str, Callable[[], Iterable[Any]]] = {
            "nodes": lambda: (self._node_record(n, survey) for n in self._nodes.all.values()),
            "clients": self._client_records,
            "workers": lambda: (
                records.WorkerRecord(self._hex(w.number), self._hex(w.node.number), w.pid)
                for w in self._workers.all.values()
                if w.pid
            ),
            "tasks": work.unfinished,
            "actors": work.actors,
            "groups": self._group_records,
            "objects": lambda: itertools.chain(holders.rows(survey.on_disk), survey.references),
            "demand": self._demand_records,
            "events": lambda: reversed(self._history.events),
            "history": work.history,
            "failures": work.failures,
            "logs": lambda: inspect.selection.of(self._journal.logs()),
            "slowest": work.slowest,
            "timeline": work.timeline,
            "profiles": lambda: reversed(self._journal.profiles.values()),
            "maps": self._journal.maps,
            "training": lambda: self._journal.training(self._clients.drivers),
        }
        snapshot = records.Snapshot(self._clock.now, has_autoscaler=self._autoscaler.is_on)
        limit = inspect.limit and min(inspect.limit, sys.maxsize)
        for section in filter(makers.__contains__, inspect.sections):
            fill(snapshot, section, makers[section](), limit)
        snapshot.failure_counts = work.failure_counts
        snapshot.totals = work.totals() | {
            "groups": len(self._groups.live),
            "objects": len(self._objects.all),
            "workers": len(self._workers.all),
            "log_lines": self._journal.lines_seen,
        }
        return snapshot

    def _node_record(self, node: Node, survey: Survey) -> records.NodeRecord:
        resources = node.pool.resources
        return records.NodeRecord(
            node_id=self._hex(node.number),
            state=node.state.name,  # type: ignore[arg-type]
            total=to_amounts(resources.total),
            available=to_amounts(resources.free) if node.state is NodeState.ALIVE else {},
            labels=node.labels,
            is_head=node is self._nodes.head,
            pid=node.pid,
            node_type=node.node_type,
            workers=len(node.workers),
            reason=node.reason,
            store=survey.stores.get(node.number, records.StoreRecord(node.config.store_bytes)),
        )

    def _client_records(self) -> Iterator[records.ClientRecord]:
        actors = Counter(a.scope.job for a in self._actors.living.values() if a.worker)
        for driver in self._clients.drivers.values():
            yield records.ClientRecord(
                job_id=self._hex(driver.number),
                pid=driver.pid,
                name=driver.scope.config.name,
                namespace=driver.scope.config.namespace,
                started_at=driver.joined_at,
                actors=actors[driver.number],
                tasks_finished=self._finished_by_job.get(driver.number, 0),
                tasks_unfinished=len(driver.scope.tasks),
            )

    def _group_records(self) -> Iterator[records.GroupRecord]:
        yield from map(self._groups.record, self._groups.live.values())
        for driver in self._clients.drivers.values():
            yield from map(self._groups.record, driver.scope.removed_groups.values())

    def _demand_records(self) -> Iterator[records.DemandRecord]:
        for domain in self._groups.domains():
            for sched_class in domain.waiting:
                pools = self._placer.candidates(sched_class)
                for work, count in _tally(sched_class.queue, attrgetter("demand")):
                    yield records.DemandRecord(
                        "actor" if sched_class.for_actor else "task",
                        [to_amounts(work.demand)],
                        count,
                        any(pool.resources.could_fit(work.demand) for pool in pools),
                        any(lacks_only_memory(work, sched_class, pool) for pool in pools),
                    )
        for waiting in self._queues.general.waiting_groups.values():
            for group, count in _tally(waiting.queue, attrgetter("spec.bundles")):
                bundles = [to_amounts(bundle) for bundle in group.spec.bundles]
                yield records.DemandRecord("group", bundles, count, self._groups.is_feasible(group))
        for bundle, count in Counter(self._autoscaler.requested).items():
            yield records.DemandRecord("request", [to_amounts(bundle)], count, True)


def _tally(
    queue: OrderedDict[int, _Item] | RankedQueue[_Item], size_of: Callable[[_Item], object]
) -> list[tuple[_Item, int]]:
    """Return one of each size at the front of a queue, and how many. The rest count as the last."""
    front = list(itertools.islice(queue.values(), _MAX_TALLIED))
    last = next(reversed(queue.values()))
    counts = Counter(map(size_of, front))
    counts[size_of(last)] += len(queue) - len(front)
    examples = {size_of(each): each for each in (*front, last)}
    return [(examples[size], count) for size, count in counts.items()]
