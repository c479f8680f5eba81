"""The last events and dead actors, for those who look in later."""

from __future__ import annotations

from collections import deque

from msgspec.structs import replace

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Scope
from tidegate.engine.records import ActorRecord, EventKind, EventRecord
from tidegate.serialization.error_text import shortened

MAX_EVENTS = 1000
MAX_DEAD_ACTORS = 1000
"""Of those that failed, and again of those that the program ended."""


class History:
    def __init__(self, ids: Ids, clock: Clock, outbox: Outbox) -> None:
        self._ids, self._clock, self._outbox = ids, clock, outbox
        self.events: deque[EventRecord] = deque(maxlen=MAX_EVENTS)
        self.failed_actors: deque[ActorRecord] = deque(maxlen=MAX_DEAD_ACTORS)
        self.ended_actors: deque[ActorRecord] = deque(maxlen=MAX_DEAD_ACTORS)
        self.failed_actor_count = 0
        self._new_events: deque[EventRecord] = deque(maxlen=MAX_EVENTS)

    def record(self, kind: EventKind, message: str, subject: int = 0) -> None:
        subject_id = self._ids.hex(subject) if subject else None
        event = EventRecord(self._clock.now, kind, shortened(message), subject_id)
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
        actor = replace(actor, death_cause=shortened(actor.death_cause or ""))
        (self.failed_actors if actor.failed else self.ended_actors).append(actor)
        self.failed_actor_count += actor.failed

    def take_new_events(self) -> list[EventRecord]:
        events = list(self._new_events)
        self._new_events.clear()
        return events
