"""Keeps what a forked child has inherited valid, for as long as that child lives.

A fork copies private memory, but not a block of a store: that is reused once the parent lets go of
it. So the parent keeps whatever owned a block at the fork, until it gets a lock that the child and
its own forks hold. They hold it through a mapping, which lasts though a daemon closes all files.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import threading
import weakref
from typing import Any

from tidegate._os import pages

own_fds: set[int] = set()
"""The files on whose locks this process waits. A child closes them by itself."""

_views: dict[int, weakref.ref[Any]] = {}
_forks: dict[int, tuple[list[object], tuple[int, int] | None]] = {}
"""By the thread that is forking, what its child inherits, and the two sides of their lock."""
_kept_for_good: list[object] = []
_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


def keep_for_children(view: Any) -> None:
    """Have `view.owner` outlive each child that is forked while `view` exists."""
    _views[id(view)] = weakref.ref(view, functools.partial(_views.pop, id(view)))
    if _forks:
        for owners, _ in list(_forks.values()):
            owners.append(view.owner)


def _new_lock() -> tuple[int, int] | None:
    """Return two descriptors of one file: one to wait on, and one that holds the lock."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        undo.callback(os.close, held := pages.anonymous_file("tidegate-child", 0))
        fcntl.flock(held, fcntl.LOCK_EX)
        awaited = os.open(f"/proc/self/fd/{held}", os.O_RDONLY)
        undo.pop_all()
        return awaited, held
    return None


def _before() -> None:
    owners: list[object] = []
    _forks[threading.get_ident()] = owners, _new_lock()
    views = [ref() for ref in _views.copy().values()]
    owners += [view.owner for view in views if view is not None]


def _in_parent() -> None:
    owners, lock = _forks.pop(threading.get_ident(), ([], None))
    if lock is None:
        _kept_for_good.extend(owners)
        return
    awaited, held = lock
    os.close(held)
    if not owners:
        os.close(awaited)
        return
    own_fds.add(awaited)
    try:
        threading.Thread(
            target=_outlive, args=(awaited, owners), name="tidegate-child", daemon=True
        ).start()
    except RuntimeError:
        _kept_for_good.extend(owners)


def _outlive(fd: int, owners: list[object]) -> None:
    fcntl.flock(fd, fcntl.LOCK_SH)
    owners.clear()
    own_fds.discard(fd)
    os.close(fd)


def _in_child() -> None:
    owners, lock = _forks.get(threading.get_ident(), ([], None))
    if lock is not None and owners:
        _mmap(None, 1, 0, mmap.MAP_PRIVATE, lock[1], 0)
    unneeded = [*own_fds, *(fd for _, each in _forks.values() for fd in each or ())]
    _views.clear()  # Our own forks inherit the mapping too.
    _forks.clear()
    own_fds.clear()
    for fd in unneeded:
        os.close(fd)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
