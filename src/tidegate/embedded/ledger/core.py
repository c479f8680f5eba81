"""The state machine: events in, commands out."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

from tidegate.embedded import wire
from tidegate.embedded.ledger.actors import Actors
from tidegate.embedded.ledger.clients import Clients
from tidegate.embedded.ledger.copies import Copies
from tidegate.embedded.ledger.deadlocks import on_stuck
from tidegate.embedded.ledger.fairness import Fairness
from tidegate.embedded.ledger.groups import Groups
from tidegate.embedded.ledger.journal import Journal
from tidegate.embedded.ledger.lineage import Lineage
from tidegate.embedded.ledger.lookahead import Lookahead
from tidegate.embedded.ledger.model import Actor, Client, Node, ProtocolError, Scope, Task
from tidegate.embedded.ledger.nodes import Nodes
from tidegate.embedded.ledger.objects import Objects
from tidegate.embedded.ledger.pressure import relieve
from tidegate.embedded.ledger.reports import Reports
from tidegate.embedded.ledger.scaling import Autoscaler
from tidegate.embedded.ledger.scheduler import Scheduler
from tidegate.embedded.ledger.tasks import Tasks
from tidegate.embedded.ledger.timers import Timers
from tidegate.embedded.ledger.trace import Trace, id_reader
from tidegate.embedded.ledger.workers import Workers
from tidegate.engine.records import EventRecord

__all__ = ["Commands", "Ledger", "ProtocolError"]

Commands = dict[int, list[wire.Message]]
"""Messages by the number of their receiver. Those for `wire.HEAD` are for the loop itself."""

_Handlers = dict[type[wire.Message], Callable[[Any, Any], None]]
_EVENTS_KEPT = 1000


class Ledger:
    """Call `handle` for each batch of events, then `settle`, and carry out what that returns."""

    def __init__(self, cluster: str, config: wire.ClusterConfig, now: float) -> None:
        self.cluster = cluster
        self.config = config
        self.now = now
        self.out: defaultdict[int, list[wire.Message]] = defaultdict(list)
        self.new_number = itertools.count(1).__next__
        self.next_order = itertools.count().__next__
        self.timers = Timers()
        self.events: deque[EventRecord] = deque(maxlen=_EVENTS_KEPT)
        self._new_events: deque[EventRecord] = deque(maxlen=_EVENTS_KEPT)
        self._trace = Trace()
        self.ready: deque[Task | Actor] = deque()
        """Work whose arguments have all come. A list to work off, as chains outgrow the stack."""

        self.clients = Clients(self)
        self.objects = Objects(self)
        self.copies = Copies(self)
        self.lineage = Lineage(self)
        self.tasks = Tasks(self)
        self.actors = Actors(self)
        self.groups = Groups(self)
        self.workers = Workers(self)
        self.scheduler = Scheduler(self)
        self.lookahead = Lookahead(self)
        self.fairness = Fairness(self)
        self.reports = Reports(self)
        self.journal = Journal(self)
        self.nodes = Nodes(self)
        self.autoscaler = Autoscaler(self)

        self._from_client: _Handlers = {
            wire.Attach: self.workers.on_attach,
            wire.Closed: self.clients.on_closed,
            wire.Sync: lambda client, sync: self.reply(client.number, sync.request),
            wire.StopCluster: lambda _, stop: self.send(wire.HEAD, stop),
            wire.Share: self.objects.on_share,
            wire.Resolve: self.objects.on_resolve,
            wire.Hold: self.objects.on_hold,
            wire.Release: self.objects.on_release,
            wire.Fetch: self.objects.on_fetch,
            wire.Localize: self.copies.on_localize,
            wire.Define: self.tasks.on_define,
            wire.Submit: self.tasks.on_submit,
            wire.Done: self.tasks.on_done,
            wire.Cancel: self.tasks.on_cancel,
            wire.Yielded: self.tasks.on_yielded,
            wire.Consumed: self.tasks.on_consumed,
            wire.TookBack: self.tasks.on_took_back,
            wire.GaveBack: self.tasks.on_gave_back,
            wire.Leftovers: self.workers.on_leftovers,
            wire.Blocked: self.scheduler.on_blocked,
            wire.CreateActor: self.actors.on_create,
            wire.FindActor: self.actors.on_find,
            wire.ActorStarted: self.actors.on_started,
            wire.ActorExiting: self.actors.on_exiting,
            wire.Running: self.actors.on_running,
            wire.WatchActor: self.actors.on_watch,
            wire.KillActor: self.actors.on_kill,
            wire.Publish: self.actors.on_publish,
            wire.CreateGroup: self.groups.on_create,
            wire.AwaitGroup: self.groups.on_await,
            wire.RemoveGroup: self.groups.on_remove,
            wire.FindGroup: self.groups.on_find,
            wire.AddNode: self.nodes.on_add,
            wire.RemoveNode: self.nodes.on_remove,
            wire.DrainNode: self.nodes.on_drain,
            wire.RequestResources: self.autoscaler.on_request,
            wire.Inspect: self.reports.on_inspect,
            wire.Explain: self.reports.on_explain,
            wire.NameSite: self.objects.on_name_site,
            wire.MadeAt: self.objects.on_made_at,
            wire.Stuck: lambda worker, stuck: on_stuck(self, worker, stuck),
            wire.Training: self.journal.on_training,
            wire.FlushLogs: self.reports.on_flush_logs,
            wire.ClientReport: self.reports.on_report,
        }
        self._from_node: _Handlers = {
            wire.Attach: self.nodes.on_attach,
            wire.Closed: self.nodes.on_closed,
            wire.Heartbeat: self.nodes.on_heartbeat,
            wire.Exited: self.workers.on_exited,
            wire.Output: self.clients.on_output,
            wire.WorkerWarning: self.workers.on_warning,
            wire.Pressure: lambda node, pressure: relieve(self, node, pressure),
            wire.Copied: self.copies.on_copied,
            wire.CopyFailed: self.copies.on_copy_failed,
            wire.CopyGone: self.copies.on_copy_gone,
            wire.Unclaimed: self.copies.on_unclaimed,
            wire.NodeReport: self.reports.on_report,
        }
        self._id_of = {kind: id_reader(kind) for kind in self._from_client | self._from_node}

    def join(self, join: wire.Join, now: float) -> int:
        """Let a driver or a tool in, and return its number."""
        self.now = now
        return self.clients.join(join)

    def handle(self, sender: int, events: Iterable[wire.Message], now: float) -> None:
        """Apply events from one sender. Those of a process that was given up have no effect."""
        self.now = now
        if sender == wire.HEAD:
            for exited in events:
                assert isinstance(exited, wire.Exited)
                self.nodes.on_exited(exited)
            return
        peer: Client | Node | None = self.clients.connected.get(sender)
        handlers = self._from_client
        if peer is None:
            peer, handlers = self.nodes.living.get(sender), self._from_node
        if peer is not None:
            for event in events:
                handler = handlers.get(type(event))
                if handler is None:
                    raise ProtocolError(f"{type(event).__name__} is not for this sender to send")
                self._trace.note((now, sender, type(event), self._id_of[type(event)](event)))
                handler(peer, event)

    def settle(self, now: float) -> Commands:
        """Draw the consequences of the events so far and of the time, and return the commands."""
        self.now = now
        self._place_work()
        while self.timers.next_due <= now:
            self.timers.fire(now)
            self._place_work()
        commands, self.out = self.out, defaultdict(list)
        return commands

    # What the loop around us needs to know

    @property
    def next_due(self) -> float:
        """When to call `settle` again, if no event comes first."""
        return self.timers.next_due

    @property
    def is_ready(self) -> bool:
        """Whether the head's node is up, so that drivers can join."""
        return self.nodes.head.arena is not None

    def expects(self, number: int) -> Literal["node", "worker"] | None:
        """Say what was started under this number, if it has yet to attach."""
        worker, node = self.workers.all.get(number), self.nodes.living.get(number)
        return "worker" if worker and not worker.pid else "node" if node and not node.pid else None

    def workers_on(self, node: int) -> list[int]:
        return list(self.nodes.living[node].workers) if node in self.nodes.living else []

    def recent_events(self) -> list[str]:
        """Return a line for each of the last messages, oldest first, for the log of a crash."""
        return self._trace.lines()

    def take_new_events(self) -> list[EventRecord]:
        """Return the kills, deaths, scaling and warnings since the last call, oldest first."""
        events = list(self._new_events)
        self._new_events.clear()
        return events

    def _place_work(self) -> None:
        ready, wanted, scheduler = self.ready, self.lineage.wanted, self.scheduler
        while True:
            if ready:
                work = ready.popleft()
                if isinstance(work, Task):
                    self.tasks.arguments_ready(work)
                else:
                    self.actors.arguments_ready(work)
            elif wanted:
                self.lineage.recover(wanted.popleft())
            elif scheduler.changed or self.groups.changed:
                scheduler.place()
            elif self.lookahead.leading:
                self.lookahead.send_followers()
            else:
                return

    def send(self, receiver: int, message: wire.Message) -> None:
        self.out[receiver].append(message)

    def reply(self, client: int, request: int, body: object = None) -> None:
        if request:
            self.send(client, wire.Reply(request, wire.encode(body)))

    def refuse(self, client: int, request: int, text: str, kind: str = "ValueError") -> None:
        self.send(client, wire.Reply(request, b"", wire.Failure(kind, text)))

    def record(self, kind: Literal["kill", "death", "scaling", "warning"], message: str) -> None:
        self.events.append(EventRecord(self.now, kind, message))
        self._new_events.append(self.events[-1])

    def warn(self, scope: Scope, message: str) -> None:
        """Tell a job's driver something that would otherwise pass in silence."""
        self.record("warning", message)
        self.send(scope.job, wire.Notice(message))

    def hex(self, an_id: int) -> str:
        return wire.to_hex(self.cluster, an_id)
