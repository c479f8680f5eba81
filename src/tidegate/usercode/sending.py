"""Pickles the places that some code reaches, and does so again when one of them changes."""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
import typing
import weakref
from types import CellType, FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from tidegate import _libraries
from tidegate._locks import RLock
from tidegate._sizes import KIB
from tidegate.engine.protocol import Engine
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import RayError
from tidegate.serialization import attachments, by_value, modules, pickler
from tidegate.serialization.attachments import Packed, Parcel
from tidegate.serialization.unsendable import value_error
from tidegate.usercode import (
    applying,
    bytecode,
    definitions,
    functions,
    inheritance,
    opaque,
    places,
    shared_memory,
)
from tidegate.usercode import states as st
from tidegate.usercode.content import ATOMS
from tidegate.usercode.definitions import ABSENT, can_be_imported, is_users_module
from tidegate.usercode.functions import Loads
from tidegate.usercode.looks import Snapshot
from tidegate.usercode.places import BASES, NAMES, ROOT, SHAPE, SUBCLASSES, Place, Places, Space
from tidegate.usercode.readings import name_of_type
from tidegate.usercode.unavailable import Unavailable, reason_for

_MAX_INLINE_GROUP_BYTES = 256 * KIB
_MAX_INLINE_STATE_BYTES = 32 * KIB
_PICKLED_IN_C = ATOMS | {tuple, list, dict, set, frozenset, bytearray}
"""A pickler does not ask how to write these."""
_BASICS = "__name__", "__package__", "__file__", "__doc__"

_script_token = os.urandom(4).hex()
_pickles: weakref.WeakValueDictionary[object, _Pickle] = weakref.WeakValueDictionary()
"""So that what has not changed is not pickled, or stored, again."""


class Followed:
    """Keeps the state of one function, class or other callable up to date."""

    def __init__(self, engine: Engine, root: Any, name: str, is_lenient: bool = False) -> None:
        """If `is_lenient`, what cannot be sent fails only where it is used. A worker may have its
        own, from an initializer."""
        self.engine, self.root, self.name, self._is_lenient = engine, root, name, is_lenient
        self._lock = RLock()
        self.snapshot: Snapshot
        self._take(None)
        self._is_new = True

    def _take(self, earlier: Snapshot | None) -> None:
        found = Places(earlier.large_readings() if earlier else None)
        found.add_root(self.root)
        self._parcel = _Parcel(self.engine, found, self.name, self._is_lenient)
        self.classes, self.packages = found.classes, found.packages
        self.has_shared_memory = any(each.shared for _, each, _ in found.readings.values())
        self._stored: st.Sent | None = None
        self.sent, self.snapshot = self._parcel.sent, Snapshot(found, self.name, earlier)

    def renewed(self) -> st.Sent:
        """Return the state as of the last `snapshot.has_changed()`."""
        if self.snapshot.is_stale:
            with self._lock:
                if self.snapshot.is_stale:
                    self._take(self.snapshot)
        return self.sent

    def for_each_call(self, must_look: bool = False) -> st.Sent:
        """Return the state as of now, in a form that is small."""
        if not self._is_new:
            self.snapshot.has_changed(must_look)
        self._is_new = False
        sent = self.renewed()
        if attachments.size_of(sent.packed) <= _MAX_INLINE_STATE_BYTES:  # type: ignore[arg-type]
            return sent
        if self._stored is None or self._stored.id != sent.id:
            self._stored = st.Sent(sent.id, self.engine.put(sent.packed))
        return self._stored


class _Pickle:
    def __init__(self, values: Any, met: list[Any], held: list[Any]) -> None:
        self.values, self.met, self._held = values, met, held


