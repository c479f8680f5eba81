"""In a worker: gives each place its caller's value, unless it has taken that version already.

So what calls change here stays, such as a model that one has loaded, until the caller's own value
changes. A value that equals what this worker's import has made is not loaded at all.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from tidegate import _libraries
from tidegate._bounded import cached
from tidegate._locks import RLock
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef
from tidegate.serialization import attachments, by_value, modules, script
from tidegate.usercode import (
    bytecode,
    definitions,
    generators,
    inheritance,
    opaque,
    places,
    process,
)
from tidegate.usercode import states as st
from tidegate.usercode.definitions import ABSENT
from tidegate.usercode.places import BASES, NAMES, ROOT, SHAPE, SUBCLASSES, Place, Places
from tidegate.usercode.readings import name_of_type, weak_or_strong
from tidegate.usercode.unavailable import Unavailable

_MAX_FROM_ARGUMENTS = 256
_MUST_LOAD = b"", None

_lock = RLock()
_edition = 0
"""It grows whenever a place is set, so that most calls have one number to compare."""
_born_at = time.time()
_read_at: dict[str, float] = {}
"""When each module was imported, where that is known."""
_modules: dict[str, Space] = {}
_calls: weakref.WeakValueDictionary[str, Space] = weakref.WeakValueDictionary()
_classes: weakref.WeakKeyDictionary[type, Space] = weakref.WeakKeyDictionary()
_states: weakref.WeakValueDictionary[bytes, Loaded] = weakref.WeakValueDictionary()
_from_arguments: dict[bytes, Loaded] = {}
_applying: list[Loaded] = []
_kept: set[tuple[int, str]] = set()
"""What an initializer has set: the id of a module or class, and a name."""


class Space:
    """A module or class in this process, and which version of each of its places it has taken."""

    def __init__(self, owner: Any, is_imported: bool) -> None:
        self._owner, self.is_imported = weak_or_strong(owner), is_imported
        self._module = None if isinstance(owner, type) else owner
        self.taken: dict[str, tuple[bytes, object]] = {}
        """With each version, a token of the pickle that it came from, or None if it is our own."""
        self.memos: dict[str, bytes] = {}
        self.held: dict[str, Any] = {}
        """The values of places that are no names."""

    @property
    def owner(self) -> Any:
        return self._owner()

    def get(self, name: str) -> Any:
        return self.held.get(name, ABSENT) if name == ROOT else places.value_at(self.owner, name)

    def set(self, name: str, value: Any) -> None:
        owner = self.owner
        if name == ROOT:
            self.held[name] = value
        elif name == NAMES:
            self._drop_all_but(value)
        elif name == SUBCLASSES:
            self.held[name] = (
                list(map(weakref.ref, value)),
                set(map(id, type.__subclasses__(owner))),
            )
            _plain_metaclass(owner).__setattr__(
                owner, "__subclasses__", classmethod(_subclasses_as_the_caller_has)
            )
        elif name == SHAPE and value is not None and not self.is_imported:
            by_value.fill(owner, value[0])
            for member, attributes in value[1].items():
                vars(owner[member]).update(attributes)
        elif name in (SHAPE, BASES) or value is self.get(name):
            pass
        elif isinstance(owner, type):
            meta = _plain_metaclass(owner)
            if value is ABSENT and name != "__doc__":  # That cannot be deleted.
                meta.__delattr__(owner, name)
            else:
                meta.__setattr__(owner, name, None if value is ABSENT else value)
        elif value is ABSENT:
            del _libraries.attributes_of(owner)[name]
        else:
            _libraries.attributes_of(owner)[name] = value

    def _drop_all_but(self, names: tuple[str, ...]) -> None:
        for name in set(places.names_in(self.owner)).difference(names):
            is_own = name.startswith("__") and name not in self.taken
            if not (is_own or self.is_kept(name) or type(self.get(name)) is ModuleType):
                self.set(name, ABSENT)
                self.taken.pop(name, None)

    def is_kept(self, name: str) -> bool:
        return bool(_kept) and (id(self.owner), name) in _kept


def _plain_metaclass(cls: type) -> Any:
    """The caller has run its own metaclass's hooks, and what they did comes with its state."""
    kind: type = type(cls)
    return next(filter(definitions.is_librarys_class, kind.__mro__[:-2]), type)


