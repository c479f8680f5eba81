"""Has `breakpoint()`, and with a variable any error, stop a worker for `tidegate debug`."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

from tidegate._import_hooks import when_imported
from tidegate.exceptions import RayError
from tidegate.serialization import errors

POST_MORTEM = "TIDEGATE_POST_MORTEM"
RAYS_POST_MORTEM = "RAY_DEBUG_POST_MORTEM"

_folder: str | None = None
"""In a worker, and in what it has forked: the private folder for debuggers' sockets."""


def enter_worker(folder: str) -> None:
    global _folder
    _folder, sys.breakpointhook, errors.before_packing = folder, _on_breakpoint, _on_error
    when_imported("pdb", lambda pdb: setattr(pdb, "set_trace", set_trace))


def set_trace(breakpoint_uuid: object = None, **ignored: Any) -> None:
    """Stop in the caller: for `tidegate debug` in a worker, and for pdb in a driver."""
    _stop_in(sys._getframe(1))


def _on_breakpoint(*args: Any, **kwargs: Any) -> Any:
    chosen = "" if sys.flags.ignore_environment else os.environ.get("PYTHONBREAKPOINT", "")
    # `ray.init` sets the variable to its own debugger, and a later session's workers inherit that.
    if chosen not in ("", "pdb.set_trace") and not chosen.startswith("ray."):
        return sys.__breakpointhook__(*args, **kwargs)
    return _stop_in(sys._getframe(1))


def _stop_in(frame: FrameType) -> None:
    if _folder is None:
        import pdb

        pdb.Pdb().set_trace(frame)
    else:
        from tidegate.debugging import sessions

        sessions.stop_in(frame, _folder)


def _on_error(error: BaseException) -> None:
    """An error that came from another call has had its turn there."""
    is_wanted = "1" in (os.environ.get(POST_MORTEM), os.environ.get(RAYS_POST_MORTEM))
    if is_wanted and _folder and isinstance(error, Exception) and not isinstance(error, RayError):
        from tidegate.debugging import sessions

        sessions.post_mortem(error, _folder)
