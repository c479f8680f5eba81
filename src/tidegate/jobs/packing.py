"""In the caller: functions and inputs into what a batch carries, and its records into results.

Each input is pickled as it is given, so that later changes to it do not reach its call. The user's
classes and functions are sent once a batch, and results name those classes and do not bring copies.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128

from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import RayError, RayTaskError
from tidegate.jobs.messages import (
    ERROR,
    SHORT_TEXT,
    UNPACKED,
    Shipment,
    ValueOf,
    WithState,
    is_stateless,
)
from tidegate.serialization import attachments, by_value
from tidegate.serialization.attachments import Packed, Parcel
from tidegate.serialization.errors import unpack_error
from tidegate.serialization.series import Definitions
from tidegate.serialization.unsendable import value_error
from tidegate.usercode import arguments
from tidegate.usercode.sending import Followed

Refs = tuple[ObjectRef[Any], ...]

SMALL_INPUT_BYTES = 16
_MAX_BROUGHT = 256


class Shipped:
    """A shipment, and what must live for as long as calls use it."""

    def __init__(
        self, shipment: Shipment, refs: Refs, packer: InputPacker, state_id: bytes | None
    ) -> None:
        self.shipment, self.refs, self._packer, self.state_id = shipment, refs, packer, state_id
        self.has_shared_memory = packer.has_shared_memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Shipment, tuple(self.shipment)


class _Brought:
    """A function, class or other callable, with the state that it had."""

    def __init__(self, followed: Followed, must_look: bool, is_renewed: bool = False) -> None:
        self.sent, self._is_renewed = followed.for_each_call(must_look), is_renewed
        self.root, self._classes = followed.root, followed.classes

    def __reduce__(self) -> tuple[Any, ...]:
        return WithState, (self.sent, self._is_renewed)


class _Held:
    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def ship(packer: InputPacker, function: Any, name: str, like: Shipped | None = None) -> Shipped:
    """Return `like` itself if the function still pickles as it did for that."""
    try:
        state_id = packer.state_id_of(function)
        if like is not None and state_id is not None and like.state_id == state_id:
            return like
        packed = packer.pack(packer.as_work(function, name))
    except (RayError, MemoryError):
        raise
    except Exception as error:
        if type(error) is TypeError and str(error).startswith("Could not serialize"):
            raise
        raise value_error(name, name, function, error, packer.pack) from error
    digest = xxh3_128()
    for part in [packed] if isinstance(packed, bytes) else [packed.data, *packed.buffers]:
        digest.update(part)
    for attached in () if isinstance(packed, bytes) else packed.attached:
        digest.update(_identity_of(attached))
    if like is not None and like.shipment.id == digest.digest():
        return like
    sendable, refs, _ = _sendable(packer.engine, packed)
    return Shipped(Shipment(digest.digest(), sendable), refs, packer, state_id)


def _identity_of(attached: Any) -> bytes:
    """References, handles and their methods all show their ids."""
    if type(attached) is _Brought:
        return attached.sent.id
    return repr(attached.ref if type(attached) is ValueOf else attached).encode()


def _sendable(engine: Engine, packed: Packed) -> tuple[Any, Refs, int]:
    """Put a large pickle in the store. Also return the references whose values it needs."""
    if isinstance(packed, bytes):
        return packed, (), len(packed)
    refs = [each.ref for each in packed.attached if type(each) is ValueOf]
    size_bytes = packed.size_bytes
    if size_bytes < attachments.LARGE_BYTES:
        return packed, tuple(refs), size_bytes
    stored = engine.put(packed)
    held = [each for each in packed.attached if type(each) in (_Held, _Brought)]
    return ValueOf(stored, held), (*refs, stored), size_bytes


class InputPacker(attachments.Packer):
    """For one call, or for the inputs of one map, during which their code stays as it was."""

    def __init__(
        self,
        engine: Engine,
        is_for_a_map: bool,
        has_initializer: bool = False,
        special: Callable[[Any], Any] | None = None,
    ) -> None:
        """`special` may return what to attach in place of an object."""
        super().__init__(engine.pickler)
        self.engine, self._special = engine, special
        self._is_for_a_map, self._has_initializer = is_for_a_map, has_initializer
        self._brought: dict[Followed, _Brought] = {}
        self._followed: dict[int, Followed] = {}
        self.has_shared_memory, self._is_inline = False, engine.name == "inline"

    def as_work(self, function: Any, name: str) -> Any:
        """What a map's function holds is the state of all its calls, as a global is."""
        if not self._is_for_a_map or self._is_inline or is_stateless(function):
            return function
        followed = Followed(self.engine, function, name, self._has_initializer)
        self.has_shared_memory |= followed.has_shared_memory
        return self._brought.setdefault(followed, _Brought(followed, False, is_renewed=True))

    def state_id_of(self, function: Any) -> bytes | None:
        """For a top-level function of the user's, whose pickle has nothing but its state."""
        if self._is_inline or arguments.is_made_in_a_call(function) or not is_stateless(function):
            return None
        return self._bring(function).sent.id if arguments.is_users_code(function) else None

    def reduce(self, obj: Any) -> Any:
        return None if self._is_inline else arguments.reduce(obj, self._bring, _Held)

    def _bring(self, definition: Any) -> _Brought:
        key = id(definition.__code__ if arguments.is_made_in_a_call(definition) else definition)
        if key not in self._followed:
            if len(self._followed) >= _MAX_BROUGHT:
                self._followed.clear()
            followed = arguments.followed(self.engine, definition, self._has_initializer)
            self._brought[followed] = _Brought(followed, must_look=self._is_for_a_map)
            self._followed[key] = followed
            self.has_shared_memory |= followed.has_shared_memory
            if self._is_for_a_map:
                arguments.let_go_if_large(followed)
        return self._brought[self._followed[key]]

    def attachment_for(self, obj: Any) -> Any:
        if type(obj) in (ValueOf, _Brought, _Held) or (
            self._is_inline and arguments.is_users_code(obj)
        ):
            return obj
        if self._special is not None and (attachment := self._special(obj)) is not None:
            return attachment
        return super().attachment_for(obj)

    def is_fixed(self, definition: Any) -> bool:
        is_brought = arguments.is_users_code(definition) and self._is_for_a_map
        return is_brought or super().is_fixed(definition)

    def pack_input(self, value: Any) -> tuple[Any, Refs, int]:
        """Return what a batch carries, the references whose values it needs, and its size."""
        kind = type(value)
        if kind in UNPACKED:
            return value, (), SMALL_INPUT_BYTES
        if kind is str and len(value) < SHORT_TEXT:
            return value, (), SMALL_INPUT_BYTES + len(value)
        return _sendable(self.engine, self.pack(value))


def small_input(sent: Any, definitions: Definitions) -> Any:
    """Return a copy of an input for a message about it, or `...` if that would take much."""
    if type(sent) is ValueOf:
        return ...
    if type(sent) is not Parcel:
        return pickle.loads(sent, buffers=definitions.objects) if type(sent) is bytes else sent
    return attachments.unpack(sent, lambda each: each.root if type(each) is _Brought else each)


def load_result(packed: Packed) -> Any:
    return attachments.unpack(packed, _resolve)


def load_error(record: bytes) -> RayTaskError:
    return unpack_error(record[len(ERROR) :], lambda flat: load_result(attachments.unflatten(flat)))


def _resolve(attachment: Any) -> Any:
    if type(attachment) is not str:
        return attachment
    assert current.engine is not None
    found = by_value.Tracker.behind(current.engine.pickler).find(attachment.rpartition("#")[2])
    if found is None:
        raise KeyError(attachment)
    return found


def with_lasting_names(packed: Packed) -> Packed:
    """Drop the tokens that tell this process's classes of one name apart."""
    if isinstance(packed, bytes):
        return packed
    names = [each and each.rpartition("#")[0] for each in packed.attached]
    return Parcel(packed.data, packed.buffers, names)
