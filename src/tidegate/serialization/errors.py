"""Carries a user's exception from the process that raised it to the one that catches it."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from tidegate._libraries import is_our_file
from tidegate.engine.specs import RetryOn
from tidegate.exceptions import (
    RayError,
    RayTaskError,
    TaskCancelledError,
    UnserializableException,
    _build_exception,
    _exception_state,
)
from tidegate.serialization import command_output, read_only
from tidegate.serialization.error_text import with_summary

_Dumps = Callable[[Any], bytes]

before_packing: Callable[[BaseException], None] | None = None
"""In a worker: the post-mortem debugger, which needs the frames while they are live."""


def pack_error(error: BaseException, name: str, dumps: _Dumps) -> tuple[str, bytes]:
    """Return the traceback's text, and bytes for `unpack_error`, whatever `error` holds."""
    import traceback

    import tblib

    read_only.explain(error)
    command_output.explain(error)
    if before_packing is not None:
        before_packing(error)
    frames = _users_frames(error)
    text = "".join(traceback.format_exception(type(error), error, frames))
    cause = error.cause if isinstance(error, RayTaskError) else error
    if frames is not None and _is_own_cancel(error, frames):
        cause = TaskCancelledError(f"{name}() raised asyncio.CancelledError.")
    parts = name, text, os.getpid(), _dump_cause(cause, dumps)
    text = with_summary(text, cause)
    try:
        return text, pickle.dumps((*parts, tblib.Traceback(frames).to_dict() if frames else None))
    except RecursionError:  # Too deep to send as frames. The text has them all.
        return text, pickle.dumps((*parts, None))


def _is_own_cancel(error: BaseException, frames: TracebackType) -> bool:
    """As on Ray, an async call that ends in `asyncio.CancelledError` counts as cancelled."""
    import inspect

    asyncio = sys.modules.get("asyncio")
    is_async = frames.tb_frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return bool(is_async and asyncio and isinstance(error, asyncio.CancelledError))


def unpack_error(payload: bytes, loads: Callable[[bytes], Any] = pickle.loads) -> RayTaskError:
    name, text, pid, pickled, stack = pickle.loads(payload)
    try:
        cause = loads(pickled)
    except Exception as problem:
        cause = UnserializableException(f"The exception could not be loaded ({problem}):\n{text}")
    if stack is not None:
        cause.with_traceback(next(_rebuilt(stack)))
    error = RayTaskError(name, text, cause, pid)
    # A task's SystemExit or KeyboardInterrupt must not end the process that reads its result.
    return error.as_instanceof_cause() if isinstance(cause, Exception) else error


def _rebuilt(stack: dict[str, Any]) -> Iterator[TracebackType]:
    """Each frame keeps its caller's, and all their variables. A generator's has no caller."""
    import tblib

    yield tblib.Traceback.from_dict(stack).as_traceback()


def earns_retry(error: BaseException, retry_on: RetryOn) -> bool:
    cause = error.cause if isinstance(error, RayTaskError) else error
    return retry_on if isinstance(retry_on, bool) else isinstance(cause, retry_on)


def fit_for_await(error: BaseException) -> BaseException:
    """`await` would take a StopIteration for a result, so that one comes as a plain error."""
    if not isinstance(error, StopIteration):
        return error
    if isinstance(error, RayTaskError):
        return RayTaskError(error.function_name, error.traceback_str, error.cause, error.pid)
    return RayTaskError("get", "StopIteration was raised while the value was loaded.", error)


def _users_frames(error: BaseException) -> TracebackType | None:
    """Our own frames stay only where they raised something else than one of our errors."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    kept: TracebackType | None = None
    keeps_ours = not isinstance(error, RayError)
    has_users = False
    for entry in reversed(entries):
        is_users = not is_our_file(entry.tb_frame.f_code.co_filename)
        has_users |= is_users
        if is_users or (keeps_ours and not has_users):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept if has_users else None


class _Rebuilt:
    """Pickles as a copy of an exception that is made without calling its `__init__`."""

    def __init__(self, error: BaseException, dumps: _Dumps) -> None:
        self._parts = (
            type(error),
            tuple(_sendable(arg, dumps) for arg in error.args),
            {name: _sendable(value, dumps) for name, value in _exception_state(error).items()},
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_exception, self._parts


def _sendable(value: Any, dumps: _Dumps) -> Any:
    try:
        dumps(value)
    except Exception:
        return f"<{type(value).__name__}, which could not be sent>"
    return value


def _dump_cause(cause: BaseException, dumps: _Dumps) -> bytes:
    # A class that says how it is pickled knows best. The default calls `__init__(*args)`, which
    # fails, or garbles the message, for most classes with arguments of their own.
    owner = next(base for base in type(cause).__mro__ if "__reduce__" in vars(base))
    if owner.__module__ != "builtins":
        try:
            return dumps(cause)
        except Exception:
            pass
    try:
        return dumps(_Rebuilt(cause, dumps))
    except Exception as problem:
        return dumps(UnserializableException(f"{cause!r} could not be sent: {problem}"))
