"""Objects on disk. The files have no names, so they cannot outlive their node."""

from __future__ import annotations

import errno
import os
import threading

import msgspec

from tidegate._os import descriptors, pages
from tidegate.embedded import wire
from tidegate.embedded.node.arena import whole_pages
from tidegate.embedded.transport import fileio

_FILE_BYTES = 64 << 20
"""Objects share a file until it is this long."""


class _File(msgspec.Struct, eq=False):
    descriptor: wire.Descriptor
    length: int = 0
    extents: int = 0


class Extent(msgspec.Struct, eq=False):
    """One object's place in a file."""

    file: _File
    offset: int
    size_bytes: int
    checksum: int = 0

    def write(self, data: memoryview) -> None:
        self.checksum = fileio.write(self.file.descriptor.fd, self.offset, [(0, data)])

    def read_into(self, target: memoryview | None) -> bool:
        """Read into `target`, or only check. Return whether the bytes are those written."""
        fd = self.file.descriptor.fd
        try:
            return fileio.read(fd, self.offset, self.size_bytes, target) == self.checksum
        except (OSError, EOFError):
            return False


class SpillFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._open: _File | None = None
        self._file_bytes = min(_FILE_BYTES, pages.largest_file_bytes())

    def reserve(self, size_bytes: int) -> Extent:
        """Set disk space aside, or raise OSError."""
        with self._lock:
            file = self._open
            if file is None or file.length + size_bytes > self._file_bytes:
                file = self._open = _File(fileio.describe(descriptors.nameless_file(self.path)))
            extent = Extent(file, file.length, size_bytes)
            file.length += whole_pages(size_bytes)
            file.extents += 1
        try:
            disk = os.fstatvfs(file.descriptor.fd)
            if disk.f_blocks and size_bytes > disk.f_bfree * disk.f_frsize:
                # The attempt itself would fill the disk for a moment, for everyone.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(file.descriptor.fd, extent.offset, size_bytes)
        except OSError:
            self.release(extent)
            raise
        return extent

    def release(self, extent: Extent) -> None:
        file = extent.file
        with self._lock:
            file.extents -= 1
            if file.extents:
                descriptors.punch_hole(
                    file.descriptor.fd, extent.offset, whole_pages(extent.size_bytes)
                )
                return
            if self._open is file:
                self._open = None
        os.close(file.descriptor.fd)