def _subclasses_as_the_caller_has(cls: type) -> list[type]:
    """A worker may have others, from earlier calls, and in another order."""
    listed, had = getattr(_classes.get(cls), "held", {}).get(SUBCLASSES, (None, ()))
    here: list[type] = type.__subclasses__(cls)
    if listed is None:
        return here
    made = [each for each in here if id(each) not in had and each not in _classes]
    return [*filter(None, (each() for each in listed)), *made]


class _Reloaded(Exception):
    """A module was run again, so that all that was taken from it is void."""


class Loaded:
    """A caller's `State`."""

    def __init__(self, state: st.State) -> None:
        self._state, self._edition = state, -1
        self._tracker = by_value.Tracker(state.tracker)
        self._spaces: dict[str, Space] = {}
        self._owners: list[Any] = []
        """Keeps the classes alive."""
        self._pending: dict[tuple[str, str], st.Group] = {}
        self._levels: list[list[Any]] = []
        self.lacking: dict[tuple[str, str], list[opaque.Spot]] = {}
        """Of the places that are being loaded: where we have nothing for what cannot be sent."""
        self._root = _calls.setdefault(state.root, Space(None, False))
        self.root: Any = None

    @property
    def made_classes(self) -> dict[type, str]:
        """Those that a worker cannot import, and the tokens that their caller knows them by."""
        made = {a: space for a, space in self._spaces.items() if a.startswith(st.MADE_CLASS)}
        return {space.owner: address[1:] for address, space in made.items()}

    def enter(self) -> Any:
        """Return what is to be called."""
        if self._edition != _edition:
            with _lock:
                self._apply_until_it_holds()
                self.root, self._edition = self._root.get(ROOT), _edition
        return self.root

    def enter_anew(self) -> Any:
        """Likewise, but with a new copy of it, if earlier calls can have changed it."""
        root = next(i for g in self._state.groups for i in g.items if i.name == ROOT)
        if root.can_change:
            self._root.taken.clear()
            self._edition = -1
        return self.enter()

    def _apply_until_it_holds(self) -> None:
        _applying.append(self)
        try:
            while True:
                try:
                    return self._apply()
                except _Reloaded:
                    _forget_versions()
        finally:
            self._pending = {}
            _applying.pop()

    def _apply(self) -> None:
        state = self._state
        if self._edition < 0 and not self._spaces:
            with process.importing_again():
                for address in state.spaces:
                    self._space(address, may_make=False)
                with contextlib.suppress(ImportError):  # The call will meet that, if it matters.
                    attachments.unpack(state.libraries, _itself)
        pending, own = [group for group in state.groups if not self._has(group)], Places()
        # To adopt a class lets its own places be compared, so there may be several rounds.
        while len(left := [g for g in pending if not self._adopt(g, own)]) < len(pending):
            pending = left
        self._pending = {item[:2]: group for group in pending for item in group.items}
        for group in sorted(pending, key=lambda group: group.rank):
            self._load(group)
        for address, name, digest in state.memos:
            space = self.space(address)
            if space.memos.get(name) != digest:
                space.memos[name] = digest
                for memoized in _read(space, name, Places()).found("memoized"):
                    memoized.cache_clear()

    def _has(self, group: st.Group) -> bool:
        sources = set()
        for item in group.items:
            space = self._space(item.address, may_make=False)
            version, source = (space and space.taken.get(item.name)) or _MUST_LOAD
            if version != item.version:
                return False
            sources.add(source)
        return len(sources) == 1

    def _adopt(self, group: st.Group, own: Places) -> bool:
        """Keep the values that our import has made, if they equal the caller's."""
        found = []
        for item in group.items:
            space = self._space(item.address, may_make=False)
            if item.digest is None or space is None or not space.is_imported:
                return False
            taken = space.taken.get(item.name, (item.version, None))
            if taken == (item.version, None) and item.name in space.taken:
                continue
            is_fixed = item.name in (SHAPE, BASES)
            if taken != (item.version, None) and not is_fixed:
                return False
            place = _read(space, item.name, own)
            if place.digest != item.digest:
                if is_fixed:
                    self._mend(space.owner, is_needed=item.name == SHAPE)
                return False
            if not is_fixed and any(map(_is_a_scripts, place.found("definitions"))):
                return False  # No import makes that. It is the driver's, as it was at the fork.
            found.append((item, space, place))
        for item, _, place in found:
            for token, cls in zip(item.tokens, place.made_classes, strict=True):
                if not self._tracker.adopt(token, cls):
                    return False
                _classes.setdefault(cls, Space(cls, is_imported=True))
        for item, space, place in found:
            space.taken[item.name] = item.version, None
            for generator in place.found("generators"):
                generators.give_own_stream(generator)
        return True

    def _mend(self, cls: type, is_needed: bool) -> None:
        _reload_if_edited(cls.__module__)
        if is_needed:
            raise _edited(cls.__module__, f"has other bases or fields for {cls.__qualname__}")

    def _load(self, group: st.Group) -> None:
        global _edition
        if not [self._pending.pop(item[:2]) for item in group.items if item[:2] in self._pending]:
            return
        spaces = [self.space(item.address) for item in group.items]
        wanted = [not space.is_kept(item.name) for space, item in zip(spaces, group.items)]  # noqa: B905
        values = self._values(group) if any(wanted) else wanted
        source, _edition = object(), _edition + 1
        lacking = [self.lacking.pop(item[:2], []) for item in group.items]
        to_come = {
            (item.address, name)
            for item, spots in zip(group.items, lacking, strict=True)
            for spot in spots
            for name in spot[0].made_with
            if name != item.name
        }
        for item, space, value, is_wanted, spots in zip(
            group.items, spaces, values, wanted, lacking, strict=True
        ):
            if item[:2] in to_come and not spots:  # Such as a flag that says it has been made.
                continue
            for spot in spots:
                value = opaque.emptied(value, space.get(item.name), spot)
            if is_wanted and not (type(value) is Unavailable and _is_generated(space, item.name)):
                space.set(item.name, value)
            space.taken[item.name] = item.version, source

    def _values(self, group: st.Group) -> list[Any]:
        packed = group.values
        if packed is None or type(packed) is str:
            return [ABSENT if packed is None else Unavailable(packed)] * len(group.items)
        if group.original and (inherited := inheritance.find(group.original)) is not None:
            return [inherited]
        try:
            values, streams = _unpack(packed)
        except (_Reloaded, MemoryError):
            raise
        except Exception as error:
            if any(item.digest is None for item in group.items):
                raise
            name = f"{group.items[0].address[1:]}.{group.items[0].name}"
            why = f"The caller's {name} could not be loaded in this worker: {error!r}"
            return [Unavailable(why)] * len(group.items)
        for generator in streams:
            generators.give_own_stream(generator)
        return values  # type: ignore[no-any-return]

    def value_at(self, address: str, name: str) -> Any:
        if (group := self._pending.get((address, name))) is not None:
            self._load(group)
        return self.space(address).get(name)

    # Spaces

    def space(self, address: str) -> Space:
        space = self._space(address, may_make=True)
        assert space is not None
        return space

    def _space(self, address: str, may_make: bool) -> Space | None:
        if address not in self._spaces:
            kind, about = address[0], self._state.spaces[address]
            if kind == st.CALL:
                return self._root
            if kind in (st.MODULE, st.STAND_IN):
                space = _module(address, about)
            elif kind == st.NAMED_CLASS:
                cls = self._named_class(*about)
                space = _classes.setdefault(cls, Space(cls, is_imported=True))
            elif made := self._tracker.find(address[1:]) or (
                may_make and self._make_class(address)
            ):
                space = _classes.setdefault(made, Space(made, is_imported=False))
            else:
                return None
            self._spaces[address] = space
            self._owners.append(space.owner)
        return self._spaces[address]

    def _named_class(self, module_address: str, qualified_name: str) -> type:
        space = self.space(module_address)
        found, name = space.owner, definitions.name_of(space.owner)
        if not space.is_imported:
            importlib.import_module(name)  # It raises what it did before.
        for step in qualified_name.split("."):
            found = getattr(found, step, None)
        if not isinstance(found, type):
            _reload_if_edited(name)
            raise _edited(name, f"has no class {qualified_name}")
        return found

    def _make_class(self, address: str) -> type:
        make, args, qualified_name = _unpack(self._state.spaces[address])
        bases = next(each for each in args if type(each) is tuple)
        with _without_hooks(bases):
            cls: type = make(*args)
        self._tracker.adopt(address[1:], cls)
        type.__setattr__(cls, "__qualname__", qualified_name)
        script.publish(cls)
        return cls

    # Tasks that run inside another

    @contextlib.contextmanager
    def apart(self, depth: int) -> Iterator[None]:
        """Give calls at this depth values of their own, as another worker would have."""
        global _edition
        items = [item for group in self._state.groups for item in group.items]
        named = [(self.space(i.address), i) for i in items if i.name[0] != "<" or i.name == ROOT]
        self._levels += [[]] * (depth + 1 - len(self._levels))

        def swap(wanted: list[Any]) -> list[Any]:
            had = [(space.get(item.name), space.taken.get(item.name)) for space, item in named]
            for (space, item), (value, taken) in zip(named, wanted, strict=False):
                space.set(item.name, value)
                space.taken[item.name] = taken or _MUST_LOAD
            return had

        parents = swap(self._levels[depth])
        for space, item in named if not self._levels[depth] else ():
            if item.can_change:
                space.taken[item.name] = _MUST_LOAD
        _edition += 1
        try:
            yield
        finally:
            self._levels[depth] = swap(parents)
            _edition += 1


