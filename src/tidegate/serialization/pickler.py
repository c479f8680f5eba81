"""cloudpickle with users' serializers. It stands apart so that `import tidegate` loads neither."""

from __future__ import annotations

import copyreg
import functools
import io
import marshal
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tidegate.serialization import notebook_source
from tidegate.usercode import by_value, captures, lazy_imports, reloads
from tidegate.usercode.lazy_annotations import tolerating_annotations
from tidegate.usercode.serializers import custom

_Reducer = Callable[[Any, Any], Any]
_Memoized = type(functools.cache(int))

_GENERATORS = {
    "Random": (("random", "_inst"), ("sympy.core.random", "rng"), ("faker.generator", "random")),
    "SystemRandom": (("secrets", "_sysrand"),),
    "RandomState": (("numpy.random.mtrand", "_rand"),),
    "Generator": (("torch", "default_generator"),),
}
"""By the name of their class, those behind libraries' plain functions, such as `random.randint`."""

by_value.hook_loading(cloudpickle)
_default_reducer = tolerating_annotations(cloudpickle.Pickler.reducer_override)
if lazy_imports.LazyImport is not None:
    copyreg.pickle(lazy_imports.LazyImport, lazy_imports.reduce)
if sys.version_info >= (3, 14):  # Its `__new__` now needs arguments, which pickle does not give.
    copyreg.pickle(functools.partialmethod, lambda it: (object.__new__, (type(it),), vars(it)))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For what may be kept, and read in another session."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CodeType:  # cloudpickle drops the file name, and so the lines of tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        if kind in custom:
            take_apart, make_again = custom[kind]
            return make_again, (take_apart(obj),)
        return _default_reducer(self, obj)


def reduce_for_session(pickler: Any, obj: Any, default: _Reducer) -> Any:
    """An engine's `reducer_override`: `default`, and what has workers act as the driver would."""
    kind = type(obj)
    if kind is FunctionType or issubclass(kind, type):
        reduced = default(pickler, obj)
        if reduced is NotImplemented:
            return _by_name(obj) if reloads.latest() else reduced
        return _by_value(obj, reduced) if len(reduced) == 6 else reduced
    if kind is ModuleType:
        if reloads.latest() and reloads.may_have_changed(obj.__name__):
            make, args = pickler.dispatch_table[kind](obj)
            return reloads.after, (reloads.sent, make, *args)
    elif kind is BuiltinFunctionType:
        if reloads.latest() and type(obj.__self__) is ModuleType:
            return _by_name(obj)
    elif kind is CodeType:
        return notebook_source.reduce_with_source(obj) or default(pickler, obj)
    elif kind is _Memoized:
        return _memoized(obj)
    elif kind.__name__ in _GENERATORS:
        for module, name in _GENERATORS[kind.__name__]:
            if getattr(sys.modules.get(module), name, None) is obj:  # A copy would repeat itself.
                return reloads.look_up, (module, name)
    return default(pickler, obj)


def _by_name(obj: Any) -> Any:
    if not reloads.may_have_changed(obj.__module__):
        return NotImplemented
    return reloads.after, (reloads.sent, reloads.look_up, obj.__module__, obj.__qualname__)


def _by_value(obj: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    make, args, state, *rest = reduced
    if (sent := captures.being_sent.get()) is not None and not by_value.was_loaded(obj):
        sent.append(obj)
    if type(obj) is not FunctionType:
        state = by_value.labelled(obj, state)
    elif reloads.latest():  # It may import as it runs.
        make = functools.partial(reloads.after, reloads.sent, make)
    return make, args, state, *rest


def _memoized(obj: Any) -> Any:
    """`lru_cache` pickles by name, and a worker cannot import a script's names."""
    if obj.__module__ != "__main__" and "<locals>" not in obj.__qualname__:
        return _by_name(obj) if reloads.latest() else NotImplemented
    return by_value.memoize, (obj.__wrapped__, obj.cache_parameters())


def dumps(value: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
    """Pickle as the engines do, apart from how they keep track of references."""
    file = io.BytesIO()
    Pickler(file, protocol, buffer_callback).dump(value)
    return file.getvalue()
