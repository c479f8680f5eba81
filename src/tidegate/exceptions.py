"""The errors that tidegate raises, under Ray's names."""

from __future__ import annotations

import functools
from typing import Any

__all__ = [
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorPlacementGroupRemoved",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "AsyncioActorExit",
    "GetTimeoutError",
    "LocalRayletDiedError",
    "NodeDiedError",
    "ObjectFetchTimedOutError",
    "ObjectFreedError",
    "ObjectLostError",
    "ObjectReconstructionFailedError",
    "ObjectRefStreamEndOfStreamError",
    "ObjectStoreFullError",
    "OutOfDiskError",
    "OutOfMemoryError",
    "OwnerDiedError",
    "PendingCallsLimitExceeded",
    "RayActorError",
    "RayError",
    "RaySystemError",
    "RayTaskError",
    "RuntimeEnvSetupError",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    "TaskTimeoutError",
    "TaskUnschedulableError",
    "TidegateWarning",
    "UnserializableException",
    "WorkerCrashedError",
]

ENDED_SESSION = (
    "This reference, actor handle or call belongs to a session that was shut down, or to the "
    "process that this one was forked from. Make it again after init()."
)


class TidegateWarning(UserWarning):
    """Something was accepted, but will not do what its author may expect."""


class RayError(Exception):
    """The base of every error here."""


class _Explained(RayError):
    """Takes its text by Ray's keyword too."""

    def __init__(self, *args: object, error_message: str | None = None) -> None:
        super().__init__(*args, *[error_message] if error_message else ())

    @property
    def error_message(self) -> str:
        """The error's text."""
        return str(self)


class RayTaskError(RayError):
    """A task or actor method raised `cause`.

    What `get` raises is also an instance of the cause's class, with the cause's attributes.
    """

    def __init__(
        self, function_name: str, traceback_str: str, cause: BaseException, pid: int | None = None
    ) -> None:
        super().__init__(function_name, traceback_str, cause, pid)
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause
        self.pid = pid

    def __str__(self) -> str:
        if self.pid is None:
            return f"{self.function_name}() did not finish: {self.traceback_str}"
        return f"{self.function_name}() raised in process {self.pid}:\n{self.traceback_str}"

    def __reduce__(self) -> tuple[Any, ...]:
        plain = RayTaskError(self.function_name, self.traceback_str, self.cause, self.pid)
        if type(self) is RayTaskError:
            return RayTaskError, plain.args
        return RayTaskError.as_instanceof_cause, (plain,)

    def make_dual_exception_instance(self) -> RayTaskError:
        """Do the same as `as_instanceof_cause`."""
        return self.as_instanceof_cause()

    def as_instanceof_cause(self) -> RayTaskError:
        """Return this error as an instance of both RayTaskError and the cause's class."""
        cause = self.cause
        if isinstance(self, type(cause)) and type(self) is not RayTaskError:
            return self
        cause_class: Any = type(cause)
        try:
            both: RayTaskError = _clone_as(cause, _joined_class(cause_class))
        except Exception:  # The class forbids subclasses.
            return self
        # The cause's own attributes win where a name is taken, except for these two.
        vars(both).setdefault("function_name", self.function_name)
        vars(both).setdefault("pid", self.pid)
        vars(both).update(cause=cause, traceback_str=self.traceback_str)
        return both


def _in_task(error: BaseException, name: str) -> RayTaskError:
    """As in Ray, an engine's error that stops a task from within is a RayTaskError as well."""
    return RayTaskError(name, str(error), error).as_instanceof_cause()


@functools.lru_cache(maxsize=256)
def _joined_class(cause_class: Any) -> type[RayTaskError]:
    bases = (RayTaskError, cause_class)
    members = {"__module__": __name__, "__setattr__": object.__setattr__}
    return type(f"RayTaskError({cause_class.__name__})", bases, members)


def _exception_state(error: BaseException) -> dict[str, Any]:
    """Return all of an exception's attributes, those kept in slots or C fields too."""
    state = dict(vars(error))
    for base in type(error).__mro__:
        if base in (BaseException, object):
            continue
        for name, member in vars(base).items():
            if type(member).__name__ == "member_descriptor":
                value = getattr(error, name, None)
                # `AttributeError.obj` is the whole object on which a look-up failed.
                if value is not None and (base, name) != (AttributeError, "obj"):
                    state[name] = value
    return state


