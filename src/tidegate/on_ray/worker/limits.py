"""Puts a task or an actor under its `max_memory`, and a task under its `timeout_s`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ray

from tidegate.debugging.wording import actor_title
from tidegate.engine.specs import TaskSpec
from tidegate.limits import timeouts
from tidegate.on_ray import kv
from tidegate.on_ray.errors import OverLimit, OverTime
from tidegate.on_ray.guard.link import GuardLink
from tidegate.on_ray.worker.leftovers import Leftovers, Task

# One of each in a process. Only the thread that runs tasks, or an actor's constructor, asks.
_link = functools.cache(GuardLink)
_leftovers = functools.cache(Leftovers)
_deadline_fd = functools.cache(timeouts.new_file)


def prepare_for_tasks() -> None:
    """Measure the fresh worker, before the first task's arguments are in it."""
    _leftovers()


def start_task(task: Task | None, spec: TaskSpec) -> None:
    """Ray runs a task again whose worker was killed.

    It declines here, unless `retry_exceptions` covers the cause, or it was stopped among what
    others had left behind. `task` is None if it has no `max_memory`.
    """
    context = ray.get_runtime_context()
    task_id, leftover_bytes = context.get_task_id(), _leftovers().begin(task) if task else 0
    reasons = kv.kill_reasons([task_id, kv.excuse_key(task_id), kv.timeout_key(task_id)])
    if kv.timeout_key(task_id) in reasons:
        if not spec.retry_timeout:
            raise OverTime(reasons[kv.timeout_key(task_id)], None)
    elif task_id in reasons and not (spec.retry_over_limit or kv.excuse_key(task_id) in reasons):
        raise OverLimit(reasons[task_id], None)
    for key in reasons:
        kv.KeyValueStore().delete("kill_reason", key)
    who = f"Task {context.get_task_name()}"
    _link().limit(spec.needs.max_memory_bytes, who, leftover_bytes=leftover_bytes)
    if spec.timeout_s is not None:
        _link().time(spec.timeout_s, _deadline_fd(), who)
    _link().begin("")


@functools.cache
def stopwatch() -> timeouts.Stopwatch:
    return timeouts.Stopwatch(_deadline_fd())


def end_task() -> None:
    if _link.cache_info().currsize:
        _link().limit(None)


def start_actor(class_name: str, limit_bytes: int) -> GuardLink:
    context = ray.get_runtime_context()
    actor_id = context.get_actor_id()
    kv.KeyValueStore().delete("kill_reason", actor_id)  # If it restarts, that is past.
    _link().limit(limit_bytes, actor_title(class_name, context.get_actor_name()), actor_id)
    return _link()


def run_timed(name: str, timeout_s: float, function: Callable[..., Any], args: Any) -> Any:
    """For a call of an actor."""
    link = _link()
    link.time(timeout_s, _deadline_fd(), f"Task {name}")
    task_id = link.begin("")
    try:
        return stopwatch().run(timeout_s, function, args, {})
    finally:
        link.end(task_id)
