"""Hosts take turns at a folder on a network file system, where a lock may not reach the others.

A file names the host whose turn it is, and that host rewrites it as it works. Another host is
refused if it sees the file change, and takes over if it sees it stay the same for `SILENCE_S`. So
clocks need not agree, no thread is needed, and a kill leaves nothing to clean up.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from tidegate._os import mounts

FILE_NAME = "tidegate-turn"
SILENCE_S = 15.0
_VERSION = "1"
_RENEW_EVERY_S, _POLL_S = 1.0, 0.1
_LONG_AGO_S = 3600.0
"""No clock is so wrong, so there is no need to watch a file that is older."""
_SIZE_BYTES = 256
"""Always the same, since a host may remember a file's size."""


class InUseError(OSError):
    """Another host is at work in the folder."""


class _Note(NamedTuple):
    version: str = _VERSION
    turn: str = ""
    mount: str = ""
    at: str = "0"
    host: str = ""


def are_needed(folder: str) -> bool:
    """The file also counts, for the server itself, to which the folder is a local one."""
    return mounts.is_on_network(folder) or os.path.exists(os.path.join(folder, FILE_NAME))


class Turn:
    """All processes of a host share its turn. Among them, ordinary locks work."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, os.path.join(folder, FILE_NAME)
        self._mount, self._turn = mounts.mount_id(folder), ""
        self._renew_at = self._refused_until = -math.inf
        self._refusal = ""

    def take(self) -> bool:
        """Call this before each use. Say whether no other host has been there since the last."""
        if (began := _now()) < self._renew_at:
            return True
        if began < self._refused_until:
            raise InUseError(self._refusal)
        first = None
        while True:
            with alone(f"{self._path}.lock"):
                note, now = self._read(), _now()
                is_ours = note.mount == self._mount
                if first is None:
                    first, began = note, now
                is_silent = note == first and now > began + SILENCE_S
                if is_ours or is_silent or float(note.at) < time.time() - _LONG_AGO_S:
                    was, self._turn = self._turn, note.turn if is_ours else os.urandom(8).hex()
                    self._write()
                    self._renew_at = now + _RENEW_EVERY_S
                    return was == self._turn
            if note != first:
                self._refusal = (
                    f"{self._folder} is in use on {note.host}, and on a network file system only "
                    "one host can use it at a time. Wait for that program, or use another folder."
                )
                self._refused_until = now + 4 * SILENCE_S
                raise InUseError(self._refusal)
            time.sleep(5 * _POLL_S)

    def _read(self) -> _Note:
        try:
            with open(self._path, "rb", buffering=0) as file:
                note = _Note(*file.read(_SIZE_BYTES).decode().split()[:5])
            float(note.at)
        except (FileNotFoundError, ValueError):
            return _Note()
        return note

    def _write(self) -> None:
        note = _Note(_VERSION, self._turn, self._mount, repr(time.time()), os.uname().nodename)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(" ".join(note).encode().ljust(_SIZE_BYTES))


@contextlib.contextmanager
def alone(lock: str) -> Iterator[None]:
    """The server decides who makes a folder. One that stays is a killed process's."""
    since = _now()
    while not _make_folder(lock, is_last_try=_now() > since + SILENCE_S):
        if _now() > since + SILENCE_S / 3:
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(lock)
        time.sleep(_POLL_S / 10)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(lock)


def _make_folder(path: str, is_last_try: bool) -> bool:
    try:
        os.mkdir(path, 0o700)
    except OSError as error:
        # SFTP has no word for "it exists".
        if error.errno in (errno.EEXIST, errno.EPERM) and not is_last_try:
            return False
        raise
    return True


def _now() -> float:
    """This clock goes on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
