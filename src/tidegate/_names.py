"""Help for names that were mistyped or packages that are missing."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `known`, or lists them all."""
    import difflib

    names = sorted(name for name in known if name[:1] != "_" or wrong[:1] == "_")
    nearest = difflib.get_close_matches(wrong, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with tidegate's extra {extra!r}. "
            f"In a clone of tidegate, run: pip install '.[{extra}]'",
            name=error.name,
        ) from None
