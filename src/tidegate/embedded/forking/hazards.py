"""What makes a process unsafe to fork workers from. Each check returns the reason, or None."""

from __future__ import annotations

import fcntl
import os
import stat
import sys

from tidegate._os import processes
from tidegate._os.calls import read_file

NEVER_FORKED = (
    *("cupy", "grpc", "jax", "jpype", "mpi4py", "polars", "tensorflow"),
    *("gi", "PyQt5", "PyQt6", "PySide6", "_tkinter"),
)
"""Their runtimes, or a display's, do not survive a fork, whether or not they have threads yet."""
_HARMLESS_THREADS = ("jemalloc_bg_thd",)

_GPU_FILES = "/dev/nvidia", "/dev/dxg"


def before_fork(own_fds: frozenset[int] = frozenset()) -> str | None:
    for name in NEVER_FORKED:
        if name in sys.modules:
            return f"{name} is loaded, which does not survive a fork"
    if len(sys._current_frames()) > 1:
        return "other threads are running"
    if processes.children(os.getpid()):
        return "it has child processes"
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in own_fds and (path := _in_use(fd)):
            return "CUDA has started" if path.startswith(_GPU_FILES) else f"{path} is open"
    return None


def _in_use(fd: int) -> str | None:
    """Return what the descriptor is, unless it can safely lead to /dev/null in a child."""
    try:
        name, flags = os.readlink(f"/proc/self/fd/{fd}"), fcntl.fcntl(fd, fcntl.F_GETFL)
        is_output = stat.S_ISREG(os.fstat(fd).st_mode) and flags & os.O_ACCMODE == os.O_WRONLY
        is_inherited = os.get_inheritable(fd) and not name.startswith(_GPU_FILES)
    except OSError:  # It was that of the listing.
        return None
    return None if is_output or is_inherited or name == os.devnull else name


def after_fork() -> str | None:
    """Call this in the parent. A pool that minds forks, as OpenBLAS's does, has stopped by now."""
    for thread in os.listdir("/proc/self/task"):
        name = read_file(f"/proc/self/task/{thread}/comm").decode(errors="replace").strip()
        if int(thread) != os.getpid() and name and name not in _HARMLESS_THREADS:
            if processes.is_exiting(int(thread)):
                continue
            return "a library has started threads of its own, as OpenMP does once it is used"
    return None
