"""Reads a map's inputs into calls. Small ones share a `Span`."""

from __future__ import annotations

import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tidegate._sizes import MIB
from tidegate.jobs.calls import Call, Span, Work
from tidegate.jobs.counting import count_answer
from tidegate.jobs.messages import SHORT_TEXT, UNPACKED
from tidegate.jobs.packing import SMALL_INPUT_BYTES
from tidegate.jobs.runner import Runner
from tidegate.jobs.submitting import Submitter
from tidegate.serialization.attachments import LARGE_BYTES
from tidegate.serialization.series import MAX_BYTES, Series

READ_FOR_S = 0.005
_MAX_FIELDS = 32


def _as_they_are(values: Sequence[Any]) -> tuple[list[Any], int] | None:
    """Copy numbers and short texts, or rows of them, with no step for each. Also give their size.

    They share nothing that can change, so one pickle of them all loads as one of each would.
    """
    kinds: set[Any] = set(map(type, values))
    fields, size_bytes = values, 0
    if kinds in ({tuple}, {list}, {dict}):
        if sum(map(len, values)) > _MAX_FIELDS * len(values):
            return None
        (row,) = kinds
        values = values if row is tuple else list(map(row.copy, values))
        parts = itertools.chain(values, map(dict.values, values) if row is dict else ())
        fields = list(itertools.chain.from_iterable(parts))
        kinds, size_bytes = set(map(type, fields)), SMALL_INPUT_BYTES // 2 * len(fields)
    if not kinds - {str} <= UNPACKED:
        return None
    size_bytes += sum(map(len, filter(str.__instancecheck__, fields))) if str in kinds else 0
    return (list(values), size_bytes) if size_bytes <= SHORT_TEXT * len(values) else None


class Reader:
    def __init__(
        self,
        submitter: Submitter,
        work: Work,
        inputs: Iterable[Any],
        prepare: Callable[[Any], Any] | None = None,
        owner: object = None,
        reads_all: bool = False,
    ) -> None:
        """`prepare` is for an input that may be or hold a reference.

        If the front end `reads_all` at once, more of the inputs go to the store, which can spill.
        """
        self._submitter, self._work, self._prepare, self._owner = submitter, work, prepare, owner
        self._is_in_memory = type(inputs) in (list, tuple, range)
        self._source: Any = inputs if self._is_in_memory else ()
        self._inputs: Iterator[Any] = iter(inputs)
        self._packer = submitter.packer()
        self._series = Series(self._packer, LARGE_BYTES if reads_all else MAX_BYTES)
        self._unsent: list[Any] = []
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self.count = self.size_bytes = 0
        """Of the inputs that have become calls, and the size of those that were sent."""
        self.is_over = False
        self.error: Exception | None = None
        """What reading the inputs has raised."""

    def read(self, runner: Runner, room: int, on_answer: Callable[[Call], object]) -> None:
        """Add calls for a moment. `on_answer` gets each that has its result or error already."""
        self._runner = runner
        runner.readers.add(self.flush)  # What is read starts, even if the next read blocks.
        if runner.has_room and not self._is_in_memory:
            runner.wake()
        try:
            self._read(room, on_answer)
        finally:
            self.flush()
            runner.readers.discard(self.flush)
            self._runner = None  # Or a cycle would keep the function, and all that it has stored.

    def _read(self, room: int, on_answer: Callable[[Call], object]) -> None:
        add, now = self._unsent.append, time.monotonic
        dumps = self._work.tally.timed("pickle_arguments_s", self._series.dumps)
        stop_at, size_bytes, is_shared = now() + READ_FOR_S, 0, self._work.caching is None
        if self._is_in_memory and is_shared:
            self._read_in_bulk(room)
            if self._is_in_memory:
                return
        inputs = self._inputs
        for _ in range(room):
            try:
                value = next(inputs)
            except StopIteration:
                self.is_over = True
                return
            except Exception as error:
                self.is_over, self.error = True, error
                return
            kind = type(value)
            if is_shared and (kind in UNPACKED or (kind is str and len(value) < SHORT_TEXT)):
                add(value)
            elif is_shared and (pickled := dumps(value)):
                add(pickled)
                size_bytes += len(pickled)
            else:
                size_bytes += self._add_alone(value, on_answer)
            if size_bytes > MIB or now() > stop_at:
                return

    def _read_in_bulk(self, room: int) -> None:
        values = self._source[self.count : self.count + room]
        if (plain := (values, 0) if type(values) is range else _as_they_are(values)) is None:
            self._is_in_memory = False  # Or each moment would begin with this search.
            self._inputs = itertools.islice(self._source, self.count, None)
            return
        self.is_over = len(values) < room
        if values:
            with self._lock:
                self._add_span(*plain)

    def _add_alone(self, value: Any, on_answer: Callable[[Call], object]) -> int:
        submitter, work, prepare = self._submitter, self._work, self._prepare
        try:
            call, is_answered = submitter.item(
                work, prepare(value) if prepare else value, self._packer
            )
        except Exception as error:
            call, is_answered = submitter.failed(work, error), True
        if self._unsent:
            self.flush()
        with self._lock:
            self._number(call)
            if not is_answered:
                self._send(call)
        if is_answered:
            count_answer(call)
            on_answer(call)
        return call.size_bytes + call.result_bytes

    def flush(self) -> None:
        """Any thread may call this."""
        with self._lock:
            sent = self._unsent[:]
            if sent:
                del self._unsent[: len(sent)]
                are_numbers = UNPACKED.issuperset(map(type, sent))
                self._add_span(sent, 0 if are_numbers else sum(map(operator.length_hint, sent)))

    def _add_span(self, sent: Sequence[Any], length: int) -> None:
        span = Span(self._work, 0, sent, (), SMALL_INPUT_BYTES * len(sent) + length)
        self._number(span)
        self._send(span)

    def _number(self, call: Call) -> None:
        call.index, call.owner, call.definitions = self.count, self._owner, self._series.definitions
        self.count += call.count

    def _send(self, call: Call) -> None:
        assert self._runner is not None
        self.size_bytes += call.size_bytes
        self._runner.add(call)
