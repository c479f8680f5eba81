"""Keeps what a forked child has inherited valid, for as long as that child lives.

A fork copies private memory, but not a block of a store: that is reused once the parent lets go of
it. So the parent keeps whatever owned a block at the fork, until a pipe closes that only the child
and its own forks hold.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from typing import Any

own_fds: set[int] = set()
"""The ends of those pipes that this process holds. A child must leave them open."""

_views: dict[int, weakref.ref[Any]] = {}
_forks: dict[int, tuple[list[object], tuple[int, int] | None]] = {}
"""By the thread that is forking, what its child inherits, and their pipe."""
_waited_on: set[int] = set()
_kept_for_good: list[object] = []


def keep_for_children(view: Any) -> None:
    """Have `view.owner` outlive each child that is forked while `view` exists."""
    _views[id(view)] = weakref.ref(view, functools.partial(_views.pop, id(view)))
    if _forks:
        for owners, _ in list(_forks.values()):
            owners.append(view.owner)


def _before() -> None:
    owners: list[object] = []
    pipe = None
    with contextlib.suppress(OSError):
        pipe = os.pipe()
    _forks[threading.get_ident()] = owners, pipe
    views = [ref() for ref in _views.copy().values()]
    owners += [view.owner for view in views if view is not None]


def _in_parent() -> None:
    owners, pipe = _forks.pop(threading.get_ident(), ([], None))
    if pipe is None:
        _kept_for_good.extend(owners)
        return
    os.close(pipe[1])
    if not owners:
        os.close(pipe[0])
        return
    own_fds.add(pipe[0])
    _waited_on.add(pipe[0])
    try:
        threading.Thread(
            target=_outlive, args=(pipe[0], owners), name="tidegate-child", daemon=True
        ).start()
    except RuntimeError:
        _kept_for_good.extend(owners)


def _outlive(fd: int, owners: list[object]) -> None:
    os.read(fd, 1)
    owners.clear()
    _waited_on.discard(fd)
    own_fds.discard(fd)
    os.close(fd)


def _in_child() -> None:
    owners, pipe = _forks.pop(threading.get_ident(), ([], None))
    unneeded = [*_waited_on, *(fd for _, other in _forks.values() for fd in other or ())]
    if pipe is not None:
        own_fds.add(pipe[1])
        unneeded += pipe[:1] if owners else pipe
    _views.clear()  # Our own forks inherit the pipe too.
    _forks.clear()
    _waited_on.clear()
    own_fds.difference_update(unneeded)
    for fd in unneeded:
        os.close(fd)


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
