"""How much memory a process uses, and how much the machine has."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import threading
import time
import weakref

from tidegate._os import processes
from tidegate._os.calls import read_file
from tidegate._os.pages import PAGE_BYTES

_SAMPLE_EVERY_S, _SAMPLE_FOR_S = 0.05, 10.0
_PF_FORKNOEXEC = 0x40
_FAULTS_BEFORE_EXEC = 64
_OWN_SHARED = (
    rb" r..s \w+ \S+ \d+ +"
    rb"(?:/dev/zero|/dev/shm/|/SYSV|\[anon_shmem|/memfd:(?!tidegate-(?:store|calls)))"
)


class MemoryGauge:
    """Reads one process's private memory. It keeps the file open, which triples its speed."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.mapped_bytes = 0
        """The resident pages of files and shared memory, as of the last reading."""
        self._fd = os.open(f"/proc/{pid}/statm", os.O_RDONLY)
        self._reading = self._marked = b""

    def mark(self) -> None:
        """Remember the last reading, for `is_as_marked`."""
        self._marked = self._reading

    def is_as_marked(self) -> bool:
        try:
            return os.pread(self._fd, 128, 0) == self._marked
        except OSError:
            return False

    def resident_bytes(self) -> int:
        """Return anonymous resident memory, including pages still shared after a fork."""
        try:
            self._reading = os.pread(self._fd, 128, 0)
        except OSError:
            return 0
        fields = self._reading.split()
        self.mapped_bytes = int(fields[2]) * PAGE_BYTES
        return int(fields[1]) * PAGE_BYTES - self.mapped_bytes

    def close(self) -> None:
        os.close(self._fd)


class MachineGauge:
    """Reads the anonymous memory of all processes, or 0 if the kernel does not tell.

    Free memory would not show growth: each core keeps hundreds of MB of free pages apart.
    """

    def __init__(self) -> None:
        self._fd = os.open("/proc/meminfo", os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd).atexit = False

    def anonymous_bytes(self) -> int:
        rest = os.pread(self._fd, 1024, 0).partition(b"AnonPages:")[2]
        return int(rest.partition(b"kB")[0] or 0) * 1024


class _Children:
    """The most that the processes below this one have added to it at one time.

    The kernel keeps only the largest that has ended, and counts its parent's memory in that. So
    once there have been any, a thread samples them, until there are none for a while.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._peak_bytes, self._now_bytes = pid, 0, 0
        self._ended, self._sample_until = resource.struct_rusage((0,) * 16), 0.0
        self._is_sampling = False

    def peak_bytes(self, own_highest_bytes: int) -> int:
        before, ended = self._ended, resource.getrusage(resource.RUSAGE_CHILDREN)
        if ended.ru_maxrss > before.ru_maxrss:
            self._peak_bytes = max(self._peak_bytes, ended.ru_maxrss * 1024 - own_highest_bytes)
        self._ended = ended
        if ended.ru_minflt > before.ru_minflt or (not self._is_sampling and self._look()):
            self.watch()
        return self._peak_bytes

    def reset(self) -> int:
        self._peak_bytes = self._now_bytes
        return self._now_bytes

    def watch(self) -> None:
        self._sample_until = time.monotonic() + _SAMPLE_FOR_S
        if not self._is_sampling:
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                threading.Thread(target=self._sample, name="tidegate-peak", daemon=True).start()
                self._is_sampling = True

    def _sample(self) -> None:
        while (now := time.monotonic()) < self._sample_until:
            began = time.thread_time()
            if self._look():
                self._sample_until = now + _SAMPLE_FOR_S
            time.sleep(max(_SAMPLE_EVERY_S, 50 * (time.thread_time() - began)))
        self._is_sampling = False

    def _look(self) -> bool:
        below = processes.descendants(self._pid)
        added = sum(proportional_bytes(pid) for pid in below if not borrows_parents_memory(pid))
        if added:  # What it shares with them, this process counts in full.
            added += proportional_bytes(self._pid) - anonymous_bytes(self._pid)
        self._now_bytes = max(0, added)
        self._peak_bytes = max(self._peak_bytes, added)
        return bool(below)


_children = functools.lru_cache(1)(_Children)
"""By process id, since a fork has other children and no thread."""


class PeakGauge:
    """Tells by how much this process and those below it have risen at most, since it last did so.

    For the process itself the kernel keeps the high-water mark, so no spike is missed.
    """

    def __init__(self) -> None:
        self._base_bytes = self._childrens_base_bytes = 0
        self.take()

    def take(self) -> int:
        sizes = _kib_sizes("/proc/self/status", b"VmHWM:", b"VmRSS:", b"RssAnon:")
        highest, resident, own = sizes
        children = _children(os.getpid())
        childrens = max(0, children.peak_bytes(highest) - self._childrens_base_bytes)
        self._childrens_base_bytes = children.reset()
        if not _reset_mark():
            highest = resident  # An old mark says nothing about now.
        base_bytes, self._base_bytes = self._base_bytes, own
        return max(0, own + highest - resident - base_bytes) + childrens

    def lower_base(self, resident_bytes: int) -> None:
        """Call this when memory has been given back since the last `take`."""
        self._base_bytes = min(self._base_bytes, resident_bytes)


def anonymous_bytes(pid: int) -> int:
    """Return anonymous memory, resident or swapped, including pages shared after a fork."""
    return _kib_fields(f"/proc/{pid}/status", b"RssAnon:", b"VmSwap:")


def exact_anonymous_bytes(pid: int) -> int:
    """As `anonymous_bytes`, but counted page by page, which is slow. 0 if that cannot be done."""
    return _kib_fields(f"/proc/{pid}/smaps_rollup", b"Anonymous:", b"Swap:")


@functools.cache
def counting_error_bytes() -> int:
    """Return how far off the quick figures may be: each core adds its count to them in batches."""
    cores = os.cpu_count() or 1
    return cores * max(32, 2 * cores) * PAGE_BYTES


def own_peak_bytes() -> int:
    """Return the most that this process and those below it have held, less files and the store."""
    highest, *not_own = _kib_sizes("/proc/self/status", b"VmHWM:", b"RssFile:", b"RssShmem:")
    return highest - sum(not_own) + _children(os.getpid()).peak_bytes(highest)


def reset_peak() -> None:
    """Have `own_peak_bytes` count from now."""
    children = _children(os.getpid())
    children.reset()
    children.watch()
    _reset_mark()


def _reset_mark() -> bool:
    """Return whether the kernel has let us reset this process's high-water mark."""
    try:
        with open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")  # Resets the mark, and nothing else.
    except OSError:
        return False
    return True


