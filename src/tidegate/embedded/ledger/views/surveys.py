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


class Surveys:
    def __init__(
        self, ids: Ids, clock: Clock, outbox: Outbox, nodes: Nodes, clients: Clients
    ) -> None:
        self._ids, self._clock, self._outbox = ids, clock, outbox
        self._nodes, self._clients = nodes, clients
        self.open: dict[int, Survey] = {}

    def begin(
        self, asker: Client, probe: wire.Probe | None, conclude: Callable[[Survey], None]
    ) -> None:
        """Send `probe` round, if there is one, and then call `conclude`."""
        number, asked = self._ids.next_order(), []
        if probe is not None:
            probe.number = number
            asked = [node.number for node in self._nodes.living.values() if node.pid]
            if probe.objects:
                clients = self._clients.connected.values()
                asked += [c.number for c in clients if c.pid and isinstance(c, JobClient)]
            for receiver in asked:
                self._outbox.send(receiver, probe)
        self.open[number] = Survey(set(asked), conclude, asker.number)
        if asker.number not in asked:  # Its own report is awaited however long it takes.
            self._conclude_in(_TIMEOUT_S if asked else 0, number)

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

    def stop_waiting_for(self, peer: int) -> None:
        for number in self.open:
            self._heard(number, peer)

    def _heard(self, number: int, peer: int) -> None:
        survey = self.open[number]
        survey.silent.discard(peer)
        if not survey.silent or peer == survey.asker:
            self._conclude_in(_TIMEOUT_S if survey.silent else 0, number)

    def _conclude_in(self, delay_s: float, number: int) -> None:
        # Always by a timer, which runs after placing: the answer shows all asked for before it.
        def conclude() -> None:
            survey = self.open.pop(number)
            survey.conclude(survey)

        self._clock.after(delay_s, conclude, ("survey", number))
