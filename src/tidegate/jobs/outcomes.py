"""Decides what each record or death means for its call: a result, an error or another run."""

from __future__ import annotations

import copy
import gc
import operator
import pickle
import warnings
from typing import TYPE_CHECKING, Any

from tidegate.debugging.incidents import describe_retry
from tidegate.engine import current
from tidegate.engine.specs import RetryOn
from tidegate.exceptions import (
    OutOfMemoryError,
    TaskTimeoutError,
    TidegateWarning,
    WorkerCrashedError,
)
from tidegate.jobs import packing
from tidegate.jobs.calls import Call, Span, Work
from tidegate.jobs.counting import count_failure, count_results
from tidegate.jobs.messages import ERROR, UNPACKED
from tidegate.jobs.pacing import Pacing
from tidegate.serialization import attachments
from tidegate.serialization.attachments import Packed, Parcel
from tidegate.serialization.errors import earns_retry
from tidegate.serialization.series import LABELLED, LabelReader

if TYPE_CHECKING:
    from tidegate.cache.store import Store

SMALL_RESULT_BYTES = 16
_PICKLE, _ERROR, _READS = 0x80, ERROR[0], ord("R")


class Outcomes:
    def __init__(
        self, max_retries: int, retry_on: RetryOn, store: Store | None, pacing: Pacing | None
    ) -> None:
        self._pacing = pacing
        self._max_retries, self._retry_on, self._store = max_retries, retry_on, store
        self.finished: list[Call] = []
        self.again: list[Call] = []
        """The runner empties this."""
        self._unloaded: list[tuple[Span, list[Any]]] = []
        self._warned: set[str] = set()

    def take_plain(self, span: Span, records: list[Any]) -> None:
        """They are loaded later, so that their worker need not wait for its next batch."""
        done = span if len(records) == span.count else span.split_off(len(records))
        done.batch = None
        self._unloaded.append((done, records))
        self.again += [span] * (done is not span)

    def take_finished(self) -> list[Call]:
        unloaded, self._unloaded = self._unloaded, []
        for span, records in unloaded:
            span.work.tally.timed("unpickle_results_s", self._load_plain)(span, records)
        finished, self.finished = self.finished, []
        return finished

    def _load_plain(self, span: Span, records: list[Any]) -> None:
        kinds, size_bytes = set(map(type, records)), SMALL_RESULT_BYTES * len(records)
        if not kinds <= UNPACKED:
            size_bytes += sum(map(operator.length_hint, records))
        if bytes in kinds:
            collects, loads = gc.isenabled(), pickle.loads
            labelled = LabelReader(packing.load_result).loads
            try:
                gc.disable()  # It would walk the new objects again and again, and free none.
                records = [
                    (loads(each) if each[0] == _PICKLE else labelled(each))
                    if type(each) is bytes
                    else each
                    for each in records
                ]
            except Exception:
                self.take_records(span.one_by_one(), records)
                return
            finally:
                if collects:
                    gc.enable()
        span.result, span.result_bytes = records, size_bytes
        count_results(span, records)
        self.finished.append(span)

    def take_records(
        self,
        calls: list[Call],
        records: list[Any],
        reads_of_last: bytes = b"",
        retry_after_s: float = 0.0,
    ) -> None:
        """A result is in the cache before anybody is given it."""
        entries, finished, labelled = [], self.finished, LabelReader(packing.load_result)
        for call, record in zip(calls, records, strict=False):
            call.batch, read = None, b"" if type(record) is bytes else reads_of_last
            if type(record) is bytes and record[0] == _READS:
                from tidegate.cache.reads import split

                read, record = split(record)
            try:
                if type(record) in UNPACKED or type(record) is str:
                    size_bytes = SMALL_RESULT_BYTES + operator.length_hint(record)
                    call.result, call.result_bytes, packed = record, size_bytes, b""
                elif type(record) is bytes and record[0] in (_PICKLE, LABELLED):
                    loads = pickle.loads if record[0] == _PICKLE else labelled.loads
                    call.result, call.result_bytes, packed = loads(record), len(record), record
                elif type(record) is bytes and record[0] == _ERROR:
                    self._take_error(call, packing.load_error(record), retry_after_s)
                    call.result_bytes = len(record) if call.error else 0
                    continue
                else:
                    packed = self._load(call, record)
            except Exception as error:
                error.add_note(f"This was raised as a result of {call.work.name}() was loaded.")
                self.fail(call, error)
                continue
            count_results(call, (call.result,))
            finished.append(call)
            if call.key and call.work.caching and self._can_keep(call.work, packed):
                entries.append(call.work.caching.entry(call.key, read, packed))
        if self._store is not None and entries:
            self._store.put(calls[0].work.name, entries)

    def _load(self, call: Call, record: Packed) -> Any:
        packed = attachments.unflatten(record) if isinstance(record, bytes) else record
        assert isinstance(packed, Parcel)
        call.result, call.result_bytes = packing.load_result(packed), packed.size_bytes
        return packed

    def _can_keep(self, work: Work, packed: Packed) -> bool:
        if isinstance(packed, bytes) or not packed.has_references:
            return True
        from tidegate.cache.results import references_warning

        self._warn(references_warning(work.name))
        return False

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, TidegateWarning, stacklevel=2)

    def note_attempts(self, call: Call, attempts: int) -> None:
        """Count the runs that the engine has made of a call by itself."""
        if attempts > 1:
            self._note_retry(call, attempts - 1)

    def _note_retry(self, call: Call, used: int) -> None:
        call.work.tally.retried += not (call.retries or call.is_alone)
        call.retries += used

    def _may_retry(self, call: Call) -> bool:
        return not call.is_dropped and not 0 <= self._max_retries <= call.retries

    def _take_error(self, call: Call, error: BaseException, retry_after_s: float) -> None:
        if self._may_retry(call) and earns_retry(error, self._retry_on):
            self._note_retry(call, 1)
            _tell_of_retry(call, error)
            self.retry(call, retry_after_s)
        else:
            self.fail(call, error)

    def retry(self, call: Call, least_pause_s: float = 0.0) -> None:
        if self._pacing is None:
            self.again.append(call)
        else:
            self._pacing.pause(call, least_pause_s)

    def take_timeout(self, call: Call, record: Any) -> None:
        """For an async call. If it was cancelled, its record shows where."""
        has_raised = type(record) is bytes and record[0] == _ERROR
        where = f"\n{packing.load_error(record).traceback_str}" if has_raised else ""
        self.take_death(call, TaskTimeoutError(f"{call.work.name}() passed its timeout_s.{where}"))

    def take_death(self, call: Call, error: BaseException) -> None:
        """For the call that was running as a batch failed, which the engine does not retry."""
        is_crash = isinstance(error, WorkerCrashedError)
        is_timeout = isinstance(error, TaskTimeoutError) and earns_retry(error, self._retry_on)
        if self._may_retry(call) and (
            is_crash or is_timeout or isinstance(error, OutOfMemoryError)
        ):
            # Whether the memory was this call's own shows only when it runs alone, so that is free.
            self._note_retry(call, is_crash or is_timeout or call.is_alone)
            if is_crash or is_timeout:  # The engine tells of a memory kill itself.
                _tell_of_retry(call, error)
            call.is_alone = True
            self.retry(call)
        else:
            self.fail(call, error)

    def fail(self, call: Call, error: BaseException) -> None:
        if type(call) is Span:
            for each in call.one_by_one():
                self.fail(each, copy.copy(error))
            return
        call.batch, call.error = None, error
        count_failure(call)
        self.finished.append(call)


def _tell_of_retry(call: Call, error: BaseException) -> None:
    text = getattr(error, "traceback_str", None) or f"{type(error).__name__}: {error}"
    if (engine := current.engine) is not None:
        engine.tell_driver(*describe_retry(f"Call {call.work.name}", text))
