"""The counts of Ray's nodes, from those that answer in time."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ray._private.internal_api import node_stats

_TIMEOUT_S = 2.0
_MAX_THREADS = 32


def ask_nodes(nodes: Sequence[dict[str, Any]], with_references: bool) -> dict[str, Any]:
    """Ask them at once, and return the answers by node id. One that fails or is slow is left out.

    The threads are daemons. A thread pool takes no work in an exit handler, and would keep the
    program from ending while a frozen node does not answer.
    """
    unasked = deque(nodes)
    answers: dict[str, Any] = {}
    missing: list[ImportError] = []

    def ask() -> None:
        with contextlib.suppress(IndexError):
            while node := unasked.popleft():
                where = node["NodeManagerAddress"], node["NodeManagerPort"]
                try:
                    answers[node["NodeID"]] = node_stats(*where, with_references)
                except ImportError as error:
                    missing.append(error)
                except Exception:
                    continue

    threads = [threading.Thread(target=ask, daemon=True) for _ in nodes[:_MAX_THREADS]]
    deadline = time.monotonic() + _TIMEOUT_S
    with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread at exit.
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
    unasked.clear()
    if missing:
        raise missing[0]
    return answers.copy()
