"""The last events, tasks and dead actors, for those who look in later."""

from __future__ import annotations

from collections import deque
from typing import Literal

from msgspec.structs import replace

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Scope
from tidegate.engine.records import ActorRecord, EventRecord

MAX_EVENTS = 1000
MAX_FINISHED_TASKS = 10_000
MAX_DEAD_ACTORS = 1000
MAX_CHARACTERS = 4000
"""Of an event or a cause of death, either of which may quote a user's error."""

FinishedTask = tuple[int, str, int, int, int, float, float, bool]
"""Its id, name, job, node, pid, start, duration, and whether it failed."""


class History:
    def __init__(self, clock: Clock, outbox: Outbox) -> None:
        self._clock, self._outbox = clock, outbox
        self.events: deque[EventRecord] = deque(maxlen=MAX_EVENTS)
        self.finished_tasks: deque[FinishedTask] = deque(maxlen=MAX_FINISHED_TASKS)
        self.dead_actors: deque[ActorRecord] = deque(maxlen=MAX_DEAD_ACTORS)
        self._new_events: deque[EventRecord] = deque(maxlen=MAX_EVENTS)

    def record(self, kind: Literal["kill", "death", "scaling", "warning"], message: str) -> None:
        event = EventRecord(self._clock.now, kind, _shortened(message))
        self.events.append(event)
        self._new_events.append(event)

    def warn(self, scope: Scope, message: str) -> None:
        """Tell a job's driver something that would otherwise pass in silence."""
        self.record("warning", message)
        self._outbox.send(scope.job, wire.Notice(message))

    def tell(self, scope: Scope, kind: str, line: str) -> None:
        """Tell a job's driver of something that may happen very often."""
        self._outbox.send(scope.job, wire.Incident(kind, line))

    def bury(self, actor: ActorRecord) -> None:
        self.dead_actors.append(replace(actor, death_cause=_shortened(actor.death_cause or "")))

    def take_new_events(self) -> list[EventRecord]:
        events = list(self._new_events)
        self._new_events.clear()
        return events


def _shortened(text: str) -> str:
    """Keep both ends: a traceback starts with what failed, and ends with why."""
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
