"""Quick ways to tell that a library's settings are as they were. Every call takes them."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

_OF_DECIMAL = operator.attrgetter("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps")


def peek_at(
    name: str, get: Callable[[Any], Any], module: Any, value: Any
) -> tuple[Callable[[], Any], Any]:
    """Return a function, and what it gives for as long as `get(module)` gives `value`."""
    if name == "sys":  # The recursion limit is looked at in any case.
        return sys.get_int_max_str_digits, sys.get_int_max_str_digits()
    if name == "decimal":
        context = module.getcontext
        return lambda: _OF_DECIMAL(context()), value
    if name == "numpy" and (variables := _numpys_variables()):
        errors, printing = variables
        return lambda: (errors(), printing()), (errors(), dict(printing()))
    return functools.partial(get, module), value


def _numpys_variables() -> tuple[Any, Any] | None:
    """From 2.1 it keeps both in context variables, which are read twenty times as fast."""
    errors = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
    printing = getattr(sys.modules.get("numpy._core.printoptions"), "format_options", None)
    return (errors.get, printing.get) if errors and printing else None
