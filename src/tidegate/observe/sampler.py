"""Looks at a cluster once a second, however many people watch, and remembers five minutes."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any

import msgspec

from tidegate.api import lifecycle
from tidegate.engine.metrics import Series
from tidegate.engine.protocol import Engine
from tidegate.engine.records import Section, Snapshot

_EVERY_S = 1.0
_POINTS = 300
_MAX_ROWS, _MAX_ACTORS = 200, 2000
_MAX_CURVES = 50
_SILENT_AFTER_S = 10.0
_SECTIONS: list[Section] = [
    "clients",
    "tasks",
    "groups",
    "demand",
    "events",
    "history",
    "training",
    "logs",
]

_Series = deque[tuple[float, ...]]


class Sampler:
    def __init__(self, address: str, engine: str | None) -> None:
        self._address, self._engine = address, lifecycle.engine_module(engine)
        self._watcher: Engine | None = None
        self._latest: Snapshot | None = None
        self._page: dict[str, Any] = {"problem": "The first look has not been taken yet."}
        self._asked_at: float | None = None
        self._memory: dict[str, _Series] = {}
        self._store: _Series = deque(maxlen=_POINTS)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tidegate-sampler", daemon=True)

    def start(self) -> None:
        self._look()  # Here, because Ray wants to be joined from the main thread.
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_EVERY_S)
        if self._watcher is not None and not self._thread.is_alive():
            self._watcher.shutdown()

    def latest(self) -> Snapshot | None:
        return None if self._is_silent() else self._latest

    def recorded(self) -> list[Series]:
        """Return the programs' own metrics. They can be many, so only a scrape asks for them."""
        watcher = self._watcher
        try:
            return watcher.read_metrics() if watcher and self.latest() else []
        except Exception:  # The cluster has stopped, as the next look will find.
            return []

    def page(self) -> bytes:
        """Return all that the page shows, as JSON. With a `problem`, the rest is the last known."""
        silence = {"problem": "The cluster does not answer."} if self._is_silent() else {}
        return msgspec.json.encode(self._page | silence)

    def _is_silent(self) -> bool:
        asked_at = self._asked_at
        return asked_at is not None and time.monotonic() > asked_at + _SILENT_AFTER_S

    def _run(self) -> None:
        took_s = 0.0
        while not self._stopped.wait(min(10.0, max(_EVERY_S, 20 * took_s))):
            began_at = time.monotonic()
            self._look()
            took_s = time.monotonic() - began_at

    def _look(self) -> None:
        self._asked_at = time.monotonic()
        try:
            if self._watcher is None:
                self._watcher = self._engine.watch(self._address)
                self._memory, self._store = {}, deque(maxlen=_POINTS)
            self._take(self._watcher)
        except Exception as error:  # Whatever it is, the page says so, and we try again.
            watcher, self._watcher, self._latest = self._watcher, None, None
            self._page = self._page | {
                "problem": "The cluster has stopped." if watcher else str(error)
            }
            if watcher is not None:
                watcher.shutdown()
        self._asked_at = None

    def _take(self, watcher: Engine) -> None:
        taken = watcher.snapshot(_SECTIONS, _MAX_ROWS)
        measured = watcher.snapshot(["nodes", "actors", "usage"], _MAX_ACTORS)
        taken.nodes, taken.actors, now = measured.nodes, measured.actors, taken.taken_at
        taken.totals = measured.totals | taken.totals
        stores = [node.store for node in taken.nodes if node.state != "DEAD"]
        self._store.append(
            (now, sum(s.used_bytes for s in stores), sum(s.spilled_bytes for s in stores))
        )

        # Those nearest their limits come first, then the largest, then the dead, newest first.
        actors = sorted(
            taken.actors,
            key=lambda a: (
                -(a.memory_bytes or 0) / (a.max_memory_bytes or 1 << 50),
                a.state == "DEAD",
            ),
        )
        self._memory = {
            actor.actor_id: self._memory.get(actor.actor_id) or deque(maxlen=_POINTS)
            for actor in actors[:_MAX_ROWS]
        }
        for actor in actors[:_MAX_ROWS]:
            if actor.memory_bytes is not None:
                self._memory[actor.actor_id].append((now, actor.memory_bytes))
        shown = actors[:_MAX_CURVES]
        self._latest = taken
        self._page = {
            "address": watcher.context().address,
            "engine": watcher.name,
            "snapshot": msgspec.structs.replace(taken, actors=shown),
            "memory": {actor.actor_id: list(self._memory[actor.actor_id]) for actor in shown},
            "store": list(self._store),
            "why": watcher.explain(None),
        }
