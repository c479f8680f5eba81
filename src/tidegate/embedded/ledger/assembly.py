"""Builds the ledger's parts from the bottom up. Each is given only those that it uses."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.autoscaler.decisions import Autoscaler
from tidegate.embedded.ledger.autoscaler.planning import Planner
from tidegate.embedded.ledger.base.agenda import Agenda
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.job_output import Journal
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.base.task_log import TaskLog
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.members.key_values import KeyValues
from tidegate.embedded.ledger.members.metrics import Metrics
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.objects.copies import Copies
from tidegate.embedded.ledger.objects.inline import InlineBudget
from tidegate.embedded.ledger.objects.lineage import Lineage
from tidegate.embedded.ledger.objects.reads import Reads
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.objects.results import Results
from tidegate.embedded.ledger.recovery.departures import Departures
from tidegate.embedded.ledger.recovery.drains import Drains
from tidegate.embedded.ledger.recovery.evictions import Evictions
from tidegate.embedded.ledger.recovery.jobs import JobEndings
from tidegate.embedded.ledger.recovery.node_loss import NodeLoss
from tidegate.embedded.ledger.recovery.pressure import Pressure
from tidegate.embedded.ledger.recovery.reconstruction import Reconstruction
from tidegate.embedded.ledger.recovery.worker_loss import WorkerLoss
from tidegate.embedded.ledger.scheduling.classes import Classes
from tidegate.embedded.ledger.scheduling.fairness import Fairness
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.scheduling.leases import Leases
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.views.deadlocks import Deadlocks
from tidegate.embedded.ledger.views.explain import Explainer
from tidegate.embedded.ledger.views.holders import Holders
from tidegate.embedded.ledger.views.questions import Questions
from tidegate.embedded.ledger.views.shortages import Shortages
from tidegate.embedded.ledger.views.snapshot import Snapshots
from tidegate.embedded.ledger.views.stalls import Stalls
from tidegate.embedded.ledger.views.surveys import Surveys
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.callers import Callers
from tidegate.embedded.ledger.work.calls import Calls
from tidegate.embedded.ledger.work.cancelling import Cancelling
from tidegate.embedded.ledger.work.definitions import Definitions
from tidegate.embedded.ledger.work.dispatch import Dispatcher
from tidegate.embedded.ledger.work.nesting import Nesting
from tidegate.embedded.ledger.work.prefetch import Prefetcher
from tidegate.embedded.ledger.work.streams import Streams
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.flushes import Flushes
from tidegate.embedded.ledger.workers.pools import WorkerPools
from tidegate.embedded.ledger.workers.preloads import Preloads
from tidegate.embedded.ledger.workers.processes import Workers


class Parts:
    def __init__(self, cluster: str, config: wire.ClusterConfig, now: float) -> None:
        self.ids = ids = Ids(cluster)
        self.clock = clock = Clock(now)
        self.outbox = outbox = Outbox()
        self.agenda = agenda = Agenda()
        self.history = history = History(ids, clock, outbox)
        self.log = log = TaskLog()
        self.journal = journal = Journal(ids, clock, log)

        self.nodes = nodes = Nodes(config, ids, clock, outbox, agenda)
        self.clients = clients = Clients(ids, clock, outbox, journal)
        self.key_values = KeyValues(outbox)
        self.metrics = Metrics(outbox)

        self.copies = copies = Copies(outbox, nodes, clients)
        self.inline = inline = InlineBudget(outbox, clients)
        self.lineage = lineage = Lineage(agenda)
        self.objects = objects = Objects(outbox, agenda, clients, copies, inline, lineage)
        self.results = results = Results(agenda, inline, lineage, objects)
        self.reads = reads = Reads(clock, outbox, agenda, nodes, copies, objects)

        self.queues = queues = Queues(clock, agenda)
        self.leases = leases = Leases(nodes, queues)
        self.groups = groups = Groups(ids, clock, outbox, agenda, nodes, objects, queues, leases)
        self.classes = classes = Classes(ids, nodes, queues, groups)
        self.placer = placer = Placer(nodes)
        self.fairness = fairness = Fairness(ids, clock, agenda, queues, groups, placer)

        self.workers = workers = Workers(ids, clock, outbox, history, clients, inline, leases)
        self.pools = pools = WorkerPools(
            config.max_workers, clock, agenda, history, nodes, queues, leases, workers
        )

        self.preloads = Preloads(outbox, history, nodes, clients, workers)

        self.definitions = definitions = Definitions(outbox, objects)
        self.tasks = tasks = Tasks(
            ids,
            clock,
            outbox,
            agenda,
            history,
            log,
            nodes,
            lineage,
            objects,
            results,
            queues,
            classes,
            pools,
            definitions,
        )
        self.streams = streams = Streams(outbox, clients, objects, results, tasks)
        self.cancelling = cancelling = Cancelling(outbox, clients, objects, workers, tasks)
        self.nesting = Nesting(outbox, tasks)
        self.callers = callers = Callers(outbox, clients, objects)
        self.calls = calls = Calls(clock, log)
        self.actors = actors = Actors(
            ids,
            clock,
            outbox,
            agenda,
            history,
            clients,
            inline,
            objects,
            queues,
            classes,
            leases,
            workers,
            pools,
            callers,
        )
        self.prefetcher = prefetcher = Prefetcher(
            clock, outbox, agenda, objects, queues, leases, placer, tasks
        )
        self.dispatcher = dispatcher = Dispatcher(
            clock,
            outbox,
            agenda,
            queues,
            leases,
            groups,
            placer,
            fairness,
            workers,
            pools,
            definitions,
            tasks,
            cancelling,
            actors,
            prefetcher,
        )

        self.reconstruction = Reconstruction(ids, objects, tasks, streams)
        self.evictions = evictions = Evictions(queues, leases, groups, workers, dispatcher)
        self.jobs = jobs = JobEndings(
            agenda, clients, leases, groups, workers, tasks, actors, evictions
        )
        self.departures = departures = Departures(
            agenda, history, clients, copies, objects, workers, streams, callers, jobs
        )
        self.worker_loss = worker_loss = WorkerLoss(
            history,
            leases,
            workers,
            pools,
            definitions,
            tasks,
            cancelling,
            actors,
            calls,
            dispatcher,
            departures,
        )
        self.node_loss = node_loss = NodeLoss(
            ids, clock, agenda, history, nodes, reads, groups, dispatcher, worker_loss
        )
        self.drains = drains = Drains(
            ids, clock, history, nodes, copies, groups, workers, dispatcher, node_loss
        )
        self.pressure = Pressure(history, nodes, queues, workers, tasks)

        self.planner = planner = Planner(config.scaling, nodes)
        self.autoscaler = autoscaler = Autoscaler(
            ids, clock, outbox, history, nodes, queues, placer, drains, planner
        )

        self.stalls = Stalls(history, nodes, groups, placer, planner)
        self.deadlocks = deadlocks = Deadlocks(ids, objects, placer, actors, planner)
        self.shortages = shortages = Shortages(ids, nodes, groups, placer, planner)
        self.holders = holders = Holders(ids, clients, objects, tasks, actors)
        self.explainer = explainer = Explainer(
            ids,
            clock,
            history,
            log,
            nodes,
            clients,
            objects,
            queues,
            groups,
            workers,
            tasks,
            actors,
            deadlocks,
            shortages,
            holders,
            self.pressure,
        )
        self.flushes = Flushes(clock, outbox, history, workers)
        self.surveys = surveys = Surveys(ids, clock, outbox, nodes, clients)
        self.snapshots = snapshots = Snapshots(
            ids,
            clock,
            history,
            journal,
            log,
            nodes,
            clients,
            objects,
            queues,
            groups,
            placer,
            workers,
            tasks,
            actors,
            calls,
            autoscaler,
            holders,
        )
        self.questions = Questions(ids, outbox, clients, surveys, explainer, snapshots)