def _is_generated(space: Space, name: str) -> bool:
    """A library has written this method for our class, with its own workings in it, as ORMs do."""
    own = space.get(name) if space.is_imported and isinstance(space.owner, type) else None
    return type(own) is FunctionType and own.__code__.co_filename.startswith("<")


def _is_a_scripts(definition: Any) -> bool:
    return getattr(definition, "__module__", None) == "__main__"


def _read(space: Space, name: str, own: Places) -> Place:
    return own.read(Place(places.Space(space.owner), name, space.get(name)), follows=False)


def _itself(attachment: Any) -> Any:
    return attachment


def _unpack(packed: Any) -> Any:
    if isinstance(packed, ObjectRef):
        engine = current.connected()
        assert engine is not None
        packed = engine.get([packed], None)[0]
    return attachments.unpack(packed, _itself, in_place=True)


def _module(address: str, basics: dict[str, str]) -> Space:
    name, known = basics["__name__"], _modules.get(address)
    if known is not None and (not known.is_imported or sys.modules.get(name) is known.owner):
        return known
    if address[0] == st.MODULE:
        loaded, began = set(sys.modules), time.time()
        try:
            _modules[address] = Space(modules.find(name, basics.get("__file__")), is_imported=True)
            _read_at.update(dict.fromkeys(sys.modules.keys() - loaded, began))
            return _modules[address]
        except ModuleNotFoundError as error:  # Another host may lack the file, and not need it.
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    module = ModuleType(name)
    if name != "__main__":
        del module.__spec__  # Python 3.15 warns of an empty one in each traceback.
    vars(module).update(basics, __builtins__=sys.modules["builtins"])
    definitions.stand_ins[id(vars(module))] = module, st.STAND_IN + address[1:]
    return _modules.setdefault(address, Space(module, is_imported=False))


