"""The state machine: events in, commands out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from tidegate.embedded import wire
from tidegate.embedded.ledger.assembly import Parts
from tidegate.embedded.ledger.base.outbox import Commands
from tidegate.embedded.ledger.base.trace import Trace
from tidegate.embedded.ledger.model import JobClient, ProtocolError, Task
from tidegate.embedded.ledger.routes import message_routes, news_routes
from tidegate.engine.records import EventRecord

__all__ = ["Commands", "Ledger", "ProtocolError"]


class Ledger:
    """Call `handle` for each batch of events, then `settle`, and carry out what that returns.

    A `ProtocolError` from `handle` is the sender's fault: the events before the bad one have had
    their effect, and it has had none. Any other exception is ours, and leaves the ledger unusable.
    """

    def __init__(self, cluster: str, config: wire.ClusterConfig, now: float) -> None:
        self.parts = parts = Parts(cluster, config, now)
        self._clock, self._agenda = parts.clock, parts.agenda
        self._message_routes, self._news_routes = message_routes(parts), news_routes(parts)
        self._trace = Trace()

    def join(self, join: wire.Join, now: float) -> int:
        """Let a driver or a tool in, and return its number."""
        self._clock.now = now
        client = self.parts.clients.join(join, self.parts.nodes.head)
        self._trace.note((now, client.number, wire.Join, None))
        self.parts.inline.greet(client)
        if isinstance(client, JobClient):
            self.parts.pools.prestart(client.scope, client.node)
        return client.number

    def handle(self, sender: int, events: Iterable[wire.Message], now: float) -> None:
        """Apply events from one sender. Those of a process that was given up have no effect."""
        self._clock.now = now
        peer = self.parts.clients.connected.get(sender) or self.parts.nodes.living.get(sender)
        if peer is None and sender != wire.HEAD:
            return
        routes, note, news = self._message_routes[type(peer)], self._trace.note, self._agenda.news
        for event in events:
            kind = type(event)
            try:
                handler, id_of = routes[kind]
            except KeyError:
                raise ProtocolError(f"{kind.__name__} is not for this sender to send.") from None
            note((now, sender, kind, id_of(event)))
            handler(peer, event)
            if news:
                self._pass_on_news()

    def settle(self, now: float) -> Commands:
        """Draw the consequences of the events so far and of the time, and return the commands."""
        clock = self._clock
        clock.now = now
        self._work_off_agenda()
        while clock.next_due <= now:
            clock.run_next()
            self._pass_on_news()
            if clock.next_due > now:
                self._work_off_agenda()
        return self.parts.outbox.take()

    def _pass_on_news(self) -> None:
        news = self._agenda.news
        while news:
            item = news.popleft()
            self._news_routes[type(item)](item)

    def _work_off_agenda(self) -> None:
        parts, agenda = self.parts, self._agenda
        while True:
            if agenda.news:
                self._pass_on_news()
            if agenda.ready:
                work = agenda.ready.popleft()
                if isinstance(work, Task):
                    parts.tasks.arguments_ready(work)
                else:
                    parts.actors.arguments_ready(work)
            elif agenda.wanted:
                parts.reconstruction.recover(agenda.wanted.popleft())
            elif agenda.woken or agenda.groups_woken:
                parts.dispatcher.place()
            elif agenda.leading:
                parts.prefetcher.send_followers()
            else:
                return

    def begin_last_snapshot(self, now: float) -> list[int]:
        """The cluster ends. Return the clients that are to be sent how it stood."""
        self._clock.now, parts = now, self.parts
        watchers = list(parts.questions.awaiting_end)
        if watchers:
            for driver in list(parts.clients.drivers.values()):
                if driver.number not in watchers:
                    parts.departures.on_closed(driver)
            parts.questions.send_last_snapshot(before=parts.calls.cut_off_all)
        return watchers

    # What the loop around us needs to know

    @property
    def owes_last_snapshot(self) -> bool:
        return bool(self.parts.questions.awaiting_end)

    @property
    def next_due(self) -> float:
        """When to call `settle` again, if no event comes first."""
        return self._clock.next_due

    @property
    def is_ready(self) -> bool:
        """Whether the head's node is up, so that drivers can join."""
        return self.parts.nodes.head.arena is not None

    def expects(self, number: int) -> Literal["node", "worker"] | None:
        """Say what was started under this number, if it has yet to attach."""
        worker, node = self.parts.workers.all.get(number), self.parts.nodes.living.get(number)
        return "worker" if worker and not worker.pid else "node" if node and not node.pid else None

    def line_length(self, number: int) -> int:
        """Return how many tasks a worker has been sent, and has not finished."""
        worker = self.parts.workers.all.get(number)
        return len(worker.tasks) if worker else 0

    def workers_on(self, node: int) -> list[int]:
        living = self.parts.nodes.living
        return list(living[node].workers) if node in living else []

    def recent_events(self) -> list[str]:
        """Return a line for each of the last messages, oldest first, for the log of a crash."""
        return self._trace.lines()

    def take_new_events(self) -> list[EventRecord]:
        """Return the kills, deaths, scaling and warnings since the last call, oldest first."""
        return self.parts.history.take_new_events()