def proportional_bytes(pid: int) -> int:
    """Like `anonymous_bytes`, but a page shared after a fork is split among its sharers."""
    return _kib_fields(f"/proc/{pid}/smaps_rollup", b"Pss_Anon:", b"SwapPss:") or anonymous_bytes(
        pid
    )


def shared_memory_bytes(pid: int) -> int:
    """Return the resident shared memory that `pid` has mapped, a store's included."""
    return _kib_fields(f"/proc/{pid}/status", b"RssShmem:")


def own_shared_bytes(pid: int) -> int:
    """Return a process's share of `mmap(-1)`, `/dev/shm` and the like, without any store."""
    if not re.search(_OWN_SHARED, read_file(f"/proc/{pid}/maps")):  # This one walks no pages.
        return 0
    sizes = re.findall(_OWN_SHARED + rb"(?s:.*?)\nPss: +(\d+)", read_file(f"/proc/{pid}/smaps"))
    return sum(map(int, sizes)) * 1024


@functools.cache
def tells_memory_apart() -> bool:
    """Say whether /proc tells a process's own pages from shared ones. Under gVisor it does not."""
    return b"RssAnon:" in read_file("/proc/self/status")


def borrows_parents_memory(pid: int) -> bool:
    """Say whether `pid` is between `vfork` and `exec`, and so shows its parent's memory.

    `kcmp` would tell, but containers forbid it. Such a child has touched next to no page, and has
    just the parent's pages mapped, where a fork's child starts without those of files.
    """
    fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields or not int(fields[6]) & _PF_FORKNOEXEC or int(fields[7]) > _FAULTS_BEFORE_EXEC:
        return False
    parent = int(fields[1])
    counts = [
        map(int, read_file(f"/proc/{each}/statm").split()[1:3]) for each in (parent, pid, parent)
    ]
    # The parent's other threads may go on allocating.
    between = [(own - old) * (own - new) <= 0 for old, own, new in zip(*counts, strict=False)]
    return between == [True, True]


def has_swap() -> bool:
    return _kib_fields("/proc/meminfo", b"SwapTotal:") > 0


def machine_memory_bytes() -> int:
    return _kib_fields("/proc/meminfo", b"MemTotal:")


def machine_available_bytes() -> int:
    return _kib_fields("/proc/meminfo", b"MemAvailable:")


def _kib_fields(path: str, *names: bytes) -> int:
    return sum(_kib_sizes(path, *names))


def _kib_sizes(path: str, *names: bytes) -> list[int]:
    text = read_file(path)
    starts = (text.find(name) for name in names)
    return [int(text[at : at + 64].split()[1]) * 1024 if at >= 0 else 0 for at in starts]
