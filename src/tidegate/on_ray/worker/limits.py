"""Puts a task or an actor under its `max_memory`."""

from __future__ import annotations

import functools

import ray

from tidegate._os import pages
from tidegate.on_ray import kv
from tidegate.on_ray.errors import OverLimit
from tidegate.on_ray.guard.link import GuardLink

_link = functools.cache(GuardLink)
"""Only the thread that runs tasks, or an actor's constructor, asks for it."""


def start_task(limit_bytes: int, may_repeat: bool) -> None:
    """Ray runs a task again whose worker was killed. Unless `may_repeat`, it declines here."""
    context = ray.get_runtime_context()
    task_id = context.get_task_id()
    if reason := kv.kill_reasons([task_id]).get(task_id):
        if not may_repeat:
            raise OverLimit(reason, None)
        kv.KeyValueStore().delete("kill_reason", task_id)
    _link().limit(limit_bytes, f"Task {context.get_task_name()}")
    _link().begin("")


def end_task() -> None:
    if _link.cache_info().currsize:
        _link().limit(None)
    pages.release_free_heap()  # What this task left must not count against the next.


def start_actor(class_name: str, limit_bytes: int) -> GuardLink:
    actor_id = ray.get_runtime_context().get_actor_id()
    kv.KeyValueStore().delete("kill_reason", actor_id)  # If it restarts, that is past.
    _link().limit(limit_bytes, f"Actor {class_name}", actor_id)
    return _link()
