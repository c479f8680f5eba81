"""The event loop of an async actor."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def run_through_exits(loop: AbstractEventLoop) -> None:
    """Return once it is stopped. A task's `sys.exit` is for whoever awaits that task."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()
