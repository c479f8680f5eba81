"""Every call that only Linux has."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import select
import signal
import socket
import struct
from collections.abc import Iterator

PAGE_BYTES = mmap.PAGESIZE
READABLE, WRITABLE = select.EPOLLIN, select.EPOLLOUT
Poller = select.epoll

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_MADV_POPULATE_WRITE = 23
_M_MMAP_THRESHOLD = -3
_MFD_CLOEXEC = 1
_PF_FORKNOEXEC = 0x40
_FAULTS_BEFORE_EXEC = 64
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

# Processes


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent_pid:
        os._exit(1)


def adopt_orphans(adopt: bool = True) -> None:
    """Become the parent of any descendant whose own parent ends."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def set_process_name(name: str) -> None:
    """Set the name that `top` and `ps -o comm` show, cut to 15 bytes, and a title to match."""
    _libc.prctl(_PR_SET_NAME, name.encode(errors="replace")[:15], 0, 0, 0)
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
    fields = _read("/proc/self/stat").rpartition(b")")[2].split()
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
            found += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    except OSError:
        pass
    return found


def descendants(pid: int) -> list[int]:
    """Return everything below `pid`, parents before their children."""
    found = children(pid)
    for child in found:  # The list grows as we walk it.
        found += children(child)
    return found


def newest_pid() -> int:
    """Return the id of the process or thread that started last. Under gVisor it is always 0."""
    return int(_read("/proc/loadavg").rpartition(b" ")[2] or 0)


def parent_of(pid: int) -> int | None:
    """Return a process's parent, 0 for a thread, and None if there is no such id."""
    words = _read(f"/proc/{pid}/status").partition(b"\nTgid:")[2].split()
    if not words:
        return None
    return int(words[words.index(b"PPid:") + 1]) if int(words[0]) == pid else 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def release_free_heap() -> None:
    """Give the C allocator's free pages back to the system, where the C library can."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def keep_heap_lean() -> None:
    """Have glibc return large blocks as they are freed. It would keep up to 64 MiB a thread."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def flush_c_streams() -> None:
    _libc.fflush(None)


# Descriptors and sockets


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the process id and user id at the other end of a Unix socket."""
    pid, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return pid, uid


def short_path(folder_fd: int, name: str) -> str:
    """Return a path to `name` that fits a socket address however deep its folder lies."""
    return f"/proc/self/fd/{folder_fd}/{name}"


def borrow_descriptor(pid: int, fd: int, inode: int, flags: int = os.O_RDWR) -> int:
    """Open the nameless file or pipe that another process of ours holds as `fd`."""
    borrowed = os.open(f"/proc/{pid}/fd/{fd}", flags | os.O_NOCTTY)
    if os.fstat(borrowed).st_ino != inode:
        os.close(borrowed)
        raise FileNotFoundError(f"process {pid} no longer holds that file")
    return borrowed


def two_way_pipe() -> int:
    """Return one non-blocking descriptor that both reads and writes a new pipe."""
    read_end, write_end = os.pipe()
    try:
        return os.open(f"/proc/self/fd/{read_end}", os.O_RDWR | os.O_NONBLOCK)
    finally:
        os.close(read_end)
        os.close(write_end)


class Bell:
    """A descriptor that any thread, signal handler or finalizer can make readable."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        try:
            os.eventfd_read(self.fd)
        except BlockingIOError:
            pass

    def __del__(self, close: object = os.close) -> None:
        # Closing any earlier would let a late ring reach whatever reuses the number.
        close(self.fd)  # type: ignore[operator]


# Shared memory


def anonymous_file(name: str, size_bytes: int) -> int:
    """Return shared memory that has no path and takes no pages until they are written."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)  # Conda's `os` lacks it.
    if fd < 0:
        raise _last_error()
    os.ftruncate(fd, size_bytes)
    return fd


def prefault(address: int, size_bytes: int) -> None:
    """Map a range's pages in one call. Before Linux 5.14 that fails, and they come one by one."""
    start = address - address % PAGE_BYTES
    _libc.madvise(start, address + size_bytes - start, _MADV_POPULATE_WRITE)


