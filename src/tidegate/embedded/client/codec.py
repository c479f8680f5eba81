"""Values as bytes: a pickle, followed by the buffers that can be read in place.

A value with no such buffers is a bare pickle. Any other starts with a zero byte and a table of
lengths, and each part after that begins on a multiple of 64.
"""

from __future__ import annotations

import pickle
import struct
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from tidegate._os.mappings import Window, aligned_copy
from tidegate.embedded.client.refs import Ref, restore
from tidegate.embedded.client.tensors import reduce_storage
from tidegate.embedded.forking.libraries import Needs
from tidegate.embedded.wire import INLINE_BYTES
from tidegate.engine import current
from tidegate.serialization.ordinary import skipping_ordinary
from tidegate.serialization.pickler import Pickler, reduce_for_session
from tidegate.usercode import arguments, class_pickles

PLAIN = frozenset({type(None), bool, int, float})
NO_REFS: list[Ref] = []
_NAMED = frozenset({FunctionType, BuiltinFunctionType, type})

needs = Needs()
"""The libraries behind what has been pickled, which whoever loads it will import."""


class Parts:
    """A serialized value that has not been copied together: pieces by their offset."""

    __slots__ = ("pieces", "size_bytes")

    def __init__(self, pieces: list[tuple[int, Any]], size_bytes: int) -> None:
        self.pieces, self.size_bytes = pieces, size_bytes

    def join(self) -> bytes:
        joined, end = [], 0
        for offset, piece in self.pieces:
            joined += [bytes(offset - end), piece]
            end = offset + len(piece)
        return b"".join(joined)


class _Chunks(list[Any]):
    write = list.append  # Pickle hands large bytes to `write` as they are, which saves a copy.


class ValuePickler(Pickler):
    refs: list[Ref]
    ordinary, reuses_classes = frozenset[type](), True

    def _reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is Ref:
            self.refs.append(obj)
            return restore, (obj.table.cluster, obj.key, None, obj.known_task())
        if kind in _NAMED or isinstance(obj, type):
            if (name := getattr(obj, "__module__", None)) not in needs.seen:
                needs.note_module(name)
            is_class = self.reuses_classes and isinstance(obj, type)
            if is_class and (reduced := class_pickles.reduce(obj, _dump_class)):
                return reduced
        elif kind is ModuleType:
            needs.note_module(obj.__name__)
        elif kind is CodeType:
            needs.note_code(obj)
        elif kind.__module__ == "torch.storage":
            return reduce_storage(obj)
        return reduce_for_session(self, obj, Pickler.reducer_override)

    reducer_override = skipping_ordinary(_reduce)


class _ClassPickler(ValuePickler):
    inside: list[Any]
    reuses_classes = False

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is FunctionType or isinstance(obj, type):
            self.inside.append(obj)
        return self._reduce(obj)


def _dump_class(cls: type) -> tuple[bytes | None, list[Any]]:
    pickler = _ClassPickler(chunks := _Chunks(), 5)
    pickler.refs, pickler.inside = [], []
    pickler.dump(cls)
    return chunks[0] if len(chunks) == 1 and not pickler.refs else None, pickler.inside


class ArgumentPickler(ValuePickler):
    @skipping_ordinary
    def reducer_override(self, obj: Any) -> Any:
        reduced = None if type(obj) is Ref else arguments.reduce(obj)
        return reduced or self._reduce(obj)


def dump(value: Any, make: type[ValuePickler] = ValuePickler) -> tuple[bytes | Parts, list[Ref]]:
    """Return bytes if the value is small, and the references inside it."""
    kind = type(value)
    if kind in PLAIN or ((kind is str or kind is bytes) and len(value) < INLINE_BYTES // 4):
        return pickle.dumps(value, 5), NO_REFS
    chunks = _Chunks()
    buffers: list[pickle.PickleBuffer] = []
    pickler = make(chunks, 5, buffers.append)
    refs = pickler.refs = []
    pickler.dump(value)
    if current.profiler:
        sizes = (memoryview(part).nbytes for part in (*chunks, *buffers))
        current.profiler.note_pickled(sum(sizes))
    if not buffers and len(chunks) == 1 and len(chunks[0]) <= INLINE_BYTES:
        return chunks[0], refs
    parts = _lay_out(chunks, [buffer.raw() for buffer in buffers])
    return parts.join() if parts.size_bytes <= INLINE_BYTES else parts, refs


def dump_inline(value: Any) -> tuple[bytes, list[Ref]]:
    """Return a bare pickle, whatever its size, and the references inside it."""
    chunks = _Chunks()
    pickler = ValuePickler(chunks, 5)
    refs = pickler.refs = []
    pickler.dump(value)
    return b"".join(chunks), refs


def _lay_out(chunks: list[Any], buffers: list[memoryview]) -> Parts:
    lengths = [sum(map(len, chunks)), *map(len, buffers)]
    table = struct.pack(f"<xxxxI{len(lengths)}Q", len(lengths), *lengths)
    pieces, end = [(0, table)], len(table)
    for part in (chunks, *([buffer] for buffer in buffers)):
        end += -end % 64
        for piece in part:
            pieces.append((end, piece))
            end += len(piece)
    return Parts(pieces, end)


def load(data: bytes | memoryview) -> Any:
    if data[0]:
        return pickle.loads(data)
    view = memoryview(data)
    (count,) = struct.unpack_from("<I", view, 4)
    if count > 1:
        view = _protected(view)
    parts, end = [], 8 + 8 * count
    for length in struct.unpack_from(f"<{count}Q", view, 8):
        start = end + -end % 64
        end = start + length
        parts.append(view[start:end])
    return pickle.loads(parts[0], buffers=parts[1:])


def _protected(view: memoryview) -> memoryview:
    """What ignores the read-only flag, as PyTorch does, then cannot write to the object itself."""
    source = view.obj
    if type(source) is not Window or len(view) <= INLINE_BYTES:
        return aligned_copy(view).toreadonly()
    return source.for_reading(view).toreadonly()
