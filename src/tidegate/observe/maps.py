"""Counts the items of `imap`, Pool, Executor and joblib, and tells the cluster twice a second.

A map only adds to its `Tally`. A thread does the rest, so a short map sends no message of its own.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import reprlib
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from tidegate._bounded import cached
from tidegate._locks import RLock
from tidegate.api import lifecycle
from tidegate.debugging import reporter
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.records import MapKind, MapNews, MapRecord, TaskRecord
from tidegate.serialization import error_text

if TYPE_CHECKING:
    from tidegate.debugging.costs import Meter

F = TypeVar("F", bound=Callable[..., Any])

_EVERY_S = 0.5
_PACE_OVER = 60
"""The rate is that of so many of the last samples."""
_MAX_NAMES, _MAX_UNSENT_FAILURES = 256, 10_000
_COUNTS = "done", "reused", "retried", "failed"

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def short_form(item: object) -> str:
    return error_text.shortened(_brief.repr(item), 400)


class Tally:
    """The items of one function in one map, pool or executor. Any thread may add to the counts."""

    done = reused = retried = failed = timed_out = killed = peak_bytes = 0
    """`done` includes `reused`, and `failed` includes `timed_out` and `killed`."""
    total: int | None = 0
    told: MapRecord | None = None

    def __init__(self, watch: Watch, name: str) -> None:
        self.watch, self.name, self.started_at = watch, name, time.time()
        self.meter: Meter | None = current.profiler and current.profiler.meter(name)
        self._samples: list[tuple[float, int]] = [(self.started_at, 0)]

    def expect(self, count: int | None) -> None:
        """So many more items are to come. With None, the total is unknown from now on."""
        self.total = None if count is None or self.total is None else self.total + count

    def timed(self, field: str, step: F) -> F:
        """Return `step`, which in a profiled program adds its time to that field of `Costs`."""
        return step if self.meter is None else self.meter.timed(field, step)

    def fail(
        self, name: str, index: int, item: str, attempts: int, error: BaseException, count: int
    ) -> None:
        """`item` is the short form of the `count` inputs from `index` on, which share a record."""
        if self.watch.ended_at is None:
            _failures.append((self.watch.engine, _failure(name, index, item, attempts, error)))
            self.failed += count

    def record(self, job_id: str = "") -> MapRecord:
        watch, done, failed = self.watch, self.done, self.failed
        now, ended, (batches, is_busy) = watch.ended_at or time.time(), done + failed, watch.load()
        total = None if self.total is None else max(self.total, ended)
        state: Any = "RUNNING" if is_busy and ended != total else "STOPPED"
        is_cut = watch.is_cut or (failed and watch.kind == "joblib")  # It reads no further.
        if state != "RUNNING" and (ended == total or (total is None and not is_cut)):
            state, total = "FINISHED", ended
        samples = self._samples  # Reused items take no time, and say nothing of the rest.
        if state == "RUNNING" or samples[-1][1] != ended - self.reused:
            samples = self._samples = [*samples[-_PACE_OVER:], (now, ended - self.reused)]
        (then, before), (now, made) = samples[0 if state == "RUNNING" else -1], samples[-1]
        then, before = (then, before) if state == "RUNNING" else (self.started_at, 0)
        per_s = (made - before) / (now - then) if now > then else 0.0
        return MapRecord(
            self.told.map_id if self.told else _new_id(),
            job_id,
            _sendable(self.name),
            watch.kind,
            state,
            total,
            done,
            self.reused,
            self.retried,
            failed,
            self.started_at,
            now,
            per_s,
            (total - ended) / per_s if state == "RUNNING" and total and per_s else None,
            batches,
        )


class Watch:
    """One `imap`, pool, executor or joblib back end."""

    def __init__(self, engine: Engine, kind: MapKind) -> None:
        self.engine, self.kind = engine, kind
        self.tallies: dict[str, Tally] = {}
        self.ended_at: float | None = None
        self.is_cut = False
        self.load: Callable[[], tuple[int, bool]] = _idle

    def tally(self, name: str) -> Tally:
        if name not in self.tallies and len(self.tallies) >= _MAX_NAMES:
            name = "other functions"
        return self.tallies.get(name) or self.tallies.setdefault(name, Tally(self, name))

    def open(self, load: Callable[[], tuple[int, bool]]) -> None:
        """`load` says how many batches are out, and whether any work is left."""
        self.load = load
        _watches[self] = None
        if flush not in lifecycle.before_looking:
            lifecycle.before_looking.append(flush)
        reporter.keep_calling(_flush_when_due)

    def close(self, is_cut: bool) -> None:
        """`is_cut` says that items were left. What fails from now on was interrupted."""
        if self.ended_at is None:
            self.is_cut, self.load, self.ended_at = is_cut, _idle, time.time()


def _idle() -> tuple[int, bool]:
    return 0, False


_watches: dict[Watch, None] = {}
_failures: deque[tuple[Engine, TaskRecord]] = deque(maxlen=_MAX_UNSENT_FAILURES)
_short: dict[tuple[int, str, str], MapRecord] = {}
"""The sums of the maps that ended before they were first sampled."""
_lock, _sent_at = RLock(), 0.0
_numbers = itertools.count()


def _new_id() -> str:
    return f"{time.time_ns():016x}{os.getpid():06x}{next(_numbers) % 0x10000:04x}"  # By age.


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _failure(name: str, index: int, item: str, attempts: int, error: BaseException) -> TaskRecord:
    import traceback

    if text := getattr(error, "traceback_str", None):
        told = error_text.of_exception(
            _sendable(error_text.with_summary(text, getattr(error, "cause", error)))
        )
    else:
        text = "".join(traceback.format_exception_only(error)).partition(": ")[2]
        told = error_text.of_fault(type(error).__name__, _sendable(text or type(error).__name__))
    return TaskRecord(
        "",
        _sendable(name),
        "FAILED",
        "",
        pid=getattr(error, "pid", None) if hasattr(error, "traceback_str") else None,
        attempts=attempts,
        ended_at=time.time(),
        error_type=told.error_type,
        error=told.summary,
        traceback=told.traceback,
        item_index=index,
        item=_sendable(item),
    )


def _flush_when_due() -> bool:
    if time.monotonic() >= _sent_at + _EVERY_S:
        flush(is_due=True)
    return bool(_watches)


def flush(is_due: bool = False) -> None:
    """Tell the cluster what has changed."""
    global _sent_at
    with _lock:
        engine, _sent_at = current.engine, time.monotonic()
        news, changed = MapNews(), {}
        job_id = engine.context().job_id if engine and _watches else ""
        for watch in list(_watches):
            has_ended = watch.ended_at is not None
            if has_ended or watch.engine is not engine:
                del _watches[watch]
            elif is_due and not any(map(_is_old, list(watch.tallies.values()))):
                continue
            for tally in list(watch.tallies.values()) if watch.engine is engine else ():
                told, record = tally.told, tally.record(job_id)
                news.done += record.done - (told.done if told else 0)
                news.failed += record.failed - (told.failed if told else 0)
                if told is None and has_ended and not _is_old(tally) and record.state == "FINISHED":
                    record = _summed(record)
                if record != told:
                    changed[record.map_id] = tally.told = record
            if has_ended:
                watch.tallies = {}
        failures = (_failures.popleft() for _ in range(len(_failures)))
        news.failures = [replace(each, job_id=job_id) for its, each in failures if its is engine]
        news.maps = list(changed.values())
        if engine is not None and (news.maps or news.failures):
            with contextlib.suppress(Exception):  # If the cluster has gone, the map will say so.
                engine.tell_of_maps(news)


def _is_old(tally: Tally) -> bool:
    return (tally.watch.ended_at or time.time()) > tally.started_at + _EVERY_S


def _summed(new: MapRecord) -> MapRecord:
    key = id(current.engine), new.kind, f"{new.job_id} {new.name}"
    old = cached(_short, key, lambda: new, _MAX_NAMES)
    if old is not new:
        sums = {name: getattr(old, name) + getattr(new, name) for name in _COUNTS}
        new = _short[key] = replace(
            old,
            **sums,
            total=(old.total or 0) + (new.total or 0),
            count=old.count + 1,
            updated_at=new.updated_at,
            per_s=new.per_s,
        )
    return new


def _after_fork() -> None:
    global _lock
    _lock = RLock()
    for table in (_watches, _failures, _short):
        table.clear()


os.register_at_fork(after_in_child=_after_fork)
