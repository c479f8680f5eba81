"""The digest of some code as it stood, and a quick way to tell whether it still stands so."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from tidegate.engine.refs import ObjectRef
from tidegate.usercode.content import ATOMS, Unkeyable
from tidegate.usercode.reach import ABSENT, Binding, Reach

_FOLLOWED = (
    *(FunctionType, BuiltinFunctionType, CodeType, ModuleType, type),
    *(staticmethod, classmethod, property, functools.cached_property),
)
"""These have bindings of their own for whatever can change in them."""


class Snapshot:
    def __init__(self, reach: Reach, digest_of: Callable[[ObjectRef[Any]], bytes]) -> None:
        self.digest, self._digest_of = reach.finish(), digest_of
        self.classes, self.checks = reach.classes, reach.checks
        self._bindings = reach.bindings
        mutable = {id(each.value): each for each in reach.bindings if _can_change(each)}
        self._contents = sorted(map(self._content_of, mutable.values()), key=lambda each: each[0])

    def _content_of(self, binding: Binding) -> tuple[int, Any, bytes]:
        digest, work = binding.digest, binding.work
        if not digest:
            digest, work = Reach(self._digest_of).encode_counting(binding.value, binding.name)
        return work, binding.value, digest

    def __getstate__(self) -> dict[str, Any]:
        """A worker's copy of the code never changes."""
        return {**vars(self), "_bindings": [], "_contents": []}

    def is_current(self, max_work: float = math.inf) -> bool:
        """Say whether no name is bound anew, and no value changed in place.

        The values are hashed again, from the smallest up, until `max_work` is spent.
        """
        for namespace, name, value, _, _ in self._bindings:
            if namespace.get(name, ABSENT) is not value:
                return False
        for work, value, digest in self._contents:
            if (max_work := max_work - work) < 0:
                break
            try:
                if Reach(self._digest_of).encode(value, "") != digest:
                    return False
            except Unkeyable:
                return False
        return True


def _can_change(binding: Binding) -> bool:
    value = binding.value
    if value is ABSENT or type(value) in ATOMS or isinstance(value, _FOLLOWED):
        return False
    return not binding.name.startswith("__") or binding.name in ("__defaults__", "__kwdefaults__")
