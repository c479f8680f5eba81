"""In the caller: functions and inputs into what a batch carries, and its records into results.

Each input is pickled as it is given, so that later changes to it do not reach its call. A script's
classes and functions are pickled once, and results name those classes and do not bring copies.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from xxhash import xxh3_128

from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import RayError, RayTaskError
from tidegate.jobs import namespaces
from tidegate.jobs.messages import ERROR, UNPACKED, Shipment, ValueOf
from tidegate.serialization import attachments
from tidegate.serialization.attachments import Packed, Parcel
from tidegate.serialization.errors import unpack_error
from tidegate.serialization.unsendable import value_error

Refs = tuple[ObjectRef[Any], ...]

SMALL_INPUT_BYTES = 16
_SHORT_TEXT = 1000
_MAX_SHIPMENTS = 256

_numbers = itertools.count()
_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Shipped:
    """A shipment, and what must live for as long as calls use it."""

    def __init__(self, code: Any, shipment: Shipment, refs: Refs, classes: dict[str, type]) -> None:
        self.code, self.shipment, self.refs, self.classes = code, shipment, refs, classes

    def __reduce__(self) -> tuple[Any, ...]:
        return Shipment, tuple(self.shipment)


class _CodePacker(attachments.Packer):
    def __init__(self, engine: Engine, shares_globals: bool) -> None:
        super().__init__(engine.pickler)
        self._shares_globals = shares_globals
        self.classes: dict[str, type] = {}

    def attachment_for(self, obj: Any) -> Any:
        return obj if type(obj) is ValueOf else super().attachment_for(obj)

    def by_value(self, definition: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if type(definition) is FunctionType:
            return namespaces.with_shared_globals(reduced) if self._shares_globals else reduced
        name = f"{definition.__module__}:{definition.__qualname__}#{next(_numbers)}"
        name = _names.setdefault(definition, name)
        self.classes[name] = _classes[name] = definition
        return reduced


def ship(
    engine: Engine,
    code: Any,
    name: str,
    shares_globals: bool,
    like: Shipped | None = None,
    salt: bytes = b"",
) -> Shipped:
    """Return `like` itself if the code still pickles as it did for that."""
    packer = _CodePacker(engine, shares_globals)
    try:
        packed = packer.pack((code, packer.classes))  # The dict has filled by its turn.
    except (RayError, MemoryError):
        raise
    except Exception as error:
        raise value_error(name, name, code, error, packer.pack) from error
    digest = xxh3_128(salt)
    for part in [packed] if isinstance(packed, bytes) else [packed.data, *packed.buffers]:
        digest.update(part)
    for attached in () if isinstance(packed, bytes) else packed.attached:
        digest.update(_identity_of(attached).encode())
    if like is not None and like.shipment.id == digest.digest():
        return like
    sendable, refs, _ = _sendable(engine, packed)
    return Shipped(code, Shipment(digest.digest(), sendable), refs, packer.classes)


def _identity_of(attached: Any) -> str:
    """References, handles and their methods all show their ids."""
    return repr(attached.ref if type(attached) is ValueOf else attached)


def _sendable(engine: Engine, packed: Packed) -> tuple[Any, Refs, int]:
    """Put a large pickle in the store. Also return the references whose values it needs."""
    if isinstance(packed, bytes):
        return packed, (), len(packed)
    refs: list[ObjectRef[Any]] = []
    for attached in packed.attached:
        if type(attached) is ValueOf:
            refs.append(attached.ref)
        elif type(attached) is Shipped:
            refs += attached.refs
    size_bytes = packed.size_bytes
    if size_bytes < attachments.LARGE_BYTES:
        return packed, tuple(refs), size_bytes
    stored = engine.put(packed)
    return ValueOf(stored), (*refs, stored), size_bytes


class InputPacker(_CodePacker):
    """For the inputs of one map, during which the code that they bring stays as it was."""

    def __init__(
        self,
        engine: Engine,
        shares_globals: bool = False,
        special: Callable[[Any], Any] | None = None,
    ) -> None:
        """`special` may return what to attach in place of an object."""
        super().__init__(engine, shares_globals)
        self._engine, self._special = engine, special
        self._shipped: dict[int, Shipped] = {}
        self._salt = b"%d" % next(_numbers)

    def attachment_for(self, obj: Any) -> Any:
        if id(obj) in self._shipped:
            return self._shipped[id(obj)]
        if self._special is not None and (attachment := self._special(obj)) is not None:
            return attachment
        return super().attachment_for(obj)

    def by_value(self, definition: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if type(definition) is FunctionType and definition.__closure__:
            return super().by_value(definition, reduced)
        if len(self._shipped) >= _MAX_SHIPMENTS:
            self._shipped.clear()
        name, shares = definition.__qualname__, self._shares_globals
        self._shipped[id(definition)] = ship(
            self._engine, definition, name, shares, salt=self._salt
        )
        return None

    def pack_input(self, value: Any) -> tuple[Any, Refs, int]:
        """Return what a batch carries, the references whose values it needs, and its size."""
        kind = type(value)
        if kind in UNPACKED:
            return value, (), SMALL_INPUT_BYTES
        if kind is str and len(value) < _SHORT_TEXT:
            return value, (), SMALL_INPUT_BYTES + len(value)
        return _sendable(self._engine, self.pack(value))


def small_input(sent: Any) -> Any:
    """Return a copy of an input for a message about it, or `...` if that would take much."""
    if type(sent) is ValueOf:
        return ...
    if type(sent) not in (bytes, Parcel):
        return sent
    return attachments.unpack(sent, lambda each: each.code if type(each) is Shipped else each)


def load_result(packed: Packed) -> Any:
    return attachments.unpack(packed, _resolve)


def load_error(record: bytes) -> RayTaskError:
    return unpack_error(record[len(ERROR) :], lambda flat: load_result(attachments.unflatten(flat)))


def _resolve(attachment: Any) -> Any:
    return _classes[attachment] if type(attachment) is str else attachment


def with_lasting_names(packed: Packed) -> Packed:
    """Drop the numbers that tell this process's classes of one name apart."""
    if isinstance(packed, bytes):
        return packed
    names = [each and each.rpartition("#")[0] for each in packed.attached]
    return Parcel(packed.data, packed.buffers, names)
