"""Users' exceptions on their way through Ray, and Ray's own as tidegate's classes."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import ray
import ray.cloudpickle
import ray.exceptions as theirs

from tidegate import exceptions as ours
from tidegate._version import __version__
from tidegate.engine.specs import RetryOn
from tidegate.on_ray import kv
from tidegate.serialization.errors import earns_retry, pack_error, unpack_error

_MAX_CHARACTERS_IN_TABLE = 2000
_DEATHS = (theirs.WorkerCrashedError, theirs.RayActorError)
_SOURCE = re.compile(r"(?:ray::)?(\S+)\(\) \(pid=(\d+)")
_COLOUR = re.compile(r"\x1b\[\d+m")
_NO_TIDEGATE = re.compile(r"No module named 'tidegate('|\.on_ray)|This node has tidegate \S+,")


class Carried(Exception):
    """Holds what a user's code raised, packed as on every engine. Ray's packing loses more."""

    def __init__(self, text: str, packed: bytes | None) -> None:
        super().__init__(text, packed)
        self.text, self.packed = text, packed

    def __str__(self) -> str:
        return self.text

    def unpacked(self) -> Exception:
        assert self.packed is not None
        return unpack_error(self.packed)


class Retryable(Carried):
    """The only class that Ray is told to retry on."""


class OverLimit(Carried):
    """Ray has started a task again that was stopped for its memory, and it declines to run."""

    def unpacked(self) -> Exception:
        return ours.OutOfMemoryError(self.text)


class OverTime(OverLimit):
    """Likewise for its time."""

    def unpacked(self) -> Exception:
        return ours.TaskTimeoutError(self.text)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


@functools.cache
def _keep_whole_tracebacks() -> None:
    """Ray's table of tasks keeps the last 500 characters of an error, unless it is told more."""
    if "RAY_MAX_APPLICATION_ERROR_LENGTH" not in os.environ:
        ray._private.ray_constants.MAX_APPLICATION_ERROR_LENGTH = _MAX_CHARACTERS_IN_TABLE


def carried(error: Exception, name: str, retry_on: RetryOn) -> Exception:
    """Return what to raise in a Ray worker in place of `error`."""
    if isinstance(error, theirs.AsyncioActorExit | OverLimit):
        return error
    _keep_whole_tracebacks()
    text, packed = pack_error(error, name, ray.cloudpickle.dumps)
    kind = Retryable if earns_retry(error, retry_on) else Carried
    return kind(text.encode(errors="backslashreplace").decode(), packed)


def translated(error: Exception, refs: Sequence[Any] = ()) -> Exception:
    """Return tidegate's form of an error that Ray raised, perhaps for one of its `refs`."""
    cause: Any = error.cause if isinstance(error, theirs.RayTaskError) else error
    if isinstance(cause, Carried):
        return cause.unpacked()
    if not isinstance(error, theirs.RayError):
        return error
    text = without_colour(str(cause if isinstance(cause, theirs.RayError) else error))
    if _NO_TIDEGATE.search(text):
        host = re.search(r"ip=([^,)]+)", text)
        return ours.RuntimeEnvSetupError(
            f"The Ray node{f' at {host[1]}' if host else ''} lacks tidegate {__version__}. Install "
            f"that version on every node, into the Python that runs Ray there.\n\n{text}"
        )
    if not isinstance(cause, theirs.RayError):  # Ray's own complaint about a call or its result.
        source = _SOURCE.search(text)
        name, pid = (source[1], int(source[2])) if source else ("A task", None)
        plain = ours.RayTaskError(name, text, cause, pid)
        return plain.as_instanceof_cause() if isinstance(cause, Exception) else plain
    if isinstance(cause, _DEATHS) and (blamed := _blamed(cause, refs)):
        return blamed
    names = (base.__name__ for base in type(cause).__mro__)
    kind: type[Exception] = getattr(ours, next(name for name in names if name in ours.__all__))
    made: Exception
    if issubclass(kind, ours.RayActorError):
        known = ("actor_id", "actor_init_failed", "preempted")
        made = kind(text, **{name: getattr(cause, name) for name in known if hasattr(cause, name)})
    else:
        made = kind(text)
    if cause is error:
        return made
    source = _SOURCE.search(without_colour(str(error)))
    return ours._in_task(made, source[1] if source else "A task")


def _blamed(death: Exception, refs: Sequence[Any]) -> Exception | None:
    """Return the error for a death that a limit on memory or time caused, if one did."""
    by_task = {ref.task_id().hex(): ref for ref in refs}
    actor_id = (
        getattr(death, "actor_id", None) if isinstance(death, theirs.ActorDiedError) else None
    )
    reasons = kv.kill_reasons([*by_task, actor_id] if actor_id else list(by_task))
    for task_id in by_task.keys() & reasons.keys():
        # In a list, another call may be at fault, and this one have done well in a retry.
        if len(refs) == 1 or _has_died(by_task[task_id]):
            is_timeout = bool(kv.kill_reasons([kv.timeout_key(task_id)]))
            return (ours.TaskTimeoutError if is_timeout else ours.OutOfMemoryError)(
                reasons[task_id]
            )
    if actor_id and actor_id in reasons:
        return ours.ActorDiedError(reasons[actor_id], actor_id=actor_id)
    return None


def _has_died(ref: Any) -> bool:
    try:
        ray.get(ref, timeout=0)
    except theirs.RayError as error:
        return isinstance(error, _DEATHS)
    return False
