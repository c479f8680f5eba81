"""Adds to the error of a refused write why the array is read-only, and what to do."""

from __future__ import annotations

import re
import sys
from types import TracebackType

_REFUSAL = re.compile(r"read-?only|not writ(e)?able|WRITEABLE")
_NOTE = (
    "An array that is a task's argument, or comes from get(), is read-only, since it is read in "
    "place from an object that others may read too. To change it, make a copy: array = array.copy()"
)
_is_hooked = False


def explain(error: BaseException) -> None:
    if type(error) in (ValueError, BufferError) and "numpy" in sys.modules:
        words = error.args[0] if error.args else None
        is_refusal = isinstance(words, str) and _REFUSAL.search(words)
        if is_refusal and _NOTE not in getattr(error, "__notes__", ()):
            error.add_note(_NOTE)


def explain_when_uncaught() -> None:
    """In a driver, that is the only place where we see its own errors."""
    global _is_hooked
    if _is_hooked:
        return
    _is_hooked, next_hook = True, sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        explain(error)
        next_hook(kind, error, frames)

    sys.excepthook = hook
