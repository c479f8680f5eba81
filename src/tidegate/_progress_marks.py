"""Tells a submitted job's supervisor how far a map is, and whether another run would help."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Literal

VARIABLE = "TIDEGATE_PROGRESS_FILE"
"""A program that keeps its own state creates this file. Our marks are its name with a suffix."""
_COUNT_EVERY_S = 0.5


@functools.cache
def note(what: Literal["kept", "resumed"]) -> None:
    """Say that a result was stored, or that a stored one was used."""
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError):  # This host does not share the job's folder.
            os.close(os.open(f"{path}.{what}", os.O_CREAT | os.O_WRONLY, 0o600))


@contextlib.contextmanager
def counting(total: int | None, done: Callable[[], int]) -> Iterator[None]:
    """Have `tidegate jobs` show a map's items. Of several at once, it shows the first."""
    has_ended = threading.Event()
    if total and (path := os.environ.get(VARIABLE)):
        arguments = f"{path}.count", total, done, has_ended
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            threading.Thread(target=_count, args=arguments, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _count(path: str, total: int, done: Callable[[], int], has_ended: threading.Event) -> None:
    while not has_ended.wait(_COUNT_EVERY_S):
        with contextlib.suppress(OSError), open(path, "xb", buffering=0) as file:
            try:
                while not has_ended.is_set():
                    os.pwrite(file.fileno(), b"%d %d " % (done(), total), 0)
                    has_ended.wait(_COUNT_EVERY_S)
            finally:
                os.unlink(path)


def read_count(path: os.PathLike[str]) -> tuple[int, int] | None:
    """Return the items that are done, and all, of the map that is running."""
    with contextlib.suppress(OSError, ValueError), open(f"{os.fspath(path)}.count", "rb") as file:
        done, total = map(int, file.read().split())
        return done, total
    return None
