"""What /proc tells of a process's descriptors, mappings and environment."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from tidegate._os.calls import read_file


def descriptor_path(fd: int, pid: int | None = None) -> str:
    """Return a path that opens the same file, even one with no name. By default it is our own."""
    return f"/proc/{pid or 'self'}/fd/{fd}"


def open_files(pid: int | None = None) -> dict[int, str]:
    """Return what each descriptor is open to. Raise OSError if the process is gone or another's."""
    fds = map(int, os.listdir(f"/proc/{pid or 'self'}/fd"))
    return {fd: name for fd in fds if (name := _link(descriptor_path(fd, pid))) is not None}


def processes_named(name: str) -> Iterator[int]:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        if read_file(f"/proc/{pid}/comm") == f"{name}\n".encode():
            yield int(pid)


def environment_at_start(pid: int) -> dict[str, str]:
    entries = os.fsdecode(read_file(f"/proc/{pid}/environ")).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    inode: int


def shared_mappings(part_of_path: bytes) -> Iterator[Mapping]:
    """Yield this process's shared mappings of the files that have that in their path."""
    with open("/proc/self/maps", "rb") as maps:
        lines = [line.split() for line in maps if part_of_path in line]
    for span, flags, offset, _, inode, *_ in lines:
        if flags.endswith(b"s"):
            start, end = (int(part, 16) for part in span.split(b"-"))
            yield Mapping(start, end, int(offset, 16), int(inode))


def file_mapped_at(start: int, end: int) -> str | None:
    return _link(f"/proc/self/map_files/{start:x}-{end:x}")


def _link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
