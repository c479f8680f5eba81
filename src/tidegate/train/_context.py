"""What a callback can learn of, and send back from, the worker that it runs in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Seat:
    rank: int
    world_size: int
    worker: int
    outbox: list[Any] = field(default_factory=list)


seats: list[Seat] = []
"""Has one member in a process that trains."""


def _seat() -> Seat:
    if not seats:
        raise RuntimeError("This can be called only in a callback, objective or metric of fit().")
    return seats[0]


def rank() -> int:
    """Return this worker's number among those that train now. It changes as they come and go."""
    return _seat().rank


def worker_index() -> int:
    """Return this worker's number among all of the job's. Its replacement has the same."""
    return _seat().worker


def world_size() -> int:
    """Return how many workers train now."""
    return _seat().world_size


def report(value: Any) -> None:
    """Send a value to the driver with this round. It ends up in `result.reports`."""
    _seat().outbox.append(value)
