"""Mapping pages of shared memory, and giving pages back."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
import resource

from tidegate._os.calls import last_error, libc, read_file

PAGE_BYTES = mmap.PAGESIZE

_MADV_POPULATE_WRITE = 23
_M_MMAP_THRESHOLD = -3
_MFD_CLOEXEC = 1
_PUNCH_HOLE_KEEP_SIZE = 3
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def anonymous_file(name: str, size_bytes: int) -> int:
    """Return shared memory that has no path and takes no pages until they are written."""
    fd: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)  # Conda's `os` lacks it.
    if fd < 0:
        raise last_error()
    os.ftruncate(fd, size_bytes)
    return fd


def map_store(fd: int) -> mmap.mmap:
    try:
        return mmap.mmap(fd, 0)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
    raise MemoryError(
        f"The store's {os.fstat(fd).st_size >> 20:,} MiB do not fit this process's address space. "
        "Raise `ulimit -v`, or give init a smaller object_store_memory."
    )


def largest_file_bytes() -> float:
    """Return what `ulimit -f` allows. It holds for shared memory too."""
    return _soft_limit(resource.RLIMIT_FSIZE)


def address_space_bytes() -> float:
    return _soft_limit(resource.RLIMIT_AS)


def _soft_limit(kind: int) -> float:
    limit = resource.getrlimit(kind)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def prefault(address: int, size_bytes: int) -> None:
    """Map the pages of a range that is about to be overwritten, in one call.

    For pages that are mapped already, that call takes as long as copying does. So both ends are
    written to first, to see whether that faults. Before Linux 5.14 pages come one by one.
    """
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for end in (address, address + size_bytes - 1):
        ctypes.memset(end, 0, 1)
    if resource.getrusage(resource.RUSAGE_THREAD).ru_minflt != faults:
        start = address - address % PAGE_BYTES
        libc.madvise(start, address + size_bytes - start, _MADV_POPULATE_WRITE)


def discard_pages(mapping: mmap.mmap, offset: int, size_bytes: int) -> None:
    """Give the whole pages within a range of shared memory back to the system."""
    start = -(-offset // PAGE_BYTES) * PAGE_BYTES
    end = (offset + size_bytes) // PAGE_BYTES * PAGE_BYTES
    if end > start:
        mapping.madvise(mmap.MADV_REMOVE, start, end - start)


def discard_in_file(fd: int, offset: int, size_bytes: int) -> None:
    """Make a range of shared memory zeros again, and give its pages back where that can be done."""
    if libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, offset, size_bytes):
        end = offset + size_bytes
        while offset < end:
            offset += os.pwrite(fd, bytes(min(end - offset, 1 << 20)), offset)


def is_overcommit_strict() -> bool:
    """If so, the first write to a page of shared memory may be refused, and that by SIGBUS."""
    return read_file("/proc/sys/vm/overcommit_memory").strip() == b"2"


def reserve(fd: int, offset: int, size_bytes: int) -> bool:
    """Give a range of shared memory its pages now. Say whether there were any to give."""
    while libc.fallocate(fd, 0, offset, size_bytes):
        if ctypes.get_errno() != errno.EINTR:
            return False
    return True


def map_file(fd: int, offset: int, size_bytes: int) -> int:
    """Map part of a file, copy-on-write, and return its address. This holds no descriptor."""
    address = libc.mmap(None, size_bytes, _READ_WRITE, mmap.MAP_PRIVATE, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        raise last_error()
    return int(address)


def unmap(address: int, size_bytes: int) -> None:
    libc.munmap(address, size_bytes)


def release_free_heap() -> None:
    """Give the C allocator's free pages back to the system, where the C library can."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def keep_heap_lean() -> None:
    """Have glibc return large blocks as they are freed. It would keep up to 64 MiB a thread."""
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 10)
