"""Makes calls out of users' functions and inputs, and answers them from the cache where it can."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any

from tidegate.api import options as opts
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.records import MapKind
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import RayError
from tidegate.jobs import packing
from tidegate.jobs.calls import Call, Work
from tidegate.jobs.lists import InAList
from tidegate.jobs.messages import UNPACKED, Style, ValueOf, is_stateless
from tidegate.jobs.packing import SMALL_INPUT_BYTES, InputPacker
from tidegate.observe.maps import Tally, Watch
from tidegate.serialization.unsendable import value_error
from tidegate.usercode import process
from tidegate.usercode.function_names import name_of, without_partials

if TYPE_CHECKING:
    from tidegate.cache.keys import Key
    from tidegate.cache.store import Store
    from tidegate.jobs.caching import Caching, Ticket

_MAX_WORKS = 64
_NOT_FOR_MAPS = ("num_returns", "_generator_backpressure_num_objects")
_OF_POOLS = {
    "chunksize": "Short calls are sent in batches by themselves.",
    "processes": "Give max_workers.",
    "retry_backoff_s": "tidegate.imap and tasks take it.",
}


def count_of(inputs: object) -> int | None:
    try:
        return len(inputs) if isinstance(inputs, Sized) else None
    except OverflowError:  # A range that is as good as endless.
        return None


def task_options(options: opts.Options, what: str) -> dict[str, Any]:
    """Check the options of `@remote` for calls that each have one result."""
    for name in options.keys() & _OF_POOLS:
        raise ValueError(f"{name!r} is not an option of {what}. {_OF_POOLS[name]}")
    known = tuple(name for name in opts.TASK if name not in _NOT_FOR_MAPS)
    opts.check_names({k: v for k, v in options.items() if k not in _NOT_FOR_MAPS}, known, what)
    given = opts.merged({}, options)
    for name in _NOT_FOR_MAPS:
        if given.pop(name, 1) != 1:
            raise ValueError(f"{what} gives one result for each call, and takes no {name}.")
    opts.task_spec(what, False, given)
    if folder := opts.cache_folder(what, False, given):
        given["cache"] = folder
    return given


def check_function(function: Any, what: str, may_be_async: bool = False) -> None:
    if not callable(function):
        raise TypeError(f"{what} takes a function or a class, not {function!r}.")
    if inspect.iscoroutinefunction(function) and not may_be_async:
        raise ValueError(
            f"{name_of(function)} is an `async def`, which {what} cannot call. Call it with "
            "asyncio.run() from a plain function."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValueError(
            f"{name_of(function)} yields, and {what} gives one result a call. Return a list."
        )


def _refuse_during_import(function: Any, name: str) -> None:
    """Each worker that got the function would import its module, and start the map again."""
    function = without_partials(function)
    module = sys.modules.get(str(getattr(function, "__module__", None)))
    if getattr(getattr(module, "__spec__", None), "_initializing", False):
        raise RuntimeError(
            f"A worker that imports {function.__module__} starts a map of its {name}() once more. "
            'Move that map into a function, or under `if __name__ == "__main__":`.'
        )


class Submitter:
    """Any thread may use it."""

    def __init__(
        self, engine: Engine, kind: MapKind, options: opts.Options, has_initializer: bool = False
    ) -> None:
        self.watch = Watch(engine, kind)
        self._engine, self._options, self._has_initializer = engine, options, has_initializer
        self._works: dict[tuple[str, Style], weakref.ref[Work]] = {}
        self._last: Work | None = None
        self._indexes = itertools.count()
        self.store: Store | None = None
        if "cache" in options and current.can_cache(engine):
            from tidegate.cache.results import Repeats
            from tidegate.cache.store import store_at

            self.store, self._repeats = store_at(options["cache"]), Repeats()

    def work(
        self,
        function: Any,
        style: Style,
        name: str | None = None,
        is_for_a_map: bool = True,
        tally: Tally | None = None,
    ) -> Work:
        """Pickle a function as it is now. If that is as last time, their calls share batches."""
        name = name or name_of(function)
        if not self._engine.is_driver and not current.is_inline():
            _refuse_during_import(function, name)
        last = self._works.get((name, style), type(None))()
        if Style.OWN_COPY in style and not is_stateless(function):
            last = None
        packer = self.packer(is_for_a_map)
        # The key comes first, as it imports the modules that the function does.
        caching = None if last else self._caching(function, name, is_for_a_map)
        shipped, caller = (
            packing.ship(packer, function, name, last.shipped if last else None),
            process.latest(),
        )
        is_same = last and shipped is last.shipped and caller is last.caller
        is_same = is_same and last and tally in (None, last.tally)
        if last and is_same and not (last.caching and shipped.has_shared_memory):
            return last
        if len(self._works) >= _MAX_WORKS:
            self._works.clear()
        caching = caching or self._caching(function, name, is_for_a_map)
        work = Work(name, shipped, style, caller, caching, tally or self.watch.tally(name))
        if style == 0 and caching is None and is_stateless(function):
            work.number = -1  # A worker that has it from an earlier map need not load it again.
        self._works[name, style] = weakref.ref(work)
        self._last = work if is_stateless(function) else self._last
        return work

    def _caching(self, function: Any, name: str, is_for_a_map: bool) -> Caching | None:
        if self.store is None:
            return None
        from tidegate.cache.keys import Keyer
        from tidegate.jobs.caching import Caching

        own_env = opts.task_spec(name, False, self._options)[0].needs.runtime_env
        keyer = Keyer(function, name, own_env, self._engine.context().runtime_env)
        return Caching(self.store, keyer, self._repeats, is_for_a_map)

    def packer(
        self, is_for_a_map: bool = True, special: Callable[[Any], Any] | None = None
    ) -> InputPacker:
        return InputPacker(self._engine, is_for_a_map, self._has_initializer, special)

    def item(self, work: Work, value: Any, packer: InputPacker) -> tuple[Call, bool]:
        """Return the call for one input, and whether it has its result already."""
        if work.caching is None:
            if type(value) in UNPACKED:  # What follows comes to the same, in two more calls.
                return Call(work, next(self._indexes), value, (), SMALL_INPUT_BYTES), False
            return self._packed(work, value, packer, None), False
        if Style.SEEDED in work.style:
            item = value._replace(item=self._value_of(value.item))
        else:
            item = self._value_of(value)
        key = work.caching.keyer.of_item(InAList(item) if work.lists else item)
        return self._looked_up(work, value, packer, key)

    def call(
        self, work: Work, args: Any, kwargs: dict[str, Any], packer: InputPacker
    ) -> tuple[Call, bool]:
        """Likewise for arguments, of which a reference arrives as its value."""
        sent = tuple(map(by_value, args)), {name: by_value(arg) for name, arg in kwargs.items()}
        if work.caching is None:
            return self._packed(work, sent, packer, None), False
        named = {name: self._value_of(arg) for name, arg in sent[1].items()}
        key = work.caching.keyer.of_call(tuple(map(self._value_of, sent[0])), named, True)
        return self._looked_up(work, sent, packer, key)

    def failed(self, work: Work, error: BaseException) -> Call:
        call = Call(work, next(self._indexes), ..., (), 0)
        call.error = error
        return call

    def _value_of(self, value: Any) -> Any:
        return self._engine.get([value.ref], None)[0] if type(value) is ValueOf else value

    def _looked_up(
        self, work: Work, value: Any, packer: InputPacker, key: Key
    ) -> tuple[Call, bool]:
        assert work.caching is not None
        found, ticket = work.caching.look_up(key, value)
        if not found.size_bytes:
            return self._packed(work, value, packer, ticket), False
        call = Call(work, next(self._indexes), ..., (), 0)
        call.result, call.result_bytes = found.value, found.size_bytes
        return call, True

    def _packed(self, work: Work, value: Any, packer: InputPacker, key: Ticket | None) -> Call:
        try:
            sent, refs, size_bytes = work.tally.timed("pickle_arguments_s", packer.pack_input)(
                value
            )
        except (RayError, MemoryError):
            raise
        except Exception as error:
            label, part = "input", value
            if Style.KEYWORDS in work.style:
                label, part = (
                    ("kwargs", value[1]) if _packs(packer, value[0]) else ("args", value[0])
                )
            what = f"the {label} of {work.name}()"
            raise value_error(what, label, part, error, packer.pack) from error
        call = Call(work, next(self._indexes), sent, refs, size_bytes)
        call.key = key
        return call


def _packs(packer: InputPacker, value: Any) -> bool:
    try:
        packer.pack(value)
    except Exception:
        return False
    return True


def by_value(value: Any) -> Any:
    return ValueOf(value) if isinstance(value, ObjectRef) else value
