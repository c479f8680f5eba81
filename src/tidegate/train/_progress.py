"""The finished rounds: their trees, their record, and whether to stop."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tidegate.train._attempt import Library, Score
from tidegate.train._checkpoint import Checkpoint
from tidegate.train._result import Event, Result, Round
from tidegate.train._schema import Schema


class Progress:
    def __init__(
        self,
        library: Library,
        rounds: int,
        start: bytes | None,
        patience: int | None,
        maximize: bool | None,
        listener: Callable[[Round | Event], object] | None,
    ) -> None:
        self.result = Result()
        self.stopped = False
        self._library, self._rounds, self._listener = library, rounds, listener
        self._patience, self._maximize = patience, maximize
        self._start = [start] if start else []
        self._pieces: list[bytes] = []
        self._best = -math.inf
        self._checkpoint: Checkpoint | None = None
        self._began_at = self._last_at = time.monotonic()

    @property
    def done(self) -> int:
        return len(self._pieces)

    @property
    def finished(self) -> bool:
        return self.stopped or self.done >= self._rounds

    def resume(self, checkpoint: Checkpoint, job: dict[str, Any]) -> None:
        for record in checkpoint.resume(job):
            if not self.finished:
                self._add(record)
        self._checkpoint = checkpoint
        if self.done:
            self.event("resume", f"Resumed from the checkpoint, after {self.done} rounds.")

    def event(self, kind: Any, message: str, worker: int | None = None) -> None:
        event = Event(kind, self.done, time.monotonic() - self._began_at, message, worker)
        self.result.events.append(event)
        if self._listener is not None:
            self._listener(event)

    def add(self, piece: bytes, scores: list[Score], workers: int, rows: int, stop: bool) -> None:
        now = time.monotonic()
        finished = Round(self.done, workers, rows, _combine(scores), now - self._last_at)
        self._last_at = now
        record = {
            "round": dataclasses.asdict(finished),
            "trees": piece.decode(),
            "higher_is_better": bool(scores and scores[-1].higher_is_better),
            "watched": f"{scores[-1].dataset}-{scores[-1].metric}" if scores else None,
            "stop": stop,
        }
        if self._checkpoint is not None:
            self._checkpoint.append(record)
        self._add(record)
        if self._listener is not None:
            self._listener(finished)

    def _add(self, record: dict[str, Any]) -> None:
        finished, result = Round(**record["round"]), self.result
        self._pieces.append(record["trees"].encode())
        result.history.append(finished)
        self.stopped = record["stop"]
        if self._patience is not None and record["watched"] is not None:
            rises = record["higher_is_better"] if self._maximize is None else self._maximize
            value = finished.metrics[record["watched"]] * (1 if rises else -1)
            if result.best_round is None or value > self._best:
                self._best, result.best_round = value, finished.round
            self.stopped |= finished.round - result.best_round >= self._patience

    def model_so_far(self, rounds: int | None = None) -> bytes | None:
        pieces = self._start + self._pieces[:rounds]
        return self._library.merge(pieces) if pieces else None

    def conclude(self, schema: Schema) -> Result:
        best = self.result.best_round
        model = self.model_so_far(None if best is None else best + 1)
        self.result.model = model and self._library.load(model, schema)
        self.result.classes = schema.classes
        return self.result


def _combine(scores: list[Score]) -> dict[str, float]:
    by_name = defaultdict(list)
    for score in scores:
        by_name[f"{score.dataset}-{score.metric}"].append(score)
    combined = {}
    for name, each in by_name.items():
        power = 2 if each[0].metric == "rmse" else 1
        total = sum(score.weight * score.value**power for score in each)
        mean = (total / (sum(score.weight for score in each) or 1)) ** (1 / power)
        combined[name] = each[0].value if len({score.value for score in each}) == 1 else mean
    return combined
