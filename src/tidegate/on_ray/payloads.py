"""Users' code and results, pickled by us so that a failure can name the part at fault."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from typing import Any

import ray.cloudpickle

from tidegate._os import orphans
from tidegate._version import __version__
from tidegate.debugging import log_settings
from tidegate.engine import current
from tidegate.on_ray import flushing
from tidegate.on_ray.buffers import private_views
from tidegate.on_ray.errors import carried
from tidegate.serialization import by_value, script
from tidegate.serialization.lazy_annotations import tolerating_annotations
from tidegate.serialization.ordinary import skipping_ordinary
from tidegate.serialization.pickler import reduce_for_session
from tidegate.serialization.unsendable import value_error
from tidegate.usercode import arguments
from tidegate.usercode.calls import Call

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_FOR_RAY = PLAIN | {ray.ObjectRef, ray.ObjectRefGenerator}


# On import, since Ray loads a task's arguments before it runs any of our code.
by_value.hook_loading(ray.cloudpickle)
if ray._private.worker.global_worker.mode == ray.WORKER_MODE:
    script.stand_in()
    orphans.reap_from_now_on()
    flushing.enter_worker()

_default_reducer = tolerating_annotations(ray.cloudpickle.Pickler.reducer_override)


class CodePickler(ray.cloudpickle.Pickler):  # type: ignore[misc]
    ordinary = frozenset[type]()

    @skipping_ordinary
    def reducer_override(self, obj: Any) -> Any:
        return reduce_for_session(self, obj, _default_reducer)


class _ArgumentPickler(CodePickler):
    @skipping_ordinary
    def reducer_override(self, obj: Any) -> Any:
        return arguments.reduce(obj) or reduce_for_session(self, obj, _default_reducer)


def dumps(value: Any, buffer_callback: Any = None, make: type = CodePickler) -> bytes:
    file = io.BytesIO()
    make(file, 5, buffer_callback).dump(value)
    return file.getvalue()


class Payload:
    """A function or class. It is loaded where it runs, and not wherever a handle goes."""

    def __init__(self, name: str, pickled: bytes, version: str) -> None:
        if version != __version__:
            raise ImportError(f"This node has tidegate {__version__}, and the driver {version}.")
        self.name, self.pickled = name, pickled

    @classmethod
    def of(cls, name: str, call: Call) -> Payload:
        call.after_imports = log_settings.as_of_now()
        return cls(name, dumps(call), __version__)

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, (self.name, self.pickled, __version__)


class Result:
    """Pickles as its value. With several returns, Ray takes it apart like a tuple."""

    __slots__ = ("_name", "_value")

    def __init__(self, value: Any, name: str) -> None:
        self._value, self._name = value, name

    def __len__(self) -> int:
        return len(self._parts())

    def __iter__(self) -> Iterator[Any]:
        return (as_result(part, self._name) for part in self._parts())

    def _parts(self) -> list[Any]:
        self._value = list(self._value) if hasattr(self._value, "__iter__") else [self._value]
        return self._value  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        # This runs inside Ray's own pickling, so Ray still sees the references in the value.
        buffers: list[pickle.PickleBuffer] = []
        try:
            data = dumps(self._value, buffers.append)
        except Exception as error:
            what = f"the result of {self._name}()"
            failure = value_error(what, "result", self._value, error, dumps)
            raise carried(failure, self._name, False) from None
        return _reduced(data, buffers)


def as_result(value: Any, name: str) -> Any:
    return value if type(value) in PLAIN else Result(value, name)


class _Value:
    """Pickles as its value, by our pickler and not Ray's."""

    __slots__ = ("_make", "_value")

    def __init__(self, value: Any, make: type) -> None:
        self._value, self._make = value, make

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        data = dumps(self._value, buffers.append, self._make)
        return _reduced(data, buffers)


def as_value(value: Any) -> Any:
    """Return what to give Ray to `put`."""
    return value if type(value) in _FOR_RAY else _Value(value, CodePickler)


def as_argument(value: Any) -> Any:
    return value if type(value) in _FOR_RAY else _Value(value, _ArgumentPickler)


def _reduced(data: bytes, buffers: list[pickle.PickleBuffer]) -> tuple[Any, ...]:
    if current.profiler:
        current.profiler.note_pickled(len(data) + sum(len(each.raw()) for each in buffers))
    return _load, (pickle.PickleBuffer(data), buffers)


def _load(data: Any, buffers: list[Any]) -> Any:
    return pickle.loads(data, buffers=buffers and private_views(buffers))
