"""An actor that runs a map's `async` calls, many at once on its event loop."""

from __future__ import annotations

import asyncio
import faulthandler
import functools
import pickle
import time
from typing import TYPE_CHECKING, Any

from tidegate import _backoff, _loops
from tidegate.debugging import log_settings
from tidegate.engine import current
from tidegate.jobs import worker
from tidegate.jobs.messages import Order, Reply
from tidegate.serialization.attachments import Packed, Parcel
from tidegate.usercode import process

if TYPE_CHECKING:
    from tidegate.cache.overlapping import OverlappingCalls

GRACE_S = 1.0
_REARM_EVERY_S = 0.25
_NO_CALL = -1


class LoopProcess:
    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s, self._run = timeout_s, worker.Run()
        self._has_loaded, self._has_ended = asyncio.Event(), asyncio.Event()
        self._ended: list[tuple[Any, ...]] = []
        self._began: dict[int, float] = {}
        """For the calls that are running, the oldest first."""
        self._running: set[Any] = set()
        """The tasks that are in `run`."""
        self._is_armed = False
        self._timed_from = 0.0
        """When the call began for which the timer is set."""
        self._watched: OverlappingCalls | None = None

    async def ready(self) -> None:
        """Return once the function is loaded, or has failed to."""
        await self._has_loaded.wait()

    async def run(self, sent: Order | bytes, serials: list[int], *values: Any) -> None:
        """Run a call for each input, all at once. `ended` gives their replies."""
        order: Order = pickle.loads(sent) if isinstance(sent, bytes) else sent
        run, is_first = self._run, self._run.function is None
        arguments = run.arguments = dict(zip(order.ref_ids, values, strict=True))
        try:
            self._load(order)
        except Exception as error:
            reply = Reply([], False, 0.0, 1, setup_error=run.error_record(error, order.name))
            for serial in serials:
                self._note_end(serial, reply)
            return
        finally:
            self._has_loaded.set()
        task = asyncio.current_task()
        loads, self._results = run.series_for(order)
        load = functools.partial(worker.load_input, loads, run.load)
        call = functools.partial(self._call, order, load, arguments, task)
        calls = asyncio.gather(*map(call, serials, order.inputs))
        if is_first and self._watched is not None:  # The constructor's tasks start before these.
            self._watched.enter(_NO_CALL, None)
            asyncio.get_running_loop().call_soon(self._watched.leave, _NO_CALL)
        self._running.add(task)
        try:
            await calls
        finally:
            self._running.discard(task)

    async def ended(self) -> list[tuple[Any, ...]]:
        """Wait for a call to end. Return the serial and the reply's parts of each that has."""
        await self._has_ended.wait()
        self._has_ended.clear()
        ended, self._ended = self._ended, []
        return ended

    def _note_end(self, serial: int, reply: Reply) -> None:
        self._ended.append((serial, *reply))
        self._has_ended.set()

    async def close(self) -> None:
        self._has_ended.set()
        if running := list(self._running):  # The session ends under a map that is still open.
            for calls in running:
                calls.cancel()
            await asyncio.wait(running, timeout=GRACE_S)
        if hasattr(self._run.function, "aclose"):
            await self._run.function.aclose()

    def _load(self, order: Order) -> None:
        run = self._run
        process.apply(order.caller)
        if run.function is None:
            worker.adopt(order.authkey)
            if current.engine is not None and current.engine.name == "ray":
                _loops.resume_after_exits(asyncio.get_running_loop())
            run.function_for(order)
            if order.logging is not None and not current.is_inline():
                log_settings.receive(*order.logging)
            if run.watcher is not None:
                from tidegate.cache.overlapping import OverlappingCalls

                self._watched = OverlappingCalls(run.watcher)

    async def _call(
        self,
        order: Order,
        load: Any,
        arguments: dict[str, Any],
        parent: Any,
        serial: int,
        sent: Any,
    ) -> None:
        run, watched, read = self._run, self._watched, b""
        run.arguments = arguments
        began = self._began[serial] = time.monotonic()
        limit, pause_s, record = asyncio.timeout(self._timeout_s), 0.0, None
        function, meter = worker.metered(order, run.function)
        record_of = self._record_of
        if meter is not None:
            load = meter.timed("unpickle_arguments_s", load)
            record_of = meter.timed("pickle_results_s", record_of)
        if not self._is_armed:
            self._arm()
        self._follow_the_oldest()
        try:
            value = load(sent)
            if watched is not None:
                watched.enter(serial, value)
            try:
                async with limit:
                    result = await function(value)
            finally:
                read = watched.leave(serial) if watched is not None else b""
            record = record_of(result, order.name, read)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and parent.cancelling():
                raise
            record, pause_s = run.failure_record(error, order.name), _backoff.retry_after_s(error)
        finally:
            del self._began[serial]
            self._follow_the_oldest()
        duration_s = time.monotonic() - began
        is_late = self._timeout_s is not None and (limit.expired() or duration_s > self._timeout_s)
        peak_bytes = worker.peak_bytes(order)
        how = pause_s, is_late, meter.costs if meter else None
        self._note_end(
            serial, Reply([record], False, duration_s, 1, peak_bytes, read, None, None, *how)
        )

    def _record_of(self, result: Any, name: str, read: bytes) -> Packed:
        short = self._results.dumps(result) if self._watched is None else None
        record = short or self._run.result_record(result, name, read)
        if type(record) is Parcel:  # Other calls run before it is sent, and may change the result.
            record.buffers = list(map(bytes, record.buffers))
        return record

    def _arm(self) -> None:
        """Have a timer in C end this process, if its oldest call cannot be stopped in time."""
        if self._timeout_s is None or current.is_inline():
            return
        self._is_armed = bool(self._began)
        if not self._began:
            faulthandler.cancel_dump_traceback_later()
            return
        self._set_timer(self._timeout_s)
        asyncio.get_running_loop().call_later(_REARM_EVERY_S, self._arm)

    def _follow_the_oldest(self) -> None:
        """A call that blocks the loop puts `_arm` off, and must not get an earlier call's time."""
        if self._timeout_s is None or not self._is_armed:
            return
        if next(iter(self._began.values()), 0.0) > self._timed_from + _REARM_EVERY_S:
            self._set_timer(self._timeout_s)

    def _set_timer(self, timeout_s: float) -> None:
        self._timed_from = next(iter(self._began.values()))
        left_s = self._timed_from + timeout_s - time.monotonic()
        faulthandler.dump_traceback_later(max(left_s + GRACE_S, 0.001), file=2, exit=True)
