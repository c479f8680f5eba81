"""The `@remote` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol, TypeVar, overload

from tidegate.api.actors import ActorClass
from tidegate.api.functions import RemoteFunction
from tidegate.engine.protocol import Code
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator

T = TypeVar("T")


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, target: Callable[..., Iterator[T] | Generator[T, Any, Any]], /
    ) -> RemoteFunction[ObjectRefGenerator[T]]: ...
    @overload
    def __call__(self, target: Callable[..., T], /) -> RemoteFunction[ObjectRef[T]]: ...


@overload
def remote(target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
@overload
def remote(  # type: ignore[overload-overlap]
    target: Callable[..., Iterator[T] | Generator[T, Any, Any]], /
) -> RemoteFunction[ObjectRefGenerator[T]]: ...
@overload
def remote(target: Callable[..., T], /) -> RemoteFunction[ObjectRef[T]]: ...
@overload
def remote(
    *, num_returns: int | str, **options: Any
) -> Callable[[Callable[..., Any]], RemoteFunction[Any]]: ...
@overload
def remote(**options: Any) -> _Decorator: ...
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
    named = target.func if isinstance(target, functools.partial) else target
    code = Code(target, getattr(named, "__name__", type(named).__name__))
    return ActorClass(code, options) if isinstance(target, type) else RemoteFunction(code, options)
