"""Libraries' settings: how to read them in a caller, and how to set them in a worker."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, get_args

Filter = tuple[str, str | None, tuple[str, str], Any, int]


class Setting(NamedTuple):
    get: Callable[[Any], Any]
    """It takes the module, and runs at each call. What it returns is compared, and pickled."""
    set: Callable[[Any, Any], object]


def _get_decimal(decimal: Any) -> Any:
    context = decimal.getcontext()
    limits = context.Emin, context.Emax, context.capitals, context.clamp
    return context.prec, context.rounding, *limits, context.traps.copy()


def _set_decimal(decimal: Any, value: Any) -> None:
    decimal.setcontext(decimal.Context(*value[:-1], traps=value[-1]))


_DIALECT = (
    "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict"
)
_STANDARD_DIALECTS = 3


def _get_csv(csv: Any) -> Any:
    dialects = {
        name: {part: getattr(csv.get_dialect(name), part) for part in _DIALECT.split()}
        for name in csv.list_dialects()[_STANDARD_DIALECTS:]
    }
    return csv.field_size_limit(), dialects


def _set_csv(csv: Any, value: Any) -> None:
    csv.field_size_limit(value[0])
    for name, parts in value[1].items():
        csv.register_dialect(name, **parts)


def _set_sys(_: Any, value: Any) -> None:
    sys.setrecursionlimit(value[0])
    sys.set_int_max_str_digits(value[1])


def _set_numpy(numpy: Any, value: Any) -> None:
    numpy.seterr(**value[0])
    numpy.set_printoptions(**value[1])


def _set_pandas(pandas: Any, wanted: dict[str, Any]) -> None:
    waiting = [("", wanted, vars(pandas.options)["d"])]
    with warnings.catch_warnings(action="ignore"):  # The caller has heard which are deprecated.
        for prefix, theirs, ours in waiting:
            for name in theirs.keys() & ours.keys():
                if type(theirs[name]) is dict:
                    waiting.append((f"{prefix}{name}.", theirs[name], ours[name]))
                elif theirs[name] != ours[name]:
                    pandas.set_option(prefix + name, theirs[name])


def _get_torch(torch: Any) -> Any:
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return torch.get_default_dtype(), torch.backends.cudnn.deterministic, *modes


def _set_torch(torch: Any, value: Any) -> None:
    dtype, torch.backends.cudnn.deterministic, has_grad, is_deterministic = value
    torch.set_default_dtype(dtype)
    torch.set_grad_enabled(has_grad)
    if is_deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(is_deterministic)  # It imports much.


def _set_mpmath(mpmath: Any, value: Any) -> None:
    mpmath.mp.prec, mpmath.mp.pretty, mpmath.mp.trap_complex, mpmath.iv.prec = value


BY_MODULE = {
    "sys": Setting(lambda _: (sys.getrecursionlimit(), sys.get_int_max_str_digits()), _set_sys),
    "csv": Setting(_get_csv, _set_csv),
    "decimal": Setting(_get_decimal, _set_decimal),
    "mpmath": Setting(
        lambda m: (m.mp.prec, m.mp.pretty, m.mp.trap_complex, m.iv.prec), _set_mpmath
    ),
    "numpy": Setting(lambda numpy: (numpy.geterr(), numpy.get_printoptions()), _set_numpy),
    "pandas": Setting(lambda pandas: vars(pandas.options)["d"], _set_pandas),
    "sklearn": Setting(lambda s: s.get_config(), lambda s, value: s.set_config(**value)),
    "torch": Setting(_get_torch, _set_torch),
}


# On the inline engine, where a call shares all but those that each thread has for itself.


def _set_numpy_of_thread(numpy: Any, value: Any) -> None:
    numpy.seterr(**value[0])
    if numpy.lib.NumpyVersion(numpy.__version__) >= "2.1.0":
        numpy.set_printoptions(**value[1])


_OF_THREADS: dict[str, Callable[[Any, Any], object]] = {
    "decimal": _set_decimal,
    "numpy": _set_numpy_of_thread,
    "sklearn": BY_MODULE["sklearn"].set,
    "torch": lambda torch, value: torch.set_grad_enabled(value[2]),
}


def of_loaded(names: Iterable[str]) -> list[tuple[str, Any, Any]]:
    """Return the name, the module and the settings of each of these that is imported."""
    found = []
    for name in names:
        if (module := sys.modules.get(name)) is not None:
            with contextlib.suppress(AttributeError, KeyError):  # Half imported, or the user's.
                found.append((name, module, BY_MODULE[name].get(module)))
    return found


def of_this_thread() -> dict[str, Any]:
    return {name: value for name, _, value in of_loaded(_OF_THREADS)}


def set_for_this_thread(values: dict[str, Any]) -> None:
    for name in values.keys() & _OF_THREADS.keys() & sys.modules.keys():
        _OF_THREADS[name](sys.modules[name], values[name])


# What is not as the library has it at first, and so is part of a cache's key.

_NUMPY_AT_FIRST = {"precision": 8, "threshold": 1000, "linewidth": 75, "suppress": False}
_CSV_FIELD_BYTES = 131_072
_SHOWN_BY_PANDAS = "display.", "styler.", "plotting."


def _changed_in_decimal(decimal: Any) -> Any:
    def parts(context: Any) -> dict[str, Any]:
        traps = sorted(signal.__name__ for signal, is_set in context.traps.items() if is_set)
        limits = context.Emin, context.Emax, context.capitals, context.clamp
        return {"prec": context.prec, "rounding": context.rounding, "": (limits, traps)}

    return _differing(parts(decimal.getcontext()), parts(decimal.DefaultContext))


def _changed_in_numpy(numpy: Any) -> Any:
    raised = sorted(name for name, action in numpy.geterr().items() if action == "raise")
    return raised + _differing(numpy.get_printoptions(), _NUMPY_AT_FIRST)


def _changed_in_pandas(pandas: Any) -> Any:
    registered = getattr(pandas._config.config, "_registered_options", {})
    at_first = {n: o.defval for n, o in registered.items() if not n.startswith(_SHOWN_BY_PANDAS)}
    options = vars(pandas.options)["d"]
    now = {name: functools.reduce(dict.get, name.split("."), options) for name in at_first}
    return _differing(now, at_first)


def _changed_in_torch(torch: Any) -> Any:
    now = {"dtype": torch.get_default_dtype(), "grad": torch.is_grad_enabled()}
    return _differing(now, {"dtype": torch.float32, "grad": True})


def _changed_in_warnings(_: Any) -> Any:
    """Only an error changes a result, and a filter of its category may stand before it."""
    filters = described(warnings.filters)
    raised = {each[2] for each in filters if each[0] == "error"}
    return [each for each in filters if each[2] in raised]


def _differing(now: dict[str, Any], at_first: dict[str, Any]) -> list[Any]:
    return sorted((name, now[name]) for name, value in at_first.items() if now[name] != value)


_CHANGED: dict[str, Callable[[Any], Any]] = {
    "sys": lambda _: [sys.getrecursionlimit(), sys.get_int_max_str_digits()],
    "csv": lambda csv: [each for each in _get_csv(csv) if each and each != _CSV_FIELD_BYTES],
    "decimal": _changed_in_decimal,
    "mpmath": lambda m: _differing({"mp": m.mp.prec, "iv": m.iv.prec}, {"mp": 53, "iv": 53}),
    "numpy": _changed_in_numpy,
    "pandas": _changed_in_pandas,
    "sklearn": lambda s: _differing(s.get_config(), getattr(s._config, "_global_config", {})),
    "torch": _changed_in_torch,
    "warnings": _changed_in_warnings,
}
_ASKING_SYS = "getrecursionlimit", "get_int_max_str_digits"
"""Notebooks change these limits. For code that does not ask for them, they only cause errors."""
_OF_NUMBERS = "decimal", "mpmath"
"""Code can compute with these and never name them."""


def changed(packages: set[str], names: set[str]) -> dict[str, str]:
    """A library that is not loaded counts as one whose settings are untouched."""
    found, packages = {}, packages - {"sys"}
    if not names.isdisjoint(_ASKING_SYS):
        packages.add("sys")
    for name, read in _CHANGED.items():
        module = sys.modules.get(name) if name in packages or name in _OF_NUMBERS else None
        is_whole = not getattr(getattr(module, "__spec__", None), "_initializing", False)
        if module is not None and is_whole and (value := read(module)):
            found[name] = repr(value)
    return found


# Warning filters. They name their categories, so that a worker imports no library for one.


def described(filters: Any) -> list[Filter]:
    return [
        (action, text and text.pattern, _name_of(category), _pattern_of(module), line)
        for action, text, category, module, line in _one_category_each(filters)
    ]


def _one_category_each(filters: Any) -> list[Any]:
    """`simplefilter` takes whatever `issubclass` does, such as a tuple."""
    found = []
    for action, text, category, *rest in filters:
        if isinstance(category, type):
            found.append((action, text, category, *rest))
        else:
            parts = category if isinstance(category, tuple) else get_args(category)
            found += _one_category_each([(action, text, each, *rest) for each in parts])
    return found


def _name_of(category: type) -> tuple[str, str]:
    return vars(category).get("stands_for") or (category.__module__, category.__qualname__)


def _pattern_of(module: Any) -> Any:
    """Python's own filters have a module's name there, and all others a pattern."""
    return (module.pattern,) if isinstance(module, re.Pattern) else module


class _Named(type):
    stands_for: tuple[str, str]

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.stands_for in map(_name_of, other.__mro__)


def set_filters(before: list[Filter], wanted: list[Filter]) -> None:
    """The caller's come first, and then those that this process's own imports have added."""
    filters: Any = warnings.filters
    known = dict(zip(described(filters), _one_category_each(filters), strict=True))
    own = [entry for named, entry in known.items() if named not in before and named not in wanted]
    made = [known.get(each) or _made(*each) for each in wanted]
    if filters != [*made, *own]:
        warnings.resetwarnings()
        filters[:] = [*made, *own]


def _made(action: str, text: str | None, name: tuple[str, str], module: Any, line: int) -> Any:
    category = getattr(sys.modules["builtins"], name[1]) if name[0] == "builtins" else None
    category = category or _Named(name[1], (Warning,), {"stands_for": name})
    module = re.compile(module[0]) if type(module) is tuple else module
    return action, text and re.compile(text, re.IGNORECASE), category, module, line
