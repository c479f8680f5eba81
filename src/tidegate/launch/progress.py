"""How far a running job has come, and how long the rest may take."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Collection

from tidegate._os import processes
from tidegate.engine.protocol import Engine
from tidegate.engine.records import Section, Snapshot
from tidegate.engine.selection import BRIEF
from tidegate.launch.records import Progress
from tidegate.observe import relay

_EVERY_S = {"embedded": 1.0, "ray": 3.0}
_REST_PER_SECOND = 20
_SAMPLES = 60
_SECTIONS: list[Section] = ["clients", "training", "maps"]


def measure(watcher: Engine, pids: Collection[int]) -> Progress | None:
    """Return the rounds of the job's training, or its map's items, or else its tasks so far.

    `pids` are the job's processes. They tell it from the others in a shared cluster.
    """
    taken: Snapshot = watcher.snapshot(_SECTIONS, None, BRIEF)
    clients = [client for client in taken.clients if client.pid in pids]
    jobs = {client.job_id for client in clients}
    for training in taken.training:
        if training.state == "RUNNING" and training.job_id in jobs:
            return Progress(training.rounds_done, training.rounds, "rounds")
    maps = [each for each in taken.maps if each.state == "RUNNING" and each.job_id in jobs]
    if maps:  # Of several, such as a pipeline's stages, the one that has most to do.
        most = max(maps, key=lambda each: (each.left_s or 0, each.total or 0))
        return Progress(most.done + most.failed, most.total, "items", most.left_s, most)
    if watcher.name == "ray":
        totals = watcher.snapshot(["tasks"], 0, BRIEF).totals
        done, to_do = totals["tasks_finished"] + totals["tasks_failed"], totals["tasks"]
    else:
        done = sum(client.tasks_finished for client in clients)
        to_do = sum(client.tasks_unfinished for client in clients)
    return Progress(done, done + to_do, "tasks") if done + to_do else None


class Meter:
    """Keeps `latest` current, on a thread, so that a silent cluster holds nobody up."""

    def __init__(self, engine: str, address: str, pid: int) -> None:
        self.latest: Progress | None = None
        self._engine, self._address, self._pid = engine, address, pid
        self._samples: deque[tuple[float, Progress]] = deque(maxlen=_SAMPLES)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        watcher, pause_s = None, _EVERY_S[self._engine]
        while True:
            time.sleep(pause_s)
            with contextlib.suppress(Exception):  # The cluster is busy, or is ending.
                watcher = watcher or relay.watch(self._engine, self._address)
                began = time.monotonic()
                if found := measure(watcher, processes.descendants(self._pid)):
                    self.latest = self.with_time_left(began, found)
                pause_s = max(_EVERY_S[self._engine], _REST_PER_SECOND * (time.monotonic() - began))

    def with_time_left(self, now: float, found: Progress) -> Progress:
        """Go by the recent pace, if the total has held still."""
        if found.map is not None or found.total is None:
            return found
        if self._samples and (found.unit, found.total) != (
            self._samples[-1][1].unit,
            self._samples[-1][1].total,
        ):
            self._samples.clear()
        self._samples.append((now, found))
        then, first = self._samples[0]
        if found.done <= first.done:
            return found
        left_s = (found.total - found.done) * (now - then) / (found.done - first.done)
        return Progress(found.done, found.total, found.unit, left_s)
