"""Finds the file behind a shared mapping, and maps it in another process of this host."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from typing import NamedTuple

from tidegate._os.calls import read_file


class Region(NamedTuple):
    host: bytes
    path: str
    inode: int
    offset: int
    size_bytes: int


@functools.cache
def _host() -> bytes:
    """Containers on one machine share its boot id, and not their files or process ids."""
    return read_file("/proc/sys/kernel/random/boot_id") + os.readlink(b"/proc/self/ns/pid")


def address_of(view: memoryview) -> int:
    import ctypes

    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def region_at(address: int) -> tuple[int, Region] | None:
    """Return the shared, writable mapping that holds an address, and where it starts."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps if b" rw-s " in line]
    for line in lines:
        span, _, offset, _, inode, name = line.rstrip(b"\n").split(None, 5)
        start, end = (int(part, 16) for part in span.split(b"-"))
        if start <= address < end:
            path, number = _way_to(os.fsdecode(name), int(inode))
            return start, Region(_host(), path, number, int(offset, 16), end - start)
    return None


def _way_to(name: str, inode: int) -> tuple[str, int]:
    """A file that has lost its name is reached through a descriptor. Return "" for neither."""
    with contextlib.suppress(OSError):
        return name, os.stat(name).st_ino
    folder = f"/proc/{os.getpid()}/fd"
    for fd in os.listdir(folder):
        with contextlib.suppress(OSError):
            if os.readlink(path := f"{folder}/{fd}") == name and os.stat(path).st_ino == inode:
                return path, inode
    return "", 0


def map_region(region: Region) -> mmap.mmap:
    advice = "Send a copy of it, and return what the call makes."
    if region.host != _host():
        raise TypeError(
            f"Shared memory ({region.path or 'an mmap'}) cannot reach a worker on another host, "
            f"where its writes would be lost. {advice} A memmap with mode='r' is copied."
        )
    try:
        with open(region.path, "r+b", buffering=0) as file:
            found = os.fstat(file.fileno())
            if found.st_ino == region.inode:
                size_bytes = min(region.size_bytes, found.st_size - region.offset)
                return mmap.mmap(file.fileno(), size_bytes, offset=region.offset)
    except OSError:
        pass
    why = f"its file, {region.path}, is gone" if region.path else "it has no file"
    raise TypeError(f"Shared memory cannot reach this worker, since {why}. {advice}")
