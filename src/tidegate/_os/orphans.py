"""Reaps the processes that a worker has adopted, such as those of `os.system("command &")`.

The kernel does not tell an adopted child from one's own, and to reap one's own would rob
`subprocess` of its exit status. So Python's ways to start a process are wrapped, to note their
children. A thread looks for the others, for as long as there are any children at all.
"""

from __future__ import annotations

import _posixsubprocess
import contextlib
import functools
import os
import posix
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tidegate._os import processes

_LOOK_EVERY_S = 0.5
"""A child that C code has started must be waited for within this long after its end."""

_own: set[int] = set()
_watchers: dict[int, object] = {}
"""Has this process's id while its thread runs."""
_worker_pid = 0


@functools.cache
def wrap_starters() -> None:
    """This does nothing by itself, so a fork server can do it once for all its workers."""
    for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "system"):
        if name in vars(os):
            vars(os)[name] = vars(posix)[name] = _Starter(vars(os)[name], name != "system")
    fork_exec = vars(_posixsubprocess)["fork_exec"] = _Starter(_posixsubprocess.fork_exec, True)
    if hasattr(subprocess := sys.modules.get("subprocess"), "_fork_exec"):
        vars(subprocess)["_fork_exec"] = fork_exec


def reap_from_now_on() -> None:
    global _worker_pid
    wrap_starters()
    _worker_pid = os.getpid()


class _Starter:
    """As the built-in function that it stands for, it pickles by name and is never bound."""

    def __init__(self, start: Callable[..., Any], gives_pid: bool) -> None:
        functools.update_wrapper(self, start)
        self._start, self._gives_pid = start, gives_pid

    def __reduce__(self) -> str:
        return self._start.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._start(*args, **kwargs)
        if os.getpid() == _worker_pid:
            if self._gives_pid:
                _own.add(result[0] if isinstance(result, tuple) else result)
            _watch()
        return result


def _watch() -> None:
    if _watchers.setdefault(_worker_pid, token := object()) is token:
        try:
            threading.Thread(
                target=_reap_until_childless, name="tidegate-reap", daemon=True
            ).start()
        except RuntimeError:  # There are no threads to be had. The next start tries again.
            _watchers.clear()


def _reap_until_childless() -> None:
    ended: set[int] = set()
    while True:
        time.sleep(_LOOK_EVERY_S)
        # This waits for those whose `Popen` was dropped. Only the next `Popen` would.
        getattr(sys.modules.get("subprocess"), "_cleanup", bool)()
        known, children = _own.copy(), set(processes.children(_worker_pid))
        _own.difference_update(pid for pid in known - children if not _is_child(pid))
        for pid in ended - _own:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        ended = set(filter(_has_ended, children - _own))
        if not children:
            _watchers.clear()
            if processes.children(_worker_pid):  # It came as we looked, and found us still here.
                _watch()
            return


def _state(pid: int) -> Any:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def _is_child(pid: int) -> bool:
    """The list in /proc may leave one out while others end."""
    try:
        _state(pid)
    except ChildProcessError:
        return False
    return True


def _has_ended(pid: int) -> bool:
    try:
        return _state(pid) is not None
    except ChildProcessError:
        return False
