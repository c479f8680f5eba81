"""What training gives back."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tidegate.exceptions import RayError
from tidegate.train._html import render


@dataclass(frozen=True)
class Round:
    """One finished round, counted from 0. `metrics` are by name, such as "valid-logloss"."""

    round: int
    workers: int
    rows: int
    metrics: dict[str, float]
    seconds: float


@dataclass(frozen=True)
class Event:
    """Something that happened before `round` finished, `seconds` after the start."""

    kind: Literal["death", "hand-over", "return", "waiting", "restart", "resume", "note"]
    round: int
    seconds: float
    message: str
    worker: int | None = None
    """Who died or returned, by `worker_index`."""


@dataclass(frozen=True)
class Report:
    """A value that a callback gave to `train.report`."""

    round: int
    rank: int
    value: Any
    worker: int = 0
    """The sender's `worker_index`."""


@dataclass
class Result:
    """What `fit` returns: the model, and the record of how it was trained."""

    model: Any = None
    """A plain `xgboost.Booster` or `lightgbm.Booster`."""
    history: list[Round] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    best_round: int | None = None
    """With early stopping, the round with the best score, at which `model` ends."""
    classes: list[str] | None = None
    """If the label is text, the text of class 0, 1, and so on."""
    state: Literal["finished", "stopped early", "failed"] = "finished"
    """How training ended. A failed run's result is the `result` of its `TrainingError`."""
    reason: str | None = None
    """Why it stopped early or failed."""
    _evals: tuple[str, ...] = field(default=(), init=False, repr=False, compare=False)
    _watched: tuple[str, bool] | None = field(default=None, init=False, repr=False, compare=False)
    """The metric that early stopping watches or would watch, and whether higher is better."""

    def save_report(self, path: str | os.PathLike[str], title: str = "Training") -> None:
        """Write one HTML file: how training ended, its best round, its curves and its events."""
        Path(path).write_text(render(self, title), "utf-8", "backslashreplace")


class TrainingError(RayError):
    """Training cannot go on. `result` has all that was finished."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result or Result(state="failed", reason=message)

    @property
    def model(self) -> Any:
        """The model as of the last finished round, or None if there was none."""
        return self.result.model
