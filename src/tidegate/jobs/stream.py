"""`imap`'s loop: reads inputs no further ahead than it must, and hands results out."""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from tidegate._interrupts import send_again_after
from tidegate._sizes import MIB
from tidegate.engine import current
from tidegate.exceptions import RaySystemError, TaskCancelledError
from tidegate.jobs.backends import Lanes
from tidegate.jobs.calls import Call, Work
from tidegate.jobs.reading import Reader
from tidegate.jobs.report import SHOW_EVERY_S, Report, naming_its_item
from tidegate.jobs.runner import Runner
from tidegate.jobs.submitting import Submitter, by_value

MAX_BYTES = 64 * MIB
"""For unfinished inputs, and again for results that wait, once each worker has one of each."""
MAX_ITEMS = 50_000
"""How far the others go on behind one slow item."""
_BATCHES_AHEAD = 3
"""For each worker: one that runs, one in the engine's queue, and one to top those up from."""
_BLOCKING_READ_S = 0.1
_RESULT_TIMEOUT_S = 0.02
"""After a read that blocked, results get this long to come before we risk another."""


def _may_wait(runner: Runner, reader_thread: int) -> bool:
    """A finalizer can run on the engine's own thread, in a forked child, or under any lock."""
    if threading.get_ident() != reader_thread or current.engine is not runner.engine:
        return False
    before = gc.get_stats()
    gc.collect(0)  # This does nothing in a finalizer that the collector has called.
    return gc.get_stats() != before


def _await_closing(runner: Runner) -> None:
    may_be_in_a_finalizer = isinstance(sys.exception(), GeneratorExit)
    try:
        runner.wait(runner.ended)
        runner.lanes.await_closing()
    except KeyboardInterrupt:
        if not may_be_in_a_finalizer:
            raise
        send_again_after(sys._getframe(1))


