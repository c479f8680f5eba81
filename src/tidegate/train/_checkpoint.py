"""The checkpoint: a log with one record a round, so that a round costs the same at any size.

Each record is its length, its checksum and JSON. The first describes the job and has the format's
version. A record that a crash cut short is dropped, which makes each round atomic.
"""

from __future__ import annotations

import fcntl
import json
import os
import struct
import time
from pathlib import Path
from typing import Any

import xxhash

_VERSION = 1
_MAGIC = b"tidegate checkpoint\n"
_FRAME = struct.Struct("<QQ")
_SYNC_EVERY_S = 1.0


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._path = Path(folder, "rounds.log")
        self._file = self._path.open("a+b")
        self._synced_at = 0.0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ValueError(f"Another run is using {self._path}. Give each its own.") from None

    def resume(self, job: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the rounds so far, or raise ValueError if they are of another job."""
        job = json.loads(json.dumps({"version": _VERSION, **job}, default=repr))
        self._file.seek(0)
        data = self._file.read()
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise ValueError(f"{self._path} is not a checkpoint. Choose another checkpoint_dir.")
        records, end = self._records(data)
        if records and records[0] != job:
            if records[0].get("version") != _VERSION:
                raise ValueError(
                    f"{self._path} was written by a later tidegate. Upgrade to use it."
                )
            differing = next(name for name in job if records[0].get(name) != job[name])
            was = f": {records[0]['parameters']}" if differing == "parameters" else ""
            raise ValueError(
                f"{self._path} is of a run with other {differing}{was}. To resume it, give the "
                "same; to start anew, delete it or choose another checkpoint_dir."
            )
        self._file.truncate(end if records else 0)
        if not records:
            self._file.write(_MAGIC)
            self.append(job)
        return records[1:]

    def _records(self, data: bytes) -> tuple[list[dict[str, Any]], int]:
        records, at = [], len(_MAGIC)
        while at + _FRAME.size <= len(data):
            size, checksum = _FRAME.unpack_from(data, at)
            end = at + _FRAME.size + size
            body = data[at + _FRAME.size : end]
            if end > len(data) or xxhash.xxh3_64_intdigest(body) != checksum:
                if size and end < len(data):
                    raise ValueError(
                        f"{self._path} is damaged at byte {at}. Delete it, or cut it there."
                    )
                break
            records.append(json.loads(body))
            at = end
        return records, at

    def append(self, record: dict[str, Any]) -> None:
        body = json.dumps(record).encode()
        self._file.write(_FRAME.pack(len(body), xxhash.xxh3_64_intdigest(body)) + body)
        self._file.flush()
        if time.monotonic() > self._synced_at + _SYNC_EVERY_S:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())
