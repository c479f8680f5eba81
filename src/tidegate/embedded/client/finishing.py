"""At a program's normal end: lets actors finish their calls, and says what is dropped."""

from __future__ import annotations

import math
from time import monotonic

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client.head import HeadClient
from tidegate.limits import finishing
from tidegate.limits.finishing import Unfinished


def finish_calls(head: HeadClient, of_all_jobs: bool) -> None:
    def count(round_: int) -> Unfinished:
        """A head that does not answer must not hold up the exit."""
        counted = head.ask(wire.CountUnfinished(0, of_all_jobs, round_))
        if not head.wait(counted.is_answered, monotonic() + finishing.PATIENCE_S, math.inf):
            return Unfinished()
        return Unfinished(*msgspec.msgpack.decode(counted.answer.body))

    left = finishing.finish_calls(count, lambda s: head.wait(bool, monotonic() + s, math.inf))
    counts = (left.calls, "actor call"), (left.tasks, "task")
    if dropped := [f"{count:,} {noun}{'s' * (count > 1)}" for count, noun in counts if count]:
        head.console.show_notice(wire.Notice(finishing.notice(" and ".join(dropped))))
