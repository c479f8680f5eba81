"""Processes: their lives, names and families."""

from __future__ import annotations

import ctypes
import functools
import os
import signal

from tidegate._os import affinity
from tidegate._os.calls import libc, read_file

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_PR_GET_DUMPABLE, _PR_SET_DUMPABLE = 3, 4
_PF_EXITING = 4


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends."""
    libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent_pid:
        os._exit(1)


def adopt_orphans(adopt: bool = True) -> None:
    """Become the parent of any descendant whose own parent ends."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def is_dumpable() -> bool:
    """A change of user closes a process, and its forks, to /proc for all but root."""
    return bool(libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1) or os.geteuid() == 0


def become_effective_user() -> None:
    """In a new program whose parent had changed only its effective ids: keep no others."""
    if not is_dumpable():
        os.setresgid(*[os.getegid()] * 3)
        os.setresuid(*[os.geteuid()] * 3)
        libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)


def set_process_name(name: str) -> None:
    """Set the name that `top` and `ps -o comm` show, cut to 15 bytes, and a title to match."""
    libc.prctl(_PR_SET_NAME, name.encode(errors="replace")[:15], 0, 0, 0)
    set_process_title(name.replace("-", ": ", 1))


def set_process_title(title: str) -> None:
    """Write over the command line that `ps` shows. It is cut to the length of the real one."""
    start, size = _command_line_area()
    if size > 1:
        shown = title if title.isprintable() else ascii(title)[1:-1]
        ctypes.memmove(start, shown.encode()[: size - 1].ljust(size, b"\0"), size)


@functools.cache
def _command_line_area() -> tuple[int, int]:
    """Return its address and size. Python works on copies, so nothing reads it any more."""
    fields = read_file("/proc/self/stat").rpartition(b")")[2].split()
    start, end = map(int, fields[45:47]) if len(fields) > 46 else (0, 0)
    return start, end - start if start else 0


def children(pid: int) -> list[int]:
    """Return the children of every thread of `pid`; none if it has ended."""
    if not os.path.exists("/proc/thread-self/children"):
        import psutil

        try:
            return [child.pid for child in psutil.Process(pid).children()]
        except psutil.Error:
            return []
    found: list[int] = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += map(int, read_file(f"/proc/{pid}/task/{thread}/children").split())
    except OSError:
        pass
    return found


def descendants(pid: int) -> list[int]:
    """Return everything below `pid`, parents before their children."""
    found = children(pid)
    for child in found:  # The list grows as we walk it.
        found += children(child)
    return found


def is_exiting(thread: int, pid: int | str = "self") -> bool:
    """A thread that has been joined, or killed, is still listed for a moment."""
    fields = read_file(f"/proc/{pid}/task/{thread}/stat").rpartition(b")")[2].split()
    return not fields or bool(int(fields[6]) & _PF_EXITING)


def is_resource_tracker(pid: int) -> bool:
    """Say whether this is the helper of multiprocessing or loky that cleans up after a kill."""
    return b".resource_tracker import main;" in read_file(f"/proc/{pid}/cmdline")


def signal_all(pids: list[int], number: signal.Signals) -> None:
    """A resource tracker is left out: it deletes the others' shared memory, and then exits."""
    for pid in [pid for pid in pids if not is_resource_tracker(pid)]:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            pass


def catches(pid: int, number: int) -> bool:
    """Say whether a process has a handler for a signal. Where the kernel does not say, it has."""
    words = read_file(f"/proc/{pid}/status").partition(b"\nSigCgt:")[2].split()
    return not words or bool(int(words[0], 16) >> (number - 1) & 1)


def signal_thread(pid: int, thread_id: int, number: int) -> None:
    """Do nothing if the thread has ended, or if the C library is too old to have the call."""
    if hasattr(libc, "tgkill"):
        libc.tgkill(pid, thread_id, number)


def newest_pid() -> int:
    """Return the id of the process or thread that started last. Under gVisor it is always 0."""
    return int(read_file("/proc/loadavg").rpartition(b" ")[2] or 0)


def parent_of(pid: int) -> int | None:
    """Return a process's parent, 0 for a thread, and None if there is no such id."""
    words = read_file(f"/proc/{pid}/status").partition(b"\nTgid:")[2].split()
    if not words:
        return None
    return int(words[words.index(b"PPid:") + 1]) if int(words[0]) == pid else 0


def usable_cores() -> int:
    return len(affinity.given_cores())


def prefer_as_oom_victim() -> None:
    """If the kernel must kill, have it take this process before the driver or the head."""
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"1000")
    except OSError:
        pass


def flush_c_streams() -> None:
    libc.fflush(None)
