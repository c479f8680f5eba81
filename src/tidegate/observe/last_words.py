"""Finds out what a program's last error was, or the text that it gave to `sys.exit`.

It imports nothing of tidegate, as `_path/sitecustomize.py` loads it before the program starts.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable


def at_exit(tell: Callable[[str], object]) -> None:
    """Have `tell` called with that text, if there is one, after the exit handlers still to come."""
    pid, said = os.getpid(), list[str]()

    def write(text: str) -> int:
        # No hook sees SystemExit. The interpreter writes its text once the last frame has gone.
        if not said and sys._getframe().f_back is None and threading.get_native_id() == pid:
            said.append(text)
        return original(text)

    def end() -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if os.getpid() == pid and error is not None:
            import traceback

            tell("".join(traceback.format_exception(error)))
        elif os.getpid() == pid and said:
            tell(f"SystemExit: {said[0]}")

    with contextlib.suppress(AttributeError):  # There is no standard error.
        original, sys.stderr.write = sys.stderr.write, write  # type: ignore[method-assign]
    atexit.register(end)
