"""Measures a program's calls, under `tidegate run --profile`.

A call gets a probe as its first argument, and its result gets a wrapper. Each is timed as it is
pickled and unpickled, and neither reaches the user's code. A process that unpickles a probe begins
to measure too, so this works on any engine and any cluster. All else checks `current.profiler`.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import sys
import threading
import time
from time import perf_counter
from typing import Any

from msgspec import structs

from tidegate._locks import RLock
from tidegate._os import meminfo
from tidegate.debugging import costs, reporter
from tidegate.debugging.costs import Meter
from tidegate.engine import current
from tidegate.engine.protocol import Engine, Submit
from tidegate.engine.records import HIGHEST, MAX_PROFILED, OTHERS, Costs, ProfileRecord
from tidegate.engine.specs import MethodSpec, TaskSpec, to_amounts

_MEASURED_FROM_S = 0.005
_REST_PER_SENDING = 30
"""A worker sends its figures after a call, since it may be killed, but for no more of its time."""


class _Thread(threading.local):
    pickling: tuple[Meter, str, float] | None = None
    """For whom this thread is pickling, which field has the bytes, and since when."""
    loading_since: float | None = None


_thread = _Thread()
_meters: dict[str, Meter] = {}
_sent: dict[str, Costs] = {}
_lock, _send_at = RLock(), 0.0
_peak_is_stale = True


def enable() -> None:
    if current.profiler is None:
        current.profiler = sys.modules[__name__]
        reporter.keep_calling(_send_now_and_then)
        atexit.register(send)


def disable() -> None:
    global _lock
    current.profiler, _lock = None, RLock()
    _meters.clear()
    _sent.clear()


def meter(name: str) -> Meter:
    if name not in _meters and len(_meters) >= MAX_PROFILED:
        name = OTHERS
    sendable = name.encode(errors="backslashreplace").decode()
    return _meters.get(name) or _meters.setdefault(name, Meter(sendable))


# In a caller


def submitting(submit: Submit, spec: TaskSpec | MethodSpec, engine: Engine) -> Submit:
    """Return `submit`, so that its calls are measured here and where they run."""
    own, is_task = meter(spec.name), isinstance(spec, TaskSpec)
    if isinstance(spec, TaskSpec):
        own.costs.cpus = to_amounts(spec.needs.demand).get("CPU", 0)
    elif spec.method.startswith("__ray_"):
        return submit
    about = spec.name, is_task, 0 if spec.is_dynamic else spec.num_returns
    probe_bytes = len(pickle.dumps(_Probe(0.0, *about)))

    def measured(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before_bytes, began = own.costs.argument_bytes, perf_counter()
        _thread.pickling = own, "argument_bytes", began
        try:
            result = submit((_Probe(time.time(), *about), *args), kwargs)
        finally:
            _thread.pickling = None
        own.costs.pickle_arguments_s += perf_counter() - began
        own.costs.submitted += 1
        own.costs.argument_bytes = max(before_bytes, own.costs.argument_bytes - probe_bytes)
        for arg in (*args, *kwargs.values()) if engine.name == "ray" else ():
            own.costs.argument_bytes += len(arg) if type(arg) in (str, bytes) else 0  # Sent as is.
        return result

    return measured


def note_pickled(size_bytes: int) -> None:
    """An engine calls this for each value that it has pickled."""
    if _thread.pickling is not None:
        own, field, began = _thread.pickling
        if field == "result_bytes":
            _thread.pickling, size_bytes = None, size_bytes - _wrapper_bytes(own.costs.name)
            own.add("pickle_results_s", perf_counter() - began)
            _send_if_cheap()
        own.add(field, max(0, size_bytes))


class _Probe:
    def __init__(self, sent_at: float, name: str, is_task: bool, returns: int) -> None:
        self.parts = sent_at, name, is_task, returns

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, self.parts


# In a worker


def _arrived(*parts: Any) -> _Probe:
    enable()
    probe: Any = _Probe(*parts)
    probe.at, probe.since = time.time(), perf_counter()
    _thread.loading_since = probe.since
    return probe  # type: ignore[no-any-return]


def around(function: Any, args: Any) -> tuple[Any, Any]:
    """Return what to call, and its arguments, for a call that may have come with a probe."""
    if not args or type(args[0]) is not _Probe:
        return function, args
    probe: Any = args[0]
    sent_at, name, is_task, returns = probe.parts
    own, _thread.loading_since = meter(name), None
    own.add("unpickle_arguments_s", perf_counter() - probe.since)
    own.add("queued_s", max(0.0, probe.at - sent_at))

    def end(run_s: float) -> None:
        global _peak_is_stale
        if run_s > _MEASURED_FROM_S:
            own.costs.peak_memory_bytes = max(own.costs.peak_memory_bytes, meminfo.own_peak_bytes())
            _peak_is_stale = True

    def wrap(result: Any, is_yielded: bool = False) -> Any:
        if is_yielded or returns == 1:
            return _Result(result, name)
        is_several = returns > 1 and type(result) in (tuple, list)
        return [_Result(each, name) for each in result] if is_several else result

    def measured(*args: Any, **kwargs: Any) -> Any:
        global _peak_is_stale
        if is_task and _peak_is_stale:  # An actor's peak is that of its whole life.
            _peak_is_stale = False
            meminfo.reset_peak()
        costs.leave_out_waiting(current.engine)
        return own.run(functools.partial(function, *args, **kwargs), end, wrap=wrap)

    return measured, args[1:]


class _Result:
    """Unpickles as its value."""

    def __init__(self, value: Any, name: str) -> None:
        self._value, self._name = value, name

    def __reduce__(self) -> tuple[Any, ...]:
        _thread.pickling = meter(self._name), "result_bytes", perf_counter()
        return _loaded, (_Now(), self._value, self._name)


def unwrapped(result: Any) -> Any:
    """For an error that names the part of it which cannot be sent."""
    return result._value if type(result) is _Result else result


class _Now:
    def __reduce__(self) -> tuple[Any, ...]:
        return perf_counter, ()


@functools.lru_cache(MAX_PROFILED)
def _wrapper_bytes(name: str) -> int:
    return len(pickle.dumps((_loaded, _Now(), name)))


def _loaded(began: float, value: Any, name: str) -> Any:
    if current.profiler is not None and _thread.loading_since is None:  # Or it is an argument.
        meter(name).add("unpickle_results_s", perf_counter() - began)
    return value


# Sending


def send(news: ProfileRecord | None = None) -> None:
    """Tell the cluster what has been measured since the last time, with the driver's `news`."""
    with _lock:
        if (engine := current.engine) is None:
            return
        changes = {}
        for own in list(_meters.values()):
            now = structs.replace(own.costs)
            before, _sent[now.name] = _sent.get(now.name) or Costs(now.name), now
            if now != before:
                sums = (field for field in now.__struct_fields__[1:] if field not in HIGHEST)
                more = {field: getattr(now, field) - getattr(before, field) for field in sums}
                changes[now.name] = structs.replace(now, **more)
        if changes or news:
            with contextlib.suppress(Exception):  # The cluster has gone.
                news = news or ProfileRecord()
                news.job_id, news.costs = engine.context().job_id, changes
                engine.tell_of_profile(news)


def _send_if_cheap() -> None:
    global _send_at
    if (began := perf_counter()) >= _send_at and _lock.acquire(blocking=False):
        try:
            send()
        finally:
            _lock.release()
        _send_at = began + _REST_PER_SENDING * (perf_counter() - began)


def _send_now_and_then() -> bool:
    send()
    return current.profiler is not None


os.register_at_fork(after_in_child=disable)
