"""Finds each place where a call can read its caller's state: a global, or a class's attribute.

A function's closure, defaults and attributes count as part of the value that holds it.
"""

from __future__ import annotations

import enum
import functools
import importlib.util
import re
import sys
import types
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from tidegate import _libraries
from tidegate.serialization import lazy_annotations
from tidegate.serialization.pickler import is_dispatcher
from tidegate.usercode import bytecode, definitions
from tidegate.usercode.content import ATOMS
from tidegate.usercode.definitions import ABSENT, can_be_imported, is_users_module
from tidegate.usercode.readings import Reading
from tidegate.usercode.walk import Walk, subclasses_of

# Places that are no names.
ROOT = "<root>"
"""What is called."""
NAMES, SUBCLASSES = "<names>", "<subclasses>"
SHAPE, BASES = "<shape>", "<bases>"
"""What is fixed when a class is made: the names of its bases and fields, and those themselves."""

Getter = Callable[[str, Any], Any]

_ENUMS_OWN = re.compile(r"_[^_].*[^_]_").fullmatch
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Space:
    """A module or a class of the user's, or with None, the call itself."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.is_imported = False
        """Whether a worker's own import makes it, with a value for each of its places."""

    def label(self, name: str) -> str:
        if isinstance(self.owner, type):
            return f"{self.owner.__qualname__}.{name}"
        module = definitions.name_of(self.owner)
        return "" if name == ROOT else name if module == "__main__" else f"{module}.{name}"


class Place:
    def __init__(self, space: Space, name: str, value: Any) -> None:
        self.space, self.name, self.value = space, name, value
        self.readings: list[Reading] = []
        """Of the value, and of the parts of each function in it."""
        self.cells: list[int] = []
        """The ids of those functions' cells."""
        self.digest = b""
        self.is_optional = False
        """No code names it: it is only among all the globals that some code may read."""

    def can_be(self, home: tuple[Any, str] | None) -> bool:
        return home is None or (home[0] is self.space.owner and home[1] == self.name)

    def found(self, what: str) -> list[Any]:
        return [each for reading in self.readings for each in getattr(reading, what)]

    @property
    def made_classes(self) -> list[type]:
        classes = (each for each in self.found("definitions") if isinstance(each, type))
        return [cls for cls in classes if not definitions.is_importable(cls)]

    @property
    def can_change(self) -> bool:
        """Say whether a call could change it without assigning to it."""
        return bool(self.cells) or any(r.can_change or r.generators for r in self.readings)


