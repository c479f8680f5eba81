"""Follows a value into the user's own code: its functions, classes, constants and modules.

A function is hashed where it is met, with the names of its globals. Their values, and the bodies
of classes, go into a table, each by itself. So recursion needs no care, the order in which things
are met does not matter, and a worker can check single rows against the modules that it imported.
"""

from __future__ import annotations

import functools
import gc
import importlib
import importlib.util
import operator
import re
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from tidegate import _libraries
from tidegate.engine.refs import ObjectRef
from tidegate.usercode import annotated, bytecode, lazy_annotations, lazy_imports, third_party
from tidegate.usercode.content import Hasher, Unkeyable

ABSENT = object()
_IMMUTABLE_TYPE = 1 << 8
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_BOOKKEEPING = re.compile(
    r"__(dict|weakref|firstlineno|slotnames|module|doc|annotat\w+|abstractmethods|signature)__"
    r"|__(protocol_attrs|non_callable_proto_members|static_attributes|orig_bases|parameters)__"
    r"|__pydantic_(core_schema|validator|serializer|parent_namespace|setattr_handlers)__"
    r"|_abc_impl|_value2member_map_|_unhashable_values_\w*|_hashable_values_"
)
"""What Python and libraries note in a class as it is used, or derive from the rest of it."""
_SET_BY_IMPORT = re.compile(
    r"__(name|doc|package|loader|spec|file|cached|path|builtins|warningregistry|all|test)__"
    r"|__(\w*annotat\w+)__"
)


class Check(NamedTuple):
    """Something that a worker gets by importing its module, and must find as we did."""

    module: str
    name: str
    digest: bytes


class Binding(NamedTuple):
    """A place where a value was found."""

    namespace: Mapping[str, Any]
    name: str
    value: Any
    digest: bytes
    work: int


