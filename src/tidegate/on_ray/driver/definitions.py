"""Ray's remote functions and actor classes, one for each set of options that Ray fixes in them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tidegate._bounded import cached
from tidegate.engine.protocol import Code, Engine
from tidegate.engine.specs import ActorSpec, RetryOn, TaskSpec
from tidegate.on_ray.payloads import Payload
from tidegate.on_ray.worker import actors, tasks
from tidegate.usercode import calls

_MAX_DEFINITIONS = 64
"""For one function or class. Each holds a copy of its code."""


class Definitions:
    """They are kept in each `Code`, and so go with the user's function or class."""

    def __init__(self, engine: Engine, attach: Callable[[], object]) -> None:
        self._engine, self._attach = engine, attach

    def function(self, code: Code, spec: TaskSpec, retry_on: RetryOn) -> Any:
        payload, made = self._exported(code)
        key: tuple[object, ...]
        key = spec.max_calls, spec.needs.max_memory_bytes, spec.timeout_s, retry_on, spec.is_dynamic
        key += spec.max_retries if retry_on else 0, spec.retry_backoff_s
        priority = spec.needs.priority or 0
        key += priority > 0, priority < 0  # Ray has a queue for each function, and they take turns.
        parts = payload, inspect.isgeneratorfunction(code.target), spec, retry_on, self._attach
        return cached(made, key, lambda: tasks.stand_in(*parts), _MAX_DEFINITIONS)

    def actor_class(self, code: Code, spec: ActorSpec, interface: bytes) -> Any:
        payload, made = self._exported(code)
        key = (
            spec.concurrency_groups,
            spec.needs.max_memory_bytes,
            interface,
            spec.max_restarts != 0,
            spec.keeps_state,
        )
        parts = payload, code.methods, spec, interface, self._attach
        return cached(made, key, lambda: actors.stand_in(*parts), _MAX_DEFINITIONS)

    def _exported(self, code: Code) -> tuple[Payload, dict[object, Any]]:
        return calls.export(code, self._engine, lambda call: (Payload.of(code.name, call), {}))  # type: ignore[no-any-return]
