"""Listing, trimming and clearing a cache, also while programs use it."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import sqlite3
import time
from typing import NamedTuple

from tidegate.cache import index, reasons
from tidegate.cache.store import DAMAGED_INDEX, Store

_STRAY_AFTER_S = 600
"""A younger file with no row may be about to get one."""
_SHRINK = "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);"
_ROWS = """(
    SELECT rowid AS rowid, ifnull(CAST(key AS BLOB), x'') AS key, value IS NULL AS is_file,
        ifnull(CAST(function AS TEXT), '') AS function,
        ifnull(CAST(size_bytes AS INTEGER), 0) & 0xFFFFFFFFFF AS size_bytes,
        ifnull(CAST(used_at AS INTEGER), 0) & 0xFFFFFFFFF AS used_at
    FROM results
)"""
"""SQLite does not notice damage inside a row, where a column may then hold anything.

The masks keep sums and dates within range.
"""


class Share(NamedTuple):
    """What a cache holds of one function."""

    function: str
    results: int
    size_bytes: int
    used_at: int


class Removed(NamedTuple):
    results: int
    size_bytes: int


def existing(folder: str) -> Store:
    if not os.path.exists(os.path.join(folder, index.INDEX)):
        raise FileNotFoundError(
            f"There is no cache in {folder}. Give the folder that cache= named."
        )
    return Store(os.path.abspath(folder))


def shares(store: Store) -> list[Share]:
    query = (
        f"SELECT function, count(*), sum(size_bytes), max(used_at) FROM {_ROWS} "
        "GROUP BY function ORDER BY 3 DESC, 1"
    )
    rows = store.use(lambda database: database.execute(query).fetchall(), to_read=True)
    return list(map(Share._make, rows))


def trim(
    store: Store,
    max_bytes: float = math.inf,
    unused_s: float = math.inf,
    function: str | None = None,
) -> Removed:
    """Remove what is unused for so long, and then the least recently used, down to a size.

    With `function`, only its results are counted and removed.
    """
    limits, removed = (max_bytes, unused_s, function), None
    try:
        removed = store.use(lambda database: _delete(store, database, *limits))
        store.use(lambda database: database.executescript(_SHRINK))
        return removed
    except sqlite3.Error as error:
        if not index.lacks_room(error):
            raise
    store.close()
    with index.exclusively(store.folder), index.rewritten(store.folder, has_room=False) as copy:
        removed = removed or _delete(store, copy, *limits)
        copy.execute("VACUUM")
    return removed


def _delete(
    store: Store,
    database: sqlite3.Connection,
    max_bytes: float,
    unused_s: float,
    function: str | None,
) -> Removed:
    query = (
        f"SELECT key, function, size_bytes, used_at, is_file FROM {_ROWS} "
        "ORDER BY used_at DESC, rowid DESC"
    )
    rows = database.execute(query).fetchall()
    doomed, kept_files, total_bytes, removed_bytes = [], set(), 0, 0
    oldest = time.time() - unused_s
    for key, name, size_bytes, used_at, is_file in rows:
        is_meant = function in (None, name)
        total_bytes += size_bytes * is_meant
        if is_meant and (total_bytes > max_bytes or used_at < oldest):
            doomed.append((key,))
            removed_bytes += size_bytes
            if is_file:  # First, since a full disk has no room for the index's own changes.
                _remove(store.file_of(key))
        elif is_file:
            kept_files.add(key.hex())
    _sweep(store, kept_files, _STRAY_AFTER_S)
    with database:
        database.execute("BEGIN IMMEDIATE")
        database.executemany("DELETE FROM results WHERE key = ?", doomed)
    return Removed(len(doomed), removed_bytes)


def clear(store: Store) -> Removed:
    """Remove the cache's own files, and no others. This needs no room on the disk."""
    found = shares(store)
    store.close()
    with index.exclusively(store.folder):
        index.remove(store.folder)
    _sweep(store, set(), -math.inf)
    shutil.rmtree(os.path.join(store.folder, reasons.FOLDER), ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.join(store.folder, index.VALUES))
    with contextlib.suppress(Exception):
        store.use(lambda _: None)  # So that it is still a cache, and an empty one.
    return Removed(sum(each.results for each in found), sum(each.size_bytes for each in found))


def _sweep(store: Store, kept: set[str], older_than_s: float) -> None:
    _remove(os.path.join(store.folder, DAMAGED_INDEX))
    values = os.path.join(store.folder, index.VALUES)
    for name in set(os.listdir(values) if os.path.isdir(values) else ()) - kept:
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path := os.path.join(values, name)).st_mtime < time.time() - older_than_s:
                os.unlink(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
