"""Why a task or an actor ended, from Ray's account of it and from our guards'."""

from __future__ import annotations

import re
from typing import Any

from ray.core.generated import common_pb2

from tidegate.on_ray.errors import without_colour
from tidegate.serialization import error_text
from tidegate.serialization.error_text import ErrorText

_CARRIED = re.compile(r"^tidegate\.on_ray\.errors\.(\w+): ", re.MULTILINE)
_DECLINED = {"OverLimit": "OutOfMemoryError", "OverTime": "TaskTimeoutError"}
_CLASSES = {
    "WORKER_DIED": "WorkerCrashedError",
    "OUT_OF_MEMORY": "OutOfMemoryError",
    "TASK_PLACEMENT_GROUP_REMOVED": "TaskPlacementGroupRemoved",
    "ACTOR_PLACEMENT_GROUP_REMOVED": "ActorPlacementGroupRemoved",
    "RUNTIME_ENV_SETUP_FAILED": "RuntimeEnvSetupError",
}
_BROUGHT_ABOUT = "TaskCancelledError", "TaskPlacementGroupRemoved", "ActorPlacementGroupRemoved"
_Died = common_pb2.ActorDiedErrorContext
_ASKED_FOR = _Died.RAY_KILL, _Died.OUT_OF_SCOPE, _Died.REF_DELETED
_IN_GOOD_ORDER = re.compile(
    r"exit_actor\(\)|INTENDED_USER_EXIT|driver exits|driver has exited|job has finished"
    r"|placement group was removed",
    re.IGNORECASE,
)


def is_death(info: Any) -> bool:
    """Whether a guard may have a better reason for this error."""
    return info.error_type in (common_pb2.WORKER_DIED, common_pb2.ACTOR_DIED)


def task_error(info: Any, kill_reason: str | None, is_timeout: bool) -> ErrorText:
    if kill_reason is not None:
        kind = "TaskTimeoutError" if is_timeout else "OutOfMemoryError"
        return error_text.of_fault(kind, kill_reason)
    text, name = without_colour(info.error_message), common_pb2.ErrorType.Name(info.error_type)
    if name != "TASK_EXECUTION_EXCEPTION":
        kind = name.removesuffix("_ERROR").title().replace("_", "") + "Error"
        return error_text.of_fault(_CLASSES.get(name, kind), text)
    carrier, own = _unwrapped(text)
    if carrier in _DECLINED:
        return error_text.of_fault(_DECLINED[carrier], own)
    return error_text.of_exception(own)


def _unwrapped(text: str) -> tuple[str | None, str]:
    """Return the class in which a user's traceback has travelled, if that shows, and the rest."""
    carried = _CARRIED.search(text)
    if carried is None:
        return None, text.removeprefix("User exception:\n")
    return carried[1], text[carried.end() :]


def was_brought_about(info: Any, error: ErrorText) -> bool:
    """Whether the program cancelled the task, killed its actor, or ended."""
    if info.HasField("actor_died_error"):
        return not is_failure(info.actor_died_error)
    has_job_ended = is_death(info) and bool(_IN_GOOD_ORDER.search(info.error_message))
    return has_job_ended or error.error_type in _BROUGHT_ABOUT


def is_failure(cause: Any) -> bool:
    """Whether an actor died other than by the program's wish."""
    if cause.WhichOneof("context") != "actor_died_error_context":
        return True
    died = cause.actor_died_error_context
    return died.reason not in _ASKED_FOR and not _IN_GOOD_ORDER.search(died.error_message)


def death_cause(cause: Any) -> str | None:
    kind = cause.WhichOneof("context")
    if kind != "creation_task_failure_context":
        return error_text.shortened(getattr(cause, kind).error_message) if kind else None
    text = cause.creation_task_failure_context.formatted_exception_string
    error = error_text.of_exception(_unwrapped(without_colour(text))[1])
    return f"Its constructor raised {error.summary}\n{error.traceback}"
