"""Users' code and results, pickled by us so that a failure can name the part at fault."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from typing import Any

import ray.cloudpickle

from tidegate._version import __version__
from tidegate.engine.lazy_annotations import tolerating_annotations
from tidegate.engine.protocol import Code
from tidegate.engine.unsendable import value_error
from tidegate.on_ray.errors import carried

PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class CodePickler(ray.cloudpickle.Pickler):  # type: ignore[misc]
    reducer_override = tolerating_annotations(ray.cloudpickle.Pickler.reducer_override)


def _dump_code(target: Any) -> bytes:
    file = io.BytesIO()
    CodePickler(file).dump(target)
    return file.getvalue()


class Payload:
    """A function or class. It is loaded where it runs, and not wherever a handle goes."""

    def __init__(self, name: str, pickled: bytes, version: str) -> None:
        if version != __version__:
            raise ImportError(f"This node has tidegate {__version__}, and the driver {version}.")
        self.name, self.pickled = name, pickled

    @classmethod
    def of(cls, code: Code) -> Payload:
        try:
            return cls(code.name, _dump_code(code.target), __version__)
        except Exception as error:
            raise value_error(code.name, code.name, code.target, error, _dump_code) from error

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
        dumps = ray.cloudpickle.dumps
        try:
            data = dumps(self._value, protocol=5, buffer_callback=buffers.append)
        except Exception as error:
            what = f"the result of {self._name}()"
            failure = value_error(what, "result", self._value, error, dumps)
            raise carried(failure, self._name, False) from None
        return _load, (pickle.PickleBuffer(data), buffers)


def as_result(value: Any, name: str) -> Any:
    return value if type(value) in PLAIN else Result(value, name)


def _load(data: Any, buffers: list[Any]) -> Any:
    return pickle.loads(data, buffers=buffers)
