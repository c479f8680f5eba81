"""Sends calls out in batches, and sees each to its end.

One thread does all of it, so there is no lock, and Ctrl-C cannot cut a change short. Other threads
add to the queue, and post events.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import heapq
import itertools
import math
import operator
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING

from tidegate._cpu_release import wait_lending
from tidegate.api import lifecycle
from tidegate.debugging import log_settings
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.exceptions import ENDED_SESSION, RayError, RaySystemError, TaskCancelledError
from tidegate.jobs import packing
from tidegate.jobs.backends import Lanes, Outcome
from tidegate.jobs.batching import next_calls
from tidegate.jobs.calls import Batch, Call, Lists, Span
from tidegate.jobs.hosts import AllJournals
from tidegate.jobs.journal import Progress, Ticket
from tidegate.jobs.messages import Order, Reply, managers_authkey
from tidegate.jobs.outcomes import Outcomes
from tidegate.jobs.pacing import Pacing
from tidegate.jobs.worker import SLICE_S

if TYPE_CHECKING:
    from tidegate.cache.store import Store
    from tidegate.observe.maps import Watch

_TICK_S = 0.05
_STALL_S = SLICE_S + 0.02
"""A batch that is older has missed the end of its slice, and so is inside one slow call."""
_KILL_AFTER_S = 1.0
_ANSWER_TIMEOUT_S = 0.25
_STOP_TIMEOUT_S = 10.0

_index = operator.attrgetter("index")


class Runner:
    def __init__(
        self,
        engine: Engine,
        lanes: Lanes,
        deliver: Callable[[list[Call]], object],
        watch: Watch,
        store: Store | None = None,
        measures_memory: bool = False,
        prints_bare: bool = True,
        pacing: Pacing | None = None,
    ) -> None:
        """`deliver` gets the calls that have ended, on our thread, but for dropped ones."""
        self.engine, self.lanes, self._deliver = engine, lanes, deliver
        self._measures_memory, self._prints_bare = measures_memory, prints_bare
        self._pacing = pacing
        self._outcomes = Outcomes(lanes.max_retries, lanes.retry_on, store, pacing)
        self._watch = watch
        self.may_start: Callable[[Call], bool] | None = None
        """Lets a front end hold calls back. It must `wake` us when it would answer otherwise."""
        self.setup_error: BaseException | None = None
        """Why the function could not be loaded or built, or the initializer's error."""
        self.queue: deque[Call] = deque()
        self.readers: set[Callable[[], None]] = set()
        """Each adds the calls that its thread has read, and may be too busy to add."""
        self.has_room = True
        self.ended = threading.Event()
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._batches: dict[int, Batch] = {}
        self._free_slots: list[int] = []
        self._serials = itertools.count(1)
        self._name = os.urandom(8).hex()
        self._journals = AllJournals(engine, self._name)
        self._is_closed = self._is_withdrawn = self._is_aborted = self._has_forced = False
        self._look_at, self._kill_at = 0.0, math.inf
        self._failure: BaseException | None = None
        context = None if engine.is_driver else engine.context()
        self.lends_cpu = context is not None and context.actor_id is None
        self._thread = threading.Thread(target=self._run, name="tidegate-batches", daemon=True)
        lanes.post, lanes.end = self._events.put, self._finish
        try:
            lanes.open()
        except BaseException:
            self._journals.close(is_connected=False)
            raise
        lifecycle.before_shutdown.add(self._stop)
        lifecycle.before_cancel_all.add(self._cancel_all)
        watch.open(self._load)
        self._thread.start()

    # For other threads

    def _load(self) -> tuple[int, bool]:
        return len(self._batches), self._watch.kind == "imap" or not self._is_idle()

    def add(self, call: Call) -> bool:
        """Return whether it can start at once."""
        self.queue.append(call)
        if not self.has_room:
            return False
        self.has_room = False
        self.wake()
        if self._failure is not None:
            self._fail_queued(self._failure)
        return True

    def pass_on(self, call: Call) -> None:
        """Have a call that has ended already delivered like the others."""
        self._events.put(lambda: self._outcomes.finished.append(call))

    def hand_over(self) -> None:
        """Return once what can start is sent, so that it starts whatever this thread does next."""
        self._ask(self._dispatch)

    def drop_unless_begun(self, call: Call) -> bool:
        def drop() -> None:
            if is_asked and call.batch is not None and call.batch in self._unsealed():
                self._seal([call.batch])
            is_waiting = call.batch is None and not call.has_ended
            call.is_dropped |= is_asked and is_waiting

        is_asked = True
        self._ask(drop)
        is_asked = False
        return call.is_dropped

    def _ask(self, step: Callable[[], object]) -> None:
        """Have our thread take a step. The wait is short: a callback there may want our lock."""
        if self.is_own_thread():
            step()
        elif not self.ended.is_set():
            done = threading.Event()
            self._events.put(step)
            self._events.put(done.set)
            done.wait(_ANSWER_TIMEOUT_S)

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def wake(self) -> None:
        self._events.put(bool)

    def cancel(self, call: Call) -> None:
        """Drop a call, and interrupt it if it runs."""
        call.is_dropped = True
        self._events.put(functools.partial(self._cancel, call))

    def drop_all_of(self, owner: object) -> None:
        """Drop those of its calls that have not begun."""

        def drop() -> None:
            self._seal(
                [each for each in self._unsealed() if each.calls and each.calls[0].owner is owner]
            )
            for call in list(self.queue):
                call.is_dropped |= call.owner is owner

        self._ask(drop)

    def close(self) -> None:
        """End once the calls that have been added are done."""
        self._is_closed = True
        self.wake()

    def withdraw(self) -> None:
        """Close, and end the calls that have not begun with CancelledError."""
        self._ask(self._withdraw)

    def abort(self) -> None:
        """Close, and drop all calls. One that ignores its interrupt is killed a second later."""
        self._watch.close(is_cut=not self._is_idle())
        self._is_aborted = True
        self._events.put(self._abort)

    def rest(self) -> bool:
        """Let go of a map that has had all its results. Say whether another could follow it."""
        self._deliver, self.may_start = bool, None
        return self._is_idle() and self.setup_error is None and self._failure is None

    def resume(self, deliver: Callable[[list[Call]], object], watch: Watch) -> None:
        self._deliver, self._watch = deliver, watch
        watch.open(self._load)

    def break_off(self, error: BaseException) -> None:
        """Kill the workers of all calls, and end the calls with this error."""

        def kill_and_fail() -> None:
            self._interrupt(self._batches.values(), force=True)
            self._fail(error)

        self._ask(kill_and_fail)

    def join(self) -> None:
        """Wait for our end, and for all that the calls have printed and logged."""
        if not self.is_own_thread():
            self.wait(self.ended)
            if current.engine is self.engine and self.engine.is_driver:
                with contextlib.suppress(RayError):
                    self.engine.flush_output()
                log_settings.flush_records()

    def wait(self, event: threading.Event, timeout_s: float | None = None) -> bool:
        """Like `event.wait`. A task lends out its CPU meanwhile, as `wait` does on any engine."""
        if not self.lends_cpu:
            return event.wait(timeout_s)
        return wait_lending(event, timeout_s, self._wait_for_a_batch)

    def _wait_for_a_batch(self, timeout_s: float) -> None:
        if refs := list({batch.ref: None for batch in list(self._batches.values()) if batch.ref}):
            self.engine.wait(refs, 1, timeout_s, False)

    def _cancel_all(self) -> None:
        self._ask(self._fail_all)

    def _stop(self) -> None:
        """The session is about to end, and we must not use it as it does."""
        self._events.put(functools.partial(self._fail, RaySystemError(ENDED_SESSION)))
        if not self.is_own_thread():
            self.ended.wait(_STOP_TIMEOUT_S)

    # The thread

    def _run(self) -> None:
        try:
            while self._failure is None and not (self._is_closed and self._is_idle()):
                self._take_events()
                if self._failure is None:
                    self._tick(time.monotonic())
                    self._dispatch()
                    self._pass_on()
        except RaySystemError as error:
            self._fail(error)
        except BaseException as error:
            sys.excepthook(*sys.exc_info())
            self._fail(RaySystemError(f"tidegate's batches stopped over {error!r}, printed above."))
        finally:
            self._end()

    def _is_idle(self) -> bool:
        return not self._batches and not self.queue

    def _take_events(self) -> None:
        is_timed = (
            self.queue or self.readers or not self.has_room or self._is_aborted or self._unsealed()
        )
        wait_s = _TICK_S if is_timed else self.lanes.tick_s
        if self._pacing and (is_timed or self._pacing.has_paused):
            wait_s = self._pacing.wait_s(_TICK_S)
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=wait_s)()
            while self._failure is None and not self._events.empty():
                self._events.get()()

    def _pass_on(self) -> None:
        wanted = [call for call in self._outcomes.take_finished() if not call.is_dropped]
        if wanted and not self._is_aborted:
            self._deliver(wanted)

    def _end(self) -> None:
        lifecycle.before_cancel_all.discard(self._cancel_all)
        self._watch.close(is_cut=self._failure is not None)
        try:
            is_connected = current.engine is self.engine
            with contextlib.suppress(RayError):
                self._journals.close(is_connected)
                if is_connected:
                    self.lanes.close(at_once=self._is_aborted)
        finally:
            lifecycle.before_shutdown.discard(self._stop)
            self.may_start = None  # No cycle keeps the function alive.
            self.lanes.detach()
            self.ended.set()

    def _fail(self, error: BaseException) -> None:
        self._failure, self.has_room = error, True
        batches, self._batches = self._batches, {}
        self._outcomes.again += (call for batch in batches.values() for call in batch.calls)
        self._fail_waiting(error)

    def _fail_waiting(self, error: BaseException) -> None:
        again, self._outcomes.again = self._outcomes.again, []
        for call in again + (self._pacing.take_due(is_all=True) if self._pacing else []):
            self._outcomes.fail(call, copy.copy(error))
        self._pass_on()
        self._fail_queued(error)

    def _fail_queued(self, error: BaseException) -> None:
        self.has_room = True
        with contextlib.suppress(IndexError):
            while calls := self.queue.popleft().one_by_one():
                for call in calls:
                    call.error = copy.copy(error)
                if not calls[0].is_dropped:
                    self._deliver(calls)

    # Sending

    def _dispatch(self) -> None:
        self._start_batches()
        self.lanes.flush()

    def _start_batches(self) -> None:
        waiting = self.queue
        while True:
            self._requeue()
            if not waiting:
                self.has_room = self.lanes.room() > 0 if self._batches else True
                if not waiting:  # Or else its `add` may have missed that.
                    return
            self.has_room = False
            if waiting[0].is_dropped:
                waiting.popleft()
            elif self._is_withdrawn or self._is_aborted:
                self._outcomes.fail(waiting.popleft(), CancelledError())
            elif (self.may_start is None or self.may_start(waiting[0])) and (
                room := self.lanes.room()
            ):
                lists = waiting[0].work.lists
                if lists and len(self._batches) >= self.lanes.width and not lists.is_full(waiting):
                    return  # It could not start now, so it may as well fill up.
                if self._pacing and not self._pacing.take_turn():
                    return
                self._send(
                    lists.take(waiting) if lists else next_calls(waiting, room, self.lanes.width)
                )
            else:
                return

    def _requeue(self) -> None:
        again, waiting = self._outcomes.again, self.queue
        if self._pacing:
            again += self._pacing.take_due()
        if again:
            last = max(again, key=_index)
            while waiting and waiting[0].index < last.index and waiting[0].work is last.work:
                again.append(waiting.popleft())
            for call in again:
                call.batch = None
            waiting.extendleft(sorted(again, key=_index, reverse=True))
            again.clear()

    def _send(self, calls: list[Call]) -> None:
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(self._batches)
        batch = Batch(Ticket(slot, next(self._serials)), calls, time.monotonic())
        work, meter = batch.work, batch.work.tally.meter
        if meter is not None:
            meter.add("argument_bytes", sum(call.size_bytes for call in calls))
        of_inputs = [ref for call in calls for ref in call.refs] if work.lists else calls[0].refs
        refs = list(dict.fromkeys((*work.shipped.refs, *of_inputs)))
        order = Order(
            self._name,
            self._journals.addresses(),
            batch.ticket,
            work.name,
            work.shipped.shipment,
            work.number,
            int(work.style),
            calls[0].input if type(calls[0]) is Span else [call.input for call in calls],
            calls[0].definitions.id,
            calls[0].definitions.packed,
            [ref.hex() for ref in refs],
            work.caching.pickled_outside if work.caching else None,
            self._measures_memory or self.lanes.learns_memory or meter is not None,
            self._prints_bare,
            work.caller,
            managers_authkey(),
            work.logging,
            time.time() if meter else None,
            self._pacing.interval_s if self._pacing else 0.0,
        )
        try:
            self.lanes.start(batch, order, refs)
        except Exception as error:  # Such as a store that is full.
            heapq.heappush(self._free_slots, slot)
            for call in calls:
                self._outcomes.fail(call, copy.copy(error))
            return
        for call in calls:
            call.batch = batch
        self._batches[batch.ticket.serial] = batch

    # Endings

    def _finish(self, batch: Batch, outcome: Outcome) -> None:
        if batch.ticket.serial not in self._batches:
            return
        if type(outcome) is RaySystemError:
            raise outcome
        if batch.is_cancelled:
            pass
        elif isinstance(outcome, Reply):
            batch.work.tally.timed("unpickle_results_s", self._take_reply)(batch, outcome)
        else:
            self._take_failure(batch, outcome)
        batch.calls = []
        del self._batches[batch.ticket.serial]
        heapq.heappush(self._free_slots, batch.ticket.slot)
        if not self._is_aborted:  # Or a pool would replace the processes that we have killed.
            self.lanes.finish(batch, outcome)

    def _take_reply(self, batch: Batch, reply: Reply) -> None:
        outcomes, calls = self._outcomes, batch.calls
        if reply.setup_error is not None:
            self.setup_error = packing.load_error(reply.setup_error)
            for call in calls:
                outcomes.fail(call, packing.load_error(reply.setup_error))
            return
        if reply.node_without_journals is not None and not self._is_withdrawn:
            self._journals.add_node(reply.node_without_journals)
        tally = batch.work.tally
        tally.peak_bytes = max(tally.peak_bytes, reply.peak_bytes)
        if tally.meter is not None and reply.costs is not None:
            reply.costs.peak_memory_bytes = reply.peak_bytes
            tally.meter.costs.add(reply.costs)
        records = reply.records
        if batch.work.lists and len(records) < len(calls):
            error = packing.load_error(records[0])
            self._halve(batch, batch.work.lists, error, reply.retry_after_s)
            return
        if reply.is_late:
            outcomes.take_timeout(calls[0], records[0])
            return
        batch.work.note_pace(len(records), reply.duration_s)
        if batch.is_single:
            outcomes.note_attempts(calls[0], reply.attempts)
        span = calls[0] if calls else None
        if type(span) is Span and reply.are_plain:
            outcomes.take_plain(span, records)
            return
        if type(span) is Span and len(records) < span.count:
            outcomes.again.append(span)
            batch.calls = [span.split_off(len(records))]
        records, calls = records[batch.finished :], batch.take_apart()
        outcomes.take_records(calls, records, reply.reads_of_last, reply.retry_after_s)
        outcomes.again += calls[len(records) :]

    def _take_failure(self, batch: Batch, error: BaseException) -> None:
        outcomes = self._outcomes
        progress = self._journals.seal([batch.ticket])[0].get(batch.ticket.serial)
        if progress is not None:
            self._take_progress(batch, progress)
        elif self.lanes.is_blameless(batch, error):
            outcomes.again += batch.calls
            return
        if not batch.calls:
            return
        error = self.lanes.cause(batch, error)
        if batch.work.lists and len(batch.calls) > 1:
            self._halve(batch, batch.work.lists, error)
            return
        culprit, *others = batch.take_apart()
        outcomes.again += others
        if batch.is_single and self.lanes.engine_retries:
            outcomes.note_attempts(culprit, progress.attempts if progress else 1)
            outcomes.fail(culprit, error)
        else:
            outcomes.take_death(culprit, error)

    def _halve(self, batch: Batch, lists: Lists, error: BaseException, pause_s: float = 0) -> None:
        lists.halve(batch.calls, error)
        for call in batch.calls:
            self._outcomes.retry(call, pause_s)

    # Taking back

    def _unsealed(self) -> list[Batch]:
        return [each for each in self._batches.values() if not (each.is_single or each.is_sealed)]

    def _tick(self, now: float) -> None:
        if now >= self._kill_at:
            self._kill_at = now + _KILL_AFTER_S
            if self._has_forced:
                self._journals.interrupt([each.ticket for each in self._batches.values()], True)
            else:
                self._has_forced = True
                self._interrupt(self._batches.values(), force=True)
        if now >= self._look_at:
            self._look_at = now + _TICK_S / 2
            for flush in list(self.readers):
                flush()
            self._seal(
                [each for each in self._unsealed() if each.sent_at < now - _STALL_S], _STALL_S
            )

    def _seal(self, batches: list[Batch], older_than_s: float | None = None) -> None:
        """Take the results that these have made, and all their calls but the present one."""
        if not batches:
            return
        found, is_complete = self._journals.seal([each.ticket for each in batches], older_than_s)
        for batch in batches:
            if (progress := found.get(batch.ticket.serial)) is not None:
                self._take_progress(batch, progress)
                batch.work.note_pace(batch.finished + 1, progress.age_s)
            elif older_than_s is not None or not is_complete:
                continue
            self._outcomes.again += batch.take_apart()[1:]
            batch.calls, batch.is_sealed = batch.calls[:1], True
        self._requeue()

    def _take_progress(self, batch: Batch, progress: Progress) -> None:
        records = progress.records[batch.finished :]
        self._outcomes.take_records(batch.take_apart(), records)
        batch.calls, batch.finished = batch.calls[len(records) :], len(progress.records)

    def _cancel(self, call: Call) -> None:
        if call.batch is not None and call.batch in self._unsealed():
            self._seal([call.batch])
        if call.batch is not None and call.is_running and call.batch.ticket.serial in self._batches:
            self._interrupt([call.batch], force=False)

    def _interrupt(self, batches: Iterable[Batch], force: bool) -> None:
        for batch in batches:
            self.lanes.interrupt(batch, force)
            if self.lanes.needs_signal and not force:
                self._journals.interrupt([batch.ticket], force)

    def _withdraw(self) -> None:
        self._is_closed = self._is_withdrawn = True
        self._seal(self._unsealed())
        self._dispatch()
        self._pass_on()

    def _fail_all(self) -> None:
        """As `_fail`, but we go on. The batches that run are the engine's to cancel."""
        self._seal(self._unsealed())
        for batch in self._batches.values():
            self._outcomes.again += batch.calls
            batch.calls, batch.is_sealed, batch.is_cancelled = [], True, True
        self._fail_waiting(TaskCancelledError("The call was cancelled by cancel_all()."))
        if self.lanes.needs_signal:
            self._interrupt(self._batches.values(), force=False)

    def _abort(self) -> None:
        self._withdraw()
        for batch in self._batches.values():
            for call in batch.calls:
                call.is_dropped = True  # So that its end is not taken for a crash.
        self._kill_at = min(self._kill_at, time.monotonic() + _KILL_AFTER_S)
        self._interrupt(self._batches.values(), force=False)
