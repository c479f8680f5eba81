"""What workers and guards have to tell a job's driver. They leave it in the key-value store."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time

import msgspec
import ray

from tidegate.debugging import screen, user_tools
from tidegate.debugging.incidents import Incidents
from tidegate.engine.metrics import Series, Table
from tidegate.engine.records import MAX_PROFILES, ProfileRecord
from tidegate.on_ray import metrics
from tidegate.on_ray.kv import KeyValueStore

_POLL_S = 0.5
_CLOSE_TIMEOUT_S = 3.0
_MAX_UNREAD = 1000
"""For one job. Beyond that its driver is taken to be gone, and letters are dropped."""


class Incident(msgspec.Struct, array_like=True, tag=True):
    kind: str
    line: str


class Bars(msgspec.Struct, array_like=True, tag=True):
    worker: str
    lines: list[str]


class Metrics(msgspec.Struct, array_like=True, tag=True):
    changes: list[Series]


class LogRecord(msgspec.Struct, array_like=True, tag=True):
    pickled: bytes


class Profile(msgspec.Struct, array_like=True, tag=True):
    news: ProfileRecord


Letter = Incident | Bars | Metrics | LogRecord | Profile
_decode = msgspec.msgpack.Decoder(Letter).decode


def post(letter: Letter, job_id: str = "", kv: KeyValueStore | None = None) -> None:
    """By default it goes to the driver of this process's job. It is lost if the head is away."""
    with contextlib.suppress(Exception):
        kv, job_id = kv or KeyValueStore(), job_id or ray.get_runtime_context().get_job_id()
        if isinstance(letter, LogRecord) or len(kv.keys("mail", f"{job_id}/")) < _MAX_UNREAD:
            key = f"{job_id}/{time.time():.6f}-{os.urandom(4).hex()}"
            kv.put("mail", key, msgspec.msgpack.encode(letter))


def post_bars(lines: list[str]) -> None:
    """A worker has one place for these, so its newest take the place of any that are unread."""
    context = ray.get_runtime_context()
    letter = Bars(context.get_worker_id(), lines)
    key = f"{context.get_job_id()}/bars-{letter.worker}"
    KeyValueStore().put("mail", key, msgspec.msgpack.encode(letter))


class Mailbox:
    """The driver's half."""

    def __init__(self, job_id: str, shows_bars: bool) -> None:
        self._shows_bars, self._metrics, self._has_new_metrics = shows_bars, Table(), False
        self._kv, self._job_id, self._incidents = KeyValueStore(), job_id, Incidents()
        self._profile, self._profile_key = ProfileRecord(job_id), f"{time.time():.6f}-{job_id}"
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tidegate-mail", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        is_end = False
        while not is_end:
            is_end = self._closed.wait(_POLL_S) or not ray.is_initialized()
            with contextlib.suppress(Exception):  # Ray's head is out of reach; try again.
                self._read()
            for line in self._incidents.summaries(time.monotonic(), is_end):
                _show(line)

    def _read(self) -> None:
        keys = self._kv.keys("mail", f"{self._job_id}/") if ray.is_initialized() else []
        is_profiled = False
        for key, value in sorted(self._kv.read("mail", keys).items()):
            self._kv.delete("mail", key)
            letter = _decode(value)
            if isinstance(letter, Bars):
                if self._shows_bars:
                    screen.show(letter.worker, letter.lines)
            elif isinstance(letter, LogRecord):
                from tidegate.debugging import log_records

                log_records.receive(letter.pickled)
            elif isinstance(letter, Metrics):
                self._metrics.add(letter.changes)
                self._has_new_metrics = True
            elif isinstance(letter, Profile):
                self._profile.add(letter.news)
                is_profiled = True
            elif self._incidents.is_news(letter.kind, letter.line, time.monotonic()):
                _show(letter.line)
                user_tools.show_past_capture(letter.kind, letter.line)
        if is_profiled:
            self._kv.put("profile", self._profile_key, msgspec.msgpack.encode(self._profile))
            for old in self._kv.keys("profile")[:-MAX_PROFILES]:
                self._kv.delete("profile", old)
        if self._has_new_metrics:
            metrics.publish(self._kv, self._job_id, self._metrics)
            self._has_new_metrics = False


def _show(line: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"(tidegate) {line}\n")
        sys.stderr.flush()
