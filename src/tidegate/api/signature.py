"""Checks a call's arguments in the caller, so that a mistake fails where it was made."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tidegate._names import suggest
from tidegate.serialization import lazy_annotations
from tidegate.serialization.unsendable import UnsendableArguments, arguments_error

Parameters = tuple[tuple[str, int, bool], ...]
"""Each one's name, kind, and whether it has a default. Nothing in it needs the user's code."""

_Parameter = inspect.Parameter
_ANYTHING: Parameters = (("args", 2, False), ("kwargs", 4, False))
_MAX_REMEMBERED = 256


def parameters_of(function: Callable[..., Any], skip_first: bool = False) -> Parameters:
    try:
        # A decorator may take other arguments than the function that it wraps.
        found = list(lazy_annotations.signature(function, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return _ANYTHING
    if skip_first and found and found[0].kind < _Parameter.VAR_POSITIONAL:
        del found[0]
    return tuple((each.name, int(each.kind), each.default is not each.empty) for each in found)


def invocation_decorator(function: Callable[..., Any]) -> Callable[[Any], Any] | None:
    """Return Ray's hook around the making of each call, which runs in the caller."""
    return getattr(function, "__ray_invocation_decorator__", None)


def callers_parameters(function: Callable[..., Any], skip_first: bool = False) -> Parameters:
    return _ANYTHING if invocation_decorator(function) else parameters_of(function, skip_first)


class Signature:
    def __init__(self, name: str, parameters: Parameters) -> None:
        self._name, self._parameters = name, parameters
        self.accepted: set[object] = set()
        """Forms of call that passed: a count of arguments, or that count and the keywords."""

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        form = (len(args), *kwargs) if kwargs else len(args)
        if form in self.accepted:
            return
        signature = inspect.Signature(
            [
                _Parameter(name, kind, default=None if optional else _Parameter.empty)  # type: ignore[arg-type]
                for name, kind, optional in self._parameters
            ]
        )
        names = [name for name, kind, _ in self._parameters if kind in (1, 3)]
        takes_any = any(kind == _Parameter.VAR_KEYWORD for _, kind, _ in self._parameters)
        for keyword in kwargs:
            if keyword not in names and not takes_any:
                raise TypeError(
                    f"{self._name}() got an unexpected keyword argument {keyword!r}. "
                    f"{suggest(keyword, names)}"
                )
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no arguments"
            raise TypeError(f"{self._name}(): {error}. It takes {takes}.") from None
        if len(self.accepted) < _MAX_REMEMBERED:
            self.accepted.add(form)

    def explain(
        self, problem: UnsendableArguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TypeError:
        names = tuple(name for name, kind, _ in self._parameters if kind < 2)
        return arguments_error(self._name, names, args, kwargs, problem.cause, problem.dumps)
