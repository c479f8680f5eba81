"""How the last tasks and actor calls ended. Failures are kept apart, so no success evicts one."""

from __future__ import annotations

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, groupby
from operator import attrgetter

from msgspec import structs

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.call_batches import CallBatch
from tidegate.embedded.ledger.base.runs import Run
from tidegate.engine.records import MAX_OUTPUT_LINES
from tidegate.engine.timeline import Timeline
from tidegate.serialization import error_text
from tidegate.serialization.error_text import ErrorText

MAX_ENDED = 10_000
"""Of each of: tasks that succeeded, calls that did, failures, and failures that others caused."""
MAX_UNCHARTED = 500
MAX_FAILURE_CHARACTERS = 8_000_000
_MAX_RECOVERED_CHARACTERS = 1000

_BROUGHT_ABOUT = {
    "ActorPlacementGroupRemoved",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    wire.ACTOR_ENDED,
    wire.JOB_ENDED,
}


def _newest_first(*runs: Iterator[Run]) -> Iterator[Run]:
    return iter(heapq.merge(*runs, key=attrgetter("ended_at"), reverse=True))


class _Failures:
    def __init__(self) -> None:
        self.runs: OrderedDict[int, Run] = OrderedDict()
        self._characters = 0

    def add(self, run: Run, characters: int) -> None:
        self.runs[run.id] = run
        run.characters += characters
        self._characters += characters
        while len(self.runs) > MAX_ENDED or self._characters > MAX_FAILURE_CHARACTERS:
            self.take(next(iter(self.runs)))

    def take(self, an_id: int) -> Run | None:
        run = self.runs.pop(an_id, None)
        if run is not None:
            self._characters -= run.characters
            run.characters = 0
        return run


class _CountsOfRecentJobs(dict[int, int]):
    def __missing__(self, job: int) -> int:
        if len(self) >= MAX_ENDED:
            del self[next(iter(self))]
        return 0


class TaskLog:
    def __init__(self) -> None:
        self.tasks: deque[Run] = deque(maxlen=MAX_ENDED)
        """Those that succeeded, and calls that did so at a later attempt."""
        self.uncharted: list[Run] = []
        """The last of `tasks`. They join the timeline many at a time, which is cheaper."""
        self._timeline = Timeline()
        self._batches: deque[CallBatch] = deque()
        self._entries = 0
        self._own, self._knock_on = _Failures(), _Failures()
        """The second has what an argument's error, a dead actor or a cancel has failed. These come
        by the thousand, and would evict their cause."""
        self.finished_count = self.failed_count = self.cancelled_count = 0
        self.batch_count = self.items_done = 0
        """Batches are in `finished_count` however they end. Failed items are in `failed_count`."""
        self.finished_by_job = _CountsOfRecentJobs()
        self.output_dropped_until = -1.0
        self._described: tuple[str, str, ErrorText] | None = None

    def describe(self, failure: wire.Failure) -> ErrorText:
        kind, text = failure.kind.partition("@")[0], failure.text
        if self._described is None or self._described[:2] != (kind, text):
            if kind == "RayTaskError":
                self._described = kind, text, error_text.of_exception(text)
            else:
                self._described = kind, text, error_text.of_fault(kind.partition(":")[0], text)
        return self._described[2]

    def add_calls(self, batch: CallBatch, count: int) -> None:
        """`count` calls have succeeded, of which the batch has the last."""
        self.finished_count += count
        self.batch_count += count * batch.is_batch
        if not batch.ids:
            return
        self._timeline.add(reversed(list(batch.succeeded())), joins_last=count > len(batch.ids))
        self._batches.append(batch)
        self._entries += len(batch.ids)
        while self._entries - len(self._batches[0].ids) >= MAX_ENDED:
            self._entries -= len(self._batches.popleft().ids)

    def calls(self) -> Iterator[Run]:
        """Yield those that succeeded, with about the newest first."""
        for _, batches in groupby(reversed(self._batches), attrgetter("received_at")):
            yield from _newest_first(*(batch.succeeded() for batch in batches))

    def ids_of_calls(self) -> set[int]:
        return set(chain.from_iterable(map(attrgetter("ids"), self._batches)))

    def ended(self) -> Iterator[Run]:
        failures = (reversed(each.runs.values()) for each in (self._own, self._knock_on))
        return _newest_first(reversed(self.tasks), self.calls(), *failures)

    def chart(self) -> Timeline:
        self._timeline.add(self.uncharted)
        self.uncharted.clear()
        return self._timeline

    def add_recovered(self, run: Run, error: ErrorText | None) -> None:
        """It has succeeded at a later attempt."""
        if error is not None:
            text = error_text.shortened(error.traceback, _MAX_RECOVERED_CHARACTERS)
            run.error = structs.replace(error, traceback=text)
        self.take_failure(run.id)
        self.add(run)

    def add(self, run: Run) -> None:
        self.tasks.append(run)
        self.finished_count += 1
        self.batch_count += run.is_batch
        self._timeline.add([run], run.failed and not run.cancelled)

    def add_items(self, failures: list[Run], done: int, failed: int) -> None:
        for run in failures:
            self._own.add(
                run, len(run.error.traceback if run.error else "") + len(run.item[1] or "")
            )
        self.items_done += done
        self.failed_count += failed

    def add_failure(
        self, run: Run, failure: wire.Failure, is_own: bool, is_final: bool = True
    ) -> None:
        before = self.take_failure(run.id)
        run.error, run.failed = self.describe(failure), True
        run.cancelled = failure.kind.partition("@")[0] in _BROUGHT_ABOUT
        if before is not None:
            run.output, run.lacks_output = before.output, before.lacks_output
        elif run.started_at is not None:
            run.lacks_output = self.output_dropped_until >= run.started_at
        characters = len(run.error.traceback) + sum(map(len, run.output or ()))
        if run.is_batch:
            self.add(run)
            return
        (self._own if is_own and not run.cancelled else self._knock_on).add(run, characters)
        if is_final:
            self.count_failure(run)

    def count_failure(self, run: Run) -> None:
        self._timeline.add([run], not run.cancelled)
        self.failed_count += 1
        self.cancelled_count += run.cancelled

    def failure(self, an_id: int) -> Run | None:
        return self._own.runs.get(an_id) or self._knock_on.runs.get(an_id)

    def take_failure(self, an_id: int) -> Run | None:
        return self._own.take(an_id) or self._knock_on.take(an_id)

    def rescue_output(self, at: float, output: wire.Output) -> None:
        """The journal drops these lines. If a failure printed them, they stay with it."""
        self.output_dropped_until = at
        run = self._own.runs.get(output.task)
        if run is not None:
            before = run.output or []
            run.lacks_output |= len(before) + len(output.lines) > MAX_OUTPUT_LINES
            added = map(error_text.shortened, output.lines[-MAX_OUTPUT_LINES:])
            run.output = [*before, *added][-MAX_OUTPUT_LINES:]
            self._own.add(run, sum(map(len, run.output)) - sum(map(len, before)))

    def failures(self) -> Iterator[Run]:
        """Return the causes and then their consequences, each with the newest first."""
        return chain(reversed(self._own.runs.values()), reversed(self._knock_on.runs.values()))

    def count_forgotten(self) -> int:
        kept = self._entries + sum(map(len, (self.tasks, self._own.runs, self._knock_on.runs)))
        return max(0, self.finished_count + self.failed_count - kept)