class Stream:
    """Inputs are read on the reader's own thread, as by `map`: they may be tied to it."""

    def __init__(
        self, submitter: Submitter, work: Work, inputs: Iterable[Any], ordered: bool
    ) -> None:
        self._work, self._ordered = work, ordered
        self._lanes: Lanes
        self._reader = Reader(submitter, work, inputs, by_value)
        self._arrivals: deque[list[Call]] = deque()
        self._arrived = threading.Event()
        self._ready: deque[Call] = deque()
        self._early: dict[int, Call] = {}
        self._report: Report | None = None
        self._has_blocked = False
        # Each count has one writer: the reader's thread,
        self._next = self._given = self._answered = 0
        self._answered_bytes = self._given_bytes = 0
        # or the runner's.
        self._ended = self._ended_bytes = self._made_bytes = 0
        self._is_held = False

    def results(
        self,
        runner_for: Callable[[Callable[[list[Call]], None]], Runner],
        release: Callable[[Runner], object],
        return_exceptions: bool,
        total: int | None,
        shows_progress: bool,
    ) -> Generator[Any, None, None]:
        """`release` gets the runner if all has been handed out. Otherwise it is aborted."""
        tally = self._work.tally
        tally.expect(total)
        runner = runner_for(self._deliver)
        self._lanes, is_done, began_on = runner.lanes, False, threading.get_ident()
        ready, read_at, caching, reader = self._ready, 0, self._work.caching, self._reader
        try:
            runner.may_start = self._may_start
            if shows_progress:
                self._report = Report(tally)
            while self._given < reader.count or not reader.is_over:
                if not ready or self._given >= read_at:
                    self._advance(runner)
                    read_at = self._given + self._work.batch_size // 2
                    if not ready:
                        continue
                call = ready.popleft()
                self._given += call.count
                self._given_bytes += call.result_bytes
                if call.error is None:
                    yield from call.results
                elif runner.setup_error is not None:
                    raise runner.setup_error
                elif type(call.error) in (RaySystemError, TaskCancelledError):
                    raise call.error
                elif return_exceptions:
                    yield naming_its_item(call)
                else:
                    raise naming_its_item(call)
                del call
            is_done = True
            if reader.error is not None:
                raise reader.error
        finally:
            if reader.is_over:
                tally.total = reader.count
            tally.watch.close(is_cut=tally.total != tally.done + tally.failed)
            release(runner) if is_done else runner.abort()
            ready.clear()
            self._early.clear()
            self._arrivals.clear()
            if self._report is not None:
                self._report.end(caching.reasons.commonest_change() if caching else None)
            if caching is not None:
                caching.reasons.close()
            if runner.lanes.closes_instances and (is_done or _may_wait(runner, began_on)):
                _await_closing(runner)

    def _advance(self, runner: Runner) -> None:
        """Read inputs while there is room. With nothing to hand out or to read, wait."""
        report = self._report
        self._take_arrivals()
        if self._has_blocked and not self._ready and self._given < self._reader.count:
            self._arrived.wait(_RESULT_TIMEOUT_S)
            self._take_arrivals()
        # Behind inputs that trickle in, as from a camera, a finished result must not wait.
        has_read = not (self._has_blocked and self._ready) and self._read_inputs(runner)
        if report is not None and time.monotonic() >= report.show_at:
            report.show()
        if self._is_held:
            runner.wake()
        if not self._ready and not has_read and self._given < self._reader.count:
            runner.wait(self._arrived, None if report is None else SHOW_EVERY_S)

    def _take_arrivals(self) -> None:
        self._arrived.clear()
        while self._arrivals:
            self._sort(self._arrivals.popleft())

    def _sort(self, calls: list[Call]) -> None:
        if not self._ordered:
            self._ready += calls
            return
        early, ready, wanted = self._early, self._ready, self._next
        for call in calls:
            if call.index == wanted:
                ready.append(call)
                wanted += call.count
            else:
                early[call.index] = call
        while wanted in early:
            ready.append(call := early.pop(wanted))
            wanted += call.count
        self._next = wanted

    def _room(self) -> int:
        width, waiting = self._lanes.width, self._reader.count - self._given
        unfinished = self._reader.count - self._answered - self._ended
        if unfinished > width and self._reader.size_bytes - self._ended_bytes > MAX_BYTES:
            return 0
        if self._holds_too_much():
            return 0
        lists = self._work.lists
        ahead = _BATCHES_AHEAD * width * (lists.size if lists else self._work.batch_size)
        if self._ready:  # The reader is the slower side.
            return ahead - waiting
        return min(ahead - unfinished, max(ahead, MAX_ITEMS) - waiting)

    def _holds_too_much(self) -> bool:
        held_bytes = self._made_bytes + self._answered_bytes - self._given_bytes
        return (
            held_bytes > MAX_BYTES
            and self._ended + self._answered - self._given > self._lanes.width
        )

    def _read_inputs(self, runner: Runner) -> bool:
        if self._reader.is_over or (room := self._room()) <= 0:
            return False
        began = time.monotonic()
        self._reader.read(runner, room, self._take_answered)
        self._has_blocked = time.monotonic() > began + _BLOCKING_READ_S
        return True

    def _take_answered(self, call: Call) -> None:
        self._answered += 1
        self._answered_bytes += call.result_bytes
        self._sort([call])

    # On the runner's thread

    def _deliver(self, calls: list[Call]) -> None:
        input_bytes = result_bytes = count = 0
        for call in calls:
            count += call.count
            input_bytes += call.size_bytes
            result_bytes += call.result_bytes
            if call.refs:  # Frees its room in the store.
                call.refs, call.input = (), ...
        self._ended_bytes += input_bytes
        self._made_bytes += result_bytes
        self._ended += count
        self._arrivals.append(calls)
        self._arrived.set()

    def _may_start(self, call: Call) -> bool:
        is_awaited = self._ordered and call.index <= self._given
        self._is_held = not is_awaited and self._holds_too_much()
        return not self._is_held
