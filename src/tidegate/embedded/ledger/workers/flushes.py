"""Before a job or the cluster ends: lets its workers run exit handlers and flush their files."""

from __future__ import annotations

from msgspec import Struct

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Client, JobClient, Worker
from tidegate.embedded.ledger.workers.processes import Workers, title_of

_SILENCE_S = 0.5
"""A worker that is frozen, or holds the GIL, is left out once nobody has answered for so long."""


class _Round(Struct, eq=False):
    asker: Client
    request: int
    deadline: float
    unanswered: dict[int, Worker]
    at_work: set[int] = set()
    """Those among them who have said that they have something to do."""


class Flushes:
    def __init__(self, clock: Clock, outbox: Outbox, history: History, workers: Workers) -> None:
        self._clock, self._outbox, self._history, self._workers = clock, outbox, history, workers
        self._rounds: list[_Round] = []

    def on_flush(self, client: Client, flush: wire.FlushWorkers) -> None:
        scope = client.scope if isinstance(client, JobClient) else None
        unanswered = {
            number: worker
            for number, worker in self._workers.all.items()
            if worker.pid and worker.connected and worker.kill_reason is None
            if flush.of_all_jobs or worker.scope is scope
        }
        for number in unanswered:
            self._outbox.send(number, wire.Flush())
        round_ = _Round(client, flush.request, self._clock.now + wire.FLUSH_TIMEOUT_S, unanswered)
        self._rounds.append(round_)
        self._advance(round_)

    def on_flushed(self, worker: Worker, flushed: wire.Flushed) -> None:
        if flushed.is_done:
            self.stop_waiting_for(worker.number)
            return
        for round_ in [each for each in self._rounds if worker.number in each.unanswered]:
            round_.at_work.add(worker.number)
            self._advance(round_)

    def stop_waiting_for(self, number: int) -> None:
        for round_ in [each for each in self._rounds if number in each.unanswered]:
            del round_.unanswered[number]
            round_.at_work.discard(number)
            self._advance(round_)

    def _advance(self, round_: _Round) -> None:
        if not round_.unanswered:
            self._conclude(round_)
            return
        left_s = round_.deadline - self._clock.now
        delay_s = left_s if round_.at_work else min(left_s, _SILENCE_S)
        self._clock.cancel(round_)
        self._clock.after(max(delay_s, 0), lambda: self._conclude(round_), round_)

    def _conclude(self, round_: _Round) -> None:
        self._clock.cancel(round_)
        self._rounds.remove(round_)
        for worker in [round_.unanswered[number] for number in sorted(round_.at_work)]:
            text = f"is stopped, as its exit handlers have taken {wire.FLUSH_TIMEOUT_S:g} s."
            self._history.warn(worker.scope, f"{title_of(worker)} (pid {worker.pid}) {text}")
        self._outbox.reply(round_.asker.number, round_.request)