class Places(Walk):
    def __init__(self, earlier: dict[int, Reading] | None = None) -> None:
        """`earlier` has readings that still hold, by the id of their value."""
        super().__init__()
        self._earlier = earlier or {}
        self.spaces: dict[int, Space] = {}
        self.places: dict[object, Place] = {}
        """By their steps' tokens, in the order in which they were found."""
        self.readings: dict[int, tuple[Any, Reading, str]] = {}
        """By the value's id: the value, its reading, and the name of a place that has it."""
        self.bindings: list[tuple[Getter, str, Any]] = []
        self.sizes: list[tuple[Any, int]] = []
        self.functions: list[FunctionType] = []
        """With `bindings` and `sizes`, all that must be as it was for the rest to hold."""
        self._parts: dict[FunctionType, dict[str, Any]] = {}
        self._home_of = functools.cache(home_of)
        self._is_optional = False
        self._named: set[object] = set()

    def add_root(self, root: Any) -> None:
        self.later(ROOT, self._add, ROOT, Space(None), ROOT, root)
        self.run()

    def add_stray(self, definition: Any) -> None:
        """Follow what only pickling has come upon, such as a class in an annotation."""
        self.read(Place(Space(None), ROOT, definition))
        self.run()

    def space_of(self, owner: Any) -> Space:
        if id(owner) not in self.spaces:
            self.spaces[id(owner)] = Space(owner)
        return self.spaces[id(owner)]

    def run(self) -> None:
        super().run()
        for token, place in self.places.items():
            place.is_optional = isinstance(token, tuple) and token not in self._named
        while self._find_more_imported():
            super().run()

    # Values

    def _add(self, token: object, space: Space, name: str, value: Any) -> None:
        self.places[token] = self.read(Place(space, name, value))

    def read(self, place: Place, follows: bool = True) -> Place:
        """Give a place its readings and its digest."""
        label, waiting, digests = place.space.label(place.name), [("", place.value)], []
        seen: set[int] = set()
        for name, value in waiting:  # The list grows as we walk it.
            if value is ABSENT or value is sys.argv:
                digests.append(b"absent" if value is ABSENT else b"sys.argv")
                continue
            reading = self._reading(value, label or name)
            place.readings.append(reading)
            digests += [name.encode(errors="replace"), reading.digest]
            for each in reading.definitions:
                if id(each) not in seen:
                    seen.add(id(each))
                    if follows:
                        self._meet(each, place)
                    if type(each) is FunctionType and place.can_be(self._home_of(each)):
                        waiting += self._named_parts(each).items()
                        place.cells += map(id, _own_cells(each))
        place.digest = xxh3_128_digest(b"".join(digests))
        return place

    def _reading(self, value: Any, label: str) -> Reading:
        if id(value) not in self.readings:
            reading = self._earlier.get(id(value)) or Reading(value)
            self.readings[id(value)] = value, reading, label
            self.packages |= reading.packages
        return self.readings[id(value)][1]

    def _meet(self, definition: Any, place: Place) -> None:
        if type(definition) is FunctionType:
            if definitions.is_users_namespace(definition.__globals__):
                self.later(definition, self.follow_function, definition)
            if (home := self._home_of(definition)) is not None:
                self._follow_home(*home)
        elif isinstance(definition, type):
            self.later(id(definition), self._add_class, definition)
        else:
            self._use_module(definition)
            if not place.name.isidentifier() or id(definition) not in self._passed(place):
                self.follow_module(definition, ())

    def _passed(self, place: Place) -> tuple[int, ...]:
        is_on_the_way = self._step == (id(vars(place.space.owner)), place.name, "way")
        return (id(place.value),) if is_on_the_way else ()

    def _follow_home(self, owner: Any, name: str) -> None:
        if isinstance(owner, type):
            self.later(id(owner), self._add_class, owner)
        else:
            self._use_module(owner)
            self.follow_name(_libraries.attributes_of(owner), (name,))

    def _use_module(self, module: ModuleType) -> None:
        self.space_of(module).is_imported = can_be_imported(module)

    # Functions

    @staticmethod
    def belongs_to(function: FunctionType, place: Place) -> bool:
        return place.can_be(home_of(function))

    def _named_parts(self, function: FunctionType) -> dict[str, Any]:
        if function in self._parts:
            return self._parts[function]
        self.functions.append(function)
        parts = self._parts[function] = {}
        if is_dispatcher(function):
            parts["registry"] = function.registry  # type: ignore[attr-defined]
            return parts
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):  # noqa: B905
            parts[name] = self._bind(functools.partial(definitions.contents_of, cell), name)
        for mark, names in ((".", vars(function)), ("=", function.__kwdefaults__ or {})):
            if names is function.__kwdefaults__:
                self.sizes.append((names, len(names)))
            parts |= {mark + name: self._bind(names.get, name) for name in list(names)}
        if function.__defaults__:
            parts["its defaults"] = function.__defaults__
        namespace = function.__globals__
        if definitions.module_with(namespace) is None and definitions.is_users_namespace(namespace):
            for name in sorted({path[0] for path in bytecode.uses_of(function.__code__).reads}):
                parts[f"global {name}"] = self._bind(namespace.get, name)
        return parts

    def _bind(self, get: Getter, name: str) -> Any:
        value = get(name, ABSENT)
        self.bindings.append((get, name, value))
        return value

    def follow_function(self, function: FunctionType) -> None:
        super().follow_function(function)
        for name in sorted(bytecode.uses_of(function.__code__).writes):
            self.follow_name(function.__globals__, (name,))

    def follow_unloaded(self, name: str, statement: bytecode.Import) -> None:
        """It is not imported here, but what it would import may have been, and changed."""
        for each in (name, *(f"{name}.{below}" for below in statement.names)):
            if self._bind(sys.modules.get, each) is ABSENT:
                self.later(("unloaded", each), self._follow_its_imports, each)

    def _follow_its_imports(self, name: str) -> None:
        package = name.rpartition(".")[0]
        try:
            # To find a submodule, Python would import its package.
            spec: Any = (not package or package in sys.modules) and importlib.util.find_spec(name)
            code = spec.loader.get_code(name) if spec else None
        except Exception:  # The worker will meet that, if it imports the module.
            return
        for statement in sorted(bytecode.uses_of(code).imports) if code else ():
            self.follow_import(statement, spec.parent)

    # Globals

    def follow_module(self, module: ModuleType, path: tuple[str, ...]) -> None:
        self._use_module(module)
        if not str(_libraries.attributes_of(module).get("__file__")).endswith(".so"):
            super().follow_module(module, path)

    def follow_all(self, namespace: dict[str, Any]) -> None:
        self._is_optional = True
        super().follow_all(namespace)
        self._is_optional = False
        if (module := definitions.module_with(namespace)) is not None:
            self.sizes.append((namespace, len(namespace)))
            token, names = (id(namespace), NAMES), names_in(module)
            self.later(token, self._add, token, self.space_of(module), NAMES, names)

    def follow_name(self, namespace: dict[str, Any], path: tuple[str, ...]) -> None:
        if not self._is_optional:
            self._named.add((id(namespace), path[0]))
        super().follow_name(namespace, path)

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        module = definitions.module_with(namespace)
        if module is not None and not definitions.SET_BY_IMPORT(name):  # Or its function has it.
            value = self._bind(namespace.get, name)
            self._add((id(namespace), name), self.space_of(module), name, value)

    def add_module_on_the_way(self, namespace: dict[str, Any], name: str) -> None:
        self.later((id(namespace), name, "way"), self.add_global, namespace, name)

    # Classes

    def _add_class(self, cls: type) -> None:
        space, namespace = self.space_of(cls), vars(cls)
        self.classes.append(cls)
        if definitions.is_importable(cls):
            space.is_imported = True
            self._use_module(sys.modules[cls.__module__])
        self.sizes.append((namespace, len(namespace)))
        names = names_in(cls)
        values = {name: value_at(cls, name) for name in (SHAPE, BASES, NAMES)}
        values |= {name: self._bind(namespace.get, name) for name in names}
        for name, value in values.items():
            self._named.add(token := (id(cls), name))
            self.later(token, self._add, token, space, name, value)

    def add_subclasses(self, cls: type) -> None:
        found = value_at(cls, SUBCLASSES)
        self.sizes.append((_Subclasses(cls), len(_Subclasses(cls))))
        self._add((id(cls), SUBCLASSES), self.space_of(cls), SUBCLASSES, found)

    # What a worker imports

    def _find_more_imported(self) -> bool:
        """A module is imported only where it must be. A lambda in one needs just its globals."""
        found = False
        for place in list(self.places.values()):
            owners = self._held_by(place) if place.space.is_imported else self._makers_of(place)
            for owner in owners:
                space = self.space_of(owner)
                found |= not space.is_imported
                space.is_imported = True
        return found or bool(self._todo)

    @staticmethod
    def _held_by(place: Place) -> Iterator[Any]:
        for each in place.found("definitions"):
            if type(each) is FunctionType:
                module = definitions.module_with(each.__globals__)
                if is_users_module(module) and can_be_imported(module):
                    yield module
            elif isinstance(each, type) and each.__module__ != "__main__":
                yield each

    def _makers_of(self, place: Place) -> Iterator[ModuleType]:
        """What cannot be sent may be made by an import, as after `from db import connection`."""
        owner = place.space.owner
        if not place.found("opaque") or owner is None:
            return
        if isinstance(owner, ModuleType) and can_be_imported(owner):
            yield owner
            return
        for module in list(sys.modules.values()):
            if _libraries.is_users(module) and can_be_imported(module):
                namespace = _libraries.attributes_of(module)
                for name in [name for name, value in namespace.items() if value is place.value]:
                    if (id(namespace), name) not in self.leads_to:
                        self.follow_name(namespace, (name,))
                    yield module
                    return


