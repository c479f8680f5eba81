"""A cache's folder and its SQLite index: making them, and opening them safely.

SQLite's write-ahead log needs shared memory, and so does not work on a network file system. There
the index has a rollback journal, with which an idle connection holds nothing and closes without a
write. SQLite also needs locks that work, so hosts take turns (`_turns.py`).
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sqlite3
import stat
import tempfile
import urllib.parse
from collections.abc import Iterator

FORMAT_VERSION = 1
INDEX = "tidegate-cache.sqlite"
VALUES = "tidegate-values"

_APPLICATION_ID = int.from_bytes(b"tdgt")
_BESIDE = "-wal", "-shm", "-journal"
_BUSY_TIMEOUT_S = 20.0
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = {{}};
BEGIN IMMEDIATE;
CREATE TABLE results (
    key BLOB NOT NULL UNIQUE,
    function TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    used_at INTEGER NOT NULL,
    checksum BLOB NOT NULL,
    value BLOB  -- NULL if it is in a file, named after the key.
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def prepare_folder(folder: str) -> None:
    """Make the folder if need be. Loading a result can run code, so nobody else may write there."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise NotADirectoryError(
            f"cache={folder!r} is a file, or below one. Name a folder."
        ) from None
    found = os.stat(folder)
    if found.st_uid == os.geteuid() and found.st_mode & 0o077 and not os.listdir(folder):
        os.chmod(folder, 0o700)
    for path in (folder, *(os.path.join(folder, name) for name in (INDEX, VALUES))):
        with contextlib.suppress(FileNotFoundError):
            _check_is_private(path, os.stat(path))


def _check_is_private(path: str, found: os.stat_result) -> None:
    if found.st_uid != os.geteuid():
        why, advice = "belongs to another user", "Give cache= a folder of your own."
    elif found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        why, advice = "can be written to by others", "Give cache= a new folder, or run chmod go-w."
    else:
        return
    raise PermissionError(f"{path} {why}, and loading a result from there can run code. {advice}")


@contextlib.contextmanager
def exclusively(folder: str) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def connect(folder: str, is_on_network: bool = False) -> sqlite3.Connection:
    """Open the index, and make it if there is none. Call this `exclusively`."""
    path = os.path.join(folder, INDEX)
    if not os.path.exists(path):  # Closing it otherwise would drop this process's locks on it.
        remove(folder)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    elif is_on_network:
        _leave_wal(folder)
    database = sqlite3.connect(
        path, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
    )
    database.text_factory = _text
    try:
        if not _has_our_format(database, folder):
            database.executescript(_SCHEMA.format("DELETE" if is_on_network else "WAL"))
        # Survives any kill. After a power cut the last results may be missing, and none is wrong.
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute(
            "SELECT key, function, size_bytes, used_at, checksum, value FROM results LIMIT 1"
        )
    except UnicodeDecodeError as error:  # SQLite's complaint quotes a schema that is no text.
        database.close()
        damage = sqlite3.DatabaseError(_text(error.object))
        damage.sqlite_errorcode = sqlite3.SQLITE_CORRUPT
        raise damage from None
    except BaseException:
        database.close()
        raise
    return database


def _leave_wal(folder: str) -> None:
    """Replace an index that was made for a local disk by a copy that has a rollback journal.

    A program that still has the old one open then writes to a file that nobody reads.
    """
    path = os.path.join(folder, INDEX)
    with open(path, "rb") as file:  # No connection of ours is in a transaction, and holds a lock.
        if file.read(19)[18:] != b"\x02":  # The header's mark of that mode.
            return
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(scratch, INDEX)
        for suffix in ("", "-wal"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(path + suffix, copy + suffix)
        with contextlib.closing(sqlite3.connect(copy)) as database:
            _has_our_format(database, folder)
            database.execute("PRAGMA journal_mode = DELETE")
        shutil.copy(copy, f"{path}.part")
    os.replace(f"{path}.part", path)
    _remove_files(path, _BESIDE)


def connect_to_read(folder: str) -> sqlite3.Connection:
    """For a disk that is full or read-only, where SQLite cannot make its shared index."""
    address = f"file:{urllib.parse.quote(os.fsencode(os.path.join(folder, INDEX)))}?immutable=1"
    database = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
    database.text_factory = _text
    _has_our_format(database, folder)
    return database


def _text(stored: bytes) -> str:
    return stored.decode(errors="replace")


def _has_our_format(database: sqlite3.Connection, folder: str) -> bool:
    """Return False for an empty database."""
    (application,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if application == _APPLICATION_ID and version > FORMAT_VERSION:
        raise ValueError(
            f"The cache in {folder} has format {version}, and this tidegate reads up to format "
            f"{FORMAT_VERSION}. Upgrade tidegate, or use another folder."
        )
    return bool(application or version)


def is_damage(error: Exception) -> bool:
    """Tell a broken file from a disk that is full, or a lock that is held."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_IOERR) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def remove(folder: str, keep_as: str | None = None) -> None:
    path = os.path.join(folder, INDEX)
    if keep_as is not None:
        os.replace(path, os.path.join(folder, keep_as))
    _remove_files(path, ("", *_BESIDE))


def _remove_files(path: str, suffixes: tuple[str, ...]) -> None:
    for suffix in suffixes:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + suffix)
