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
    TaskCancelledError,
    TaskTimeoutError,
    WorkerCrashedError,
)
from tidegate.jobs import packing
from tidegate.jobs.calls import Call
from tidegate.jobs.messages import Style
from tidegate.observe.maps import short_form

_SHOWN_OF_A_CHUNK = 10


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
    is_cut = type(error) in (CancelledError, TaskCancelledError, RaySystemError)
    if error is None or call.is_dropped or is_cut:
        return
    count, shown = _described(call)
    work.tally.timed_out += count * (type(error) is TaskTimeoutError)
    work.tally.killed += count * (type(error) is not TaskTimeoutError and is_death(error))
    # A first kill for memory uses no retry.
    attempts = max(call.retries, call.is_alone) + (call.input is not ...)
    work.tally.fail(work.name, call.index * work.chunk_size, shown, attempts, error, count)


def shown_input(call: Call) -> str:
    """Return a short form of the input, or nothing if that would take much."""
    return _described(call)[1]


def _described(call: Call) -> tuple[int, str]:
    """Return how many items a call has, and their short form. A chunk's fail together."""
    style = call.work.style
    with contextlib.suppress(Exception):
        if (given := packing.small_input(call.input, call.definitions)) is not ...:
            items = given if call.work.is_chunked else [given]
            shown = "; ".join(_shown(each, style) for each in items[:_SHOWN_OF_A_CHUNK])
            if len(items) > 1:
                more = "; ..." * (len(items) > _SHOWN_OF_A_CHUNK)
                shown = f"one of {len(items):,} that failed together: {shown}{more}"
            return len(items), shown
    return call.work.chunk_size, ""


def _shown(item: Any, style: Style) -> str:
    if Style.MANY in style:
        return _as_arguments(*item[1:])
    return _as_arguments(*item) if Style.KEYWORDS in style else short_form(item)


def _as_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    named = (f"{name}={short_form(value)}" for name, value in kwargs.items())
    return ", ".join((*map(short_form, args), *named))[:400]


def is_death(error: BaseException) -> bool:
    """The death of something that the call waited for is a plain error."""
    deaths = WorkerCrashedError, OutOfMemoryError, RayActorError
    return isinstance(error, deaths) and not hasattr(error, "traceback_str")
