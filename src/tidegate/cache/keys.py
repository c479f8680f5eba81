"""The key of a call: its arguments, the code and state that it reaches, and its libraries."""

from __future__ import annotations

import inspect
import marshal
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from tidegate._bounded import cached
from tidegate.cache import libraries, names, reads
from tidegate.cache.watching import Outside, lasting_variables
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import RuntimeEnv
from tidegate.serialization import lazy_annotations
from tidegate.usercode.content import ATOMS, MARSHAL_VERSION, SHORT_BYTES, Unkeyable
from tidegate.usercode.fingerprint import DigestOf, Fingerprint, fetched_digest
from tidegate.usercode.looks import Snapshot
from tidegate.usercode.places import Places
from tidegate.usercode.settings import changed as changed_settings

_MAX_SNAPSHOTS = 64
_MAX_NAMED_FILES = 16
"""Of more, each call is likely to read only some, and their folders are watched instead."""
_INSTALLS = ("conda", "container", "image_uri", "pip", "uv")
_OF_TIMES = {"getmtime", "getctime", "st_mtime", "st_mtime_ns", "st_ctime", "st_ctime_ns"}
_MAY_READ = re.compile(
    r"(?i)open|read(?!y)|load|file|path|dir\b|glob\b|walk|\bstat\b|scan|environ|getenv|parse_\w*args"
    r"|rand|rng|sample|shuffle|choice|uuid|secrets|subprocess|system|sql|connect|import|globals|eval"
)
"""Release 0.3.0 did not note what a call has read. Its results count for code with no such name."""

_Labelled = list[tuple[str, Any]]


class Key(NamedTuple):
    digest: bytes
    classes: dict[str, type]
    """Those that the entry names, and does not hold."""
    older: bytes | None
    """Its key in release 0.3.0, if that covered all that the code can read."""


class HasReferences(Exception):
    """The arguments cannot be keyed without waiting for a value."""


class _Reach(NamedTuple):
    """All that some code reaches."""

    digest: bytes
    classes: dict[str, type]
    versions: dict[str, str]
    is_closed: bool

    @classmethod
    def of(cls, found: Fingerprint) -> _Reach:
        digest, versions = found.finish(), libraries.versions_for(frozenset(found.packages))
        used = [name for uses in found.uses for name in uses.names]
        has_versions = found.packages.intersection(versions) <= {row[0] for row in found.rows}
        is_closed = has_versions and not _MAY_READ.search(" ".join([*used, *found.library_names]))
        return cls(digest, found.lone_classes, versions, is_closed)


class Keyer:
    """Makes the keys of one function's calls. It can be sent along with the function."""

    def __init__(self, work: Any, name: str, own_env: RuntimeEnv, job_env: dict[str, Any]) -> None:
        self._work, self.name = work, name
        variables = job_env.get("env_vars", {}) | dict(own_env.env_vars)
        settings = {k: v for k, v in variables.items() if not k.startswith(("TIDEGATE_", "RAY_"))}
        settings |= {k: v for k, v in (job_env | own_env.for_ray()).items() if k in _INSTALLS}
        found = Fingerprint()
        try:
            own, env = self._encode(found, settings)
            self._reach = _Reach.of(found)
        except Unkeyable as problem:
            raise TypeError(
                f"cache= cannot tell when {name}() has changed: {problem}. Create that inside a "
                "function, or give its class a __getstate__ that returns what identifies it."
            ) from problem.__cause__
        self._older = self._prefix = xxh3_128_digest(own + env + self._reach.digest)
        if "polars" in found.packages:
            older = Fingerprint(pickles_polars=True)
            self._older = xxh3_128_digest(
                b"".join([*self._encode(older, settings), older.finish()])
            )
        unusual = changed_settings(found.packages, {n for uses in found.uses for n in uses.names})
        changed = {f"a setting of {module}": value for module, value in unusual.items()}
        self._salt = _salt(self._reach.versions | changed)
        self.classes = self._reach.classes
        self.parts = _parts(found, self._reach.versions) | {
            **changed,
            name: own.hex(),
            "the runtime_env": env.hex(),
        }
        """What the key is made of, by names that say what has changed."""
        self.outside = _outside(found, name)
        self._is_closed = self._reach.is_closed and not (changed or any(self.outside.named[:3]))
        self.identity = xxh3_128_digest(repr((self._prefix, self._salt, self.outside)).encode())
        self._reaches: dict[object, tuple[_Reach, Snapshot]] = {}
        """Of the code that arguments bring, such as their classes."""

    def _encode(self, found: Fingerprint, settings: dict[str, Any]) -> tuple[bytes, bytes]:
        own = found.encode(self._work, self.name, is_global=True)
        return own, found.encode(sorted(settings.items()), "runtime_env")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reaches": {}, "parts": {}}

    def of_item(self, item: Any) -> Key:
        """For a call with one argument, in a map. That sends each class once, as it then is."""
        if type(item) in ATOMS:
            encoded = marshal.dumps(item, MARSHAL_VERSION)
            if len(encoded) <= SHORT_BYTES:  # What follows comes to the same, five times as slowly.
                digest = xxh3_128_digest(self._prefix + encoded)
                older = xxh3_128_digest(self._older + encoded) if self._is_closed else None
                return Key(xxh3_128_digest(digest + self._salt), self.classes, older)
        return self._key([("item", item)], None, fetched_digest, are_classes_fixed=True)

    def of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_wait: bool) -> Key:
        """Unless `may_wait`, raise HasReferences if there is one among the arguments."""
        short = as_given = _labelled(args, kwargs)
        if kwargs or getattr(self._work, "__defaults__", True):
            try:
                signature = lazy_annotations.signature(self._work, follow_wrapped=False)
                bound = signature.bind(*args, **kwargs)
                as_given = _labelled(bound.args, bound.kwargs)
                short = _labelled(*_without_defaults(bound))
            except (TypeError, ValueError):  # It has no signature to go by.
                pass
        differs = len(short) != len(as_given)
        return self._key(
            short, as_given if differs else None, fetched_digest if may_wait else _refuse
        )

    def _key(
        self,
        labelled: _Labelled,
        as_given: _Labelled | None,
        digest_of: DigestOf,
        are_classes_fixed: bool = False,
    ) -> Key:
        found = Fingerprint(digest_of)
        try:
            digest, reach = self._digest(self._prefix, found, labelled, are_classes_fixed)
            older: bytes | None = digest
            if not self._is_closed or not (reach is None or reach.is_closed):
                older = None
            elif as_given or self._older != self._prefix or "polars" in found.packages:
                again = Fingerprint(digest_of, pickles_polars=True)
                older = self._digest(self._older, again, as_given or labelled, are_classes_fixed)[0]
        except Unkeyable as problem:
            raise TypeError(
                f"cache= cannot tell this call of {self.name}() from others: {problem}. Pass "
                "what identifies it, or give its class a __getstate__ that returns that."
            ) from problem.__cause__
        if reach is None:
            return Key(xxh3_128_digest(digest + self._salt), self.classes, older)
        salted = xxh3_128_digest(digest + self._salt + _salt(reach.versions))
        return Key(salted, reach.classes | self.classes, older)

    def _digest(
        self, encoded: bytes, found: Fingerprint, labelled: _Labelled, are_classes_fixed: bool
    ) -> tuple[bytes, _Reach | None]:
        for label, value in labelled:
            is_keyword = type(value) is _Keyword
            encoded += b"=%s;" % value.encode() if is_keyword else found.encode(value, label)
        if not (found.met or found.rows):
            return xxh3_128_digest(encoded), None
        start = tuple(found.met), frozenset(found.rows), found.pickles_polars
        known = self._reaches.get(start)
        is_fixed = are_classes_fixed and all(isinstance(each, type) for each in start[0])
        if known is None or not (is_fixed or not known[1].has_changed(must_look=True)):
            self._reaches.pop(start, None)
            known = cached(self._reaches, start, lambda: self._follow(found), _MAX_SNAPSHOTS)
        return xxh3_128_digest(encoded + b"+" + known[0].digest), known[0]

    def _follow(self, found: Fingerprint) -> tuple[_Reach, Snapshot]:
        met, reach, places = tuple(found.met), _Reach.of(found), Places()
        places.add_root(met)
        return reach, Snapshot(places, self.name)


