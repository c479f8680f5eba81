"""Digests of values and of all the user's code that they reach, the same in every run.

A function is hashed where it is met, with the names of its globals. Their values, and the bodies of
classes, go into a table, each by itself. So recursion needs no care, and the order in which things
are met does not matter. Caches and checkpoints store these digests: a change here loses what they
have kept.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from tidegate import _libraries
from tidegate._bounded import cached
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef
from tidegate.serialization.pickler import is_dispatcher
from tidegate.usercode import annotated, bytecode, definitions, generators, third_party
from tidegate.usercode.content import ATOMS, Hasher, Unkeyable
from tidegate.usercode.definitions import ABSENT, is_importable, is_users_module
from tidegate.usercode.walk import Walk, subclasses_of

DigestOf = Callable[[ObjectRef[Any]], bytes]

_MAX_REFERENCES = 4096
_MAX_TEXTS = 1000

_by_reference: dict[str, bytes] = {}


def digest(
    value: Any, label: str = "it", with_versions: bool = True, lenient: bool = False
) -> bytes:
    """What has no content, such as a connection, raises; if `lenient`, its type counts."""

    def of_reference(ref: ObjectRef[Any]) -> bytes:
        return digest(_fetched(ref), " -> its value", with_versions, lenient)

    fingerprint = Fingerprint(of_reference)
    fingerprint.is_lenient = lenient
    return xxh3_128_digest(fingerprint.encode(value, label) + fingerprint.finish(with_versions))


def _fetched(ref: ObjectRef[Any]) -> Any:
    engine = current.connected()
    assert engine is not None
    return engine.get([ref], None)[0]


def fetched_digest(ref: ObjectRef[Any]) -> bytes:
    def make() -> bytes:
        fingerprint = Fingerprint()
        return fingerprint.encode(_fetched(ref), " -> its value") + fingerprint.finish()

    return cached(_by_reference, ref.hex(), make, _MAX_REFERENCES)


class _Hasher(Hasher):
    def __init__(self, fingerprint: Fingerprint, is_global: bool) -> None:
        super().__init__()
        self._fingerprint, self._is_global = fingerprint, is_global

    def encode(self, value: Any) -> bytes:
        if type(value) is str:
            self._fingerprint.note_text(value)
        return self._encode(value)

    def _encode(self, value: Any) -> bytes:
        if type(value) in (tuple, list) and len(value) <= _MAX_TEXTS:
            for each in value:
                if type(each) is str:
                    self._fingerprint.note_text(each)
        return super()._encode(value)

    def _stand_in(self, definition: Any) -> Any:
        return self._fingerprint.stand_in(definition)

    def _object(self, value: Any, kind: type) -> bytes:
        if issubclass(kind, ObjectRef):
            return b"reference" + self._fingerprint.digest_of(value)
        try:
            return super()._object(value, kind)
        except Unkeyable:
            if not self._fingerprint.is_lenient:
                raise
        return b"opaque" + self._encode(kind)

    def _parts(self, value: Any, kind: type) -> tuple[Any, ...]:
        fingerprint = self._fingerprint
        if issubclass(kind, os.PathLike):
            fingerprint.note_text(os.fsdecode(value), is_path=True)
        elif kind is BuiltinFunctionType:
            fingerprint.library_names.add(value.__name__)
        elif self._is_global and generators.is_generator(value):
            fingerprint.library_names.add("random")
            if (seed := generators.seed_of(value)) is not ABSENT:  # Workers do not get its state.
                return kind, seed
        elif kind.__module__.startswith("polars.") and fingerprint.pickles_polars:
            return (*value.__reduce_ex__(4), None, None, None)[:5]
        return super()._parts(value, kind)


class Fingerprint(Walk):
    """Call `encode` on values, and then `finish`."""

    def __init__(self, digest_of: DigestOf = fetched_digest, pickles_polars: bool = False) -> None:
        """Caches of format 1 have keys that were made with `pickles_polars`."""
        super().__init__()
        self.digest_of, self.pickles_polars = digest_of, pickles_polars
        self.rows: set[tuple[str, ...] | tuple[str, str, bytes]] = set()
        """A library and its version; or a module and a global, or a class and "", and a digest."""
        self._namesakes: dict[str, list[type]] = {}
        self.met: list[Any] = []
        """The user's definitions."""
        self.texts: dict[str, bool] = {}
        """The first strings that were met, and whether each was a `Path`."""
        self.library_names: set[str] = set()
        """Of the libraries' functions that are held, and not looked up as attributes."""
        self.is_lenient = self._is_optional = False

    def encode(self, value: Any, label: str, is_global: bool = False) -> bytes:
        try:
            return _Hasher(self, is_global).encode(value)
        except RecursionError:
            problem = Unkeyable(value, "which is nested too deeply")
        except Unkeyable as found:
            problem = found
        problem.path = label + problem.path
        raise problem

    def finish(self, with_versions: bool = True) -> bytes:
        """Return the digest of all that the encoded values reach."""
        self.run()
        rows = {row for row in self.rows if with_versions or len(row) > 2}
        return xxh3_128_digest(Fingerprint().encode(rows, ""))

    def note_text(self, text: str, is_path: bool = False) -> None:
        if len(self.texts) < _MAX_TEXTS and (is_path or text not in self.texts):
            self.texts[text] = is_path

    @property
    def lone_classes(self) -> dict[str, type]:
        """The user's classes that cannot be imported, and that have their names to themselves."""
        lone = {name: found[0] for name, found in self._namesakes.items() if len(found) == 1}
        return {name: cls for name, cls in lone.items() if not is_importable(cls)}

    def stand_in(self, definition: Any) -> Any:
        if isinstance(definition, CodeType):
            return _code_digest(definition, id(definition))
        if isinstance(definition, FunctionType):
            return self._function(definition)
        if isinstance(definition, type):
            return self._class(definition)
        if is_users_module(definition):
            self.follow_module(definition, ())
        return "module", self._noted(_libraries.attributes_of(definition).get("__name__", ""))

    def _noted(self, module: str) -> str:
        """Count a library's version. The standard library's shows in the bytecode."""
        package = module.partition(".")[0]
        loaded = sys.modules.get(package)
        if not is_users_module(loaded):
            self.packages.add(package)
            version = _libraries.attributes_of(loaded).get("__version__")
            is_installed = package not in sys.stdlib_module_names and package != "tidegate"
            if is_installed and isinstance(version, str):
                self.rows.add((package, str(version)))
        return module

    # Functions

    def _function(self, function: FunctionType) -> Any:
        namespace, code = function.__globals__, function.__code__
        module = str(namespace.get("__name__"))
        if code.co_name == "__hash__" and code.co_filename.startswith("<attrs generated"):
            return "attrs"  # It follows from the fields, and has the hash of a text in it.
        body: Any
        if definitions.is_users_namespace(namespace):
            self.met.append(function)
            self.later(function, self.follow_function, function)
            about = function.__name__, function.__doc__
            body = code, about, definitions.annotations_of(function)
        elif function.__module__ == module and is_importable(function):
            self.library_names.add(function.__name__)
            return "function", self._noted(module), function.__qualname__
        elif is_dispatcher(function):
            return "singledispatch", dict(function.registry)  # type: ignore[attr-defined]
        else:  # A library has made it, perhaps around a function of the user's.
            body = self._noted(module), code.co_qualname, ""
        closure = definitions.closure_of(function)
        extras = {name: part for name, part in vars(function).items() if name != "__signature__"}
        return body, function.__defaults__, function.__kwdefaults__, closure, extras

    def follow_unloaded(self, name: str, statement: bytecode.Import) -> None:
        try:
            __import__(name, fromlist=statement.names or ("__name__",))
        except Exception as error:
            if self.is_lenient:
                return
            why = f"which failed here with {error!r}, so that its code cannot be read"
            problem = Unkeyable(sys, why)
            problem.path = f"the import {statement.module}"
            raise problem from error

    # Globals

    def follow_module(self, module: ModuleType, path: tuple[str, ...]) -> None:
        self.met.append(module)
        if (file := str(_libraries.attributes_of(module).get("__file__"))).endswith(".so"):
            with open(file, "rb") as compiled:
                self.rows.add((definitions.name_of(module), "", xxh3_128_digest(compiled.read())))
        else:
            super().follow_module(module, path)

    def follow_all(self, namespace: dict[str, Any]) -> None:
        """A script's globals hold much that cannot be read, and that cannot be sent either."""
        self._is_optional = namespace.get("__name__") == "__main__"
        super().follow_all(namespace)
        self._is_optional = False

    def follow_name(self, namespace: dict[str, Any], path: tuple[str, ...]) -> None:
        value = namespace.get(path[0], ABSENT)
        if value is sys.argv or (value is sys and path[1:2] == ("argv",)):
            self.rows.add(("sys", "argv", self.encode(sys.argv[1:], "sys.argv")))
        elif self._is_optional and type(value) not in ATOMS and not is_users_module(value):
            self.later((id(namespace), path[0], "?"), self._add_if_readable, namespace, path[0])
        else:
            super().follow_name(namespace, path)

    def add_module_on_the_way(self, namespace: dict[str, Any], name: str) -> None:
        self.rows.add((str(namespace.get("__name__")), name, namespace[name].__name__))

    def _add_if_readable(self, namespace: dict[str, Any], name: str) -> None:
        try:
            self.add_global(namespace, name)
        except Unkeyable:
            pass

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        module, value = str(namespace.get("__name__")), namespace.get(name, ABSENT)
        if value is not ABSENT:  # Or it is a builtin, as a rule.
            label = name if module == "__main__" else f"{module}.{name}"
            self.rows.add((module, name, self.encode(value, label, is_global=True)))

    # Classes

    def _class(self, cls: type) -> Any:
        name, module = f"{cls.__module__}:{cls.__qualname__}", sys.modules.get(cls.__module__)
        if definitions.is_librarys_class(cls):
            if module is not None and is_users_module(module):  # It is the user's compiled code.
                self.follow_module(module, ())
            return "class", self._noted(str(cls.__module__)), cls.__qualname__
        namesakes = self._namesakes.setdefault(name, [])
        if cls not in namesakes:
            namesakes.append(cls)
            self.met.append(cls)
            self.classes.append(cls)
        rank = namesakes.index(cls)
        self.later(id(cls), self._add_class, cls, f"{name}:{rank}")
        return "class", name, rank

    def _add_class(self, cls: type, name: str) -> None:
        names = sorted(each for each in vars(cls) if not definitions.BOOKKEEPING(each))
        doc = definitions.without_addresses(cls.__doc__)
        about = cls.__bases__, type(cls), doc, definitions.annotations_of(cls)
        body = {"": (about, third_party.kept_by_metaclass(cls))}
        body |= {each: vars(cls)[each] for each in names}
        self.rows.add((name, "", self.encode(body, cls.__qualname__, is_global=True)))
        namespace = _libraries.attributes_of(sys.modules.get(cls.__module__))
        for named in annotated.named_by(cls):
            if isinstance(named, type):
                if is_users_module(sys.modules.get(named.__module__)):
                    self._class(named)
            elif annotated.may_be_a_type(namespace.get((path := named.split("."))[0])):
                self.follow_name(namespace, tuple(path))

    def add_subclasses(self, cls: type) -> None:
        found = self.encode(subclasses_of(cls), f"{cls.__qualname__}.__subclasses__()")
        self.rows.add((cls.__qualname__, "__subclasses__", found))


@functools.lru_cache(4096)
def _code_digest(code: CodeType, _: int) -> bytes:
    """Equal code objects can differ, so the cache goes by the id too."""
    return Fingerprint().encode(bytecode.normal_form(code), code.co_name)
