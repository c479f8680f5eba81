"""Has a worker's resource tracker delete only the shared memory that the worker itself made.

Python also registers each segment that a process merely opens. The tracker of a killed worker would
then delete the driver's.
"""

from __future__ import annotations

import _posixshmem  # type: ignore[import-not-found]
import os
import sys
from collections.abc import Callable
from typing import Any

_shm_open = _posixshmem.shm_open
_made: set[str] = set()


def track_only_our_own() -> None:
    _posixshmem.shm_open = _open_and_note


def _open_and_note(path: str, flags: int, mode: int = 0o777) -> int:
    tracker: Any = sys.modules.get("multiprocessing.resource_tracker")
    if tracker is not None and not hasattr(tracker.register, "is_ours"):
        tracker.register = _for_our_own(tracker.register, _made.add)
        tracker.unregister = _for_our_own(tracker.unregister, _made.discard)
    fd: int = _shm_open(path, flags, mode)
    if flags & os.O_CREAT:
        _made.add(path)
    return fd


def _for_our_own(
    tell: Callable[[str, str], None], note: Callable[[str], None]
) -> Callable[[str, str], None]:
    def tell_if_ours(name: str, kind: str) -> None:
        if kind != "shared_memory":
            tell(name, kind)
        elif name in _made:
            tell(name, kind)
            note(name)

    vars(tell_if_ours)["is_ours"] = True
    return tell_if_ours
