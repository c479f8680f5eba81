"""Errors as values, and back."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

from tidegate import exceptions
from tidegate.embedded import wire
from tidegate.serialization.errors import pack_error, unpack_error

on_preemption: list[Callable[[], None]] = []
"""Called as the error of a preempted actor is about to be raised."""


def to_failure(error: BaseException, name: str, dumps: Callable[[Any], bytes]) -> wire.Failure:
    """Describe what the user's function `name` raised."""
    text, packed = pack_error(error, name, dumps)
    return wire.Failure("RayTaskError", text.encode(errors="backslashreplace").decode(), packed)


def of_actor(failure: wire.Failure, actor_id: str) -> wire.Failure:
    """Note whose failure it is. A `Failure` may get no new field, so this goes into its kind."""
    return wire.Failure(f"{failure.kind}@{actor_id}", failure.text, failure.packed)


def to_exception(failure: wire.Failure) -> Exception:
    cause = None if failure.packed is None else unpack_error(failure.packed)
    if cause is not None and failure.kind == "RayTaskError":
        return cause
    if failure.kind == wire.GROUP_REMOVED_WHILE_RUNNING:
        return exceptions._StoppedWithItsGroup(failure.text)
    name, _, rest = failure.kind.partition("@")
    actor_id, _, task_name = rest.partition("@")
    is_preempted, name = name == wire.ACTOR_PREEMPTED, name.partition(":")[0]
    kind = getattr(exceptions, name, None) or getattr(builtins, name)
    error: Exception = kind(failure.text)
    if isinstance(error, exceptions.RayActorError):
        error.actor_id, error.actor_init_failed = actor_id or None, cause is not None
        error.preempted = is_preempted
    for callback in on_preemption if is_preempted else ():
        callback()
    if cause is not None:
        vars(error)["cause"] = cause
    return exceptions._in_task(error, task_name) if task_name else error