def discard_pages(mapping: mmap.mmap, offset: int, size_bytes: int) -> None:
    """Give the whole pages within a range of shared memory back to the system."""
    start = -(-offset // PAGE_BYTES) * PAGE_BYTES
    end = (offset + size_bytes) // PAGE_BYTES * PAGE_BYTES
    if end > start:
        mapping.madvise(mmap.MADV_REMOVE, start, end - start)


def map_file(fd: int, offset: int, size_bytes: int) -> int:
    """Map part of a file, copy-on-write, and return its address. This holds no descriptor."""
    address = _libc.mmap(None, size_bytes, _READ_WRITE, mmap.MAP_PRIVATE, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        raise _last_error()
    return int(address)


def unmap(address: int, size_bytes: int) -> None:
    _libc.munmap(address, size_bytes)


def nameless_file(folder: str) -> int:
    """Return a file in `folder` that the kernel deletes with its last descriptor."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError:  # Some file systems have no O_TMPFILE.
        path = os.path.join(folder, f"tidegate-{os.urandom(8).hex()}")
        fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        os.unlink(path)
        return fd


def punch_hole(fd: int, offset: int, size_bytes: int) -> None:
    """Give a range of a file back to the disk, where the file system can."""
    _libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size_bytes))


# Memory accounting


def prefer_as_oom_victim() -> None:
    """If the kernel must kill, have it take this process before the driver or the head."""
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"1000")
    except OSError:
        pass


class MemoryGauge:
    """Reads one process's private memory. It keeps the file open, which triples its speed."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._fd = os.open(f"/proc/{pid}/statm", os.O_RDONLY)

    def resident_bytes(self) -> int:
        """Return anonymous resident memory, including pages still shared after a fork."""
        try:
            fields = os.pread(self._fd, 128, 0).split()
        except OSError:
            return 0
        return (int(fields[1]) - int(fields[2])) * PAGE_BYTES

    def close(self) -> None:
        os.close(self._fd)


def anonymous_bytes(pid: int) -> int:
    """Return anonymous memory, resident or swapped, including pages shared after a fork."""
    return _kib_fields(f"/proc/{pid}/status", b"RssAnon:", b"VmSwap:")


def proportional_bytes(pid: int) -> int:
    """Like `anonymous_bytes`, but a page shared after a fork is split among its sharers."""
    return _kib_fields(f"/proc/{pid}/smaps_rollup", b"Pss_Anon:", b"SwapPss:") or anonymous_bytes(
        pid
    )


def borrows_parents_memory(pid: int) -> bool:
    """Say whether `pid` is between `vfork` and `exec`, and so shows its parent's memory.

    `kcmp` would tell, but containers forbid it. Such a child has touched next to no page, and has
    just the parent's pages mapped, where a fork's child starts without those of files.
    """
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields or not int(fields[6]) & _PF_FORKNOEXEC or int(fields[7]) > _FAULTS_BEFORE_EXEC:
        return False
    parent = int(fields[1])
    counts = [map(int, _read(f"/proc/{each}/statm").split()[1:3]) for each in (parent, pid, parent)]
    # The parent's other threads may go on allocating.
    between = [(own - old) * (own - new) <= 0 for old, own, new in zip(*counts, strict=False)]
    return between == [True, True]


def has_swap() -> bool:
    return _kib_fields("/proc/meminfo", b"SwapTotal:") > 0


def machine_memory_bytes() -> int:
    return _kib_fields("/proc/meminfo", b"MemTotal:")


def machine_free_bytes() -> int:
    """Leaves the page cache out, unlike what is available, but takes only a microsecond."""
    return os.sysconf("SC_AVPHYS_PAGES") * PAGE_BYTES


def machine_available_bytes() -> int:
    return _kib_fields("/proc/meminfo", b"MemAvailable:")


def nvidia_device_count() -> int:
    try:
        return len(os.listdir("/proc/driver/nvidia/gpus"))
    except OSError:
        return 0


def has_nvidia_driver() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")


class Cgroups:
    """The limits that a container puts on this process, under cgroup v1 or v2."""

    def __init__(self, root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> None:
        self._root = root
        rows = (line.split(":", 2) for line in _read(membership).decode().splitlines())
        self._paths = {name: path for _, names, path in rows for name in names.split(",")}

    def cpu_quota(self) -> float | None:
        """Return the tightest quota, in cores."""
        quotas = []
        for folder in self._folders("cpu"):
            words = _read(f"{folder}/cpu.max").split() or [
                _read(f"{folder}/cpu.cfs_quota_us").strip(),
                _read(f"{folder}/cpu.cfs_period_us").strip(),
            ]
            if words[0].isdigit():
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def memory_limit(self) -> tuple[int, str] | None:
        """Return the tightest limit in bytes, and the folder of the group that sets it."""
        limits = []
        for folder in self._folders("memory"):
            text = _read(f"{folder}/memory.max") or _read(f"{folder}/memory.limit_in_bytes")
            if text.strip().isdigit():
                limits.append((int(text), folder))
        return min(limits, default=None)

    @staticmethod
    def memory_in_use(folder: str) -> int:
        """Return the bytes of a group that the kernel cannot take back by dropping its cache."""
        used = _read(f"{folder}/memory.current") or _read(f"{folder}/memory.usage_in_bytes")
        words = _read(f"{folder}/memory.stat").split()
        stat = dict(zip(words[::2], words[1::2], strict=False))
        cache = sum(
            int(stat.get(b"total_" + key, stat.get(key, b"0")))
            for key in (b"active_file", b"inactive_file")
        )
        return int(used or 0) - cache

    def _folders(self, controller: str) -> Iterator[str]:
        if controller in self._paths:
            base, path = f"{self._root}/{controller}", self._paths[controller]
        else:
            base, path = self._root, self._paths.get("", "/")
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            yield "/".join([base, *parts[:depth]])


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _kib_fields(path: str, *names: bytes) -> int:
    text = _read(path)
    starts = (text.find(name) for name in names)
    return sum(int(text[start : start + 64].split()[1]) for start in starts if start >= 0) * 1024


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
