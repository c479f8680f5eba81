"""The driver's part of a profile: samples what it and the cluster do, and prints the outcome."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import threading
import time
from types import FrameType

from tidegate._libraries import is_library_file, is_our_file
from tidegate.api import lifecycle
from tidegate.debugging import reporter
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.records import ProfileRecord
from tidegate.engine.selection import MAX_KINDS
from tidegate.observe import profiling

_LOOK_EVERY_S = 0.25
_REST_PER_LOOK = 30
_PATIENCE_S, _POLL_S = 3.0, 0.05
"""For the workers' last figures."""
_WAITING_MODULES = "threading", "asyncio.base_events", "asyncio.runners", "joblib.parallel"


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._thread = engine, threading.get_ident()
        self._news, self._lock = ProfileRecord(), threading.Lock()
        self._sampled_at, self._look_at = time.monotonic(), 0.0
        self._has_ended = False
        profiling.enable()
        lifecycle.before_looking.append(self._send)
        lifecycle.at_end.insert(0, self._end)  # Before a report is written.
        reporter.keep_calling(self._sample)

    def _sample(self) -> bool:
        """The time since the last sample goes to the line at which the driver is now."""
        with self._lock:
            if self._has_ended or current.engine is not self._engine:
                return False
            self._add_time(_busy_line(self._thread))
        if time.monotonic() >= self._look_at:
            self._send()
        return True

    def _add_time(self, line: str | None) -> None:
        now, news = time.monotonic(), self._news
        step_s, self._sampled_at = now - self._sampled_at, now
        news.wall_s += step_s
        if line is not None:
            news.driver_s[line] = news.driver_s.get(line, 0.0) + step_s

    def _send(self) -> None:
        if self._has_ended or current.engine is not self._engine:
            return
        began = time.monotonic()
        with contextlib.suppress(Exception):  # The cluster has gone.
            taken = self._engine.snapshot(["nodes", "demand"])
            with self._lock:
                self._add_time(None)
                news, self._news = self._news, ProfileRecord()
            cpus = sum(node.total.get("CPU", 0) for node in taken.nodes if node.state == "ALIVE")
            news.capacity_s = cpus * news.wall_s
            news.memory_wait_s = news.wall_s * any(row.lacks_memory for row in taken.demand)
            profiling.send(news)
        self._look_at = began + max(_LOOK_EVERY_S, _REST_PER_LOOK * (time.monotonic() - began))

    def _end(self, _: str | None) -> None:
        from tidegate.observe import text

        self._has_ended = True  # Shutting down has called `_send`.
        lifecycle.before_looking.remove(self._send)
        lifecycle.at_end.remove(self._end)
        with contextlib.suppress(Exception):
            found = self._await_figures()
            failures = self._engine.snapshot(["failures"], MAX_KINDS).failures
            print("\n".join(text.profile(found, failures)), file=sys.stderr, flush=True)
        profiling.disable()

    def _await_figures(self) -> ProfileRecord:
        """Wait until they have all calls, and have stopped changing."""
        job_id, deadline = self._engine.context().job_id, time.monotonic() + _PATIENCE_S
        time.sleep(2 * reporter.TICK_S + self._engine.snapshot_lag_s)
        while True:
            profiles = self._engine.snapshot(["profiles"]).profiles
            found = next((each for each in profiles if each.job_id == job_id), None)
            is_whole = found and all(each.calls >= each.submitted for each in found.costs.values())
            if is_whole or time.monotonic() > deadline:
                return found or ProfileRecord()
            time.sleep(_POLL_S)


def _busy_line(thread: int) -> str | None:
    """A thread that waits for others, as for futures, is as busy as they are."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # A cycle would keep every thread's variables.
    line = _own_line(frames.get(thread))
    if line is None or not _waits_for_others(frames[thread]):
        return line
    working = (each for each in frames.values() if not _waits_for_others(each))
    return next(filter(None, map(_own_line, working)), None)


def _waits_for_others(frame: FrameType | None) -> bool:
    if frame is not None and frame.f_globals.get("__name__") == "selectors":
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") in _WAITING_MODULES


def _own_line(frame: FrameType | None) -> str | None:
    """Return the line of the user's that a thread is at, unless that has called tidegate."""
    while frame is not None and not is_our_file(path := frame.f_code.co_filename):
        if not is_library_file(path):
            source = linecache.getline(path, frame.f_lineno).strip()[:80]
            where = f"{os.path.basename(path)}:{frame.f_lineno}" + f" ({source})" * bool(source)
            return where.encode(errors="backslashreplace").decode()
        frame = frame.f_back
    return None
