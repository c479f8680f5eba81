"""Copies a large buffer into the store, on several cores."""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any

from tidegate._locks import RLock
from tidegate._os import pages
from tidegate._os.mappings import address_of

LARGE_BYTES = 4 << 20
_LEAST_SHARE_BYTES = 4 << 20
_MAX_THREADS = 4


def _copy(target: int, source: int, size_bytes: int) -> None:
    pages.prefault(target, size_bytes)
    ctypes.memmove(target, source, size_bytes)


def copy_large(target: int, piece: Any) -> None:
    """Other threads run meanwhile. None still writes once this has returned or raised."""
    source, size = address_of(piece), len(piece)
    count = max(1, min(_MAX_THREADS, len(os.sched_getaffinity(0)), size // _LEAST_SHARE_BYTES))
    share = -(-size // count)
    shares = [(target + at, source + at, min(share, size - at)) for at in range(0, size, share)]
    writing = [RLock() for _ in shares[1:]]

    def work(lock: RLock) -> None:
        with lock:
            while True:
                try:
                    mine = shares.pop()
                except IndexError:
                    return
                _copy(*mine)

    try:
        for lock in writing:
            try:
                threading.Thread(
                    target=work, args=(lock,), name="tidegate-copy", daemon=True
                ).start()
            except RuntimeError:  # There are no threads to be had, so the rest is ours.
                break
        work(RLock())
    finally:
        shares.clear()
        _await_all(writing)


def _await_all(locks: list[RLock]) -> None:
    """Ctrl-C must wait too: our caller would free the block under those who write to it."""
    try:
        for lock in locks:
            with lock:
                pass
    except BaseException:
        _await_all(locks)
        raise
