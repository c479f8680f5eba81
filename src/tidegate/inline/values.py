"""Copies of arguments, results and errors. Code, references and handles stay the same objects."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from tidegate.exceptions import RayTaskError
from tidegate.serialization import errors, pickler
from tidegate.serialization.unsendable import value_error

Failure = Callable[[], BaseException]
"""Makes an error anew for each reader."""


class Shared:
    """The base of the engine's own objects, which are never copied."""

    __slots__ = ()


class _Pickler(pickler.Pickler):
    shared: list[Any]

    def persistent_id(self, obj: Any) -> int | None:
        if not issubclass(type(obj), Shared | FunctionType | type | ModuleType):
            return None
        self.shared.append(obj)
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    shared: list[Any]

    def persistent_load(self, pid: int) -> Any:
        return self.shared[pid]


class Copy:
    """A value as it was. As from a store, its arrays come back read-only."""

    def __init__(self, value: Any) -> None:
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        dumper = _Pickler(file, 5, buffers.append)
        self._shared = dumper.shared = []
        dumper.dump(value)
        self._data, self._buffers = file.getvalue(), [bytes(each.raw()) for each in buffers]

    @classmethod
    def of(cls, value: Any, what: str, label: str) -> Copy:
        try:
            return cls(value)
        except MemoryError:
            raise
        except Exception as error:
            raise value_error(what, label, value, error, cls) from error

    def load(self) -> Any:
        loader = _Unpickler(io.BytesIO(self._data), buffers=self._buffers)
        loader.shared = self._shared
        return loader.load()


def failure_of(error: BaseException, name: str) -> Failure:
    """The error keeps its live frames, so that a post-mortem has the call's variables."""
    copies: list[Copy] = []

    def dumps(part: Any) -> bytes:
        copies.append(Copy(part))
        return b"%d" % (len(copies) - 1)

    packed, frames = errors.pack_error(error, name, dumps)[1], errors._users_frames(error)

    def make() -> RayTaskError:
        made = errors.unpack_error(packed, lambda index: copies[int(index)].load())
        vars(made)["_live_frames"] = frames
        return made

    return make
