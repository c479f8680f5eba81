"""Pickles of many small values in a row, each by itself, that share their classes and functions.

To name a class costs more than a small object of it does. So those that come up are put into the
pickler's memo, and each pickle begins by filling the reader's memo from its out-of-band buffers:
`pickle.loads(data, buffers=definitions)`. Definitions are only added, so a later list will do too.
"""

from __future__ import annotations

import functools
import io
import mmap
import os
import pickle
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

from tidegate._sizes import KIB
from tidegate.serialization import attachments
from tidegate.serialization.attachments import Packed, Packer
from tidegate.serialization.ordinary import skipping_ordinary

LABELLED = pickle.BINBYTES[0]
"""Starts a pickle that brings its definitions along, as bytes that pickle itself passes over."""
MAX_BYTES = 256 * KIB
"""Up to this, a few more copies of a value cost less than a trip through the store."""

_MAX_DEFINITIONS = 32
_MAX_DEFINITIONS_BYTES = 2 * KIB
"""Of all together, since each labelled pickle repeats them."""
_RESTS = 8
_TO_THE_MEMO = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP

Loads = Callable[[bytes], Any]


class Definitions:
    def __init__(self) -> None:
        self.id = os.urandom(8)
        self.objects: list[Any] = []
        self.packed: list[Packed] = []


class Series:
    """For one thread."""

    def __init__(
        self, packer: Packer, max_bytes: int = MAX_BYTES, is_labelled: bool = False
    ) -> None:
        """If `is_labelled`, its pickles are for a `LabelReader`, and only text may be attached."""
        self._packer, self._max_bytes, self._is_labelled = packer, max_bytes, is_labelled
        self.definitions = Definitions()
        self._met: dict[int, Any] = {}
        self._made: dict[int, Packed | None] = {}
        self._learned = -1
        """How many of those have been looked at. Nothing is set up for a series with no values."""
        self._start = 0
        self.rests = 0
        """So many values are not tried, since the one before them did not fit."""

    def _open(self) -> None:
        # A write past its end raises, which stops the pickling of a large value early.
        file = self._file = mmap.mmap(-1, self._max_bytes, mmap.MAP_PRIVATE)
        self._seek, self._tell = file.seek, file.tell
        pickler = _noting(self._packer.pickler)(file, 5)
        pickler.collector, pickler.met = _NoAttachments(self._packer), self._met
        self._pickler, self._dump = pickler, functools.partial(pickle.Pickler.dump, pickler)

    def dumps(self, value: Any) -> bytes | None:
        """Return None if it is large, needs an attachment or fails. The packer can say more."""
        if self.rests:
            self.rests -= 1
            return None
        if len(self._met) != self._learned:
            self._learn()
        try:
            self._seek(self._start)
            self._dump(value)
        except (TypeError, ValueError, RecursionError) as error:
            is_full = type(error) is ValueError or len(self._met) >= _MAX_DEFINITIONS
            self.rests = _RESTS * is_full
            return None
        except Exception:
            if self._tried(value) is None:
                return None
            raise  # It was not the value's, but a signal handler's.
        finally:
            self._pickler.memo = self._memo
        return self._file[: self._tell()]

    def _learn(self) -> None:
        if self._learned < 0:
            self._open()
        for key, each in list(self._met.items()):  # All this is safe to repeat after an interrupt.
            if key not in self._made:
                self._made[key] = self._packed(each)
        known = {key: made for key, made in self._made.items() if made is not None}
        objects = self.definitions.objects = [self._met[key] for key in known]
        packed = self.definitions.packed = list(known.values())
        seed = pickle.Pickler(io.BytesIO())
        seed.memo = {id(each): (at, each) for at, each in enumerate(objects)}
        head = _label(packed) if packed and self._is_labelled else b""
        head += _TO_THE_MEMO * len(objects)
        self._file[: len(head)] = head
        self._pickler.memo = self._memo = seed.memo  # It is copied in C, unlike a dict.
        self._start, self._learned = len(head), len(self._met)

    def _tried(self, value: Any) -> Packed | None:
        try:
            return self._packer.pack(value)
        except Exception:
            return None

    def _packed(self, definition: Any) -> Packed | None:
        if (packed := self._tried(definition)) is None:
            return None
        sizes = map(attachments.size_of, (*filter(None, self._made.values()), packed))
        is_short = sum(sizes) <= _MAX_DEFINITIONS_BYTES
        is_text = not self._is_labelled or isinstance(packed, bytes) or not packed.has_references
        return packed if is_short and is_text and self._packer.is_fixed(definition) else None


class _NoAttachments:
    def __init__(self, packer: Packer) -> None:
        self.packer = packer

    def attach(self, attachment: Any) -> NoReturn:
        raise TypeError


@functools.cache
def _noting(base: Any) -> Any:
    def reducer_override(pickler: Any, obj: Any) -> Any:
        if _is_definition(obj) and len(pickler.met) < _MAX_DEFINITIONS:
            pickler.met[id(obj)] = obj
        return base.reducer_override(pickler, obj)

    return type("SeriesPickler", (base,), {"reducer_override": skipping_ordinary(reducer_override)})


def _is_definition(obj: Any) -> bool:
    kind = type(obj)
    if kind is FunctionType:
        return "<" not in obj.__qualname__
    return (
        type(obj.__self__) is ModuleType if kind is BuiltinFunctionType else issubclass(kind, type)
    )


def _label(packed: list[Packed]) -> bytes:
    text = pickle.dumps([b"".join(attachments.flatten(each)) for each in packed])
    return pickle.BINBYTES + len(text).to_bytes(4, "little") + text + pickle.POP


def reader(packed: Sequence[Packed], load: Callable[[Packed], Any]) -> Loads:
    """Return what loads a series' pickles. A definition's error is raised by those that use it."""
    objects: list[Any] = []
    errors: dict[int, Exception] = {}
    for each in packed:
        try:
            objects.append(load(each))
        except Exception as error:
            errors[len(objects)] = error
            objects.append(None)
    loads = functools.partial(pickle.loads, buffers=objects) if objects else pickle.loads

    def load_with_care(data: bytes) -> Any:
        from pickletools import genops

        for operation, at, _ in genops(data):
            if operation.name == "BINGET" and at in errors:
                raise errors[at].with_traceback(None)
        return loads(data)

    return load_with_care if errors else loads


class LabelReader:
    """Loads labelled pickles. It keeps the last definitions, so make a new one now and then."""

    def __init__(self, load: Callable[[Packed], Any]) -> None:
        self._load, self._label = load, b"none"

    def loads(self, data: bytes) -> Any:
        if not data.startswith(self._label):
            label = data[: 5 + int.from_bytes(data[1:5], "little")]
            packed = list(map(attachments.unflatten, pickle.loads(label[5:])))
            self._loads, self._label = reader(packed, self._load), label
        return self._loads(data)
