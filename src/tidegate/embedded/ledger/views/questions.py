"""Answers those who look in, once a survey has brought what the ledger does not know."""

from __future__ import annotations

from collections.abc import Callable

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Client, JobClient
from tidegate.embedded.ledger.states import ActorState
from tidegate.embedded.ledger.views.explain import Explainer
from tidegate.embedded.ledger.views.holders import describe_private
from tidegate.embedded.ledger.views.snapshot import Snapshots
from tidegate.embedded.ledger.views.surveys import Survey, Surveys
from tidegate.engine.records import Explanation
from tidegate.engine.selection import BRIEF, LAST_LIMIT, LAST_SECTIONS

_MAX_CALLS_LISTED = 10_000
"""Of one caller's unanswered calls."""


class Questions:
    def __init__(
        self,
        ids: Ids,
        outbox: Outbox,
        clients: Clients,
        surveys: Surveys,
        explainer: Explainer,
        snapshots: Snapshots,
    ) -> None:
        self._ids, self._reply, self._surveys = ids, outbox.reply, surveys
        self._clients, self._explainer, self._snapshots = clients, explainer, snapshots
        self.awaiting_end: dict[int, int] = {}
        """By client, its request for the last snapshot."""

    def on_flush_logs(self, client: Client, flush: wire.FlushLogs) -> None:
        # A node sends on all the output that it has before it answers a probe.
        probe = wire.Probe(0, objects=False, flush=True)
        self._surveys.begin(
            client.number, probe, lambda _: self._reply(client.number, flush.request)
        )

    def on_inspect(self, client: Client, inspect: wire.Inspect) -> None:
        def answer(survey: Survey) -> None:
            self._reply(client.number, inspect.request, self._snapshots.take(inspect, survey))

        sections, selection = set(inspect.sections), inspect.selection
        calls = not sections.isdisjoint(("tasks", "history", "failures", "slowest", "timeline"))
        probe = wire.Probe(0, "objects" in sections, False, calls, "usage" in sections)
        listed = 0
        if "tasks" in sections:
            is_plain = inspect.limit is not None and selection == BRIEF
            listed = min((inspect.limit or 0) + 1 if is_plain else 1 << 62, _MAX_CALLS_LISTED)
        asks_around = probe.objects or calls or probe.usage
        self._surveys.begin(client.number, probe if asks_around else None, answer, listed)

    def on_count_unfinished(self, client: Client, count: wire.CountUnfinished) -> None:
        own = client.scope if isinstance(client, JobClient) else None
        members = [
            each
            for each in self._clients.connected.values()
            if isinstance(each, JobClient) and (count.of_all_jobs or each.scope is own)
        ]

        def answer(survey: Survey) -> None:
            scopes = {each.scope for each in members}
            ending = {actor.id: actor for scope in scopes for actor in scope.actors}
            calls = sum(number for actor, number in survey.counts if actor in ending)
            is_starting = any(
                number and actor in ending and ending[actor].state is ActorState.STARTING
                for actor, number in survey.counts
            )
            # A generator that has yielded was left by its reader, and a rerun has given its result.
            tasks = sum(
                task.cancel is None and not task.rerun and not task.yielded
                for task in (own.tasks if own else ())
            )
            self._reply(client.number, count.request, (calls, tasks, is_starting))

        callers = [each.number for each in members if each.watching]
        self._surveys.count_calls(client.number, callers, count.round, answer)

    def on_await_end(self, client: Client, wish: wire.AwaitEnd) -> None:
        self.awaiting_end[client.number] = wish.request

    def forget(self, client: int) -> None:
        self.awaiting_end.pop(client, None)

    def send_last_snapshot(self, before: Callable[[], None]) -> None:
        def answer(survey: Survey) -> None:
            before()
            taken = self._snapshots.take(wire.Inspect(0, list(LAST_SECTIONS), LAST_LIMIT), survey)
            while self.awaiting_end:
                self._reply(*self.awaiting_end.popitem(), taken)

        self._surveys.begin(wire.HEAD, wire.Probe(0, False, True, calls=True), answer)

    def on_explain(self, client: Client, explain: wire.Explain) -> None:
        explainer, an_id = self._explainer, explain.id

        def answer(_: Survey) -> None:
            explanation = explainer.explain(an_id)
            if explanation.sentences or an_id is None:
                self._reply(client.number, explain.request, explanation)
            else:  # It may be a small value that only its holder knows of.
                probe = wire.Probe(0, objects=True, flush=False)
                self._surveys.begin(client.number, probe, answer_for_its_holder)

        def answer_for_its_holder(survey: Survey) -> None:
            rows = [row for row in survey.references if row.object_id == self._ids.hex(an_id or 0)]
            sentences = list(map(describe_private, rows[:1]))
            self._reply(client.number, explain.request, Explanation(sentences))

        self._surveys.begin(client.number, None, answer)
