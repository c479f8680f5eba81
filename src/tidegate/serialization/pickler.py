"""cloudpickle with users' serializers. It stands apart so that `import tidegate` loads neither."""

from __future__ import annotations

import copyreg
import functools
import io
import marshal
import sys
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tidegate.serialization import by_value, lazy_imports, modules, notebook_source
from tidegate.serialization.lazy_annotations import tolerating_annotations
from tidegate.serialization.serializers import custom

_Reducer = Callable[[Any, Any], Any]
Memoized: Any = type(functools.cache(int))

stored_classes: weakref.WeakSet[type] = weakref.WeakSet()
"""The user's classes that have left this process. Any reference may lead to an object of one."""

GENERATORS = {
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
            return _by_name(obj)
        if kind is FunctionType:
            return reduce_wrapper(obj) or reduced
        if len(reduced) != 6:
            return reduced
        stored_classes.add(obj)
        return *reduced[:2], by_value.labelled(obj, reduced[2]), *reduced[3:]
    if kind is ModuleType:
        address = modules.address_of(obj.__name__)
        if address is not None and sys.modules[address[0]] is obj and not is_by_value(address[0]):
            return modules.find, address
    elif kind is BuiltinFunctionType:
        if type(obj.__self__) is ModuleType:
            return _by_name(obj)
    elif kind is CodeType:
        return notebook_source.reduce_with_source(obj) or default(pickler, obj)
    elif kind is Memoized:
        # `lru_cache` pickles by name, and a worker cannot import a script's names.
        is_named = obj.__module__ != "__main__" and "<locals>" not in obj.__qualname__
        return _by_name(obj) if is_named else reduce_wrapper(obj)
    elif kind is functools.cached_property:  # Before Python 3.12 it has a lock.
        return kind, (obj.func,), {"attrname": obj.attrname}
    elif (home := home_of_generator(obj)) is not None:  # A copy would repeat itself.
        return modules.look_up, (home[0], None, home[1])
    return default(pickler, obj)


def home_of_generator(obj: Any) -> tuple[str, str] | None:
    """Return the module and the name of a generator that is a library's own."""
    for module, name in GENERATORS.get(type(obj).__name__, ()):
        if getattr(sys.modules.get(module), name, None) is obj:
            return module, name
    return None


def is_by_value(module: str) -> bool:
    """Say whether a module's code is sent whole, since workers cannot import it."""
    packages = cloudpickle.list_registry_pickle_by_value()
    return module.endswith("_main__") or any(f"{module}.".startswith(f"{p}.") for p in packages)


def is_dispatcher(function: FunctionType) -> bool:
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def reduce_wrapper(obj: Any) -> Any:
    """Make anew what `lru_cache` or `singledispatch` has made. Return None for anything else."""
    if type(obj) is Memoized:
        return by_value.memoize, (obj.__wrapped__, obj.cache_parameters())
    return (by_value.dispatch_on, (dict(obj.registry),)) if is_dispatcher(obj) else None


def _by_name(obj: Any) -> Any:
    address = modules.address_of(obj.__module__)
    if address is None:
        return NotImplemented
    if isinstance(obj, type):
        stored_classes.add(obj)
        return _class_named, (*address, obj.__qualname__)
    return modules.look_up, (*address, obj.__qualname__)


def _class_named(name: str, file: str | None, qualified_name: str) -> type:
    return by_value.announced(modules.look_up(name, file, qualified_name))


def dumps(value: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
    """Pickle as the engines do, apart from how they keep track of references."""
    file = io.BytesIO()
    Pickler(file, protocol, buffer_callback).dump(value)
    return file.getvalue()
