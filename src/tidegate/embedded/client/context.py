"""What the client needs to know about the process that it is in. This one is a driver's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tidegate.embedded import wire
from tidegate.engine.specs import Needs

if TYPE_CHECKING:
    from tidegate.limits.timeouts import Stopwatch


class ExecutionContext:
    title = "driver"
    is_worker = lends_cpu = False
    actor: wire.StartActor | None = None
    stopwatch: Callable[[], Stopwatch]
    """Only a worker has one."""

    def __init__(self, job: wire.JobConfig | None) -> None:
        self.job = job

    def running_id(self) -> int:
        """Return the task or actor call that the caller is part of, or 0."""
        return 0

    def inherit(self, needs: Needs) -> Needs:
        """Return `needs` with what children take over from their parent."""
        return needs

    def inheritance(self) -> tuple[str | None, int | None]:
        """Return what of that can differ from one task to the next: the group and the priority."""
        return None, None

    def describe(self) -> dict[str, Any]:
        """Return the fields of a `Context` that depend on what is running."""
        return {"runtime_env": self.job.runtime_env.as_dict() if self.job else {}}

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        yield

    def is_held_up_by_caller(self) -> bool:
        """Say whether this worker can do none of its work for as long as this thread waits."""
        return False

    def print_bare(self, is_bare: bool) -> None:
        pass

    def run_children(self, refs: Sequence[Any]) -> None:
        """Before a `get` with no timeout: run the tasks behind `refs` here, if that may be."""

    def expect_interrupt(self) -> None:
        """Take note that a KeyboardInterrupt was dropped, and is being sent again."""

    def exit_actor(self) -> NoReturn:
        raise TypeError("exit_actor() was called outside an actor. Call it in an actor's method.")
