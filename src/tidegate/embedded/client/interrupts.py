"""Sends Ctrl-C again when it has landed in one of our finalizers, where Python would drop it.

A `try` in each finalizer would not do: the interrupt can come before its first statement.
"""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tidegate.engine import current

_next_hook: Any = None


def keep() -> None:
    global _next_hook
    if _next_hook is None:
        _next_hook, sys.unraisablehook = sys.unraisablehook, _on_unraisable


def _on_unraisable(event: Any) -> None:
    session, frames = getattr(current.engine, "session", None), event.exc_traceback
    is_ours = frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__
    if event.exc_type is KeyboardInterrupt and is_ours and session and session.ended is None:
        session.role.expect_interrupt()
        session.later(_interrupt_after, sys._getframe())
    else:
        _next_hook(event)


def _interrupt_after(hook: FrameType) -> None:
    """Wait for the main thread to leave the hook, which would drop the interrupt too."""
    while hook in _main_stack():
        time.sleep(0.001)
    interrupt_main_thread()


def _main_stack() -> Iterator[FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def interrupt_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
