"""The sockets at which stopped workers wait, and what passes over them.

To each connection a worker sends one line, its `Stop`. A debugger then answers `ATTACH`, or hangs
up. After that both send text, and the worker sends `READING` whenever it wants a line.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

import msgspec

from tidegate._os import descriptors

PREFIX = "debug-"
ATTACH, READING = b"attach\n", "\0"
GREETING_TIMEOUT_S = 2.0


class Stop(msgspec.Struct):
    pid: int
    description: str
    since: float


@contextlib.contextmanager
def _path(folder: str, name: str) -> Iterator[str]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise PermissionError(
                f"{folder} must belong to you and be closed to others (mode 700), because whoever "
                "reaches a debugger can run code as you. Remove it."
            )
        yield descriptors.short_path(fd, name)
    finally:
        os.close(fd)


@contextlib.contextmanager
def listening(folder: str) -> Iterator[socket.socket]:
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    name = f"{PREFIX}{os.urandom(8).hex()}"
    with _path(folder, name) as path, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        try:
            listener.listen()
            yield listener
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)


def waiting(folder: str) -> dict[str, Stop]:
    """Return the stops by their sockets' names, oldest first."""
    found = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if name.startswith(PREFIX) and (greeted := connect(folder, name)):
            greeted[0].close()
            found[name] = greeted[1]
    return dict(sorted(found.items(), key=lambda item: item[1].since))


def connect(folder: str, name: str) -> tuple[socket.socket, Stop] | None:
    """Return None if its worker has died, or has a debugger already."""
    connection = socket.socket(socket.AF_UNIX)
    with _path(folder, name) as path:
        try:
            connection.settimeout(GREETING_TIMEOUT_S)
            connection.connect(path)
            with connection.makefile("rb") as file:  # Nothing follows until we have answered.
                return connection, msgspec.json.decode(file.readline(), type=Stop)
        except (OSError, msgspec.DecodeError):
            connection.close()
            return None
