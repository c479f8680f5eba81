# mypy: disable-error-code="overload-overlap"
# What type checkers see of `remote` and `method`. None of this exists when a program runs.

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import (
    Any,
    Concatenate,
    Generic,
    Never,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from tidegate.api.actors import ActorClass, ActorHandle
from tidegate.api.functions import RemoteFunction
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator

P = ParamSpec("P")
Q = ParamSpec("Q")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
R = TypeVar("R")
T = TypeVar("T")
A_contra = TypeVar("A_contra", contravariant=True)
F_co = TypeVar("F_co", covariant=True)
R_co = TypeVar("R_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)

_Or: TypeAlias = T | ObjectRef[T]
_Size: TypeAlias = float | str | None

class _Options(TypedDict, total=False):
    _labels: Mapping[str, str] | None
    enable_task_events: bool | None
    name: str | None

class _ProcessOptions(_Options, total=False):
    accelerator_type: str | None
    fallback_strategy: Sequence[Mapping[str, Any]] | None
    label_selector: Mapping[str, str] | None
    max_memory: _Size
    memory: _Size
    num_cpus: float | None
    num_gpus: float | None
    placement_group: Any
    placement_group_bundle_index: int | None
    placement_group_capture_child_tasks: bool | None
    priority: int | None
    resources: Mapping[str, float] | None
    runtime_env: Mapping[str, Any] | None
    scheduling_strategy: Any

class _CallOptions(_Options, total=False):
    _generator_backpressure_num_objects: int | None
    retry_exceptions: bool | Sequence[type[BaseException]] | None

# `num_returns` changes the result's type, so it has overloads of its own.
class TaskOptions(_ProcessOptions, _CallOptions, total=False):
    cache: bool | str | os.PathLike[str] | None
    max_calls: int | None
    max_retries: int | None
    retry_backoff_s: float | None
    timeout_s: float | None

class MethodOptions(_CallOptions, total=False):
    concurrency_group: str | None
    max_task_retries: int | None

class ActorOptions(_ProcessOptions, total=False):
    allow_out_of_order_execution: bool | None
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every_s: float | None
    concurrency_groups: Mapping[str, int] | None
    get_if_exists: bool | None
    lifetime: str | None
    max_concurrency: int | None
    max_pending_calls: int | None
    max_restarts: int | None
    max_task_retries: int | None
    namespace: str | None
    object_store_memory: _Size

class AnyOptions(TaskOptions, ActorOptions, total=False): ...

class _Variadic(Protocol[A_contra]):
    def __call__(self, *args: A_contra) -> Any: ...

# A type cannot be mapped over a ParamSpec, so each count of leading references has an overload.
class _Remote(Generic[F_co, R_co]):
    @overload
    def remote(self: _Remote[Callable[Q, Any], R], /, *args: Q.args, **kwargs: Q.kwargs) -> R: ...
    @overload
    def remote(
        self: _Remote[Callable[Concatenate[A, Q], Any], R],
        a: _Or[A],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def remote(
        self: _Remote[Callable[Concatenate[A, B, Q], Any], R],
        a: _Or[A],
        b: _Or[B],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def remote(
        self: _Remote[Callable[Concatenate[A, B, C, Q], Any], R],
        a: _Or[A],
        b: _Or[B],
        c: _Or[C],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def remote(
        self: _Remote[Callable[Concatenate[A, B, C, D, Q], Any], R],
        a: _Or[A],
        b: _Or[B],
        c: _Or[C],
        d: _Or[D],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def remote(
        self: _Remote[Callable[Concatenate[A, B, C, D, E, Q], Any], R],
        a: _Or[A],
        b: _Or[B],
        c: _Or[C],
        d: _Or[D],
        e: _Or[E],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def remote(
        self: _Remote[Callable[Concatenate[A, B, C, D, E, F, Q], Any], R],
        a: _Or[A],
        b: _Or[B],
        c: _Or[C],
        d: _Or[D],
        e: _Or[E],
        f: _Or[F],
        /,
        *args: Q.args,
        **kwargs: Q.kwargs,
    ) -> R: ...
    @overload
    def remote(self: _Remote[_Variadic[A], R], first: ObjectRef[A], /, *args: _Or[A]) -> R: ...

# A plain call is reported. As `NoReturn`, it would only have the lines after it go unchecked.
class Task(_Remote[Callable[P, Any], R_co], RemoteFunction[R_co], Generic[P, R_co]):
    def __call__(self, *, use_remote: Never) -> Any: ...
    @overload  # type: ignore[override]
    def options(
        self, *, num_returns: int | str | None, **options: Unpack[TaskOptions]
    ) -> Task[P, Any]: ...
    @overload
    def options(self, **options: Unpack[TaskOptions]) -> Self: ...

class Actors(_Remote[F_co, ActorHandle[T]], ActorClass[T], Generic[F_co, T]):
    def __call__(self, *, use_remote: Never) -> Any: ...
    def options(self, **options: Unpack[ActorOptions]) -> Self: ...  # type: ignore[override]

class Method(_Remote[Callable[P, Any], R_co], Generic[P, T_co, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...
    def bind(self, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def options(
        self, *, num_returns: int | str | None, **options: Unpack[MethodOptions]
    ) -> Method[P, T_co, Any]: ...
    @overload
    def options(self, **options: Unpack[MethodOptions]) -> Self: ...

MYPY = False

# mypy finds a constructor's parameters only by this protocol, and pyright only by `type[T]`.
if MYPY:
    class Class(Protocol[P, T_co]):
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...
        def mro(self) -> list[type]: ...

else:
    class Class(Generic[P, T_co]): ...

class Decorator(Protocol):
    @overload
    def __call__(self, target: Class[P, T], /) -> Actors[Callable[P, Any], T]: ...
    @overload
    def __call__(self, target: type[T], /) -> Actors[type[T], T]: ...
    @overload
    def __call__(self, target: Callable[P, Never], /) -> Task[P, ObjectRef[Any]]: ...
    @overload
    def __call__(self, target: Callable[P, Iterator[T]], /) -> Task[P, ObjectRefGenerator[T]]: ...
    @overload
    def __call__(self, target: Callable[P, T], /) -> Task[P, ObjectRef[T]]: ...

class CountDecorator(Protocol):
    def __call__(self, target: Callable[P, Any], /) -> Task[P, Any]: ...

class MethodDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /
    ) -> Method[P, Coroutine[Any, Any, T], ObjectRef[T]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], Iterator[T]], /
    ) -> Method[P, Iterator[T], ObjectRefGenerator[T]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], AsyncIterator[T]], /
    ) -> Method[P, AsyncIterator[T], ObjectRefGenerator[T]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Any, P], T], /
    ) -> Method[P, T, ObjectRef[T]]: ...

class MethodCountDecorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], T], /) -> Method[P, T, Any]: ...
