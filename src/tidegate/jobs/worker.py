"""Runs a batch of calls, in a task or in a pool's actor."""

from __future__ import annotations

import functools
import gc
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tidegate import _backoff
from tidegate._bounded import cached
from tidegate._os import gpus, meminfo
from tidegate.debugging import log_settings
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.jobs import journal, lists
from tidegate.jobs.messages import (
    ERROR,
    SHORT_TEXT,
    UNPACKED,
    Argument,
    Order,
    Reply,
    Style,
    WithState,
    is_stateless,
)
from tidegate.limits import timeouts
from tidegate.serialization import attachments, series
from tidegate.serialization.attachments import Parcel
from tidegate.serialization.errors import pack_error
from tidegate.serialization.pickler import Pickler
from tidegate.serialization.unsendable import value_error
from tidegate.usercode import applying, process

if TYPE_CHECKING:
    from tidegate.cache.watching import Watcher
    from tidegate.debugging.costs import Meter
    from tidegate.jobs.seeding import Seeder

SLICE_S = 0.1
"""A batch that has run for this long gives back the calls that it has not begun."""
_MAX_LOADED = 256
_PACKED = frozenset({bytes, Parcel, Argument})

_runs: dict[str, Run] = {}


class _Read(NamedTuple):
    """The definitions of a map's inputs."""

    loads: series.Loads
    length: int
    states: list[applying.Loaded]
    """The oldest is last, and so prevails: it is nearest to when the map began."""


