"""Runs a batch of calls, in a task or in a pool's actor."""

from __future__ import annotations

import functools
import gc
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tidegate._os import meminfo
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef
from tidegate.jobs import journal, namespaces
from tidegate.jobs.messages import (
    ERROR,
    UNPACKED,
    Argument,
    Order,
    Reply,
    Shipment,
    Style,
    is_stateless,
)
from tidegate.limits import timeouts
from tidegate.serialization import attachments
from tidegate.serialization.attachments import Parcel
from tidegate.serialization.errors import pack_error
from tidegate.serialization.pickler import Pickler
from tidegate.serialization.unsendable import value_error

SLICE_S = 0.1
"""A batch that has run for this long gives back the calls that it has not begun."""
_MAX_LOADED = 256
_PACKED = frozenset({bytes, Parcel, Argument})

_runs: dict[str, _Run] = {}


class _Run:
    """What a worker keeps between the batches of one `imap`, pool or executor."""

    def __init__(self) -> None:
        assert current.engine is not None
        self.writer: journal.Writer | None = None
        self.pickler = current.engine.pickler
        self.work_id: tuple[bytes, int] | None = None
        self.function: Any = None
        self.holds_much = self.is_measured = False
        self.loaded: dict[bytes, Any] = {}
        self.names: dict[type, str] = {}
        self.arguments: dict[str, Any] = {}

    def load(self, packed: Any, in_place: bool = False) -> Any:
        if type(packed) is Argument:
            packed = self.arguments[packed.ref_id]
        value = attachments.unpack(packed, self._resolve, in_place)
        if namespaces.has_arrivals():
            namespaces.take_arrivals()
        return value

    def load_shipment(self, shipment: Shipment, in_place: bool = False) -> Any:
        code, classes = self.load(shipment.packed, in_place)
        self.names.update({cls: name for name, cls in classes.items()})
        return code

    def _resolve(self, attachment: Any) -> Any:
        if type(attachment) is Argument:
            return self.arguments[attachment.ref_id]
        if type(attachment) is not Shipment:
            return attachment
        if attachment.id not in self.loaded:
            if len(self.loaded) >= _MAX_LOADED:
                self.loaded.clear()
            self.loaded[attachment.id] = self.load_shipment(attachment)
        return self.loaded[attachment.id]

    def function_for(self, order: Order) -> tuple[Callable[[Any], Any], str | None]:
        """Also return what this process has otherwise than the cache's key."""
        style, work = Style(order.style), order.work
        is_new = self.work_id != (work.id, style)
        function = self.function
        if is_new:
            self.work_id = self.function = None
            self.loaded.clear()
            function = self.load_shipment(work, Style.IN_PLACE in style)
        difference = None if order.pickled_checks is None else _difference(order.pickled_checks)
        self.holds_much |= Style.BUILT in style or type(work.packed) is Argument
        if is_new and Style.BUILT in style:
            function = _built(function)
        if Style.FRESH not in style or is_stateless(function):
            self.work_id, self.function = (work.id, style), function
            return _adapted(function, style), difference
        unused = [function]

        def anew(value: Any) -> Any:
            return _adapted(unused.pop() if unused else self.load_shipment(work), style)(value)

        return anew, difference


@functools.lru_cache(8)
def _difference(pickled_checks: bytes) -> str | None:
    from tidegate.cache.keys import first_difference

    return first_difference(pickle.loads(pickled_checks))


def _built(make: Any) -> Any:
    """A reference among the constructor's arguments arrives as its value, as an actor's does."""
    if not isinstance(make, functools.partial):
        return make()
    engine = current.engine
    assert engine is not None

    def value(arg: Any) -> Any:
        return engine.get([arg], None)[0] if isinstance(arg, ObjectRef) else arg

    return make.func(*map(value, make.args), **{k: value(v) for k, v in make.keywords.items()})


def _adapted(function: Any, style: Style) -> Callable[[Any], Any]:
    def star(args: Any) -> Any:
        return function(*args)

    def keywords(call: Any) -> Any:
        return function(*call[0], **call[1])

    one = star if Style.STAR in style else keywords if Style.KEYWORDS in style else function
    adapted = (lambda chunk: [one(each) for each in chunk]) if Style.CHUNKS in style else one
    return timeouts.timed(adapted)


def _run_of(order: Order) -> _Run:
    run = _runs.get(order.run)
    if run is None:
        for name, other in list(_runs.items()):
            if other.writer is None:  # Nothing will tell us of its end.
                _runs.pop(name, None)
        run = _runs[order.run] = _Run()
    if run.writer is None:
        run.writer = journal.Writer.find(order.journals)
        if run.writer is not None:
            watch = functools.partial(_forget_at_the_end, order.run, run.writer)
            threading.Thread(target=watch, name="tidegate-run", daemon=True).start()
    return run


def _forget_at_the_end(name: str, writer: journal.Writer) -> None:
    writer.wait_for_the_end()
    if getattr(_runs.pop(name, None), "holds_much", False):
        gc.collect()
        if cuda := sys.modules.get("torch.cuda"):
            cuda.empty_cache()


