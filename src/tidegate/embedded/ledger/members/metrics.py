"""The metrics that programs have recorded, for as long as the cluster lasts."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Client
from tidegate.engine.metrics import Table


class Metrics:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._table = outbox, Table()

    def on_add(self, _: Client, news: wire.AddMetrics) -> None:
        self._table.add(news.changes)

    def on_read(self, client: Client, ask: wire.ReadMetrics) -> None:
        self._outbox.reply(client.number, ask.request, self._table.all())
