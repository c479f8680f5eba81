"""The key of a call, and whether a worker runs the code that the key describes."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from tidegate._bounded import cached
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import RuntimeEnv
from tidegate.usercode import lazy_annotations
from tidegate.usercode.content import ATOMS, MARSHAL_VERSION, SHORT_BYTES, Unkeyable
from tidegate.usercode.reach import Check, Reach
from tidegate.usercode.snapshots import Snapshot

_MAX_REHASHED = 200
"""How many objects of the function's globals are hashed again before each call."""
_MAX_SNAPSHOTS = 64
_MAX_REFERENCES = 4096
_INSTALLS = ("conda", "container", "image_uri", "pip", "uv")

_by_reference: dict[str, bytes] = {}
_verdicts: dict[Check, bool] = {}


class Key(NamedTuple):
    digest: bytes
    classes: dict[str, type]
    """Those that the entry names, and does not hold."""
    checks: tuple[Check, ...]
    """Those that the arguments add to the function's."""


class HasReferences(Exception):
    """The arguments cannot be keyed without waiting for a value."""


class Keyer:
    """Makes the keys of one function's calls. It can be sent along with the function."""

    def __init__(self, work: Any, name: str, own_env: RuntimeEnv, job_env: dict[str, Any]) -> None:
        self._work, self._name = work, name
        variables = job_env.get("env_vars", {}) | dict(own_env.env_vars)
        settings = {k: v for k, v in variables.items() if not k.startswith(("TIDEGATE_", "RAY_"))}
        settings |= {k: v for k, v in (job_env | own_env.for_ray()).items() if k in _INSTALLS}
        reach = Reach(_fetched_digest)
        try:
            encoded = reach.encode(work, name) + reach.encode(
                sorted(settings.items()), "runtime_env"
            )
            self._code = Snapshot(reach, _fetched_digest)
        except Unkeyable as problem:
            raise TypeError(
                f"cache= cannot tell when {name}() has changed: {problem}. Create that inside a "
                "function, or give its class a __getstate__ that returns what identifies it."
            ) from problem.__cause__
        self._prefix = xxh3_128_digest(encoded + self._code.digest)
        self.classes, self.checks = self._code.classes, self._code.checks
        self._snapshots: dict[object, Snapshot] = {}
        """Of the code that arguments bring, such as their classes."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_snapshots": {}}

    def is_current(self) -> bool:
        return self._code.is_current(_MAX_REHASHED)

    def of_item(self, item: Any) -> Key:
        """For a call with one argument, in a map. That sends each class once, as it then is."""
        if type(item) in ATOMS:
            encoded = marshal.dumps(item, MARSHAL_VERSION)
            if len(encoded) <= SHORT_BYTES:  # What follows comes to the same, five times as slowly.
                return Key(xxh3_128_digest(self._prefix + encoded), self.classes, ())
        return self._key([("item", item)], _fetched_digest, are_classes_fixed=True)

    def of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_wait: bool) -> Key:
        """Unless `may_wait`, raise HasReferences if there is one among the arguments."""
        if kwargs:
            try:
                signature = lazy_annotations.signature(self._work, follow_wrapped=False)
                bound = signature.bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            except (TypeError, ValueError):  # It has no signature to go by.
                pass
        labelled = [(f"args[{index}]", arg) for index, arg in enumerate(args)]
        for name, arg in kwargs.items():
            labelled += [("", _Keyword(name)), (name, arg)]
        return self._key(labelled, _fetched_digest if may_wait else _refuse, False)

    def _key(
        self,
        labelled: list[tuple[str, Any]],
        digest_of: Callable[[ObjectRef[Any]], bytes],
        are_classes_fixed: bool,
    ) -> Key:
        reach, encoded = Reach(digest_of), self._prefix
        try:
            for label, value in labelled:
                is_keyword = type(value) is _Keyword
                encoded += b"=%s;" % value.encode() if is_keyword else reach.encode(value, label)
            if not any(start := reach.start):
                return Key(xxh3_128_digest(encoded), self.classes, ())
            code = self._snapshots.get(start)
            is_fixed = are_classes_fixed and all(isinstance(each, type) for each in start[0])
            if code is None or not (is_fixed or code.is_current()):
                self._snapshots.pop(start, None)
                code = cached(
                    self._snapshots, start, lambda: Snapshot(reach, digest_of), _MAX_SNAPSHOTS
                )
        except Unkeyable as problem:
            raise TypeError(
                f"cache= cannot tell this call of {self._name}() from others: {problem}. Pass "
                "what identifies it, or give its class a __getstate__ that returns that."
            ) from problem.__cause__
        digest = xxh3_128_digest(encoded + b"+" + code.digest)
        return Key(digest, code.classes | self.classes, code.checks)


class _Keyword(str):
    __slots__ = ()


def _refuse(_: ObjectRef[Any]) -> bytes:
    raise HasReferences


def _fetched_digest(ref: ObjectRef[Any]) -> bytes:
    def digest() -> bytes:
        engine, reach = current.connected(), Reach(_fetched_digest)
        assert engine is not None
        return reach.encode(engine.get([ref], None)[0], " -> its value") + reach.finish()

    return cached(_by_reference, ref.hex(), digest, _MAX_REFERENCES)


def first_difference(checks: Iterable[Check]) -> str | None:
    """In a worker, before the call: name what it has imported otherwise than the key has it.

    The first look counts, since the calls may then change their module's state.
    """
    for check in checks:
        if check not in _verdicts:
            try:
                found = Reach(_fetched_digest).digest_for_check(check.module, check.name)
            except Exception:
                found = b""
            _verdicts[check] = found == check.digest
        if not _verdicts[check]:
            return f"{check.module}.{check.name}"
    return None


def difference_warning(name: str, difference: str) -> str:
    return (
        f"Results of {name}() are not kept, because a worker has another {difference} than its "
        "caller. Its file was edited and not reloaded, or the caller has changed the module, which "
        "workers do not see. Pass such a value as an argument, or start the program again."
    )
