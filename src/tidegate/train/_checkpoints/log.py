"""The checkpoint: a log with one record a round, so that a round costs the same at any size.

Each record is its length, its checksum and JSON. The first describes the job and has the format's
version. A record that a crash cut short is dropped, which makes each round atomic.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from tidegate import _progress_marks, _turns
from tidegate.train._result import TrainingError

VERSION = 3
FILE_NAME = "rounds.log"
_MAGIC = b"tidegate checkpoint\n"
_FRAME = struct.Struct("<QQ")
_SYNC_EVERY_S = 1.0


class CheckpointError(TrainingError, OSError):
    """The checkpoint cannot be written."""


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._path = Path(folder, FILE_NAME)
        self._synced_at = 0.0
        with self._writing():
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._turn = _turns.Turn(str(folder)) if _turns.are_needed(str(folder)) else None
            self._take_turn()
            self._file = self._path.open("a+b", buffering=0)
        try:
            records, self._end = self._read()
        except BaseException:
            self._file.close()
            raise
        self.rounds = records[1:]
        self.job = records[0] if self.rounds else None
        """What the rounds are of. A run that finished none has no claim to the folder."""
        self.version: int = self.job["version"] if self.job else VERSION

    def _read(self) -> tuple[list[dict[str, Any]], int]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use() from None
        except OSError:  # A file system without locks. `_write` notices another run.
            pass
        self._file.seek(0)
        data = self._file.read()
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise ValueError(f"{self._path} is not a checkpoint. Choose another checkpoint_dir.")
        records, end = self._records(data)
        if records and records[0]["version"] > VERSION:
            raise ValueError(f"{self._path} was written by a later tidegate. Upgrade to use it.")
        return records, end

    def _in_use(self) -> ValueError:
        return ValueError(f"Another run is using {self._path}. Give each its own.")

    def _take_turn(self) -> bool:
        """Say whether no other host has been here since we were."""
        try:
            return self._turn is None or self._turn.take()
        except _turns.InUseError as error:
            raise ValueError(str(error)) from None

    def _keep_turn(self) -> None:
        if not self._take_turn():
            raise self._in_use()

    def claim(self, job: dict[str, Any], may_differ: tuple[str, ...] = ()) -> list[str]:
        """Make it ready for more rounds of `job`, or raise ValueError if it is of another job.

        Return those of `may_differ` that do.
        """
        job = json.loads(json.dumps({"version": self.version, **job}, default=repr))
        differing = [name for name in job if self.job and self.job.get(name) != job[name]]
        for name in (name for name in differing if name not in may_differ):
            was = f": {self.job['parameters']}" if self.job and name == "parameters" else ""
            raise ValueError(
                f"{self._path} is of a run with other {name}{was}. To resume it, give the "
                "same; to start anew, delete it or choose another checkpoint_dir."
            )
        with self._writing():
            self._keep_turn()
            self._end = self._file.truncate(self._end if self.job else 0)
            if not self.job:
                self._write(_MAGIC)
        if self.job:
            _progress_marks.note("resumed")
        else:
            self._append(job)
        return differing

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
        self._append(record)
        _progress_marks.note("kept")

    def _append(self, record: dict[str, Any]) -> None:
        body = json.dumps(record).encode()
        with self._writing():
            self._keep_turn()
            self._write(_FRAME.pack(len(body), xxhash.xxh3_64_intdigest(body)) + body)
            # A write that lingers in this host's memory could land in another's turn.
            if self._turn or time.monotonic() > self._synced_at + _SYNC_EVERY_S:
                self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def _write(self, data: bytes) -> None:
        """Append it, unless another run has written since this one did."""
        while data:
            count = self._file.write(data)
            if (start := self._file.tell() - count) != self._end:
                self._file.truncate(start)
                raise self._in_use()
            data, self._end = data[count:], start + count

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = "Make room, and the same call resumes" if is_full else "Choose another folder"
            failure = CheckpointError(
                f"The checkpoint cannot be written in {self._path.parent}: {error.strerror}. "
                f"{advice}."
            )
            failure.errno = error.errno
            raise failure from None

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):  # After an error, which says more.
            os.fsync(self._file.fileno())