class _Parcel:
    """Makes a `State` of the places that a walk has found."""

    def __init__(self, engine: Engine, found: Places, name: str, is_lenient: bool) -> None:
        self._engine, self._found, self._name, self._is_lenient = engine, found, name, is_lenient
        self._tracker = by_value.Tracker.behind(engine.pickler)
        self._kept: list[_Pickle] = []
        self._met: list[Any] = []
        self._root_address = ""
        self.made_together: dict[tuple[int, str], list[frozenset[str]]] = {}
        known: set[int] = set()
        state = self._state()
        # Pickle can come upon code that the walk has no cause to see, as in an annotation.
        while strays := [each for each in self._met if self._is_stray(each, known)]:
            for each in strays:
                found.add_stray(each)
            state = self._state()
        versions = [(*item[:3], type(g.values) is str) for g in state.groups for item in g.items]
        an_id = xxh3_128_digest(repr((versions, state.libraries)).encode(errors="replace"))
        self.sent = st.Sent(an_id, _copied(attachments.Packer(engine.pickler).pack(state)))
        del self._found, self._places, self._tops, self._met, self._versions  # They hold values.

    def _is_stray(self, definition: Any, known: set[int]) -> bool:
        is_new = id(definition) not in known
        known.add(id(definition))
        token = definition if type(definition) is FunctionType else id(definition)
        return is_new and token not in self._found.leads_to

    def _state(self) -> st.State:
        self._places = list(self._found.places.values())
        self._tops = {
            id(place.value): place
            for place in reversed(self._places)
            if place.space.is_imported and _has_identity(place)
        }
        """What the worker's import makes is referred to, and not copied, so that it stays one."""
        self._spaces: dict[str, Any] = {}
        self._versions: dict[Place, bytes] = {}
        self._root_address = st.CALL + self._version(self._found.places[ROOT]).hex()
        self._spaces[self._root_address] = None
        groups = [self._group(members, at) for at, members in enumerate(self._grouped())]
        memos = [
            (self.address(place.space), place.name, self._digest_of_reach(token))
            for token, place in self._found.places.items()
            if place.found("memoized")
        ]
        libraries = self._pack(self._submodules())[0]
        return st.State(
            self._tracker.name, self._spaces, groups, self._root_address, libraries, memos
        )

    def _submodules(self) -> list[ModuleType]:
        found: list[ModuleType] = []
        for function in self._found.functions:
            code, namespace = function.__code__, function.__globals__
            if definitions.is_users_namespace(namespace):
                read = (namespace.get(path[0]) for path in sorted(bytecode.uses_of(code).reads))
                found += functions.submodules(code, read)
        return found

    def _digest_of_reach(self, token: object) -> bytes:
        tokens, found = [token], self._found
        seen = {token}
        for each in tokens:  # The list grows as we walk it.
            tokens += found.leads_to.get(each, set()) - seen
            seen.update(found.leads_to.get(each, ()))
        versions = (self._version(found.places[each]) for each in seen if each in found.places)
        return xxh3_128_digest(b"".join(sorted(versions)))

    # Addresses

    def address(self, space: Space) -> str:
        owner = space.owner
        if owner is None:
            return self._root_address
        if not isinstance(owner, type):
            name, namespace = definitions.name_of(owner), _libraries.attributes_of(owner)
            if space.is_imported:
                address = st.MODULE + name
            elif id(namespace) in definitions.stand_ins:
                address = definitions.stand_ins[id(namespace)][1]
            else:
                number = id(namespace) if type(owner) is definitions.Script else ""
                address = f"{st.STAND_IN}{_script_token}{number}:{name}"
            if address not in self._spaces:
                basics = {key: namespace[key] for key in _BASICS if type(namespace.get(key)) is str}
                self._spaces[address] = basics
                if space.is_imported:  # So that the engine hears which libraries it imports.
                    attachments.Packer(self._engine.pickler).pack(owner)
            return address
        if definitions.is_importable(owner):
            module = self.address(self._found.space_of(sys.modules[owner.__module__]))
            address = f"{st.NAMED_CLASS}{owner.__module__}:{owner.__qualname__}"
            self._spaces[address] = module, owner.__qualname__
            return address
        address = st.MADE_CLASS + self._tracker.token_of(owner)
        if address not in self._spaces:
            self._spaces[address] = None
            make, args, _ = self._tracker.take_apart(owner)
            self._spaces[address] = self._pack((make, args, owner.__qualname__))[0]
        return address

    def address_of(self, owner: Any) -> str:
        return self.address(self._found.space_of(owner))

    def reference_to(self, value: Any) -> tuple[Any, ...] | None:
        if (top := self._tops.get(id(value))) is None:
            return None
        return applying.value_at, (self.address(top.space), top.name)

    # Groups

    def _is_referred_to(self, place: Place, part: int) -> bool:
        top = self._tops.get(part)
        if top is None or top is place:
            return False
        if type(top.value) is FunctionType and places.home_of(top.value) is not None:
            return not Places.belongs_to(top.value, place)
        is_seen_by_pickler = top.value is place.value or type(top.value) not in _PICKLED_IN_C
        return is_seen_by_pickler and not place.space.is_imported

    def _referred_to(self, place: Place, parts: set[int]) -> set[int]:
        return {part for part in parts & self._tops.keys() if self._is_referred_to(place, part)}

    def _parts(self, place: Place) -> set[int]:
        if place.name in (SHAPE, BASES) or self._is_referred_to(place, id(place.value)):
            return set()
        made = (id(each) for each in place.found("definitions") if type(each) is FunctionType)
        parts = {*place.found("parts"), *made, *place.cells}
        parts -= self._referred_to(place, parts)
        return parts

    def _made_together(self) -> dict[tuple[int, str], list[frozenset[str]]]:
        """For each global that is made on first use along with what cannot be sent: all those."""
        together: dict[tuple[int, str], list[frozenset[str]]] = {}
        holding = {(id(p.space.owner), p.name) for p in self._places if p.found("opaque")}
        for function in self._found.functions if holding else ():
            uses = bytecode.uses_of(function.__code__)
            module = definitions.module_with(function.__globals__)
            keys = [(id(module), name) for name in uses.writes if name in function.__globals__]
            if uses.writes & uses.made_on_first_use and not holding.isdisjoint(keys):
                for key in keys:
                    together.setdefault(key, []).append(uses.writes)
        return together

    def _grouped(self) -> list[list[Place]]:
        groups = {place: [place] for place in self._places}
        holders: dict[int, Place] = {}
        self.made_together = together = self._made_together()
        for place in self._places:
            parts = self._parts(place)
            parts.update(map(id, together.get((id(place.space.owner), place.name), ())))
            for holder in dict.fromkeys(map(holders.__getitem__, holders.keys() & parts)):
                one, other = groups[holder], groups[place]
                if one is not other:
                    one += other
                    groups.update(dict.fromkeys(other, one))
            holders.update(dict.fromkeys(parts, place))
        return list({id(group): group for group in groups.values()}.values())

    def _version(self, place: Place) -> bytes:
        """Beyond its content, which script and which of its classes a value is of."""
        if place not in self._versions:
            self._versions[place] = place.digest
            salt: list[Any] = [id(each) for each in place.found("opaque")]
            for each in place.found("definitions"):
                owner = each
                if type(each) is FunctionType:
                    owner = definitions.module_with(each.__globals__)
                if isinstance(owner, type) or is_users_module(owner):
                    salt.append(self.address_of(owner))
            parts = {id(place.value), *place.found("parts"), *map(id, place.found("definitions"))}
            salt += (self._version(self._tops[part]) for part in self._referred_to(place, parts))
            text = repr(sorted(map(repr, salt))).encode(errors="replace")
            self._versions[place] = xxh3_128_digest(place.digest + text) if salt else place.digest
        return self._versions[place]

    def _group(self, members: list[Place], at: int) -> st.Group:
        items = [
            st.Item(
                self.address(place.space),
                place.name,
                self._version(place),
                place.digest if place.space.is_imported and place.name != SUBCLASSES else None,
                tuple(map(self._tracker.token_of, place.made_classes)),
                place.can_change,
            )
            for place in members
        ]
        has_instances = any(each.has_instances for place in members for each in place.readings)
        rank = len(self._places) - at if has_instances else 0
        if members[0].value is ABSENT:
            return st.Group(items, None, rank)
        if (
            len(members) == 1
            and type(members[0].value) in ATOMS
            and members[0].readings[0].work < 10
        ):
            return st.Group(items, pickle.dumps(([members[0].value], []), 5), rank)
        key = self._engine, self._is_lenient, *(item[:3] for item in items)
        made = _pickles.get(key)
        if made is None or isinstance(made.values, bytes):  # It is cheap, and finds its spaces.
            made = _pickles[key] = self._pickled(members)
        else:
            for each in made.met:
                self._note(each)
        self._kept.append(made)
        is_large = isinstance(made.values, ObjectRef) and len(members) == 1
        original = inheritance.original_of(members[0]) if is_large else None
        return st.Group(items, made.values, rank, original)

    def _note(self, definition: Any) -> None:
        self._met.append(definition)
        owner = definition
        if type(definition) is FunctionType:
            owner = definitions.module_with(definition.__globals__)
        if isinstance(owner, type) or is_users_module(owner):
            self.address_of(owner)

    def _pickled(self, members: list[Place]) -> _Pickle:
        values = [self._value_of(place) for place in members]
        streams = [each for place in members for each in place.found("generators")]
        try:
            packed, packer = self._pack((values, streams), members)
        except (RayError, MemoryError):
            raise
        except Exception as error:
            return _Pickle(self._failure(members, error), [], [])
        if attachments.size_of(packed) > _MAX_INLINE_GROUP_BYTES:
            return _Pickle(self._engine.put(packed), packer.met, packer.held)
        return _Pickle(_copied(packed), packer.met, packer.held)

    def _value_of(self, place: Place) -> Any:
        cls = place.space.owner
        if place.name == SHAPE and not definitions.is_importable(cls):
            named = places.names_in(cls)
            rest = self._tracker.take_apart(cls)[2]
            own = {name: vars(member) for name, member in getattr(cls, "_member_map_", {}).items()}
            return {name: value for name, value in rest.items() if name not in named}, own
        if place.name in (SHAPE, BASES):
            return None
        if place.value is sys.argv:
            return Loads(modules.look_up, "sys", None, "argv")
        if self._is_referred_to(place, id(place.value)):
            make, args = self.reference_to(place.value) or ()
            return Loads(make, *args)
        return place.value

    def _pack(self, value: Any, members: list[Place] | None = None) -> tuple[Packed, _Packer]:
        packer = _Packer(self, self._engine, members or [])
        packed = packer.pack(value)
        self._met += packer.met
        return packed, packer

    def _failure(self, members: list[Place], error: Exception) -> str:
        """Raise, unless a worker may have its own, or the call may never use it."""

        def dumps(value: Any) -> object:
            return _Packer(self, self._engine, members).pack(value)

        def fails(place: Place) -> bool:
            try:
                dumps(self._value_of(place))
            except Exception:
                return True
            return False

        place = next(filter(fails, members), members[0])
        label = " -> ".join(filter(None, (self._name, place.space.label(place.name))))
        failure = value_error(self._name, label, place.value, error, dumps)
        may_do_without = self._is_lenient or all(
            p.space.is_imported or p.is_optional for p in members
        )
        if not may_do_without or any(each.name == ROOT for each in members):
            raise failure from error
        return str(failure)


