"""`state.record`."""

from __future__ import annotations

import time
from typing import Any

from tidegate.api.watching import watching
from tidegate.debugging.wording import unknown_id
from tidegate.engine.protocol import Engine
from tidegate.engine.records import ActorRecord, TaskRecord
from tidegate.engine.refs import ObjectRef
from tidegate.engine.selection import Selection
from tidegate.observe.explain import plain_subject

_POLL_S = 0.1
_LAGS_TO_WAIT = 4
"""A busy cluster reports later than it means to."""


def record(
    subject: Any, *, address: str | None = None, engine: str | None = None
) -> TaskRecord | ActorRecord:
    """Return the record of one task, actor call or actor, with its error and its output.

    `subject` is a reference, generator or actor handle, or the id of a task or an actor. `address`
    is as for `snapshot`. It raises ValueError if the cluster has forgotten the subject.
    """
    meant = plain_subject(subject)
    if not isinstance(meant, ObjectRef | str):
        raise TypeError(f"record() takes a reference, a handle or an id, not {subject!r}.")
    an_id = meant.task_id().hex() if isinstance(meant, ObjectRef) else meant.strip().lower()
    with watching(address, engine) as watcher:
        lag_s = watcher.snapshot_lag_s
        has_ended = lag_s and isinstance(meant, ObjectRef) and watcher.wait([meant], 1, 0, False)[0]
        deadline = time.monotonic() + _LAGS_TO_WAIT * lag_s
        while True:
            found = _find(watcher, an_id)
            ended_at = found and found.ended_at  # Its caller and its worker report apart.
            is_behind = time.time() < ended_at + lag_s if ended_at else found is None or has_ended
            if not is_behind or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_S)
    if found is None:
        raise unknown_id(an_id)
    return found


def _find(watcher: Engine, an_id: str) -> TaskRecord | ActorRecord | None:
    taken = watcher.snapshot(
        ["tasks", "history", "slowest", "actors", "usage"], 1, Selection(id=an_id)
    )
    tasks = (
        task for task in (*taken.history, *taken.tasks, *taken.slowest) if task.task_id == an_id
    )
    return next(tasks, None) or next((a for a in taken.actors if a.actor_id == an_id), None)
