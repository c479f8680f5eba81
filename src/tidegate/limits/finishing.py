"""How long a program's normal end waits for actors' calls, on both engines."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

PATIENCE_S = 2.0
"""Once no call has finished for so long, the rest are taken to be endless."""
_PATIENCE_AT_START_S = 30.0
"""In its place while an actor that has calls is being constructed, as when it loads a model."""
_MAX_ROUNDS = 8
"""Each waits for the calls that were made during the last, as by an actor that passes work on.
There is a bound because a task may call an actor for ever."""


class Unfinished(NamedTuple):
    calls: int = 0
    """Of those that had been sent when the round began."""
    tasks: int = 0
    is_starting: bool = False


def finish_calls(
    count: Callable[[int], Unfinished], pause: Callable[[float], object]
) -> Unfinished:
    """Return what is left. `count` takes the number of the round, and `pause` takes seconds."""
    for round_ in range(1, _MAX_ROUNDS + 1):
        if not (left := count(round_)).calls:
            return left
        began = progress_at = monotonic()
        fewest = left.calls
        while left.calls and (now := monotonic()) < progress_at + PATIENCE_S:
            pause(min(0.002 + (now - began) / 8, 0.25))
            left = count(round_)
            if left.calls < fewest or (left.is_starting and now < began + _PATIENCE_AT_START_S):
                fewest, progress_at = min(fewest, left.calls), monotonic()
        if left.calls:
            break
    return count(_MAX_ROUNDS + 1)


def notice(dropped: str) -> str:
    return (
        f"The program's end dropped {dropped} that had not finished. "
        "To keep work, get() or wait() for it."
    )
