"""Adds the calls that end to their map's tally, which counts items."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

from tidegate.exceptions import (
    OutOfMemoryError,
    RayActorError,
    RaySystemError,
    TaskTimeoutError,
    WorkerCrashedError,
)
from tidegate.jobs import packing
from tidegate.jobs.calls import Call
from tidegate.jobs.messages import Style
from tidegate.observe.maps import short_form


def count_results(call: Call, results: Sequence[Any]) -> None:
    tally = call.work.tally
    tally.done += sum(map(len, results)) if call.work.is_chunked else len(results)
    if tally.meter is not None:
        tally.meter.add("result_bytes", call.result_bytes)


def count_answer(call: Call) -> None:
    """For one that needs no worker: a cache has its result, or its input cannot be sent."""
    if call.error is None:
        tally, count = call.work.tally, len(call.result) if call.work.is_chunked else 1
        tally.done += count
        tally.reused += count
    else:
        count_failure(call)


def count_failure(call: Call) -> None:
    work, error = call.work, call.error
    if error is None or call.is_dropped or type(error) in (CancelledError, RaySystemError):
        return
    work.tally.timed_out += type(error) is TaskTimeoutError
    work.tally.killed += type(error) is not TaskTimeoutError and is_death(error)
    attempts = call.retries + (call.input is not ...)
    work.tally.fail(work.name, call.index * work.chunk_size, shown_input(call), attempts, error)


def shown_input(call: Call) -> str:
    """Return a short form of the input, or nothing if that would take much."""
    with contextlib.suppress(Exception):
        if (item := packing.small_input(call.input)) is ...:
            return ""
        if Style.MANY in call.work.style:
            return "; ".join(_as_arguments(*each[1:]) for each in item[:3]) + "; ..." * (
                len(item) > 3
            )
        return _as_arguments(*item) if Style.KEYWORDS in call.work.style else short_form(item)
    return ""


def _as_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    named = (f"{name}={short_form(value)}" for name, value in kwargs.items())
    return ", ".join((*map(short_form, args), *named))[:400]


def is_death(error: BaseException) -> bool:
    """The death of something that the call waited for is a plain error."""
    deaths = WorkerCrashedError, OutOfMemoryError, RayActorError
    return isinstance(error, deaths) and not hasattr(error, "traceback_str")