class Reach:
    """Call `encode` on values, and then `finish`."""

    def __init__(self, digest_of: Callable[[ObjectRef[Any]], bytes]) -> None:
        self._digest_of = digest_of
        self._rows: set[tuple[str, ...] | tuple[str, str, bytes]] = set()
        self._todo: list[Callable[[], None]] = []
        self._queued: set[object] = set()
        self._namesakes: dict[str, list[type]] = {}
        self._is_imported = False
        """Whether workers get what is being hashed from their own import, and not from us."""
        self._checks: dict[tuple[str, str], Check] = {}
        self._state: set[tuple[str, str]] = set()
        """The globals that the code assigns to."""
        self.bindings: list[Binding] = []
        self._met: list[Any] = []
        self._lists_subclasses = False

    def encode(self, value: Any, label: str) -> bytes:
        return self.encode_counting(value, label)[0]

    def encode_counting(self, value: Any, label: str) -> tuple[bytes, int]:
        """Also return roughly how many objects were hashed."""
        hasher = Hasher(self, self._digest_of)
        try:
            return hasher.encode(value), hasher.work
        except RecursionError:
            problem = Unkeyable(value, "which is nested too deeply")
        except Unkeyable as found:
            problem = found
        problem.path = label + problem.path
        raise problem

    @property
    def start(self) -> tuple[tuple[Any, ...], frozenset[object]]:
        """What `finish` would go on from: the user's definitions, and the libraries' versions."""
        return tuple(self._met), frozenset(self._rows)

    def finish(self) -> bytes:
        """Return the digest of all that the encoded values reach."""
        while self._todo:
            self._todo.pop()()
            if self._lists_subclasses and not self._todo:
                for cls in [each for each in self._met if isinstance(each, type)]:
                    self._later((id(cls), "subclasses"), self._add_subclasses, cls)
        return xxh3_128_digest(Hasher(self, self._digest_of).encode(self._rows))

    @property
    def checks(self) -> tuple[Check, ...]:
        return tuple(check for place, check in self._checks.items() if place not in self._state)

    @property
    def classes(self) -> dict[str, type]:
        """The user's classes that cannot be imported, and that have their names to themselves."""
        lone = {name: found[0] for name, found in self._namesakes.items() if len(found) == 1}
        return {name: cls for name, cls in lone.items() if not _is_importable(cls)}

    def digest_for_check(self, module: str, name: str) -> bytes:
        value = _look_up(importlib.import_module(module), name)
        is_body = isinstance(value, type) and (value.__module__, value.__qualname__) == (
            module,
            name,
        )
        return (
            b"" if value is ABSENT else self.encode(self._body(value) if is_body else value, name)
        )

    def stand_in(self, definition: Any) -> Any:
        if isinstance(definition, CodeType):
            return _code_digest(definition)
        if isinstance(definition, FunctionType):
            return self._function(definition)
        if isinstance(definition, type):
            return self._class(definition)
        if _is_users(definition):
            self._follow_module(definition, ())
        return "module", self._noted(_libraries.attributes_of(definition).get("__name__", ""))

    def _later(self, token: object, step: Callable[..., None], *args: Any) -> None:
        if token not in self._queued:
            self._queued.add(token)
            self._todo.append(functools.partial(step, *args))

    def _noted(self, module: str) -> str:
        """Count a library's version. The standard library's shows in the bytecode."""
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names and package != "tidegate":
            loaded = sys.modules.get(package)
            version = _libraries.attributes_of(loaded).get("__version__")
            if isinstance(version, str) and not _is_users(loaded):
                self._rows.add((package, str(version)))
        return module

    # Functions

    def _function(self, function: FunctionType) -> Any:
        namespace, code = function.__globals__, function.__code__
        module, is_importable = str(namespace.get("__name__")), _is_importable(function)
        if code.co_name == "__hash__" and code.co_filename.startswith("<attrs generated"):
            return "attrs"  # It follows from the fields, and has the hash of a text in it.
        if _is_users_namespace(namespace):
            self._met.append(function)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._watch(_Attributes(function), name)
            if is_importable:
                self._later(function, self._check_function, function)
            imported = self._is_imported or is_importable
            self._later((function, imported), self._follow_function, function, imported)
            body = (
                code,
                (function.__name__, function.__doc__),
                _text(lazy_annotations.as_text(function)),
            )
        elif function.__module__ == module and is_importable:
            return "function", self._noted(module), function.__qualname__
        elif module == "functools" and "registry" in vars(function):
            return "singledispatch", dict(function.registry)  # type: ignore[attr-defined]
        else:  # A library has made it, perhaps around a function of the user's.
            body = self._noted(module), code.co_qualname, ""  # type: ignore[assignment]
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = {
            name: self._watch(_Attributes(cell), "cell_contents") for name, cell in cells.items()
        }
        closure = {name: value for name, value in closure.items() if value is not ABSENT}
        own = vars(function)
        extras = {name: self._watch(own, name) for name in own if name != "__signature__"}
        return body, function.__defaults__, function.__kwdefaults__, closure, extras

    def _check_function(self, function: FunctionType) -> None:
        self._is_imported, place = True, (function.__module__, function.__qualname__)
        self._checks[place] = Check(*place, self.encode(function, function.__qualname__))

    def _follow_function(self, function: FunctionType, imported: bool) -> None:
        namespace, uses = function.__globals__, bytecode.uses_of(function.__code__)
        module = str(namespace.get("__name__"))
        self._state.update((module, name) for name in uses.writes)
        self._lists_subclasses |= uses.lists_subclasses
        for path in uses.reads:
            self._follow_name(namespace, path, imported)
        if uses.may_read_any_global and imported:
            self._follow_all(namespace)
        for statement in uses.imports:
            self._follow_import(statement, namespace.get("__package__"))

    def _follow_import(self, statement: bytecode.Import, package: str | None) -> None:
        try:
            name = importlib.util.resolve_name("." * statement.level + statement.module, package)
            if not _is_users_package(name.partition(".")[0]):
                return
            module = __import__(name, fromlist=statement.names or ("__name__",))
        except Exception as error:
            why = f"which failed here with {error!r}, so that its code cannot be read"
            problem = Unkeyable(sys, why)
            problem.path = f"the import {statement.module}"
            raise problem from error
        for each in statement.names:
            self._follow_module(module, (each,))
        if not statement.names:  # `import a.b` gives the code all of `a`.
            self._follow_module(sys.modules[name.partition(".")[0]], ())

    # Globals

    def _follow_module(self, module: ModuleType, path: tuple[str, ...]) -> None:
        namespace = _libraries.attributes_of(module)
        self._met.append(module)
        if str(namespace.get("__file__")).endswith(".so"):
            self._rows.add((namespace["__name__"], "", _file_digest(namespace["__file__"])))
        elif path and path[0] in namespace and path[0] != "__dict__":
            self._follow_name(namespace, path, True)
        else:
            self._later((id(namespace), "*"), self._follow_all, namespace)

    def _follow_all(self, namespace: dict[str, Any]) -> None:
        for name in list(namespace):
            if not _SET_BY_IMPORT.fullmatch(name):
                self._follow_name(namespace, (name,), True)

    def _follow_name(
        self, namespace: dict[str, Any], path: tuple[str, ...], imported: bool
    ) -> None:
        lazy_imports.resolve(namespace, path[0])
        value = namespace.get(path[0], ABSENT)
        if value is sys.argv or (value is sys and path[1:2] == ("argv",)):
            self._rows.add(("sys", "argv", self.encode(sys.argv[1:], "sys.argv")))
        elif len(path) > 1 and _is_users(value):
            self._rows.add((str(namespace.get("__name__")), path[0], value.__name__))
            self._watch(namespace, path[0])
            self._follow_module(value, path[1:])
        else:
            token = id(namespace), path[0], imported
            self._later(token, self._add_global, namespace, path[0], imported)

    def _add_global(self, namespace: dict[str, Any], name: str, imported: bool) -> None:
        module, value = str(namespace.get("__name__")), namespace.get(name, ABSENT)
        if value is ABSENT:  # A builtin, as a rule.
            self._watch(namespace, name)
            return
        imported = self._is_imported = imported and _can_be_imported(module)
        digest, work = self.encode_counting(
            value, name if module == "__main__" else f"{module}.{name}"
        )
        self._rows.add((module, name, digest))
        self.bindings.append(Binding(namespace, name, value, digest, work))
        is_unset = value is None or (isinstance(value, dict | list | set) and not value)
        is_class = isinstance(value, type) and (value.__module__, value.__qualname__) == (
            module,
            name,
        )
        if imported and not is_unset and not is_class:  # What is unset is there for calls to fill.
            self._checks[module, name] = Check(module, name, digest)

    def _watch(self, namespace: Mapping[str, Any], name: str) -> Any:
        value = namespace.get(name, ABSENT)
        self.bindings.append(Binding(namespace, name, value, b"", 0))
        return value

    # Classes

    def _class(self, cls: type) -> Any:
        name, module = f"{cls.__module__}:{cls.__qualname__}", sys.modules.get(cls.__module__)
        if cls.__flags__ & _IMMUTABLE_TYPE or (not _is_users(module) and _is_in_its_module(cls)):
            if module is not None and _is_users(module):
                self._follow_module(module, ())
            return "class", self._noted(str(cls.__module__)), cls.__qualname__
        namesakes = self._namesakes.setdefault(name, [])
        if cls not in namesakes:
            namesakes.append(cls)
            self._met.append(cls)
        rank, imported = namesakes.index(cls), self._is_imported or _is_importable(cls)
        self._later((id(cls), imported), self._add_class, cls, f"{name}:{rank}", imported)
        return "class", name, rank

    def _add_class(self, cls: type, name: str, imported: bool) -> None:
        self._is_imported = imported
        digest = self.encode(self._body(cls), cls.__qualname__)
        self._rows.add((name, "", digest))
        if _is_importable(cls):
            place = cls.__module__, cls.__qualname__
            self._checks[place] = Check(*place, digest)
        namespace = _libraries.attributes_of(sys.modules.get(cls.__module__))
        for named in annotated.named_by(cls):
            if isinstance(named, type):
                if _is_users(sys.modules.get(named.__module__)):
                    self._class(named)
            elif annotated.may_be_a_type(namespace.get((path := named.split("."))[0])):
                self._follow_name(namespace, tuple(path), imported)

    def _add_subclasses(self, cls: type) -> None:
        self._is_imported = False
        names = list(map(operator.attrgetter("__qualname__"), type.__subclasses__(cls)))
        if len(set(names)) < len(names):  # Loading a pickle of a class leaves a copy as garbage.
            gc.collect()
        digest = self.encode(type.__subclasses__(cls), f"{cls.__qualname__}.__subclasses__()")
        self._rows.add((cls.__qualname__, "__subclasses__", digest))

    def _body(self, cls: type) -> dict[str, Any]:
        names = sorted(name for name in vars(cls) if not _BOOKKEEPING.fullmatch(name))
        members = {name: self._watch(vars(cls), name) for name in names}
        self._watch(_Size(vars(cls)), "")
        about = cls.__bases__, type(cls), _text(cls.__doc__), _text(lazy_annotations.as_text(cls))
        return {"": (about, third_party.kept_by_metaclass(cls)), **members}