class _Packer(attachments.Packer):
    goes_by_class = False

    def __init__(self, parcel: _Parcel, engine: Engine, members: list[Place]) -> None:
        super().__init__(engine.pickler)
        self._parcel, self._members = parcel, members
        self.met: list[Any] = []
        self.held: list[Any] = []
        self._opaque = {
            id(each): (place, at)
            for place in members
            if place.space.is_imported
            for at, each in enumerate(place.found("opaque"))
        }
        self._spots: dict[Place, dict[int, opaque.Spot]] = {}

    def reduce(self, obj: Any) -> Any:
        kind, parcel = type(obj), self._parcel
        if kind is Unavailable:
            return Unavailable, (reason_for(obj),)
        if id(obj) in parcel._tops and self._is_referred_to(obj):
            return parcel.reference_to(obj)
        if id(obj) in self._opaque:
            place, at = self._opaque[id(obj)]
            return applying.own_opaque, (
                parcel.address(place.space),
                place.name,
                self._spots_in(place).get(id(obj), at),
                *_about(obj, place),
            )
        if kind is FunctionType:
            return self._function(obj)
        if kind is CellType:
            return functions.reduce_cell(obj)
        if issubclass(kind, type):
            if definitions.is_librarys_class(obj):
                return None
            self.met.append(obj)
            pickler.stored_classes.add(obj)
            return applying.owner_of, (parcel.address_of(obj),)
        if is_users_module(obj) and definitions.module_with(_libraries.attributes_of(obj)) is obj:
            if can_be_imported(obj):
                return modules.find, modules.address_of(definitions.name_of(obj))
            return applying.owner_of, (parcel.address_of(obj),)
        if kind is pickler.Memoized and type(wrapped := obj.__wrapped__) is FunctionType:
            is_users = definitions.is_users_namespace(wrapped.__globals__)
            return pickler.reduce_wrapper(obj) if is_users else None
        if kind is typing.NewType and pickler.is_by_value(obj.__module__):  # It goes by its name.
            return object.__new__, (kind,), vars(obj)
        if obj is os.environ:
            return modules.look_up, ("os", None, "environ")
        if (view := shared_memory.view_of(obj)) is not None:
            self.held.append(view.owner)
            return view.reduced
        if kind.__name__ == "ndarray" and kind.__module__ == "numpy":
            return obj.__reduce_ex__(5)  # What is read-only stays so, and is read in place.
        return None

    def _spots_in(self, place: Place) -> dict[int, opaque.Spot]:
        if place not in self._spots:
            lazy = {name for uses in self._parcel._found.uses for name in uses.made_on_first_use}
            together = self._parcel.made_together.get((id(place.space.owner), place.name), ())
            made_with = frozenset[str]().union(*together)
            start = opaque.Step(place.name, place.name in lazy or bool(made_with), made_with)
            self._spots[place] = opaque.spots_in(start, place.value, place.found("opaque"), lazy)
        return self._spots[place]

    def _is_referred_to(self, obj: Any) -> bool:
        members = self._members
        return bool(members) and all(
            self._parcel._is_referred_to(each, id(obj)) for each in members
        )

    def _function(self, function: FunctionType) -> Any:
        if definitions.is_librarys_function(function):
            return None
        if pickler.is_dispatcher(function):
            return pickler.reduce_wrapper(function)
        self.met.append(function)
        module = definitions.module_with(function.__globals__)
        if module is None:
            return None
        if is_users_module(module):
            module = Loads(applying.owner_of, self._parcel.address_of(module))
        return functions.reduce(function, function.__code__, Loads(vars, module))


