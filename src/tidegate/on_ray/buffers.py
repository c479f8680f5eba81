"""Keeps writes out of the buffers that Ray hands out, which lie in its store."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidegate._os import descriptors, procfs
from tidegate._os.mappings import MappedFile, address_of, aligned_copy
from tidegate._sizes import KIB

_COPY_UP_TO_BYTES = 100 * KIB


class _Region(NamedTuple):
    """One of the store's files, as Ray has mapped it here."""

    start: int
    end: int
    offset: int
    name: str | None
    file: MappedFile | None
    """None if its raylet is out of our reach, as in another container."""


_regions: list[_Region] = []


def private_views(buffers: list[Any]) -> list[memoryview]:
    views = [pickle.PickleBuffer(buffer).raw() for buffer in buffers]
    if sum(map(len, views)) > _COPY_UP_TO_BYTES:
        spans = [(address_of(view), len(view)) for view in views]
        start = min(at for at, size in spans if size)
        end = max(at + size for at, size in spans if size)
        if (region := _region_of(start, end)) is not None:
            if region.file is None:
                return views
            offset = region.offset + start - region.start
            shared = region.file.window(start, offset, end - start, views)
            whole = region.file.view_or_copy(offset, shared, views).toreadonly()
            return [whole[at - start : at - start + size] for at, size in spans]
    return [aligned_copy(view).toreadonly() for view in views]


def forget_the_store() -> None:
    while _regions:
        _close(_regions.pop())


def _close(region: _Region) -> None:
    if region.file is not None:
        region.file.close()


def _region_of(start: int, end: int) -> _Region | None:
    for region in _regions:
        if region.start <= start and end <= region.end and _is_mapped(region):
            return region
    for gone in [region for region in _regions if not _is_mapped(region)]:
        _close(gone)
        with contextlib.suppress(ValueError):
            _regions.remove(gone)
    for low, high, offset, inode in procfs.shared_mappings(b"/plasma"):
        if low <= start and end <= high:
            name = procfs.file_mapped_at(low, high)
            file = _file_of_raylet(name, inode) if name else None
            _regions.append(region := _Region(low, high, offset, name, file))
            return region
    return None


def _is_mapped(region: _Region) -> bool:
    """When its store is full, Ray maps further files, and later others in their place."""
    return procfs.file_mapped_at(region.start, region.end) == region.name


def _file_of_raylet(name: str, inode: int) -> MappedFile | None:
    """The file is deleted, and only the raylet keeps it open."""
    for pid in procfs.processes_named("raylet"):
        with contextlib.suppress(OSError):
            for fd in (fd for fd, path in procfs.open_files(pid).items() if path == name):
                borrow = functools.partial(_borrowed, pid, fd, inode)
                return MappedFile(borrow, reuse=name.startswith("/dev/shm/"))
    return None


@contextlib.contextmanager
def _borrowed(pid: int, fd: int, inode: int) -> Iterator[int]:
    borrowed = descriptors.borrow_descriptor(pid, fd, inode, os.O_RDONLY)
    try:
        yield borrowed
    finally:
        os.close(borrowed)
