"""Ray's remote functions and actor classes, one for each set of options that Ray fixes in them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tidegate.engine.protocol import Code, Engine
from tidegate.engine.specs import ActorSpec, RetryOn, TaskSpec
from tidegate.on_ray.payloads import Payload
from tidegate.on_ray.worker import actors, tasks


class Definitions:
    """They are kept in each `Code`, and so go with the user's function or class."""

    def __init__(self, engine: Engine, attach: Callable[[], object]) -> None:
        self._engine, self._attach = engine, attach

    def function(self, code: Code, spec: TaskSpec, retry_on: RetryOn) -> Any:
        payload, made = self._exported(code)
        key = spec.max_calls, spec.needs.max_memory_bytes, retry_on
        if key not in made:
            yields = inspect.isgeneratorfunction(code.target)
            made[key] = tasks.stand_in(payload, yields, spec, retry_on, self._attach)
        return made[key]

    def actor_class(self, code: Code, spec: ActorSpec, interface: bytes) -> Any:
        payload, made = self._exported(code)
        key = spec.concurrency_groups, spec.needs.max_memory_bytes, interface
        if key not in made:
            made[key] = actors.stand_in(payload, code.methods, spec, interface, self._attach)
        return made[key]

    def _exported(self, code: Code) -> tuple[Payload, dict[object, Any]]:
        if code.engine is not self._engine:
            code.exported, code.engine = (Payload.of(code), {}), self._engine
        return code.exported  # type: ignore[no-any-return]
