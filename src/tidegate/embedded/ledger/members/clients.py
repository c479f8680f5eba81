"""The table of clients, and the scopes of their jobs."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.job_output import Journal
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Client, JobClient, Node, Preload, Scope, Worker

MAX_SITES = 10_000


class Clients:
    def __init__(self, ids: Ids, clock: Clock, outbox: Outbox, journal: Journal) -> None:
        self._ids, self._clock, self._outbox, self._journal = ids, clock, outbox, journal
        self.connected: dict[int, Client] = {}
        """With the workers that have yet to attach."""
        self.drivers: dict[int, JobClient] = {}

    def join(self, join: wire.Join, node: Node) -> Client:
        """Let in a driver, or with no job, a tool."""
        number, now = self._ids.new_number(), self._clock.now
        if join.job is None:
            client = Client(number=number, node=node, pid=join.pid, joined_at=now)
        else:
            start = join.job.warm_start
            preload = Preload(dict.fromkeys(start.modules if start.way == "named" else ()))
            scope = Scope(number, number, join.job, wire.encode(join.job), preload)
            client = self.drivers[number] = JobClient(
                number=number, node=node, pid=join.pid, joined_at=now, scope=scope
            )
        self.connected[number] = client
        assert node.arena is not None
        identity = wire.ClientIdentity(
            self._ids.cluster, number, number, node.number, node.labels, node.arena
        )
        self._outbox.send(number, wire.Reply(0, wire.encode(identity)))
        return client

    def expect(self, worker: Worker) -> None:
        self.connected[worker.number] = worker

    def attach(self, worker: Worker, pid: int) -> None:
        worker.pid = pid

    def disconnect(self, client: Client) -> None:
        client.connected, client.sites = False, {}  # A kept task may keep the record.
        del self.connected[client.number]
        self.drivers.pop(client.number, None)

    def detached_scope(self, creator: Scope) -> Scope:
        """Return a scope with the creator's settings, which does not end with it."""
        settings = creator.config, creator.encoded_config, creator.preload
        return Scope(self._ids.new_number(), creator.job, *settings)

    def mark_ended(self, scope: Scope) -> None:
        scope.ended = True

    def on_bars(self, worker: Worker, bars: wire.Bars) -> None:
        if worker.scope.config.log_to_driver:
            self._outbox.send(worker.scope.job, bars)

    def on_log_record(self, worker: Worker, record: wire.LogRecord) -> None:
        self._outbox.send(worker.scope.job, record)

    def on_leaving(self, client: Client, leaving: wire.Leaving) -> None:
        client.farewell = leaving

    def on_name_site(self, client: Client, site: wire.NameSite) -> None:
        if len(client.sites) < MAX_SITES:
            client.sites[site.number] = site.text

    def on_output(self, node: Node, output: wire.Output) -> None:
        worker = node.workers.get(output.worker)
        if worker is None:
            return
        output.label = output.label or worker.actor_name or worker.last_task_name
        if not output.task:  # C code and child processes do not say for whom they write.
            running = next(iter(worker.tasks.values()), None)
            output.task = worker.last_ended_task if running is None else running.id
        self._journal.keep_output(worker.scope.job, node.number, worker.actor_id, output)
        if worker.scope.config.log_to_driver:
            self._outbox.send(worker.scope.job, output)