def _build_exception(cls: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    """Make an exception without its own `__init__`, whose arguments we cannot know."""
    builtin = next(base for base in cls.__mro__ if _has_builtin_new(base, cls))
    error = builtin.__new__(cls, *args)
    BaseException.args.__set__(error, args)  # type: ignore[attr-defined]
    if isinstance(error, StopIteration):
        error.value = None  # CPython reads it without checking that `__init__` has set it.
    for name, value in state.items():
        try:
            object.__setattr__(error, name, value)
        except AttributeError:  # Read-only, and so set by `__new__`.
            pass
    return error


def _has_builtin_new(base: Any, cls: Any) -> bool:
    """Say whether `base` is the class written in C that lays out instances of `cls`."""
    while cls is not None and type(vars(cls).get("__new__")) is not type(len):
        cls = cls.__base__
    return base is cls


def _clone_as(error: BaseException, cls: type[BaseException]) -> Any:
    return _build_exception(cls, error.args, _exception_state(error))


class TaskCancelledError(_Explained):
    """The task was cancelled."""

    def __init__(
        self, *args: object, task_id: object = None, error_message: str | None = None
    ) -> None:
        super().__init__(*args, error_message=error_message)
        self.task_id = task_id


class TaskTimeoutError(RayError, TimeoutError):
    """The task ran for its `timeout_s`, and was stopped. The text shows where it was."""


class WorkerCrashedError(RayError):
    """The process that ran the task died, and the task has no retries left."""


class NodeDiedError(WorkerCrashedError):
    """The node that ran the task died, and the task has no retries left."""


class RayActorError(RayError):
    """The actor could not finish the call."""

    BASE_ERROR_MSG = "The actor could not finish the call."

    actor_id: str | None = None
    actor_init_failed = False
    """Its constructor raised."""
    preempted = False
    """On Ray, a cloud took its node back. Otherwise it was a Tune trial that gave way to others."""

    def __init__(
        self,
        *args: object,
        actor_id: str | None = None,
        error_msg: str | None = None,
        actor_init_failed: bool = False,
        preempted: bool = False,
    ) -> None:
        super().__init__(*args or [error_msg or self.BASE_ERROR_MSG])
        self.actor_id = actor_id
        self.actor_init_failed, self.preempted = actor_init_failed, preempted

    @property
    def error_msg(self) -> str:
        """The error's text."""
        return str(self)


class ActorDiedError(RayActorError):
    """The actor is dead and will not restart."""

    BASE_ERROR_MSG = "The actor is dead."

    @staticmethod
    def from_task_error(task_error: RayTaskError) -> ActorDiedError:
        """Return the error of an actor whose constructor raised."""
        return ActorDiedError(f"The actor could not start: {task_error}", actor_init_failed=True)


class ActorUnavailableError(RayActorError):
    """The actor died during the call and is restarting. The call may or may not have run."""


class ActorAlreadyExistsError(ValueError, RayError):
    """Another live actor in the namespace has that name."""


class AsyncioActorExit(RayError):
    """Carries `exit_actor()` out of an async method."""


class RaySystemError(RayError):
    """The engine itself failed, or is gone."""


class LocalRayletDiedError(RaySystemError):
    """The node that this process belongs to died."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` ran out of time. The work goes on."""


class ObjectLostError(RayError):
    """The object's value is gone and cannot be made again."""


class OwnerDiedError(ObjectLostError):
    """The process that was to supply the value died first."""


class ObjectReconstructionFailedError(ObjectLostError):
    """The object was lost, and running its task again did not bring it back."""


class ObjectFreedError(ObjectLostError):
    """The object was freed while this reference was out of the engine's sight."""


class ObjectFetchTimedOutError(ObjectLostError):
    """The object exists, but could not be fetched in time."""


class ObjectRefStreamEndOfStreamError(RayError):
    """A generator has no more items."""


class ObjectStoreFullError(RayError):
    """The store has no room, and waiting cannot make any."""


class OutOfDiskError(RayError):
    """The spill folder has no room."""


class OutOfMemoryError(RayError):
    """The worker was stopped for the memory that it used."""


class RuntimeEnvSetupError(_Explained):
    """The worker could not be set up as its `runtime_env` asks."""


class PendingCallsLimitExceeded(RayError):
    """The actor already has `max_pending_calls` unfinished calls from this process."""


class TaskPlacementGroupRemoved(RayError):
    """The task's placement group was removed."""


class _StoppedWithItsGroup(TaskPlacementGroupRemoved, WorkerCrashedError):
    """The task was running, so its worker was killed. Ray reports that as a crash."""


class ActorPlacementGroupRemoved(ActorDiedError):
    """The actor's placement group was removed."""


class TaskUnschedulableError(_Explained):
    """The task is tied to a node that is gone or too small."""


class ActorUnschedulableError(_Explained):
    """The actor is tied to a node that is gone or too small."""


class UnserializableException(RayError):
    """Stands in for an exception that could not be sent or loaded. It holds the traceback."""
