"""Tells the cluster how a job is going, for `tidegate status` and the dashboard."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Any

from tidegate.api.lifecycle import engine
from tidegate.engine.records import TrainingRecord
from tidegate.exceptions import RayError
from tidegate.train._result import Event, Result, Round

_EVERY_S = 0.5
_MAX_POINTS, _MAX_CURVES, _MAX_EVENTS = 200, 12, 50


class Curves:
    def __init__(self, library: str, rounds: int) -> None:
        self._engine = engine()
        run_id = f"{time.time_ns():016x}{os.urandom(2).hex()}"  # They sort by age.
        self._identity = run_id, self._engine.context().job_id, library, int(rounds)
        self._told_at = 0.0

    def update(self, result: Result, news: Round | Event) -> None:
        if isinstance(news, Event) or time.monotonic() > self._told_at + _EVERY_S:
            self.tell(result, "RUNNING")

    def end(self, result: Result, error: BaseException | None) -> None:
        if error is None:
            self.tell(result, "FINISHED")
        else:
            self.tell(result, "FAILED", str(error) or type(error).__name__)

    def tell(self, result: Result, state: Any, reason: str = "") -> None:
        history = result.history
        shown = [*history[: -1 : len(history) // _MAX_POINTS + 1], *history[-1:]]
        names = list(history[-1].metrics)[:_MAX_CURVES] if history else []
        record = TrainingRecord(
            *self._identity,
            state=state,
            rounds_done=len(history),
            workers=history[-1].workers if history else 0,
            curves={
                n: [(r.round, float(r.metrics[n])) for r in shown if n in r.metrics] for n in names
            },
            events=[(event.round, event.message[:500]) for event in _shown(result.events)],
            reason=reason[:2000].encode(errors="backslashreplace").decode(),
        )
        self._told_at = time.monotonic()
        with contextlib.suppress(RayError):  # If the cluster is gone, training itself will say so.
            self._engine.tell_of_training(record)


def _shown(events: Sequence[Event]) -> list[Event]:
    """Return the last events, and the last deaths too, which their aftermath would push out."""
    deaths = [event for event in events[:-_MAX_EVENTS] if event.kind == "death"]
    return [*deaths[-_MAX_EVENTS:], *events[-_MAX_EVENTS:]]