def _about(value: Any, place: Place) -> tuple[str, str, Any]:
    """Return its type's name, why it is missing if a worker has none, and what makes a new one."""
    kind = name_of_type(value)
    why = (
        f"{place.space.label(place.name)} holds a {kind}, which cannot be sent to another process, "
        "and this worker's import has made none. Create it where it is used, or in an initializer."
    )
    locks = {type(make()): make for make in (threading.Lock, threading.RLock)}
    return kind, why, locks.get(type(value)) and functools.partial(_new_lock, kind)


def _new_lock(kind: str) -> Any:
    return threading.RLock() if kind.endswith("RLock") else threading.Lock()


def _has_identity(place: Place) -> bool:
    if place.name in (NAMES, SHAPE, BASES) or place.value is ABSENT or not place.readings:
        return False
    value, reading = place.value, place.readings[0]
    if type(value) is FunctionType:
        return bool(reading.definitions) and Places.belongs_to(value, place)
    is_wrapper = type(value) is pickler.Memoized or hasattr(type(value), "_tidegate_key")
    return is_wrapper or id(value) in (*reading.parts[:1], *map(id, reading.opaque))


def _copied(packed: Packed) -> Packed:
    """Until it is sent, a parcel's buffers are the values' own memory."""
    if isinstance(packed, bytes):
        return packed
    return Parcel(packed.data, list(map(bytes, packed.buffers)), packed.attached)
