"""The event loop of an async actor."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def run_through_exits(loop: AbstractEventLoop) -> None:
    """Return once it is stopped. A task's `sys.exit` is for whoever awaits that task."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


def resume_after_exits(loop: AbstractEventLoop) -> None:
    """The same for a loop that Ray runs, in this thread. The hook is the thread's last act."""
    thread, next_hook = threading.current_thread(), threading.excepthook

    def resume(ending: threading.ExceptHookArgs) -> None:
        if ending.thread is thread and issubclass(ending.exc_type, SystemExit | KeyboardInterrupt):
            run_through_exits(loop)
        else:
            next_hook(ending)

    threading.excepthook = resume