class _Keyword(str):
    __slots__ = ()


def _labelled(args: Iterable[Any], kwargs: dict[str, Any]) -> _Labelled:
    labelled = [(f"args[{index}]", arg) for index, arg in enumerate(args)]
    for name, arg in kwargs.items():
        labelled += [("", _Keyword(name)), (name, arg)]
    return labelled


def _without_defaults(bound: inspect.BoundArguments) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters = bound.signature.parameters
    is_in_order = any(
        parameters[name].kind
        in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL)
        for name in bound.arguments
    )
    for name, value in list(bound.arguments.items()):
        default = parameters[name].default
        is_same = value is default or (
            _is_constant(default) and _is_constant(value) and repr(value) == repr(default)
        )
        if is_same and (not is_in_order or parameters[name].kind == inspect.Parameter.KEYWORD_ONLY):
            del bound.arguments[name]
    return bound.args, bound.kwargs


def _is_constant(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_constant, value)))


def _refuse(_: ObjectRef[Any]) -> bytes:
    raise HasReferences


def _salt(versions: dict[str, str]) -> bytes:
    return xxh3_128_digest(repr(sorted(versions.items())).encode())


def _parts(found: Fingerprint, versions: dict[str, str]) -> dict[str, str]:
    parts = {f"the version of {name}": version for name, version in versions.items()}
    for *place, value in found.rows:
        if len(place) == 1:
            parts[f"the version of {place[0]}"] = str(value)
        elif type(value) is bytes:
            owner, name = map(str, place)
            label = (
                f"{owner}.{name}"
                if name
                else f"the class {owner.split(':')[1 % (owner.count(':') + 1)]}"
            )
            parts[label.removeprefix("__main__.")] = value.hex()
    return parts


def _outside(found: Fingerprint, name: str) -> Outside:
    constants = sorted({text for uses in found.uses for text in uses.texts})
    named = names.named_by([*found.texts.items(), *((text, False) for text in constants)])
    if len(named.files) > _MAX_NAMED_FILES:
        parents = {os.path.dirname(path) or "." for path in named.files}
        named = named._replace(files=(), parents=(*named.parents, *parents), texts=frozenset())
    own = {reads.COMMAND_LINE: "\0".join(sys.argv[1:]), reads.FOLDER: os.getcwd()}
    own[reads.VARIABLES] = "\0".join(lasting_variables())
    is_native = bool(found.packages - sys.stdlib_module_names) or "ctypes" in found.packages
    asks = any(not _OF_TIMES.isdisjoint(uses.names) for uses in found.uses)
    return Outside(name, reads.digests_of({**os.environ, **own}), named, is_native, asks)
