"""A re-entrant lock that Ctrl-C cannot leave held by a `with` statement."""

from __future__ import annotations

import _thread
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info[:2] != (3, 14):
    from threading import RLock as RLock
else:

    class RLock(_thread.RLock):
        """Python 3.14 runs signal handlers as a C `__enter__` returns, and then skips `__exit__`.

        It runs none after a loop has fetched an item, nor as a Python function returns.
        """

        __slots__ = ()

        def __enter__(self) -> None:
            for _ in iter(self.acquire, None):
                return
