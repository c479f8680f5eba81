"""How much memory a process uses, and how much the machine has."""

from __future__ import annotations

import functools
import os
import re
import weakref

from tidegate._os.calls import read_file
from tidegate._os.pages import PAGE_BYTES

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


class PeakGauge:
    """Tells by how much this process's private memory has risen at most, since it last did so.

    The kernel keeps the high-water mark, so no spike is missed, and nothing is sampled.
    """

    def __init__(self) -> None:
        self._base_bytes = 0
        self.take()

    def take(self) -> int:
        sizes = _kib_sizes("/proc/self/status", b"VmHWM:", b"VmRSS:", b"RssAnon:")
        highest, resident, own = sizes
        if not reset_peak():
            highest = resident  # An old mark says nothing about now.
        base_bytes, self._base_bytes = self._base_bytes, own
        return max(0, own + highest - resident - base_bytes)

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
    """Return this process's highest resident memory, less the files and shared pages now mapped."""
    highest, *not_own = _kib_sizes("/proc/self/status", b"VmHWM:", b"RssFile:", b"RssShmem:")
    return highest - sum(not_own)


def reset_peak() -> bool:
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
