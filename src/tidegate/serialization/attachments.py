"""Pickles of single values, with what must not be pickled attached beside them.

An attachment takes the place of one of pickle's out-of-band buffers, which `pickle.loads` hands
on whatever their type. So a parcel needs no special unpickler, and names none of our functions.
"""

from __future__ import annotations

import functools
import io
import operator
import pickle
import struct
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import msgspec

from tidegate._sizes import KIB
from tidegate.engine.refs import ActorReference, ObjectRef
from tidegate.serialization.ordinary import skipping_ordinary

LARGE_BYTES = 64 * KIB
ATOMS = frozenset({type(None), bool, int, float, str, bytes})

_NAMED = type, FunctionType
_HEADER = struct.Struct("<cI")
_decode_layout = msgspec.msgpack.Decoder(tuple[list[int], list[str | None]]).decode


class Parcel:
    __slots__ = ("attached", "buffers", "data")

    def __init__(self, data: Any, buffers: list[Any], attached: list[Any]) -> None:
        self.data = data
        self.buffers = buffers
        """The large ones. Until the parcel is sent, these are the value's own memory."""
        self.attached = attached
        """In the pickle's order. None stands for the next of `buffers`."""

    @property
    def size_bytes(self) -> int:
        return sum(memoryview(part).nbytes for part in (self.data, *self.buffers))

    @property
    def has_references(self) -> bool:
        return any(isinstance(each, ObjectRef | ActorReference) for each in self.attached)

    def __reduce__(self) -> tuple[Any, ...]:
        data = self.data if len(self.data) < LARGE_BYTES else pickle.PickleBuffer(self.data)
        return Parcel, (data, list(map(pickle.PickleBuffer, self.buffers)), self.attached)


Packed = bytes | Parcel
"""Bytes are a small pickle with nothing attached."""


def _bare(data: bytes) -> Packed:
    return data if len(data) < LARGE_BYTES else Parcel(data, [], [])


class Packer:
    """Attaches references, which the engine must see. A subclass may attach more."""

    goes_by_class = True
    """Whether `reduce` and `attachment_for` treat all ordinary objects of a class alike."""

    def __init__(self, pickler: type) -> None:
        self.pickler = _attaching(pickler, self.goes_by_class)
        self.by_name: dict[int, object] = {id(operator.getitem): operator.getitem}
        """Libraries' classes and functions that need nothing of ours. A frame has a dozen."""

    def pack(self, value: Any) -> Packed:
        if type(value) in ATOMS:
            return _bare(pickle.dumps(value, 5))
        file, collector = io.BytesIO(), _Collector(self)
        pickler = self.pickler(file, 5, collector.take)
        pickler.collector = collector
        pickler.dump(value)
        data = file.getvalue()
        if collector.attached or len(data) >= LARGE_BYTES:
            return Parcel(data, collector.buffers, collector.attached)
        return data

    def attachment_for(self, obj: Any) -> Any:
        """Return what to attach in place of `obj`, or None to have it pickled."""
        return obj if isinstance(obj, ObjectRef | ActorReference) else None

    def reduce(self, obj: Any) -> Any:
        """Return how to pickle `obj`, as a `reducer_override` does, or None for the usual way."""

    def is_fixed(self, definition: Any) -> bool:
        """After `pack`: say whether it would load as the same object if it were packed again."""
        return type(definition) is not FunctionType or id(definition) in self.by_name


class _Collector:
    def __init__(self, packer: Packer) -> None:
        self.packer = packer
        self.buffers: list[Any] = []
        self.attached: list[Any] = []
        self._next: Any = None

    def attach(self, attachment: Any) -> tuple[Any, ...]:
        self._next = attachment
        return operator.getitem, ((pickle.PickleBuffer(bytearray()),), 0)

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """Return whether the buffer is to be written into the pickle."""
        attachment, self._next = self._next, None
        if attachment is None:
            view = buffer.raw()
            if len(view) < LARGE_BYTES:
                return True
            self.buffers.append(view)
        self.attached.append(attachment)
        return False


@functools.cache
def _attaching(base: Any, goes_by_class: bool) -> Any:
    def reducer_override(pickler: Any, obj: Any) -> Any:
        collector, kind = pickler.collector, type(obj)
        packer = collector.packer
        if id(obj) in packer.by_name:
            return NotImplemented
        if (reduced := packer.reduce(obj)) is not None:
            return reduced
        if (attachment := packer.attachment_for(obj)) is not None:
            return collector.attach(attachment)
        if kind.__name__ == "ndarray" and kind.__module__ == "numpy" and not obj.flags.writeable:
            return obj.__reduce_ex__(4)  # Or its copy would be read-only too.
        reduced = base.reducer_override(pickler, obj)
        if reduced is NotImplemented and issubclass(kind, _NAMED):
            packer.by_name[id(obj)] = obj
        return reduced

    chosen = skipping_ordinary(reducer_override) if goes_by_class else reducer_override
    return type("AttachingPickler", (base,), {"reducer_override": chosen, "ordinary": frozenset()})


def size_of(packed: Packed) -> int:
    return len(packed) if isinstance(packed, bytes) else packed.size_bytes


def _writable(buffer: Any) -> Any:
    """One in the store is mapped, so that only the pages that are written to get copied."""
    view = memoryview(buffer)
    map_privately = getattr(view.obj, "map_privately", None)
    return bytearray(view) if map_privately is None else map_privately(view)


def unpack(packed: Packed, resolve: Callable[[Any], Any], in_place: bool = False) -> Any:
    """Load a value, with `resolve(attachment)` for each. It can be written to, and is a copy.

    With `in_place`, that is a mapping, which keeps the stored object.
    """
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    buffers = map(_writable if in_place else bytearray, packed.buffers)
    filled = [next(buffers) if each is None else resolve(each) for each in packed.attached]
    return pickle.loads(packed.data, buffers=filled)


def flatten(packed: Packed) -> Sequence[Any]:
    """Return pieces to write one after the other. Only text may be attached.

    The cache stores this form, so a change to it needs a new version of the cache's format.
    """
    if isinstance(packed, bytes):
        return (packed,)
    parts = [packed.data, *packed.buffers]
    layout = msgspec.msgpack.encode(([memoryview(part).nbytes for part in parts], packed.attached))
    return _HEADER.pack(b"P", len(layout)), layout, *parts


def unflatten(flat: bytes) -> Packed:
    if flat[:1] != b"P":
        return flat
    view, at = memoryview(flat), _HEADER.size + _HEADER.unpack_from(flat)[1]
    sizes, attached = _decode_layout(view[_HEADER.size : at])
    parts = [view[at : (at := at + size)] for size in sizes]
    return Parcel(parts[0], parts[1:], attached)


class NamingPacker(Packer):
    """Attaches the names of the classes that the reader has, so that it gets its own."""

    def __init__(self, pickler: type, names: dict[type, str]) -> None:
        super().__init__(pickler)
        self.names = names

    def attachment_for(self, obj: Any) -> Any:
        if issubclass(type(obj), type):
            return self.names.get(obj)
        return super().attachment_for(obj)
