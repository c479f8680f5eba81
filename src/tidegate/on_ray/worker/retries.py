"""Tells the driver of retries and restarts, which Ray makes without a word."""

from __future__ import annotations

import ray

from tidegate import _backoff
from tidegate.debugging.incidents import STATE_IS_GONE, describe_retry
from tidegate.on_ray import driver_messages
from tidegate.on_ray.errors import Retryable


def note_error(error: Exception, who: str, max_retries: int) -> Exception:
    """Return `error`, which the running call is about to raise."""
    if isinstance(error, Retryable) and not 0 <= max_retries <= _attempt():
        driver_messages.post(driver_messages.Incident(*describe_retry(who, error.text)))
    return error


def note_start(class_name: str, keeps_state: bool) -> None:
    """Call this before the constructor of an actor that may restart."""
    actor_id = ray.get_runtime_context().get_actor_id()
    if restarts := ray._private.state.actors(actor_id).get("NumRestarts"):
        line = f"Actor {class_name} has lost its process, and starts again (restart {restarts:,})."
        line += "" if keeps_state else STATE_IS_GONE
        driver_messages.post(driver_messages.Incident(f"Actor {class_name} restarts", line))


def pause_before_retry(first_s: float) -> None:
    """Call this as a task starts. Ray can put no task off, so its worker waits."""
    if retry := _attempt():
        _wait(_backoff.pause_s(first_s, retry, ray.get_runtime_context().get_task_id()))


def pause_as_asked(error: Exception, first_s: float, max_retries: int) -> None:
    """Wait for what a `Retry-After` asks beyond the retry's own pause, which cannot know of it."""
    if not 0 <= max_retries <= _attempt():
        _wait(_backoff.retry_after_s(error) - _backoff.pause_s(first_s, _attempt() + 1))


def _wait(seconds: float) -> None:
    """For an object that never comes, since that gives the CPU back."""
    if seconds > 0:
        ray.wait([ray.ObjectRef.from_random()], timeout=seconds, fetch_local=False)


def _attempt() -> int:
    core = ray._private.worker.global_worker.core_worker
    return int(getattr(core, "get_current_task_attempt_number", int)())
