"""The log of a cluster from `tidegate start`: the standard error of its head and its nodes."""

from __future__ import annotations

import contextlib
import os
import time

LOG_FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND
MAX_BYTES = 1 << 20


def write(text: str, at: float | None = None) -> None:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
    with contextlib.suppress(OSError):  # A full disk must not end the cluster.
        os.write(2, f"{stamp} {text}\n".encode(errors="replace"))


def trim(path: str) -> None:
    """Drop the older half of a log that has passed its bound, and make a deleted one again."""
    with contextlib.suppress(OSError):
        status = os.fstat(2)
        if not status.st_nlink:
            fd = os.open(path, LOG_FLAGS, 0o600)
            os.dup2(fd, 2)
            os.close(fd)
        elif status.st_size > MAX_BYTES:
            tail = os.pread(2, MAX_BYTES // 2, status.st_size - MAX_BYTES // 2)
            os.ftruncate(2, 0)  # In place, since the nodes write to it too.
            os.write(2, tail.partition(b"\n")[2])
