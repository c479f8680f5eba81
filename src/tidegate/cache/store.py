"""Reads and writes a cache's entries. Whatever goes wrong here, the caller's work goes on.

A small value stands in the index, and a large one in a file, which is whole before its row is
written. A checksum covers the key and the value, so a damaged entry reads as a missing one.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import sqlite3
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import xxhash

from tidegate import _progress_marks, _turns
from tidegate._locks import RLock
from tidegate._sizes import KIB
from tidegate.cache import index
from tidegate.exceptions import TidegateWarning

T = TypeVar("T")
Entry = tuple[bytes, Sequence[Any]]
"""A key, and the pieces of its value."""

DAMAGED_INDEX = f"{index.INDEX}.damaged"
_MAX_IN_INDEX_BYTES = 256 * KIB
_USE_IS_NEWS_AFTER_S = 3600
_MAX_UNSAVED_USES = 1000
_LOOK_EVERY_S = 0.05
_MAX_OPEN = 16
_STEPS_A_RENEWAL = 100_000
_NOTHING = contextlib.nullcontext()

_lock = RLock()
"""One for all stores, so that none is in use at a fork."""
_stores: dict[str, Store] = {}


def store_at(folder: str) -> Store:
    """Return this process's store for an absolute path. Raise if the folder cannot be a cache."""
    with _lock:
        if folder not in _stores:
            if len(_stores) >= _MAX_OPEN:
                _stores.pop(next(iter(_stores))).close()
            _stores[folder] = Store(folder)
        return _stores[folder]


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._path = os.path.join(folder, index.INDEX)
        self._database: sqlite3.Connection | None = None
        self._inode, self._look_at = 0, 0.0
        self._used: list[tuple[int, bytes]] = []
        self._has_warned = False
        self._turn: _turns.Turn | None = None
        index.prepare_folder(folder)
        self._has_locks = index.has_locks(folder)
        try:
            self.use(lambda _: None)
        except _turns.InUseError:
            raise
        except (sqlite3.Error, OSError):
            pass

    def get(self, key: bytes) -> bytes | None:
        query = "SELECT checksum, value, used_at FROM results WHERE key = ?"
        try:
            row = self.use(
                lambda database: database.execute(query, (key,)).fetchone(), to_read=True
            )
            if row is None:
                return None
            checksum, value, used_at = row
            if value is None:
                with open(self.file_of(key), "rb", buffering=0) as file:
                    value = file.readall()
        except (sqlite3.Error, OSError):
            return None
        if type(value) is not bytes or _checksum(key, (value,)) != checksum:
            return None
        if type(used_at) is not int or used_at < time.time() - _USE_IS_NEWS_AFTER_S:
            self._used.append((int(time.time()), key))
            if len(self._used) >= _MAX_UNSAVED_USES:
                self._save_uses()
        return value

    def put(self, function: str, entries: Sequence[Entry]) -> None:
        rows, now = [], int(time.time())
        function = function.encode(errors="backslashreplace").decode()
        for key, pieces in entries:
            size_bytes = sum(memoryview(piece).nbytes for piece in pieces)
            try:
                if size_bytes <= _MAX_IN_INDEX_BYTES:
                    rows.append(
                        (key, function, size_bytes, now, _checksum(key, pieces), b"".join(pieces))
                    )
                elif self._write_file(key, pieces):
                    rows.append((key, function, size_bytes, now, _checksum(key, pieces), None))  # type: ignore[arg-type]
            except OSError as error:
                self._warn_of_loss(error)
        try:
            self.change("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", rows)
            if rows:
                _progress_marks.note("kept")
        except (sqlite3.Error, OSError) as error:
            self._warn_of_loss(error)

    def file_of(self, key: bytes) -> str:
        return os.path.join(self.folder, index.VALUES, key.hex())

    def _write_file(self, key: bytes, pieces: Sequence[Any]) -> bool:
        """Return False if another process is at it. What a killed one left is written over."""
        path = self.file_of(key)
        index.prepare_folder(self.folder)
        with _lock:
            self._take_turn()
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        part = f"{path}.part" if self._has_locks else f"{path}.{os.urandom(4).hex()}.part"
        fd = os.open(part, os.O_CREAT | os.O_WRONLY, 0o600)
        with open(fd, "wb") as file:
            try:
                if self._has_locks:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(fd), os.stat(part)):
                    return False
            except (BlockingIOError, FileNotFoundError):
                return False
            try:
                file.truncate()
                file.writelines(pieces)
                file.flush()
                os.replace(part, path)
            except BaseException:
                os.unlink(part)
                raise
        return True

    def _warn_of_loss(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            is_in_use = isinstance(error, _turns.InUseError)
            advice = "" if is_in_use else " `tidegate cache trim` makes room."
            _warn(
                f"Results cannot be added to the cache in {self.folder} ({error}). The work goes "
                f"on, and earlier results stay.{advice}"
            )

    def _save_uses(self) -> None:
        used, self._used = self._used, []
        with contextlib.suppress(sqlite3.Error, OSError):
            self.change("UPDATE results SET used_at = ? WHERE key = ?", used)

    # The index

    def change(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        def in_one_transaction(database: sqlite3.Connection) -> None:
            with database:
                database.execute("BEGIN IMMEDIATE")
                database.executemany(statement, rows)

        if rows:
            self._look_at = 0.0
            self.use(in_one_transaction)

    def use(self, step: Callable[[sqlite3.Connection], T], to_read: bool = False) -> T:
        with _lock, _NOTHING if self._has_locks else index.in_place_of_locks(self.folder):
            try:
                return step(self._connected(to_read))
            except sqlite3.Error as error:
                if not index.is_damage(error):
                    raise
                self._set_aside(error)
            return step(self._connected(to_read))

    def _connected(self, to_read: bool) -> sqlite3.Connection:
        """Another process may have cleared the folder, or have found its index damaged."""
        try:
            self._take_turn()
        except OSError as error:
            if not to_read or isinstance(error, _turns.InUseError):
                raise
            return self._only_to_read()
        now = time.monotonic()
        if self._database is not None and now < self._look_at:
            return self._database
        self._look_at = now + _LOOK_EVERY_S
        if self._database is None or self._inode != _inode_of(self._path):
            self._disconnect()
            index.prepare_folder(self.folder)
            if self._turn is None and _turns.are_needed(self.folder):
                self._turn = _turns.Turn(self.folder)
                return self._connected(to_read)
            with index.exclusively(self.folder):
                try:
                    self._database = index.connect(
                        self.folder, self._turn is not None, self._has_locks
                    )
                    if self._turn is not None:
                        self._database.set_progress_handler(self._loses_turn, _STEPS_A_RENEWAL)
                except sqlite3.Error as error:
                    if not to_read or index.is_damage(error):
                        raise
                    return self._only_to_read()
                finally:
                    self._inode = self._inode or _inode_of(self._path)
        return self._database

    def _only_to_read(self) -> sqlite3.Connection:
        if self._database is None or self._inode >= 0:
            self._disconnect()
            self._database, self._inode = index.connect_to_read(self.folder), -1
        return self._database

    def _take_turn(self) -> None:
        """Opening the index again makes a network file system show another host's changes."""
        if self._turn is not None:
            try:
                is_unbroken = self._turn.take()
            except FileNotFoundError:  # The folder was deleted, and is about to be made again.
                self._turn, is_unbroken = None, False
            if not is_unbroken:
                self._disconnect()

    def _loses_turn(self) -> bool:
        """SQLite calls this during a long statement, and breaks that off on True or an error."""
        return self._turn is not None and not self._turn.take()

    def _set_aside(self, error: Exception) -> None:
        damaged = self._inode
        self._disconnect()
        if damaged < 0:  # Read without locks, so it may only have been changing.
            raise error
        with index.exclusively(self.folder):
            if _inode_of(self._path) != damaged:
                return
            index.remove(self.folder, keep_as=DAMAGED_INDEX)
        _warn(
            f"The index of the cache in {self.folder} is damaged ({error}). It was renamed to "
            f"{DAMAGED_INDEX}, and the results are computed again."
        )

    def _disconnect(self) -> None:
        database, self._database, self._inode = self._database, None, 0
        if database is not None:
            database.close()

    def close(self) -> None:
        """The next use opens it again."""
        with _lock:
            self._save_uses()
            self._disconnect()


def _checksum(key: bytes, pieces: Sequence[Any]) -> bytes:
    digest = xxhash.xxh3_64(key)
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _inode_of(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return 0


def _warn(text: str) -> None:
    warnings.warn(text, TidegateWarning, stacklevel=2)


def _close_all() -> None:
    for store in list(_stores.values()):
        store.close()


def _before_fork() -> None:
    """SQLite's locks do not carry over to a child, which would believe that it held them."""
    _lock.acquire()
    _close_all()


atexit.register(_close_all)
os.register_at_fork(
    before=_before_fork,
    after_in_parent=_lock.release,
    after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
)
