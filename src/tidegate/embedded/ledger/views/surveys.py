"""Asks nodes and clients for what only they can tell, and gathers their reports."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Client, JobClient, Node
from tidegate.engine.records import ReferenceRecord, StoreRecord

_TIMEOUT_S = 0.5
"""A process that is frozen, or holds the GIL, is left out of the answer after this long."""
_CALLERS_TIMEOUT_S = 0.1
"""Callers are asked at each look, and are often busy."""


class Survey(Struct, eq=False):
    silent: set[int]
    """Those who have yet to report."""
    conclude: Callable[[Survey], None]
    asker: int
    stores: dict[int, StoreRecord] = {}
    on_disk: set[tuple[int, int]] = set()
    """The node and blob of each spilled copy."""
    usage: dict[int, int] = {}
    """Memory in bytes, by worker."""
    references: list[ReferenceRecord] = []
    silent_callers: set[int] = set()
    unanswered: list[tuple[int, wire.ListedCall]] = []
    """Actor calls, each with its caller's job."""
    unanswered_count: int = 0
    counts: list[tuple[int, int]] = []
    """Actors, each with how many calls one caller is waiting for."""


class Surveys:
    def __init__(
        self, ids: Ids, clock: Clock, outbox: Outbox, nodes: Nodes, clients: Clients
    ) -> None:
        self._ids, self._clock, self._outbox = ids, clock, outbox
        self._nodes, self._clients = nodes, clients
        self.open: dict[int, Survey] = {}

    def begin(
        self,
        asker: int,
        probe: wire.Probe | None,
        conclude: Callable[[Survey], None],
        max_calls: int = 0,
    ) -> None:
        """Send `probe` round, and have each caller list `max_calls`. Then call `conclude`."""
        number, asked = self._ids.next_order(), []
        if probe is not None:
            probe.number = number
            asked = [node.number for node in self._nodes.living.values() if node.pid]
            if probe.objects:
                clients = self._clients.connected.values()
                asked += [c.number for c in clients if c.pid and isinstance(c, JobClient)]
            for receiver in asked:
                self._outbox.send(receiver, probe)
        survey = self.open[number] = Survey(set(asked), conclude, asker)
        for client in self._clients.connected.values() if max_calls else ():
            if client.watching:
                survey.silent_callers.add(client.number)
                self._outbox.send(client.number, wire.ListCalls(number, max_calls))
        if asker not in asked:  # Its own report is awaited however long it takes.
            self._conclude_in(_TIMEOUT_S if asked else 0, number)

    def count_calls(
        self, asker: int, callers: list[int], round_: int, conclude: Callable[[Survey], None]
    ) -> None:
        number = self._ids.next_order()
        self.open[number] = Survey(set(), conclude, asker, silent_callers=set(callers))
        for caller in callers:
            self._outbox.send(caller, wire.CountCalls(number, round_))
        self._conclude_in(_TIMEOUT_S if callers else 0, number)

    def on_node_report(self, node: Node, report: wire.NodeReport) -> None:
        survey = self.open.get(report.probe)
        if survey is not None:
            survey.stores[node.number] = report.store
            survey.on_disk.update((node.number, blob) for blob in report.on_disk)
            survey.usage.update(report.usage)
            self._heard(report.probe, node.number)

    def on_client_report(self, client: Client, report: wire.ClientReport) -> None:
        survey = self.open.get(report.probe)
        if survey is not None:
            survey.references += report.references
            self._heard(report.probe, client.number)

    def on_calls_listed(self, caller: JobClient, listed: wire.CallsListed) -> None:
        survey = self.open.get(listed.probe)
        if survey is not None:
            survey.unanswered += ((caller.scope.job, call) for call in listed.calls)
            survey.unanswered_count += listed.count
            survey.counts += listed.by_actor.items()
            survey.silent_callers.discard(caller.number)
            if not survey.silent and not survey.silent_callers:
                self._conclude_in(0, listed.probe)

    def stop_waiting_for(self, peer: int) -> None:
        for number, survey in self.open.items():
            survey.silent_callers.discard(peer)
            self._heard(number, peer)

    def _heard(self, number: int, peer: int) -> None:
        survey = self.open[number]
        survey.silent.discard(peer)
        if not survey.silent:
            is_own = survey.asker in survey.silent_callers
            patience_s = _TIMEOUT_S if is_own else _CALLERS_TIMEOUT_S
            self._conclude_in(patience_s if survey.silent_callers else 0, number)
        elif peer == survey.asker:
            self._conclude_in(_TIMEOUT_S, number)

    def _conclude_in(self, delay_s: float, number: int) -> None:
        # Always by a timer, which runs after placing: the answer shows all asked for before it.
        def conclude() -> None:
            survey = self.open.pop(number)
            survey.conclude(survey)

        self._clock.after(delay_s, conclude, ("survey", number))
