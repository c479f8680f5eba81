"""A cache's folder and its SQLite index: making them, and opening them safely.

SQLite's write-ahead log needs shared memory, and so does not work on a network file system. There
the index has a rollback journal, with which an idle connection holds nothing and closes without a
write. SQLite also needs locks that work, so hosts take turns (`_turns.py`). Where a file system has
no locks at all, a process makes a folder for the time of each step, in their place.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import sqlite3
import tempfile
import urllib.parse
from collections.abc import Iterator

from tidegate import _turns
from tidegate.cache import privacy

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
            privacy.check(path)


def has_locks(folder: str) -> bool:
    """Lustre has none, unless it is mounted with them."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return _lock(file.fileno())
    return True


def _lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def in_place_of_locks(folder: str) -> Iterator[None]:
    os.makedirs(folder, 0o700, exist_ok=True)
    with _turns.alone(os.path.join(folder, f"{INDEX}.step")):
        yield


@contextlib.contextmanager
def exclusively(folder: str) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        lock = os.path.join(folder, f"{INDEX}.lock")
        with contextlib.nullcontext() if _lock(fd) else _turns.alone(lock):
            yield
    finally:
        os.close(fd)


def connect(folder: str, is_on_network: bool = False, may_lock: bool = True) -> sqlite3.Connection:
    """Open the index, and make it if there is none. Call this `exclusively`."""
    path, is_on_network = os.path.join(folder, INDEX), is_on_network or not may_lock
    if not os.path.exists(path):  # Closing it otherwise would drop this process's locks on it.
        remove(folder)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    elif is_on_network:
        _leave_wal(folder)
    database = sqlite3.connect(
        _address(folder, f"nolock={not may_lock:d}"),
        timeout=_BUSY_TIMEOUT_S,
        uri=True,
        isolation_level=None,
        check_same_thread=False,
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
    """Give an index that was made for a local disk a rollback journal."""
    path = os.path.join(folder, INDEX)
    with open(path, "rb") as file:  # No connection of ours is in a transaction, and holds a lock.
        if file.read(19)[18:] != b"\x02":  # The header's mark of that mode.
            return
    with rewritten(folder, has_room=True) as database:
        database.execute("PRAGMA journal_mode = DELETE")


@contextlib.contextmanager
def rewritten(folder: str, has_room: bool) -> Iterator[sqlite3.Connection]:
    """Give a copy of the index to change, and put that in its place. Call this `exclusively`.

    A program that still has the old one open then writes to a file that nobody reads.
    """
    path = os.path.join(folder, INDEX)
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(scratch, INDEX)
        for suffix in ("", "-wal", "-journal"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(path + suffix, copy + suffix)
        with contextlib.closing(sqlite3.connect(copy, isolation_level=None)) as database:
            database.text_factory = _text
            _has_our_format(database, folder)
            yield database
        if not has_room:
            remove(folder)
        shutil.copy(copy, f"{path}.part")
    os.replace(f"{path}.part", path)
    _remove_files(path, _BESIDE)


def _address(folder: str, option: str) -> str:
    return f"file:{urllib.parse.quote(os.fsencode(os.path.join(folder, INDEX)))}?{option}"


def connect_to_read(folder: str) -> sqlite3.Connection:
    """For a disk that is full or read-only, where SQLite cannot make its shared index."""
    address = _address(folder, "immutable=1")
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


def lacks_room(error: Exception) -> bool:
    """A quota, or no room for its shared memory, reaches SQLite as an error of input or output."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


def remove(folder: str, keep_as: str | None = None) -> None:
    path = os.path.join(folder, INDEX)
    if keep_as is not None:
        os.replace(path, os.path.join(folder, keep_as))
    _remove_files(path, ("", *_BESIDE))


def _remove_files(path: str, suffixes: tuple[str, ...]) -> None:
    for suffix in suffixes:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + suffix)