class Run:
    """What a worker keeps between the batches of one `imap`, pool or executor."""

    def __init__(self) -> None:
        self.writer: journal.Writer | None = None
        self.pickler = _engine().pickler
        self.work_id: tuple[object, ...] | None = None
        self.function: Any = None
        self.holds_much = self.is_measured = False
        self.states: list[applying.Loaded] = []
        """Those that the function has brought."""
        self.loaded: dict[bytes, applying.Loaded] = {}
        self.names: dict[type, str] = {}
        self.arguments: dict[str, Any] = {}
        self.watcher: Watcher | None = None
        self.seeder: Seeder | None = None
        self._packer: attachments.Packer | None = None
        self._series_id = b""
        self._read: _Read | None = None
        self._results: series.Series | None = None

    def load(self, packed: Any) -> Any:
        if type(packed) is Argument:
            packed = self.arguments[packed.ref_id]
        value = attachments.unpack(packed, self._resolve)
        if type(packed) is Parcel:  # A map's calls see its caller as it was when the map began.
            self._enter()
        return value

    def _result_packer(self) -> attachments.Packer:
        if self._packer is None:  # What a cache keeps must load on either engine.
            self._packer = attachments.NamingPacker(
                self.pickler if self.watcher is None else Pickler, self.names
            )
        return self._packer

    def series_for(self, order: Order) -> tuple[series.Loads, series.Series]:
        """Return what loads its inputs, and what writes its results. A map's batches share them."""
        is_same_map = order.series_id and order.series_id == self._series_id
        if self._results is None or not is_same_map:
            rests, self._read = self._results.rests if self._results else 0, None
            self._results = series.Series(self._result_packer(), is_labelled=True)
            self._results.rests, self._series_id = rests, order.series_id
        if self._read is None or self._read.length < len(order.definitions):
            loads = series.reader(order.definitions, self.load)
            brought = (each for p in order.definitions if type(p) is Parcel for each in p.attached)
            states = [self.loaded.get(each.sent.id) for each in brought if type(each) is WithState]
            self._read = _Read(loads, len(order.definitions), [*filter(None, reversed(states))])
            self._enter()  # `function_for` has entered only the earlier ones.
        return self._read.loads, self._results

    def result_record(self, result: Any, name: str, read: bytes) -> bytes | Parcel:
        record = _result_record(result, name, self._result_packer())
        return read + record if type(record) is bytes else record

    def error_record(self, error: BaseException, name: str) -> bytes:
        packer = _ErrorPacker(Pickler, self.names)
        _, packed = pack_error(
            error, name, lambda part: b"".join(attachments.flatten(packer.pack(part)))
        )
        return ERROR + packed

    def failure_record(self, error: BaseException, name: str) -> bytes:
        """For a call's error. One that would fail each later call here too becomes a crash."""
        if gpus.is_cuda_broken() and not current.is_inline():
            traceback.print_exception(error)
            print(f"(tidegate) {name}() has broken CUDA, so its worker ends.", file=sys.stderr)
            sys.stderr.flush()
            os._exit(1)
        return self.error_record(error, name)

    def _enter(self) -> None:
        for state in (*(self._read.states if self._read else ()), *self.states):
            state.enter()

    def _resolve(self, attachment: Any) -> Any:
        if type(attachment) is Argument:
            return self.arguments[attachment.ref_id]
        if type(attachment) is not WithState:
            return attachment
        sent, is_renewed = attachment
        state = self.loaded.get(sent.id)
        if state is not None and not is_renewed:
            return state.enter()
        state = cached(self.loaded, sent.id, lambda: applying.load(sent), _MAX_LOADED)
        root = state.enter_anew() if is_renewed else state.enter()
        for cls, token in state.made_classes.items():
            self.names[cls] = f"{cls.__module__}:{cls.__qualname__}#{token}"
        return root

    def function_for(self, order: Order) -> Callable[[Any], Any]:
        style, work, self._packer = Style(order.style), order.work, None
        if self.work_id != (work.id, style, order.pickled_outside, order.work_number):
            self.work_id, self.function, self.states = None, None, []
            self._read = self._results = None
            self.loaded.clear()
            self.function = self._prepared(self.load(work.packed), style, order.pickled_outside)
            self.states = list(self.loaded.values())
            self.work_id = work.id, style, order.pickled_outside, order.work_number
            self.holds_much |= not (is_stateless(self.function) or Style.MANY in style)
            self.seeder = _seeder_for(self.function) if Style.SEEDED in style else None
        self._enter()
        if self.seeder is not None:
            return self.seeder.around(self._watched(_adapted(self.function, style)))
        if Style.FRESH not in style or is_stateless(self.function):
            return self._watched(_adapted(self.function, style))
        return self._watched(lambda value: _adapted(self.load(work.packed), style)(value))

    def _prepared(self, function: Any, style: Style, pickled_outside: bytes | None) -> Any:
        if pickled_outside is None:
            self.watcher = None
            return _built(function) if Style.BUILT in style else function
        from tidegate.cache.watching import Watcher

        watcher = self.watcher = Watcher(pickle.loads(pickled_outside))
        if Style.BUILT in style:
            function = watcher.run(_built, (function,), {}, is_setup=True)
        watcher.follow(function)
        return function

    def _watched(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        watcher = self.watcher
        return function if watcher is None else lambda value: watcher.run(function, (value,), {})


def load_input(loads: series.Loads, load: Callable[[Any], Any], sent: Any) -> Any:
    if type(sent) is bytes:
        return loads(sent)
    return load(sent) if type(sent) in _PACKED else sent


def _seeder_for(function: Any) -> Seeder:
    from tidegate.jobs.seeding import Seeder

    return Seeder(function)


def _built(make: Any) -> Any:
    """A reference among the constructor's arguments arrives as its value, as an actor's does."""
    if not isinstance(make, functools.partial):
        return make()

    def value(arg: Any) -> Any:
        return _engine().get([arg], None)[0] if isinstance(arg, ObjectRef) else arg

    return make.func(*map(value, make.args), **{k: value(v) for k, v in make.keywords.items()})


def _adapted(function: Any, style: Style) -> Callable[[Any], Any]:
    def star(args: Any) -> Any:
        return function(*args)

    def keywords(call: Any) -> Any:
        return function(*call[0], **call[1])

    def listed(items: Any) -> Any:
        return lists.made_now(function(items))

    one = star if Style.STAR in style else keywords if Style.KEYWORDS in style else function
    one = listed if Style.LISTS in style else one
    adapted = (lambda chunk: [one(each) for each in chunk]) if Style.CHUNKS in style else one
    return timeouts.timed(adapted)


def _run_of(order: Order) -> Run:
    key = f"{order.run}{threading.get_ident()}" if current.is_inline() else order.run
    run = _runs.get(key)
    if run is None:
        for name, other in list(_runs.items()):
            if other.writer is None:  # Nothing will tell us of its end.
                _runs.pop(name, None)
        run = Run()
    if run.writer is None:
        run.writer = journal.Writer.find(order.journals)
        _runs[key] = run  # Only now, or another thread would take it for one of those.
        if run.writer is not None:
            watch = functools.partial(_forget_at_the_end, key, run.writer)
            threading.Thread(target=watch, name="tidegate-run", daemon=True).start()
    return run


def _forget_at_the_end(name: str, writer: journal.Writer) -> None:
    writer.wait_for_the_end()
    if getattr(_runs.pop(name, None), "holds_much", False):
        gc.collect()
        if cuda := sys.modules.get("torch.cuda"):
            cuda.empty_cache()


def _engine() -> Engine:
    assert current.engine is not None
    return current.engine


def forget_runs() -> None:
    _runs.clear()
    gc.collect()


def adopt(authkey: bytes | None) -> None:
    if authkey is not None:
        import multiprocessing

        multiprocessing.current_process().authkey = authkey


def run_batch(sent: Order | bytes, *arguments: Any) -> tuple[Any, ...]:
    """Return a `Reply`'s parts, which are quicker to pickle than it."""
    timeouts.pause()
    order: Order = pickle.loads(sent) if isinstance(sent, bytes) else sent
    adopt(order.authkey)
    run = _run_of(order)
    run.arguments = dict(zip(order.ref_ids, arguments, strict=True))
    process.apply(order.caller)
    _engine().print_bare(order.prints_bare)
    try:
        return tuple(_run_batch(order, run))
    finally:
        run.arguments = {}
        if run.seeder is not None:
            run.seeder.end()


def _run_batch(order: Order, run: Run) -> Reply:
    if order.measures_memory and not run.is_measured:
        run.is_measured = True
        meminfo.reset_peak()
    try:
        function = run.function_for(order)
    except Exception as error:
        return Reply([], False, 0.0, 1, setup_error=run.error_record(error, order.name))
    if order.logging is not None and not current.is_inline():
        log_settings.receive(*order.logging)
    writer, inputs, began = run.writer, order.inputs, time.monotonic()
    is_list = order.style & Style.LISTS.value
    attempts = writer.begin(order.ticket, 1 if is_list else len(inputs)) if writer else 0
    if order.interval_s and writer and attempts:
        writer.wait_for_a_turn(order.interval_s)
    watcher, batch = run.watcher, _Batch(order, run, function)
    if is_list:
        try:
            batch.call_together(inputs)
        except lists.NotOneEachError as error:
            return Reply([], False, 0.0, 1, setup_error=run.error_record(error, order.name))
    elif writer is not None and attempts and len(inputs) > 1:
        with (
            writer.map(order.ticket) as mapping,
            memoryview(mapping) as view,
            view.cast("q") as words,
        ):
            batch.call_each(inputs, mapping.write, words)
    else:  # With no journal, only the first may run: a death is then that one's.
        batch.call_each(inputs[:1], len, [0] * (journal.ENDS + 1))
    return Reply(
        batch.records,
        batch.are_plain,
        time.monotonic() - began,
        attempts or 1,
        peak_bytes(order),
        watcher.encoded if watcher else b"",
        None if writer else _engine().context().node_id,
        retry_after_s=batch.retry_after_s,
        costs=batch.meter.costs if batch.meter else None,
    )


def peak_bytes(order: Order) -> int:
    return meminfo.own_peak_bytes() if order.measures_memory else 0


def metered(order: Order, function: Callable[[Any], Any]) -> tuple[Any, Meter | None]:
    """In a profiled program, return the function so that it is measured, and its meter."""
    if order.sent_at is None:
        return function, None
    from tidegate.debugging.costs import Meter

    meter, takes_many = Meter(order.name), order.style & (Style.CHUNKS | Style.MANY | Style.LISTS)
    return meter.running(function, bool(takes_many), order.sent_at), meter


class _Batch:
    def __init__(self, order: Order, run: Run, function: Callable[[Any], Any]) -> None:
        self._order, self._run, (self._function, self.meter) = order, run, metered(order, function)
        self._loads, results = run.series_for(order)
        self._load, self._dumps = run.load, results.dumps
        self._result_record = run.result_record
        if (meter := self.meter) is not None:
            self._loads = meter.timed("unpickle_arguments_s", self._loads)
            self._load = meter.timed("unpickle_arguments_s", self._load)
            self._dumps = meter.timed("pickle_results_s", self._dumps)
            self._result_record = meter.timed("pickle_results_s", self._result_record)
        self.retry_after_s = 0.0
        self.records: list[Any] = []
        self.are_plain = run.watcher is None

    def call_each(self, inputs: list[Any], write: Callable[[bytes], object], words: Any) -> None:
        """This runs for each item of a map, so what is usual takes no further call."""
        function, run, add, dumps = self._function, self._run, self.records.append, self._dumps
        now, serial, sealed = time.monotonic, self._order.ticket.serial, journal.SEALED
        largest = 0 if run.watcher else journal.MAX_NUMBER
        stop_at, end, room = now() + SLICE_S, journal.RECORDS_AT, journal.SLOT_BYTES - 1
        is_watched, loads, dump_atom = run.watcher is not None, self._loads, pickle.dumps
        atoms, longest = ((), 0) if is_watched else (UNPACKED, SHORT_TEXT)
        for index, value in enumerate(inputs, journal.ENDS):
            record: Any
            try:
                if type(value) in _PACKED:
                    value = loads(value) if type(value) is bytes else self._load(value)
                result = function(value)
                if type(result) is int and 0 <= result < largest:
                    add(result)
                    words[index] = ~result
                    # The clock is a third of such an item's cost. A seal ends a late slice too.
                    if words[sealed] == serial or (not index & 7 and now() > stop_at):
                        return
                    continue
                if (kind := type(result)) in atoms or (kind is str and len(result) < longest):
                    record = dump_atom(result)
                    add(result)
                else:
                    add(record := (not is_watched and dumps(result)) or self._record_of(result))
            except KeyboardInterrupt:  # The batch is cancelled.
                raise
            except BaseException as error:
                self.are_plain, self.retry_after_s = False, _backoff.retry_after_s(error)
                add(record := run.failure_record(error, self._order.name))
                if self.retry_after_s:  # Only a reply can tell of that.
                    return
            if type(record) is not bytes or (end := end + len(record)) > room:
                return
            write(record)
            words[index] = end
            if words[sealed] == serial or now() > stop_at:
                return

    def call_together(self, inputs: list[Any]) -> None:
        """If the function raises, that error is the only record."""
        name, run, self.are_plain = self._order.name, self._run, False
        try:
            returned = self._function(
                [load_input(self._loads, self._load, each) for each in inputs]
            )
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.retry_after_s = _backoff.retry_after_s(error)
            self.records.append(run.failure_record(error, name))
            return
        for result in lists.one_each(returned, len(inputs), name):
            try:
                short = None if run.watcher else self._dumps(result)
                self.records.append(short or self._record_of(result))
            except Exception as error:
                self.records.append(run.failure_record(error, name))

    def _record_of(self, result: Any) -> bytes | Parcel:
        watcher = self._run.watcher
        record = self._result_record(result, self._order.name, watcher.encoded if watcher else b"")
        self.are_plain &= type(record) is bytes and record[0] == pickle.PROTO[0]
        return record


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
