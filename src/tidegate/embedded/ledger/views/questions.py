"""Answers those who look in, once a survey has brought what the ledger does not know."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Client
from tidegate.embedded.ledger.views.explain import Explainer
from tidegate.embedded.ledger.views.holders import describe_private
from tidegate.embedded.ledger.views.snapshot import Snapshots
from tidegate.embedded.ledger.views.surveys import Survey, Surveys


class Questions:
    def __init__(
        self, ids: Ids, outbox: Outbox, surveys: Surveys, explainer: Explainer, snapshots: Snapshots
    ) -> None:
        self._ids, self._reply, self._surveys = ids, outbox.reply, surveys
        self._explainer, self._snapshots = explainer, snapshots

    def on_flush_logs(self, client: Client, flush: wire.FlushLogs) -> None:
        # A node sends on all the output that it has before it answers a probe.
        probe = wire.Probe(0, objects=False, flush=True)
        self._surveys.begin(client, probe, lambda _: self._reply(client.number, flush.request))

    def on_inspect(self, client: Client, inspect: wire.Inspect) -> None:
        def answer(survey: Survey) -> None:
            self._reply(client.number, inspect.request, self._snapshots.take(inspect, survey))

        probe = wire.Probe(0, objects="objects" in inspect.sections, flush=False)
        asks_around = probe.objects or "usage" in inspect.sections
        self._surveys.begin(client, probe if asks_around else None, answer)

    def on_explain(self, client: Client, explain: wire.Explain) -> None:
        explainer, an_id = self._explainer, explain.id

        def answer(_: Survey) -> None:
            sentences = list(explainer.overview() if an_id is None else explainer.about(an_id))
            if sentences or an_id is None:
                self._reply(client.number, explain.request, sentences)
            else:  # It may be a small value that only its holder knows of.
                probe = wire.Probe(0, objects=True, flush=False)
                self._surveys.begin(client, probe, answer_for_its_holder)

        def answer_for_its_holder(survey: Survey) -> None:
            rows = [row for row in survey.references if row.object_id == self._ids.hex(an_id or 0)]
            self._reply(client.number, explain.request, list(map(describe_private, rows[:1])))

        self._surveys.begin(client, None, answer)
