"""The engine that this process is connected to: set by `init`, or by a worker as it starts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tidegate.engine.protocol import Engine, Submit
    from tidegate.engine.specs import MethodSpec, TaskSpec

engine: Engine | None = None

profiler: Any = None
"""`observe.profiling`, in the processes of a program that is being profiled."""

join: Callable[[], object] | None = None
"""Set in a helper process that has a cluster to join, but does so only if its code needs one."""

join_for_parent: Callable[[str, str], object]
"""Has a child join its parent's cluster, given the address and namespace. The API sets this."""


def is_inline() -> bool:
    """Say whether calls run in their caller's process, so that none of its state is to be sent."""
    return engine is not None and engine.name == "inline"


def can_cache(now: Any) -> bool:
    """An inline call sees its caller's state as it changes, and its mocks, so no key fits it."""
    if now.name == "inline":
        now.warn_once(cache=True)
    return bool(now.name != "inline")


def profiled(submit: Submit, spec: TaskSpec | MethodSpec) -> Submit:
    return submit if profiler is None else profiler.submitting(submit, spec, engine)


def connected() -> Engine | None:
    if engine is None and join is not None:
        join()
    return engine
