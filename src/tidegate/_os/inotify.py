"""Hears which files in some folders are opened or written, by any process of this host."""

from __future__ import annotations

import ctypes
import os
import struct

_MODIFY, _OPEN, _MOVED_TO, _CREATE = 0x2, 0x20, 0x80, 0x100
_WRITES = _MODIFY | _MOVED_TO | _CREATE
"""Not that a file was open for writing: SQLite, DuckDB and HDF5 open one so to read it."""
_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


class Folders:
    def __init__(self) -> None:
        """Raise OSError where the kernel allows this user no more."""
        self._fd = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._paths: dict[int, str] = {}

    def add(self, folder: str) -> None:
        watch = _libc.inotify_add_watch(self._fd, os.fsencode(folder), _OPEN | _WRITES)
        self._paths.setdefault(_checked(watch), folder)

    def take(self) -> tuple[set[str], set[str]] | None:
        """Return what was opened and what was written since the last call, or None if too much."""
        opened: set[str] = set()
        written: set[str] = set()
        is_whole = True
        while data := self._read():
            at = 0
            while at < len(data):
                watch, mask, _, size = _EVENT.unpack_from(data, at)
                at += _EVENT.size + size
                is_whole &= not mask & _OVERFLOW
                if watch in self._paths and mask & (_OPEN | _WRITES):
                    name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                    path = os.path.normpath(os.path.join(self._paths[watch], name))
                    (written if mask & _WRITES else opened).add(path)
        return (opened, written) if is_whole else None

    def _read(self) -> bytes:
        try:
            return os.read(self._fd, 1 << 16)
        except BlockingIOError:
            return b""

    def __del__(self, close: object = os.close) -> None:
        if hasattr(self, "_fd"):
            close(self._fd)  # type: ignore[operator]


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