class _Subclasses:
    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __len__(self) -> int:
        return len(type.__subclasses__(self._cls))


def _own_cells(function: FunctionType) -> list[Any]:
    """That for `super()` never changes, and would tie all of a class's methods together."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [cell for name, cell in cells if name != "__class__"]


def home_of(function: FunctionType) -> tuple[Any, str] | None:
    """Return the module or class, and the name, by which a worker's import has a function."""
    module = sys.modules.get(function.__module__)
    if not _libraries.is_users(module) or not definitions.is_importable(function):
        return None
    *outer, name = function.__qualname__.split(".")
    owner = functools.reduce(getattr, outer, module)
    is_space = isinstance(owner, ModuleType) or definitions.is_importable(owner)
    return (owner, name) if is_space and vars(owner).get(name) is function else None


def names_in(owner: Any) -> tuple[str, ...]:
    """Return the names in a module or a class that are places."""
    if not isinstance(owner, type):
        namespace = _libraries.attributes_of(owner)
        return tuple(sorted(name for name in namespace if not definitions.SET_BY_IMPORT(name)))
    # What a library's metaclass has put there, as an ORM does, is that library's business.
    keeper = type(owner).__module__.partition(".")[0]
    is_kept = keeper not in sys.stdlib_module_names and definitions.is_librarys_class(type(owner))
    members = getattr(owner, "__members__", None) if isinstance(owner, enum.EnumType) else None

    def is_place(name: str, value: Any) -> bool:
        if definitions.BOOKKEEPING(name) or name == "__slots__" or type(value) in _DESCRIPTORS:
            return name == "__doc__" and type(value) is str
        if members is not None and (name in members or _ENUMS_OWN(name)):
            return False
        if name.startswith("__pydantic_") and name.endswith("complete__"):  # Of its own validator.
            return False
        return not is_kept or type(value).__module__.partition(".")[0] != keeper

    return tuple(sorted(name for name, value in list(vars(owner).items()) if is_place(name, value)))


def value_at(owner: Any, name: str) -> Any:
    if name == NAMES:
        return names_in(owner)
    if name == SUBCLASSES:
        return tuple(subclasses_of(owner))
    if name not in (SHAPE, BASES):
        return _libraries.attributes_of(owner).get(name, ABSENT)
    members: Any = owner.__members__ if isinstance(owner, enum.EnumType) else {}
    if name == BASES:
        return owner.__bases__, type(owner), definitions.annotations_of(owner)
    values = [member._value_ for member in members.values()]
    return (
        tuple(base.__name__ for base in owner.__bases__),
        tuple(lazy_annotations.as_values(owner)),
        tuple(sorted(vars(owner).get("__slots__", ()))),
        tuple(members),
        tuple(value for value in values if type(value) in ATOMS),
    )
