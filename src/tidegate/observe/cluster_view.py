"""Looks at one cluster once a second, remembers five minutes, and keeps how it ended."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tidegate.debugging.wording import describe_program_end
from tidegate.engine.metrics import Series
from tidegate.engine.protocol import Engine
from tidegate.engine.records import ActorRecord, EventRecord, Section, Snapshot, TaskRecord
from tidegate.engine.selection import (
    BRIEF,
    LAST_LIMIT,
    LAST_SECTIONS,
    MAX_KINDS,
    OF_WORK,
    Selection,
    narrowed,
)
from tidegate.observe.causes import judge
from tidegate.observe.failures import FailureGroup, grouped

_EVERY_S, _AT_LEAST_EVERY_S = 1.0, 10.0
_REST_PER_CPU_SECOND = 40
_END_POLL_S = 0.2
_SILENT_AFTER_S = 10.0
_POINTS = 300
_MAX_ROWS, _MAX_ACTORS = 200, 2000
_MAX_ACTORS_SHOWN = 50
"""Of each of: those that failed, the living, and those that ended in good order."""
_SECTIONS: list[Section] = [
    *("timeline", "profiles", "clients", "tasks", "groups", "demand"),
    *("events", "history", "training", "maps", "logs", "slowest"),
]
_WORK: list[Section] = [section for section in OF_WORK if section != "logs"]

_Series = deque[tuple[float, ...]]
_keys = itertools.count(1)


class ClusterView:
    """With `is_own`, `watcher` is this program's engine, and the program tells of its own end."""

    def __init__(self, watcher: Engine, is_own: bool = False) -> None:
        self.key, self.address = str(next(_keys)), watcher.context().address
        self.has_ended = False
        self._watcher, self._is_own = watcher, is_own
        self._last_snapshot: Callable[[], Snapshot | None] = (
            (lambda: None) if is_own else watcher.await_end()
        )
        self._latest = self._whole = Snapshot(time.time())
        """`_whole` has tracebacks and output too. It is taken at the end."""
        self._page: dict[str, Any] = {}
        self._programs: dict[str, str] = {}
        self._failures: list[TaskRecord] = []
        self._groups: list[FailureGroup] = []
        self._memory: dict[str, _Series] = {}
        self._store: _Series = deque(maxlen=_POINTS)
        self._asked_at: float | None = None
        self._waited: tuple[Snapshot, list[str]] = self._latest, []
        """The last look at which a program ran, and why its work waited."""
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tidegate-sampler", daemon=True)

    def start(self) -> None:
        self.look()
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(_SILENT_AFTER_S)

    def close(self) -> None:
        self.stop()
        if not self.has_ended and not self._thread.is_alive():
            self._leave()

    def end_with(self, pid: int, error: str | None) -> None:
        """Take the last look now, as the program with that pid is about to shut down."""
        self.stop()
        if not self._thread.is_alive() and not self.has_ended:
            self.look()
        end = None
        for own in (client for client in self._latest.clients if client.pid == pid):
            text = describe_program_end(own.name, pid, error)
            end = EventRecord(time.time(), "exit" if error is None else "failure", text, own.job_id)
        self.take_whole(end)
        self.close()
        self.has_ended = True

    def take_whole(self, end: EventRecord | None = None) -> None:
        """Stop, and take one look in full. `end` is that of the program, if it is ending now."""
        self.stop()
        if self._thread.is_alive():  # The cluster does not answer.
            self._keep_last_known()
        elif not self.has_ended:
            try:
                whole = self._last_snapshot() or self._look_in_full()
            except Exception:
                self._end(self._last_snapshot())
                return
            if end is not None:
                whole.events = [end, *(e for e in whole.events if e.subject_id != end.subject_id)]
                whole.clients = [each for each in whole.clients if each.job_id != end.subject_id]
            self._keep(whole, has_ended=end is not None or self._last_snapshot() is not None)

    # What the page asks for

    @property
    def title(self) -> str:
        return ", ".join(list(self._programs.values())[-3:]) or "no program"

    def latest(self) -> Snapshot | None:
        return None if self.has_ended or self._is_silent() else self._latest

    def recorded(self) -> list[Series]:
        """Return the programs' own metrics. They can be many, so only a scrape asks for them."""
        try:
            return self._watcher.read_metrics() if self.latest() else []
        except Exception:  # The cluster has stopped, as the next look will find.
            return []

    def page(self) -> dict[str, Any]:
        """With a `problem`, the rest is the last that is known."""
        silence = {"problem": "The cluster does not answer."} if self._is_silent() else {}
        return self._page | silence

    def whole(self) -> Snapshot:
        """Return the last look in full. A failure's details stand once, under `failures`."""
        detailed = {task.task_id for task in self._whole.failures}
        history = [
            replace(task, traceback=None, output=[]) if task.task_id in detailed else task
            for task in self._whole.history
        ]
        return replace(self._whole, history=history, logs=[], timeline=[])

    def find(self, selection: Selection) -> Snapshot:
        if self.has_ended:
            return narrowed(replace(self._whole, logs=[], timeline=[]), selection, _MAX_ROWS)
        if self._is_silent():
            raise ConnectionError("The cluster does not answer.")
        return self._watcher.snapshot([*_WORK, "usage"], _MAX_ROWS, selection)

    def _is_silent(self) -> bool:
        asked_at = self._asked_at
        return asked_at is not None and time.monotonic() > asked_at + _SILENT_AFTER_S

    # Looking

    def _run(self) -> None:
        due = time.monotonic() + _EVERY_S
        while not self.has_ended and not self._stopped.wait(_END_POLL_S):
            if (last := self._last_snapshot()) is not None:
                self._end(last)
            elif time.monotonic() >= due:
                before_s = time.thread_time()
                self.look()
                rest_s = _REST_PER_CPU_SECOND * (time.thread_time() - before_s)
                due = time.monotonic() + min(_AT_LEAST_EVERY_S, max(_EVERY_S, rest_s))

    def look(self) -> None:
        with self._lock:
            self._asked_at = time.monotonic()
            try:
                self._take()
            except Exception:  # Whatever it is, this connection is of no more use.
                self._end(self._last_snapshot())
            self._asked_at = None

    def _take(self) -> None:
        watcher = self._watcher
        taken = watcher.snapshot(_SECTIONS, _MAX_ROWS, BRIEF)
        measured = watcher.snapshot(["nodes", "actors", "usage"], _MAX_ACTORS, BRIEF)
        taken.nodes, taken.actors = measured.nodes, measured.actors
        taken.totals = measured.totals | taken.totals
        if "actors" in measured.cut:
            failed = watcher.snapshot(["actors"], _MAX_ROWS, replace(BRIEF, state="FAILED")).actors
            taken.actors = [*(actor for actor in taken.actors if not actor.failed), *failed]
        if taken.totals["tasks_failed"] != self._latest.totals.get("tasks_failed", 0):
            # In full, in case the cluster is killed and can send no last snapshot.
            in_full = watcher.snapshot(["failures"], MAX_KINDS)
            self._groups, self._failures = grouped(in_full), in_full.failures
        why = watcher.explain(None).sentences
        self._waited = (taken, why) if taken.clients else self._waited
        self._show(taken, why)

    def _look_in_full(self) -> Snapshot:
        time.sleep(self._watcher.snapshot_lag_s)
        return self._watcher.snapshot(LAST_SECTIONS, LAST_LIMIT)

    def _end(self, last: Snapshot | None) -> None:
        if last is None:
            self._keep_last_known()
        else:
            self._keep(last, has_ended=True)
        self.has_ended = True
        self._leave()

    def _leave(self) -> None:
        if not self._is_own:
            self._watcher.shutdown()

    def _keep_last_known(self) -> None:
        self._keep(replace(self._latest, failures=self._failures), True, self._groups)
        self._page |= {"problem": "The cluster has stopped without saying how it ended."}

    def _keep(
        self, whole: Snapshot, has_ended: bool, groups: list[FailureGroup] | None = None
    ) -> None:
        before, why = self._waited
        if has_ended and not whole.totals.get("tasks_forgotten") and "history" not in whole.cut:
            # Calls that were queued in a program which is gone are known to nobody else.
            known = {task.task_id for task in (*whole.tasks, *whole.history)}
            lost = [task for task in before.tasks if task.task_id not in known]
            totals = whole.totals | {"tasks": whole.totals.get("tasks", 0) + len(lost)}
            whole = replace(whole, tasks=[*whole.tasks, *lost], totals=totals)
        brief = narrowed(replace(whole, actors=[]), BRIEF, _MAX_ROWS)
        brief.actors, brief.failures = list(BRIEF.of(whole.actors)), []
        self._whole, self._groups, self._failures = whole, groups or grouped(whole), whole.failures
        is_cut_short = whole.totals.get("tasks") or whole.totals.get("tasks_cancelled")
        self._show(brief, why if is_cut_short or not has_ended else [], has_ended)

    def _show(self, taken: Snapshot, why: list[str], has_ended: bool = False) -> None:
        stores = [node.store for node in taken.nodes if node.state != "DEAD"]
        used, spilled = sum(s.used_bytes for s in stores), sum(s.spilled_bytes for s in stores)
        self._store.append((taken.taken_at, used, spilled))
        self._programs |= {
            c.job_id: f"{c.name or 'a program'} (pid {c.pid})" for c in taken.clients
        }
        self._programs = dict(list(self._programs.items())[-_MAX_ROWS:])
        shown = self._follow_actors(taken)
        self._latest = taken
        self._page = {
            "key": self.key,
            "address": self.address,
            "engine": self._watcher.name,
            "has_ended": has_ended,
            "snapshot": replace(taken, actors=shown),
            "actors_known": len(taken.actors),
            "programs": self._programs,
            "failures": self._groups,
            "memory": {a.actor_id: list(self._memory.get(a.actor_id, ())) for a in shown},
            "store": list(self._store),
            "verdicts": {each.job_id: judge(each, self._failures) for each in taken.profiles},
            "why": why,
            "why_at": self._waited[0].taken_at,
        }

    def _follow_actors(self, taken: Snapshot) -> list[ActorRecord]:
        """Add to the curves of memory, and return the actors to show."""
        dead = [actor for actor in taken.actors if actor.state == "DEAD"]
        failed = [actor for actor in dead if actor.failed][:_MAX_ACTORS_SHOWN]
        ended = [actor for actor in dead if not actor.failed]
        ended = sorted(ended, key=lambda actor: not actor.restarts)[:_MAX_ACTORS_SHOWN]
        living = sorted((actor for actor in taken.actors if actor.state != "DEAD"), key=_urgency)
        self._memory = {
            actor.actor_id: self._memory.get(actor.actor_id) or deque(maxlen=_POINTS)
            for actor in (*failed, *living[:_MAX_ROWS], *ended)
        }
        for actor in living[:_MAX_ROWS]:
            if actor.memory_bytes is not None:
                self._memory[actor.actor_id].append((taken.taken_at, actor.memory_bytes))
        return [*failed, *living[:_MAX_ACTORS_SHOWN], *ended]


def _urgency(actor: ActorRecord) -> tuple[bool, float]:
    """Those that have restarted come first, then those nearest their limits, then the largest."""
    return not actor.restarts, -(actor.memory_bytes or 0) / (actor.max_memory_bytes or 1 << 50)
