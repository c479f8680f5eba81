"""At a program's normal end: lets actors finish their calls, and says what is dropped."""

from __future__ import annotations

import math
from time import monotonic

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client.head import HeadClient

PATIENCE_S = 2.0
"""Once no call has finished for so long, the rest are taken to be endless."""
_MAX_ROUNDS = 8
"""Each waits for the calls that were made during the last, as by an actor that passes work on.
There is a bound because a task may call an actor for ever."""


def finish_calls(head: HeadClient, of_all_jobs: bool) -> None:
    for round_ in range(1, _MAX_ROUNDS + 1):
        calls, tasks = _count(head, of_all_jobs, round_)
        if not calls:
            break
        began = progress_at = monotonic()
        fewest = calls
        while calls and (now := monotonic()) < progress_at + PATIENCE_S:
            head.wait(bool, now + min(0.002 + (now - began) / 8, 0.25), math.inf)
            calls, tasks = _count(head, of_all_jobs, round_)
            if calls < fewest:
                fewest, progress_at = calls, monotonic()
        if calls:
            break
    if calls or round_ == _MAX_ROUNDS:
        calls, tasks = _count(head, of_all_jobs, _MAX_ROUNDS + 1)
    counts = (calls, "actor call"), (tasks, "task")
    if dropped := [f"{count:,} {noun}{'s' * (count > 1)}" for count, noun in counts if count]:
        text = f"The program's end dropped {' and '.join(dropped)} that had not finished."
        head.console.show_notice(wire.Notice(f"{text} To keep work, get() or wait() for it."))


def _count(head: HeadClient, of_all_jobs: bool, round_: int) -> tuple[int, int]:
    """A head that does not answer must not hold up the exit."""
    counted = head.ask(wire.CountUnfinished(0, of_all_jobs, round_))
    if not head.wait(counted.is_answered, monotonic() + PATIENCE_S, math.inf):
        return 0, 0
    return msgspec.msgpack.decode(counted.answer.body, type=tuple[int, int])
