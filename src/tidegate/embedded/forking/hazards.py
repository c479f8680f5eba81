"""Whether this process is safe to fork workers from. Each check returns why not, or None.

Ask `before_fork`, fork, and ask `after_fork` in the parent: only a fork tells a library's pool that
stops for it, as OpenBLAS's does, from one that would be missing in the child. The child calls
`disarm_descriptors` first, and must do no work until the parent has had its second answer.
"""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import threading
from collections.abc import Set
from types import FrameType

from tidegate import _libraries
from tidegate._os import forks, processes
from tidegate._os.calls import read_file
from tidegate.usercode import bytecode

NEVER_FORKED = (
    *("cupy", "grpc", "jax", "jpype", "mpi4py", "polars", "tensorflow"),
    *("gi", "PyQt5", "PyQt6", "PySide6", "_tkinter"),
)
"""Their runtimes, or a display's, do not survive a fork, whether or not they have threads yet."""
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
_FOREIGN_THREADS = "a library has started threads of its own, as OpenMP does once it is used"
_GPU_FILES = "/dev/nvidia", "/dev/dxg"
_MAX_DEPTH = 100

_survivors: set[int] = set()
"""Threads that did not stop for an earlier fork, and so need not be tried again."""
_inputs: set[int] = set()


def before_fork(
    own_fds: Set[int] = frozenset(), own_pids: Set[int] = frozenset(), is_brief: bool = False
) -> str | None:
    """`own_fds` and `own_pids` are the caller's own descriptors and children.

    A copy that `is_brief` ends with the call that made it. It may have input files open, and be
    inside a `with` block. In a lasting copy both would go stale: HDF5 would answer from what it
    knew of a file that has since been rewritten, and `torch.no_grad()` would never end.
    """
    for name in NEVER_FORKED:
        if name in sys.modules:
            return f"{name} is loaded, which does not survive a fork"
    if getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False):
        return "Numba's threading layer has started"
    if not processes.is_dumpable():
        return "it has changed its user, which closes its copies to each other"
    ours = {thread.ident for thread in _our_threads()}
    if sys._current_frames().keys() - ours - {threading.get_ident()}:
        return "other threads are running"
    _survivors.difference_update([each for each in _survivors if processes.is_exiting(each)])
    if _survivors:
        return _FOREIGN_THREADS
    if not own_pids >= set(processes.children(os.getpid())):
        return "it has child processes"
    for fd in _descriptors(own_fds):
        if path := _in_use(fd, is_brief):
            return "CUDA has started" if path.startswith(_GPU_FILES) else f"{path} is open"
    return None if is_brief else _passing_state(sys._getframe(1))


def after_fork() -> str | None:
    """Call this in the parent. A pool that minds forks has stopped by now."""
    _survivors.update(native_threads())
    return _FOREIGN_THREADS if _survivors else None


def native_threads() -> set[int]:
    """Return the threads that a child might miss."""
    ours = {thread.native_id for thread in _our_threads()} | {threading.get_native_id()}
    found = set()
    for thread in map(int, os.listdir("/proc/self/task")):
        if thread not in ours and not processes.is_exiting(thread):
            name = read_file(f"/proc/self/task/{thread}/comm").decode(errors="replace").strip()
            if name and name not in _HARMLESS_THREADS:
                found.add(thread)
    return found


def _our_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name.startswith("tidegate")]


# Descriptors


def _descriptors(own_fds: Set[int]) -> list[int]:
    """The last may be that of the listing, and closed."""
    listed = map(int, os.listdir("/proc/self/fd"))
    return [fd for fd in listed if fd > 2 and fd not in own_fds and fd not in forks.own_fds]


def _in_use(fd: int, is_brief: bool) -> str | None:
    """Return what the descriptor is, unless `disarm_descriptors` can make it harmless."""
    try:
        name, status = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
        access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError:
        return None
    if name == os.devnull or name.startswith("/memfd:tidegate-"):
        return None
    if stat.S_ISREG(status.st_mode):
        is_input = access == os.O_RDONLY and os.access(f"/proc/self/fd/{fd}", os.R_OK)
        return None if access == os.O_WRONLY or (is_input and is_brief) else name
    # A pipe or terminal from the shell. Python and most libraries open theirs with close-on-exec.
    return None if os.get_inheritable(fd) and not name.startswith(_GPU_FILES) else name


def disarm_descriptors(own_fds: Set[int] = frozenset()) -> None:
    """In a child: share no descriptor with the parent, but `own_fds` and the standard three.

    An input file is opened again at the same offset. All else leads to /dev/null, and keeps its
    number, since the parent's objects still have that.
    """
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in _descriptors({nowhere, *own_fds}):
        if os.path.lexists(f"/proc/self/fd/{fd}") and not _reopen_if_input(fd):
            os.dup2(nowhere, fd, inheritable=False)
    if nowhere > 2:
        os.close(nowhere)


def reopen_input_files() -> None:
    """In a child of a process that has called `disarm_descriptors`: share no file's offset."""
    for fd in _inputs:
        _reopen_if_input(fd)


def _reopen_if_input(fd: int) -> bool:
    try:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        if flags & os.O_ACCMODE != os.O_RDONLY or not stat.S_ISREG(os.fstat(fd).st_mode):
            return False
        offset = os.lseek(fd, 0, os.SEEK_CUR)
        own = os.open(f"/proc/self/fd/{fd}", flags & ~os.O_NOFOLLOW)
    except OSError:
        return False
    os.lseek(own, offset, os.SEEK_SET)
    os.dup2(own, fd, inheritable=False)
    os.close(own)
    _inputs.add(fd)
    return True


# The calling thread


def _passing_state(frame: FrameType | None) -> str | None:
    """A copy goes on from the calling thread, so that it has what libraries keep for that."""
    frames = []
    while frame is not None and frame.f_code.co_name != "run_and_exit":  # Or an earlier fork's.
        frames.append(frame)
        is_program = frame.f_globals.get("__name__") == "__main__"
        frame = None if is_program and frame.f_code.co_name == "<module>" else frame.f_back
    if len(frames) > _MAX_DEPTH:
        return f"it is {len(frames)} calls deep"
    while frames and _libraries.is_library_file(frames[-1].f_code.co_filename):
        frames.pop()  # A framework that calls the user's code.
    if frames and sys.exception() is not None:
        return "it is handling an exception"
    for each in frames:
        path = each.f_code.co_filename
        is_plumbing = _libraries.is_our_file(path) or path.startswith("<frozen ")
        if not is_plumbing and bytecode.is_in_with(each.f_code, each.f_lasti):
            return f"it is inside a `with` block, at line {each.f_lineno} of {path}"
    return None
