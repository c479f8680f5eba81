"""What a callback can learn of, and send back from, the worker that it runs in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class WorkerContext:
    rank: int
    world_size: int
    worker: int
    outbox: list[Any] = field(default_factory=list)


current: list[WorkerContext] = []
"""Has one member in a process that trains."""


def _own() -> WorkerContext:
    if not current:
        raise RuntimeError("This can be called only in a callback, objective or metric of fit().")
    return current[0]


def rank() -> int:
    """Return this worker's number among those that train now. It changes as they come and go."""
    return _own().rank


def worker_index() -> int:
    """Return this worker's number among all of the job's. Its replacement has the same."""
    return _own().worker


def world_size() -> int:
    """Return how many workers train now."""
    return _own().world_size


def report(value: Any) -> None:
    """Send a value to the driver with this round. It ends up in `result.reports`."""
    _own().outbox.append(value)