def _reload_if_edited(name: str) -> None:
    module = sys.modules.get(name)
    file = _libraries.attributes_of(module).get("__file__")
    if module is not None and file and os.stat(file).st_mtime + 0.01 > _read_at.get(name, _born_at):
        _read_at[name] = max(time.time(), os.stat(file).st_mtime + 0.02)
        importlib.reload(module)
        raise _Reloaded


def _edited(module: str, what: str) -> ImportError:
    file = _libraries.attributes_of(sys.modules.get(module)).get("__file__")
    return ImportError(
        f"This worker's {file} {what} than its caller has imported. If you have edited the file, "
        "reload it or start the program again. If workers have copies of it, bring them up to date."
    )


def _forget_versions() -> None:
    global _edition
    _edition += 1
    for space in (*_modules.values(), *_classes.values(), *_calls.values()):
        space.taken.clear()
    for loaded in list(_states.values()):
        loaded._spaces.clear()


modules.on_replacement.append(_forget_versions)


@contextlib.contextmanager
def _without_hooks(bases: tuple[Any, ...]) -> Iterator[None]:
    """The caller has run `__init_subclass__`, and what that did comes with its state."""
    name = "__init_subclass__"
    users = {c for base in bases for c in getattr(base, "__mro__", ()) if name in vars(c)}
    hooks = {cls: vars(cls)[name] for cls in users if not definitions.is_librarys_class(cls)}
    for cls in hooks:
        _plain_metaclass(cls).__delattr__(cls, name)
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            _plain_metaclass(cls).__setattr__(cls, name, hook)


