"""Checksummed reads and writes of nameless files, our own and those that we borrow."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

from tidegate._os import descriptors
from tidegate.embedded import wire

_STEP_BYTES = 1 << 20  # Small enough to be hashed while it is still in the processor's cache.


def describe(fd: int) -> wire.Descriptor:
    return wire.Descriptor(os.getpid(), fd, os.fstat(fd).st_ino)


@contextlib.contextmanager
def borrowed(descriptor: wire.Descriptor, flags: int = os.O_RDWR) -> Iterator[int]:
    fd = descriptors.borrow_descriptor(descriptor.pid, descriptor.fd, descriptor.inode, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def write(fd: int, offset: int, parts: Iterable[tuple[int, bytes | memoryview]]) -> int:
    """Write each part at its distance from `offset`. Return the checksum, with gaps as zeros."""
    import xxhash

    digest, end = xxhash.xxh3_64(), 0
    for start, part in parts:
        digest.update(bytes(start - end))
        view, end = memoryview(part), start
        while view:
            written = os.pwrite(fd, view[:_STEP_BYTES], offset + end)
            digest.update(view[:written])
            view, end = view[written:], end + written
    return digest.intdigest()


def read(fd: int, offset: int, size_bytes: int, target: memoryview | None) -> int:
    """Read into `target`, or nowhere, and return the checksum. A short file raises EOFError."""
    import xxhash

    digest, done = xxhash.xxh3_64(), 0
    scratch = memoryview(bytearray(_STEP_BYTES if target is None else 0))
    while done < size_bytes:
        room = (scratch if target is None else target[done:])[: min(_STEP_BYTES, size_bytes - done)]
        count = os.preadv(fd, [room], offset + done)
        if not count:
            raise EOFError("the file is cut short")
        digest.update(room[:count])
        done += count
    return digest.intdigest()


def pieces(fd: int, offset: int, size_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield a range of a file in the form that `write` takes."""
    done = 0
    while done < size_bytes:
        piece = os.pread(fd, min(_STEP_BYTES, size_bytes - done), offset + done)
        if not piece:
            raise EOFError("the file is cut short")
        yield done, piece
        done += len(piece)
