"""Descriptors: sockets, pipes and nameless files."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
import select
import socket
import struct
from collections.abc import Iterator

from tidegate._os.calls import libc

READABLE, WRITABLE = select.EPOLLIN, select.EPOLLOUT
Epoll = select.epoll

_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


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


def write_all(fd: int, data: bytes) -> None:
    """A signal, or a limit, can cut a write short also where it may block."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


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
    libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size_bytes))


def raise_limit() -> bool:
    """Raise the soft limit on open files toward the hard one. Return whether there was room to."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard:
        wanted = max(4 * soft, 4096)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(hard, wanted), hard)
        )
    return soft != hard


def keep_room_above(fd: int) -> None:
    """Raise the limit before our sockets leave the user's program no descriptors."""
    if 2 * fd > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        raise_limit()


def explain_shortage(error: OSError, who: str) -> str:
    if error.errno != errno.EMFILE:
        return f"{who} could not open a socket: {error.strerror}."
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return f"{who} has used up its {limit} open files. Close some, or raise `ulimit -Hn`."


@contextlib.contextmanager
def opened_folder(path: str) -> Iterator[int]:
    """A link in its place is refused."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield fd
    finally:
        os.close(fd)