class _Attributes(dict[str, Any]):
    """Reads an object's attributes as `Binding` reads a namespace."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return getattr(self._owner, name)
        except ValueError:  # An empty cell.
            return default


class _Size(dict[str, Any]):
    """Shows that a name has been added. The text is interned, as bindings go by identity."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace

    def get(self, name: str, default: Any = None) -> Any:
        return sys.intern(str(len(self._namespace.keys() - {"__slotnames__"})))


def _code_digest(code: CodeType) -> bytes:
    return _digest_by_identity(code, id(code))


@functools.lru_cache(4096)
def _digest_by_identity(code: CodeType, _: int) -> bytes:
    return Reach(lambda ref: b"").encode(bytecode.normal_form(code), code.co_name)


def _file_digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return xxh3_128_digest(file.read())


def _text(value: object) -> str:
    return _ADDRESS.sub("", str(value))


def _is_users(module: Any) -> bool:
    if not isinstance(module, ModuleType):
        return False
    return (
        _libraries.is_users(module)
        or _libraries.attributes_of(module).get("__name__") == "__main__"
    )


def _is_users_namespace(namespace: dict[str, Any]) -> bool:
    """Code that `exec` has made, as in a notebook, is the user's."""
    name, path = namespace.get("__name__"), namespace.get("__file__")
    if isinstance(path, str):
        return name == "__main__" or not _libraries.is_library_file(path)
    return name not in sys.stdlib_module_names


def _is_users_package(name: str) -> bool:
    """Find out without importing a library."""
    if name in sys.modules:
        return _is_users(sys.modules[name])
    spec = importlib.util.find_spec(name)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return any(not _libraries.is_library_file(f"{place}/") for place in places)


def _can_be_imported(module: str) -> bool:
    import cloudpickle

    by_value = cloudpickle.list_registry_pickle_by_value()
    is_sent = any(f"{module}.".startswith(f"{package}.") for package in by_value)
    return module != "__main__" and module in sys.modules and not is_sent


def _is_in_its_module(definition: Any) -> bool:
    return _look_up(sys.modules.get(definition.__module__), definition.__qualname__) is definition


def _is_importable(definition: Any) -> bool:
    """Say whether pickle sends just its name."""
    return _is_in_its_module(definition) and _can_be_imported(definition.__module__)


def _look_up(module: object, qualified_name: str) -> Any:
    return functools.reduce(
        lambda at, name: getattr(at, name, ABSENT), qualified_name.split("."), module
    )
