"""Adds up what a process records in its metrics, and passes that on twice a second."""

from __future__ import annotations

import atexit
import bisect
import contextlib
import functools
import os
import time
from collections.abc import Iterable, Mapping

from tidegate._locks import RLock
from tidegate.debugging import reporter
from tidegate.engine import current
from tidegate.engine.metrics import MAX_CHARACTERS, MAX_TAGS, Definition, Kind, Series, Table

_EVERY_S = 0.5

_unsent: Table | None = None
_sent_at = 0.0
_lock = RLock()


def define(name: str, kind: Kind, description: str, boundaries: Iterable[float] = ()) -> Definition:
    return Definition(_fit(name), kind, _fit(description), tuple(sorted({*map(float, boundaries)})))


def record(definition: Definition, tags: Mapping[str, str], value: float) -> None:
    global _unsent
    pairs = sorted((_fit(key), _fit(text)) for key, text in tags.items())[:MAX_TAGS]
    series = Series(definition, tuple(pairs), float(value))
    if definition.kind == "histogram":
        series.counts[bisect.bisect_left(definition.boundaries, value)] = 1
    with _lock:
        if _unsent is None:
            _unsent = Table()
            _flush_at_exit()
        _unsent.add((series,))
    reporter.keep_calling(_flush_when_due)


@functools.cache
def _flush_at_exit() -> None:
    atexit.register(flush)


def _fit(text: str) -> str:
    return (text if text.isascii() else text.encode(errors="replace").decode())[:MAX_CHARACTERS]


def _flush_when_due() -> bool:
    if time.monotonic() < _sent_at + _EVERY_S:
        return True
    flush()
    return False


def flush() -> None:
    """What is recorded outside a session waits for the next."""
    global _unsent, _sent_at
    if (engine := current.engine) is not None:
        with _lock:
            table, _unsent, _sent_at = _unsent, None, time.monotonic()
        if table is not None:
            with contextlib.suppress(Exception):  # The cluster has gone.
                engine.add_metrics(table.all())


def _after_fork() -> None:
    global _unsent
    _unsent = None
    _flush_at_exit.cache_clear()  # A worker drops the exit handlers that it was born with.
    _lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_after_fork)
