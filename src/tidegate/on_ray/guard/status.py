"""The one message that a worker sends to its node's guard."""

from __future__ import annotations

import msgspec

MAX_STATUS_BYTES = 1 << 17
MAX_NAMED_CALLS = 1000


class Status(msgspec.Struct, array_like=True):
    """What a worker runs. Each message replaces the one before."""

    limit_bytes: int | None = None
    who: str = ""
    actor_id: str = ""
    task_ids: list[str] = []
    during: str = ""
    leftover_bytes: int = 0
    """What other functions' tasks had left in the worker when this task began."""
    timeout_s: float | None = None
    deadline_fd: int = -1
    """The worker's descriptor of the file that `engine.timeouts` watches, once it has one."""
