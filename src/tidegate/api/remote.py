"""The `@remote` decorator."""

# mypy: disable-error-code="overload-overlap"
from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Never, ParamSpec, TypeVar, Unpack, overload

from tidegate.api.actors import ActorClass
from tidegate.api.functions import RemoteFunction
from tidegate.engine.protocol import Code
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator
from tidegate.usercode.function_names import name_of

if TYPE_CHECKING:
    from tidegate.api import typed

P = ParamSpec("P")
T = TypeVar("T")


@overload
def remote(target: typed.Class[P, T], /) -> typed.Actors[Callable[P, Any], T]: ...
@overload
def remote(target: type[T], /) -> typed.Actors[type[T], T]: ...
@overload  # For a result of unknown type, which pyright would take for a generator's.
def remote(target: Callable[P, Never], /) -> typed.Task[P, ObjectRef[Any]]: ...
@overload
def remote(target: Callable[P, Iterator[T]], /) -> typed.Task[P, ObjectRefGenerator[T]]: ...
@overload
def remote(target: Callable[P, T], /) -> typed.Task[P, ObjectRef[T]]: ...
@overload
def remote(
    *, num_returns: int | str, **options: Unpack[typed.TaskOptions]
) -> typed.CountDecorator: ...
@overload
def remote(**options: Unpack[typed.AnyOptions]) -> typed.Decorator: ...
def remote(target: Any = None, /, **options: Any) -> Any:
    """Make a function run as tasks, or a class as actors: `@remote` or `@remote(num_cpus=2)`."""
    if target is None:
        return functools.partial(remote, **options)
    if isinstance(target, RemoteFunction | ActorClass):
        raise TypeError(f"{target!r} is remote already. Use .options(...) to change its options.")
    if not callable(target):
        raise TypeError(
            f"@remote goes on a function or a class, not on {target!r}. Give options by keyword."
        )
    code = Code(target, name_of(target))
    return ActorClass(code, options) if isinstance(target, type) else RemoteFunction(code, options)
