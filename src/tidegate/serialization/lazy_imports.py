"""From Python 3.15, `lazy import` binds a stand-in, which the first use of its name replaces."""

from __future__ import annotations

import contextlib
import operator
import types
from typing import Any

LazyImport: Any = getattr(types, "LazyImportType", None)


def reduce(stand_in: Any) -> tuple[Any, ...]:
    """Pickle what it stands for."""
    return operator.getitem, ((stand_in.resolve(),), 0)


def resolve(namespace: dict[str, Any], name: str) -> None:
    """Do what reading the global does. An import that fails is left for the code to meet."""
    value: Any = namespace.get(name)
    if type(value) is LazyImport:
        with contextlib.suppress(Exception):
            namespace[name] = value.resolve()
