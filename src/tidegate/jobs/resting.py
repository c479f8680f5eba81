"""Keeps the runner of a finished map for a moment, since a loop of small maps would make many.

Whoever takes a runner out of the table owns it.
"""

from __future__ import annotations

import time

from tidegate.api import options as opts
from tidegate.debugging import reporter
from tidegate.engine.protocol import Engine
from tidegate.jobs.runner import Runner

_REST_S = 0.1
_MAX_RESTING = 8

_resting: dict[object, tuple[Runner, float]] = {}


def key_for(engine: Engine, options: opts.Options, *others: object) -> object:
    """Return what is equal for maps that can share a runner, or None."""
    key = opts.key_of(options)
    is_shareable = key is not None and "cache" not in options and engine.is_driver
    return (engine, key, *others) if is_shareable and engine.name == "embedded" else None


def has(key: object) -> bool:
    return key in _resting


def take(key: object) -> Runner | None:
    return _resting.pop(key, (None,))[0]


def keep_or_end(key: object, runner: Runner) -> None:
    entry = runner, time.monotonic() + _REST_S
    may_rest = key is not None and len(_resting) < _MAX_RESTING and runner.rest()
    if may_rest and _resting.setdefault(key, entry) is entry:
        reporter.keep_calling(_end_the_idle)
    else:
        runner.abort()


def _end_the_idle() -> bool:
    for key, (_, until) in list(_resting.items()):
        if time.monotonic() > until and (runner := take(key)):
            runner.abort()
    return bool(_resting)
