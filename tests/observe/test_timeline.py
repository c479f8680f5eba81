"""The timeline covers a whole run in bounded memory, and keeps its slowest tasks."""

import random
from typing import NamedTuple

import pytest

from tidegate.engine.timeline import MAX_SLOWEST, MAX_SPANS, Timeline


class Run(NamedTuple):
    pid: int
    name: str
    started_at: float
    ended_at: float


@pytest.mark.parametrize(("workers", "names"), [(2, 1), (8, 3), (5000, 1), (2, 5000)])
def test_every_task_lies_in_a_span_and_the_slowest_are_kept(workers, names):
    dice, now, runs = random.Random(1), 0.0, []
    for _ in range(20_000):
        now += dice.expovariate(100)
        who = dice.randrange(workers) + 1, f"f{dice.randrange(names)}"
        runs.append(Run(*who, now, now + dice.expovariate(1000)))
    timeline = Timeline()
    timeline.add(runs)
    spans = timeline.spans(str)
    assert len(spans) <= MAX_SPANS and sum(span.count for span in spans) == len(runs)
    for run in runs[::97]:
        own = (span for span in spans if span.name == "" or (span.pid, span.name) == run[:2])
        assert any(s.started_at <= run.started_at and run.ended_at <= s.ended_at for s in own)
    by_time = sorted(runs, key=lambda run: run.started_at - run.ended_at)
    assert timeline.slowest() == by_time[:MAX_SLOWEST]


def test_tasks_of_one_instant_do_not_hang_it():
    timeline = Timeline()
    timeline.add(Run(pid, "f", 1.0, 1.0) for pid in range(3 * MAX_SPANS))
    assert sum(span.count for span in timeline.spans(str)) == 3 * MAX_SPANS