# What pickles call


def owner_of(address: str) -> Any:
    return _applying[-1].space(address).owner


def value_at(address: str, name: str) -> Any:
    return _applying[-1].value_at(address, name)


def own_opaque(
    address: str, name: str, spot: opaque.Spot | int, kind: str, why: str, make: Any
) -> Any:
    """Return our own of what cannot be sent. Where no names lead to it, `spot` is its number."""
    loaded = _applying[-1]
    space = loaded.space(address)
    if isinstance(spot, int):
        own = _read(space, name, Places()).found("opaque")[spot : spot + 1]
    else:
        own = opaque.along(space.get(name), spot)[-1:]
    if own and own[0] is not ABSENT and name_of_type(own[0]) == kind:
        return own[0]
    if not make and not isinstance(spot, int):
        loaded.lacking.setdefault((address, name), []).append(spot)
    return make() if make else Unavailable(why)


def load(sent: st.Sent) -> Loaded:
    loaded = _states.get(sent.id)
    return loaded or _states.setdefault(sent.id, Loaded(_unpack(sent.packed)))


def root_of(an_id: bytes, packed: Any) -> Any:
    """An argument has brought code."""
    return cached(
        _from_arguments, an_id, lambda: load(st.Sent(an_id, packed)), _MAX_FROM_ARGUMENTS
    ).enter()


# Workers with state of their own


@contextlib.contextmanager
def keeping_changes(initializer: Callable[..., Any]) -> Iterator[None]:
    """What an initializer sets stays, whatever callers have."""

    def read() -> dict[tuple[int, str], tuple[Any, bytes]]:
        found = Places()
        found.add_root(initializer)
        named = (place for place in found.places.values() if place.name[0] != "<")
        return {(id(p.space.owner), p.name): (p.value, p.digest) for p in named}

    before = read()
    try:
        with process.keeping_changes():
            yield
    finally:
        for key, (value, digest) in read().items():
            old_value, old_digest = before.get(key, (ABSENT, b""))
            if value is not ABSENT and (value is not old_value or digest != old_digest):
                _kept.update([key] if key in before or not _is_code(value) else ())
        function = getattr(initializer, "func", initializer)
        if module := definitions.module_with(getattr(function, "__globals__", {})):
            _kept.update((id(module), n) for n in bytecode.uses_of(function.__code__).writes)


def _is_code(value: Any) -> bool:
    return issubclass(type(value), type | ModuleType | type(_is_code))


def keep_as_own() -> None:
    """An actor keeps the globals that it started with. Code in its arguments gets others."""
    global _edition
    _edition += 1
    for address in [address for address in _modules if address[0] == st.STAND_IN]:
        module = _modules.pop(address).owner
        definitions.stand_ins[id(vars(module))] = module, f"{address}:{os.urandom(4).hex()}"
    for each in (_states, _from_arguments, _calls):
        each.clear()
