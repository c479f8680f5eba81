"""`put`, `get`, `wait` and `cancel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from tidegate import _doubts
from tidegate.api import checks
from tidegate.api.lifecycle import before_cancel_all, engine
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef, ObjectRefGenerator
from tidegate.exceptions import ENDED_SESSION, RayError, RaySystemError

T = TypeVar("T")
W = TypeVar("W", bound="ObjectRef[Any] | ObjectRefGenerator[Any]")


def put(value: T) -> ObjectRef[T]:
    """Store a copy of `value`, to be passed to many tasks without being sent each time."""
    if isinstance(value, ObjectRef):
        raise TypeError("put() was given an ObjectRef. Pass it on as it is, or put it in a list.")
    return (current.engine or engine()).put(value)


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(
    object_refs: ObjectRefGenerator[T], *, timeout: float | None = None
) -> ObjectRefGenerator[T]: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Wait for a reference's value, or for a list's. Arrays come back read-only, and uncopied.

    Raises what the task raised, or GetTimeoutError after `timeout` seconds.
    """
    if timeout is not None:
        timeout = None if timeout == -1 else checks.timeout(timeout)  # Ray's "for ever".
    single = isinstance(object_refs, ObjectRef)
    if not single and isinstance(object_refs, ObjectRefGenerator):
        return object_refs  # So that a program written for num_returns="dynamic" works.
    refs = (object_refs,) if single else _checked_list(object_refs)
    try:
        if _doubts.is_pacing:
            _doubts.before_wait(refs)
        values = (current.engine or engine()).get(refs, timeout)
    except RayError as error:
        # It ends at the caller's line, or on the inline engine, in the call's own frames.
        # A bare `raise` adds no frame.
        error.__traceback__ = vars(error).pop("_live_frames", None)
        raise
    except AttributeError as error:
        if any(error.obj is ref for ref in refs):  # It is another engine's.
            raise RaySystemError(ENDED_SESSION) from None
        raise
    return values[0] if single else values


def _checked_list(object_refs: Any) -> Sequence[ObjectRef[Any]]:
    if not isinstance(object_refs, list | tuple):
        raise ValueError(f"get() takes an ObjectRef or a list of them, not {_kind(object_refs)}.")
    for kind in set(map(type, object_refs)):
        if not issubclass(kind, ObjectRef):
            odd = next(item for item in object_refs if type(item) is kind)
            raise TypeError(f"get() takes a list of ObjectRefs, and this one holds {_kind(odd)}.")
    return object_refs


def wait(
    ray_waitables: list[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Wait until `num_returns` are ready, or for `timeout` seconds. Return those, and the rest.

    Both lists keep the order given. A generator is ready when its next item is. With
    `fetch_local`, a value counts only once it is on this node.
    """
    if not isinstance(ray_waitables, list):
        raise TypeError(f"wait() takes a list of ObjectRefs, not {_kind(ray_waitables)}.")
    if timeout is not None:
        timeout = checks.timeout(timeout)
    if not ray_waitables:
        return [], []
    if type(num_returns) is not int:
        num_returns = checks.count(num_returns, "num_returns")
    if not 0 < num_returns <= len(ray_waitables):
        raise ValueError(
            f"num_returns must be from 1 to the {len(ray_waitables)} given, not {num_returns}."
        )
    if _doubts.is_pacing:
        _doubts.before_wait()
    return engine().wait(ray_waitables, num_returns, timeout, fetch_local)


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any],
    *,
    force: bool = False,
    recursive: bool = True,
) -> None:
    """Cancel a task or an actor's call, and with `recursive` what it started. It is not retried.

    A running task gets a KeyboardInterrupt, or with `force` has its worker killed. A running
    async method is cancelled. A running plain method can look at the context's `is_canceled()`.
    """
    if not isinstance(ray_waitable, ObjectRef | ObjectRefGenerator):
        raise TypeError(
            f"cancel() takes an ObjectRef, not {_kind(ray_waitable)}. For an actor, use kill()."
        )
    engine().cancel(ray_waitable, checks.flag(force, "force"), checks.flag(recursive, "recursive"))


def cancel_all(*, force: bool = False) -> None:
    """Cancel the program's unfinished tasks and calls to actors, also those that nobody holds.

    Each is treated as by `cancel`, and actors live on. `force` is for the tasks alone.
    """
    now = current.engine
    if now is not None and not now.is_driver:
        raise RuntimeError("cancel_all() is for a driver. In a task or an actor, use cancel().")
    checks.flag(force, "force")
    if now is not None:
        for cancel_unsent in list(before_cancel_all):
            cancel_unsent()
        now.cancel_all(force)


def _kind(value: object) -> str:
    if isinstance(value, ObjectRefGenerator):
        return "a generator, which gives references when you iterate over it"
    if isinstance(value, ObjectRef):
        return "a single one"
    return f"a value of type {type(value).__name__}"
