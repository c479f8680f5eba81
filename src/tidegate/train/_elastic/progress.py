"""The finished rounds: their trees, their record, and whether to stop."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from tidegate.train._checkpoints.log import Checkpoint
from tidegate.train._elastic.attempt import Library, Step
from tidegate.train._result import Event, Result, Round
from tidegate.train._schema import Schema


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    patience: int | None
    maximize: bool | None
    min_delta: float = 0.0
    """By how much a score must beat the best."""
    first_metric: bool = False
    """Whether the first metric on the last dataset is watched, and not the last."""


class Progress:
    def __init__(
        self,
        library: Library,
        rounds: int,
        start: bytes | None,
        stopping: EarlyStopping,
        listener: Callable[[Round | Event], object] | None,
    ) -> None:
        self.result = Result()
        self.stopped = False
        self._library, self._rounds, self._listener = library, rounds, listener
        self._stopping = stopping
        self._start = [start] if start else []
        self._pieces: list[bytes] = []
        self._merged: tuple[int, bytes | None] = 0, None
        self._best = -math.inf
        self._checkpoint: Checkpoint | None = None
        self._began_at = self._last_at = time.monotonic()

    @property
    def done(self) -> int:
        return len(self._pieces)

    @property
    def finished(self) -> bool:
        return self.stopped or self.done >= self._rounds

    def resume(self, checkpoint: Checkpoint) -> None:
        for record in checkpoint.rounds:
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

    def add(self, step: Step, workers: int, rows: int) -> None:
        now = time.monotonic()
        metrics = {f"{score.dataset}-{score.metric}": score.value for score in step.scores}
        finished = Round(self.done, workers, rows, metrics, now - self._last_at)
        self._last_at = now
        last = [score for score in step.scores if score.dataset == step.scores[-1].dataset]
        watched = last[0 if self._stopping.first_metric else -1] if last else None
        record = {
            "round": dataclasses.asdict(finished),
            "trees": step.trees.decode(),
            "higher_is_better": bool(watched and watched.higher_is_better),
            "watched": watched and f"{watched.dataset}-{watched.metric}",
            "stop": step.stop,
            "steered": step.steered,
        }
        self._add(record)
        if self._checkpoint is not None:
            self._checkpoint.append(record)
        if self._listener is not None:
            self._listener(finished)

    def _add(self, record: dict[str, Any]) -> None:
        finished, result = Round(**record["round"]), self.result
        self._pieces.append(record["trees"].encode())
        result.history.append(finished)
        self.stopped = record["stop"]
        patience, maximize = self._stopping.patience, self._stopping.maximize
        if record["watched"] is None:
            return
        rises = record["higher_is_better"] if maximize is None else maximize
        result._watched = record["watched"], rises
        if patience is not None:
            value = finished.metrics[record["watched"]] * (1 if rises else -1)
            if result.best_round is None or value > self._best + self._stopping.min_delta:
                self._best = -math.inf if math.isnan(value) else value
                result.best_round = finished.round
            self.stopped |= finished.round - result.best_round >= patience

    def model_so_far(self, rounds: int | None = None) -> bytes | None:
        pieces = self._start + self._pieces[:rounds]
        if len(pieces) != self._merged[0]:
            self._merged = len(pieces), self._library.merge(pieces) if pieces else None
        return self._merged[1]

    def conclude(self, schema: Schema, error: Exception | None = None) -> Result:
        best = self.result.best_round
        if error is not None:
            self.result.state, self.result.reason = "failed", str(error)
        elif self.done < self._rounds:
            self.result.state, self.result.reason = "stopped early", self._why_stopped()
        model = self.model_so_far(None if best is None else best + 1)
        self.result.model = model and self._library.load(model, schema)
        self.result.classes = schema.classes
        return self.result

    def _why_stopped(self) -> str:
        best, patience, watched = (
            self.result.best_round,
            self._stopping.patience,
            self.result._watched,
        )
        if watched and patience and best is not None and self.done - 1 - best >= patience:
            return f"{watched[0]} had not improved for {patience} round{'s' * (patience != 1)}."
        return "A callback stopped it, or the library could grow no further tree."
