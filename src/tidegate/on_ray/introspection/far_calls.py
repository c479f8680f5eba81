"""Looks at other hosts through tasks that need no CPU, and that Ray keeps no record of."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

T = TypeVar("T")
_TIMEOUT_S = 30.0


def call_on_nodes(function: Callable[[Any], T], arguments: Mapping[str, Any]) -> dict[str, T]:
    """Both are by node id. A node that does not answer is left out."""
    task = ray.remote(num_cpus=0, max_retries=0, enable_task_events=False)(function)
    asked = {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(
            argument
        )
        for node, argument in arguments.items()
    }
    answers, deadline = {}, time.monotonic() + _TIMEOUT_S
    for node, answer in asked.items():
        with contextlib.suppress(ray.exceptions.RayError):
            answers[node] = ray.get(answer, timeout=max(0, deadline - time.monotonic()))
    return answers
