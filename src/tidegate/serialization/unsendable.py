"""Finds the part of a value that cannot be pickled, for the error that says so."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.engine import current

_MAX_DEPTH, _MAX_PARTS = 12, 10_000
_Dumps = Callable[[Any], object]


def find_unsendable(
    value: Any, label: str, dumps: _Dumps, depth: int = 0
) -> tuple[str, Any] | None:
    """Return the path to the innermost part that `dumps` refuses, and that part."""
    if _sends(value, dumps):
        return None
    seen = {id(value)}
    for _ in range(max(depth, _MAX_DEPTH)):
        for step, part in itertools.islice(_parts(value), _MAX_PARTS):
            if id(part) not in seen and not _sends(part, dumps):
                seen.add(id(part))
                value, label = part, label + step
                break
        else:
            break
    return label, value


def value_error(what: str, label: str, value: Any, cause: Exception, dumps: _Dumps) -> TypeError:
    """Return the error for `value`, which `what` describes and `label` names."""
    value = current.profiler.unwrapped(value) if current.profiler else value
    path, part = find_unsendable(value, label, dumps) or (label, value)
    kind = f"{type(part).__module__}.{type(part).__qualname__}".removeprefix("builtins.")
    return TypeError(
        f"Could not serialize {what}: {path} is a {kind}, which cannot be sent to another "
        f"process ({cause}). Create it where it is used, or leave it out with __getstate__."
    )


def arguments_error(
    name: str,
    parameters: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    cause: Exception,
    dumps: _Dumps,
) -> TypeError:
    """Return the error for a call of `name` with an argument that cannot be sent."""
    labels = [*parameters, *(f"args[{index}]" for index in range(len(parameters), len(args)))]
    for label, value in [*zip(labels, args, strict=False), *kwargs.items()]:
        if not _sends(value, dumps):
            return value_error(f"the argument {label!r} of {name}()", label, value, cause, dumps)
    return value_error(f"the arguments of {name}()", "args", args, cause, dumps)


class UnsendableArguments(Exception):
    """An engine's word to the API, which knows the parameters' names, that pickling failed."""

    def __init__(self, cause: Exception, dumps: _Dumps) -> None:
        self.cause = cause
        self.dumps = dumps


def _sends(value: Any, dumps: _Dumps) -> bool:
    try:
        dumps(value)
    except Exception:
        return False
    return True


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif inspect.ismethod(value):
        yield ".__self__", value.__self__
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        for name, part in {**used.globals, **used.nonlocals}.items():
            yield f" -> {name}", part
    elif hasattr(value, "__dict__"):
        for name, part in vars(value).items():
            if name not in ("__dict__", "__weakref__"):
                yield f".{name}", part
