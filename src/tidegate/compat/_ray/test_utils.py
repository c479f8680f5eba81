"""The helpers of Ray's own tests that users' tests lean on."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

import tidegate


@tidegate.remote(num_cpus=0)
class SignalActor:
    """Lets tasks wait until another says go."""

    def __init__(self) -> None:
        self._sent, self._waiters = asyncio.Event(), 0

    def send(self, clear: bool = False) -> None:
        """Release those that wait, and unless `clear`, all that come later."""
        self._sent.set()
        if clear:
            self._sent = asyncio.Event()

    async def wait(self, should_wait: bool = True) -> None:
        self._waiters += 1
        try:
            if should_wait:
                await self._sent.wait()
        finally:
            self._waiters -= 1

    def cur_num_waiters(self) -> int:
        return self._waiters


def wait_for_condition(
    condition_predictor: Callable[..., Any],
    timeout: float = 10,
    retry_interval_ms: float = 100,
    raise_exceptions: bool = False,
    **kwargs: Any,
) -> None:
    """Return once the condition is true. Raise RuntimeError if it is not within `timeout`."""
    deadline, last_error = time.monotonic() + timeout, None
    while True:
        try:
            if condition_predictor(**kwargs):
                return
        except Exception as error:
            if raise_exceptions:
                raise
            last_error = error
        _check_time(deadline, last_error)
        time.sleep(retry_interval_ms / 1000)


async def async_wait_for_condition(
    condition_predictor: Callable[..., Any],
    timeout: float = 10,
    retry_interval_ms: float = 100,
    **kwargs: Any,
) -> None:
    deadline, last_error = time.monotonic() + timeout, None
    while True:
        try:
            outcome = condition_predictor(**kwargs)
            if await outcome if inspect.isawaitable(outcome) else outcome:
                return
        except Exception as error:
            last_error = error
        _check_time(deadline, last_error)
        await asyncio.sleep(retry_interval_ms / 1000)


def _check_time(deadline: float, last_error: Exception | None) -> None:
    if time.monotonic() > deadline:
        detail = "" if last_error is None else f" Last exception: {last_error!r}"
        # Tests match these first words.
        raise RuntimeError(f"The condition wasn't met before the timeout.{detail}") from last_error