def _adopt(authkey: bytes | None) -> None:
    if authkey is not None:
        import multiprocessing

        multiprocessing.current_process().authkey = authkey


def run_batch(order: Order, *arguments: Any) -> Reply:
    timeouts.pause()
    _adopt(order.authkey)
    run = _run_of(order)
    run.arguments = dict(zip(order.ref_ids, arguments, strict=True))
    # As in the standard pools. A module may parse it as it is imported.
    own_argv, sys.argv = sys.argv, pickle.loads(order.pickled_argv)
    try:
        return _run_batch(order, run)
    finally:
        run.arguments, sys.argv = {}, own_argv


def _run_batch(order: Order, run: _Run) -> Reply:
    if order.measures_memory and not run.is_measured:
        run.is_measured = True
        meminfo.reset_peak()
    try:
        function, difference = run.function_for(order)
    except Exception as error:
        return Reply([], None, 0.0, 1, setup_error=_error_record(error, order.name, run))
    writer, inputs, began = run.writer, order.inputs, time.monotonic()
    attempts = writer.begin(order.ticket, len(inputs), difference is None) if writer else 0
    # What a cache keeps must load on either engine.
    packer = attachments.NamingPacker(
        run.pickler if order.pickled_checks is None else Pickler, run.names
    )

    def call(value: Any) -> bytes | Parcel:
        try:
            result = function(run.load(value) if type(value) in _PACKED else value)
            if type(result) in UNPACKED:
                return pickle.dumps(result, 5)
            return _result_record(result, order.name, packer)
        except Exception as error:
            return _error_record(error, order.name, run)

    if writer is not None and attempts and len(inputs) > 1:
        records, last = _call_each(call, inputs, writer, order.ticket)
    else:  # With no journal, only the first may run: a death is then that one's.
        record = call(inputs[0])
        records, last = ([record], None) if isinstance(record, bytes) else ([], record)
    assert current.engine is not None
    return Reply(
        records,
        last,
        time.monotonic() - began,
        attempts or 1,
        meminfo.own_peak_bytes() if order.measures_memory else 0,
        difference,
        None if writer else current.engine.context().node_id,
    )


def _call_each(
    call: Callable[[Any], bytes | Parcel],
    inputs: list[Any],
    writer: journal.Writer,
    ticket: journal.Ticket,
) -> tuple[list[bytes], Parcel | None]:
    records: list[bytes] = []
    now, serial, sealed = time.monotonic, ticket.serial, journal.SEALED
    stop_at, end, room = now() + SLICE_S, journal.RECORDS_AT, journal.SLOT_BYTES - 1
    with writer.map(ticket) as mapping, memoryview(mapping) as view, view.cast("Q") as words:
        for index, value in enumerate(inputs, journal.ENDS):
            record = call(value)
            if type(record) is not bytes:
                return records, record  # type: ignore[return-value]
            records.append(record)
            end += len(record)
            if end > room:
                break
            mapping.write(record)
            words[index] = end
            if words[sealed] == serial or now() > stop_at:
                break
    return records, None


def _result_record(result: Any, name: str, packer: attachments.Packer) -> bytes | Parcel:
    try:
        packed = packer.pack(result)
    except MemoryError:
        raise
    except Exception as error:
        raise value_error(f"the result of {name}()", "result", result, error, packer.pack) from None
    if isinstance(packed, bytes):
        return packed
    if packed.size_bytes >= attachments.LARGE_BYTES or packed.has_references:
        return packed
    return b"".join(attachments.flatten(packed))


class _ErrorPacker(attachments.NamingPacker):
    """An error is bytes alone, so a reference in it is pickled as if by hand."""

    def attachment_for(self, obj: Any) -> Any:
        return self.names.get(obj) if issubclass(type(obj), type) else None


def _error_record(error: Exception, name: str, run: _Run) -> bytes:
    packer = _ErrorPacker(Pickler, run.names)
    _, packed = pack_error(
        error, name, lambda part: b"".join(attachments.flatten(packer.pack(part)))
    )
    return ERROR + packed


class PoolProcess:
    """A process of a pool, or of an executor that has an initializer."""

    def __init__(
        self,
        number: int,
        argv: list[str],
        authkey: bytes | None,
        name: str,
        initializer: Shipment | None,
        ref_ids: list[str],
        *values: Any,
    ) -> None:
        import multiprocessing

        # Programs pick a device, or a line for a progress bar, by these.
        process: Any = multiprocessing.current_process()
        process.name, process._identity, sys.argv = f"PoolWorker-{number}", (number,), argv
        _adopt(authkey)
        self._error: bytes | None = None
        if initializer is not None:
            run = _Run()
            run.arguments = dict(zip(ref_ids, values, strict=True))
            try:
                run.load_shipment(initializer)()
            except Exception as error:
                self._error = _error_record(error, name, run)
            namespaces.note_initialized()

    def ready(self) -> bytes | None:
        """Return the initializer's error, if it raised."""
        return self._error

    def run(self, order: Order, *arguments: Any) -> Reply:
        if self._error is not None:
            return Reply([], None, 0.0, 1, setup_error=self._error)
        return run_batch(order, *arguments)
