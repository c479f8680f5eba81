"""Works with the tools that a user's tests run under: coverage.py, and pytest's capture."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

STOP = "stop "
"""The start of the kind of notice which says that a worker waits for a debugger."""


def start_coverage() -> Callable[[], None] | None:
    """In a worker: if subprocesses are to be measured, do so. Return what saves the lines so far.

    A worker is forked and may be killed, so neither coverage.py's start nor its save would run.
    """
    if not {"COVERAGE_PROCESS_CONFIG", "COVERAGE_PROCESS_START"} & os.environ.keys():
        return None
    try:
        coverage: Any = __import__("coverage")
    except ImportError:
        return None
    while (inherited := coverage.Coverage.current()) is not None:
        inherited.stop()
    vars(coverage.process_startup).pop("coverage", None)  # Its note that it has run.
    own, lock = coverage.process_startup(), threading.Lock()
    if own is None:
        return None

    def save() -> None:
        with lock:
            own.save()

    return save


def show_past_capture(kind: str, line: str) -> None:
    """pytest holds back the notice of a breakpoint until the test ends, which would be never."""
    with contextlib.suppress(KeyError, AttributeError, OSError):
        plugins = sys.modules["_pytest.debugging"].pytestPDB._pluginmanager
        capture = plugins.getplugin("capturemanager")._global_capturing.err
        if capture is not None and kind.startswith(STOP):
            text = f"\n(tidegate) {line}\n".encode(errors="replace")
            os.write(getattr(capture, "targetfd_save", 2), text)
