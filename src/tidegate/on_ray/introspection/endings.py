"""How programs end, and the last snapshot of a Ray that ends with its program.

Each watcher holds a shared lock on a file. If there is any, the program that owns Ray writes the
snapshot beside that file, where it can be read once Ray has gone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator

import msgspec
import ray

from tidegate.debugging.wording import DID_NOT_SHUT_DOWN, describe_program_end, program_name
from tidegate.engine.records import EventRecord, Snapshot
from tidegate.on_ray.flushing import wait_for_lock
from tidegate.on_ray.kv import KeyValueStore
from tidegate.serialization.error_text import shortened

_MAX_PROGRAMS = 200


class _Program(msgspec.Struct, array_like=True):
    job_id: str
    name: str
    pid: int
    ended_at: float | None = None
    error: str | None = None


class ProgramNote:
    """Ray's table of jobs says neither which are ours, nor how they ended."""

    def __init__(self, job_id: str) -> None:
        self._key = f"{time.time():.6f}-{job_id}"
        self._program = _Program(job_id, program_name(), os.getpid())
        self._put()

    def end(self, error: str | None) -> None:
        self._program.ended_at, self._program.error = time.time(), error and shortened(error)
        self._put()

    def _put(self) -> None:
        with contextlib.suppress(
            Exception
        ):  # Ray's head is out of reach, and the work will say so.
            kv = KeyValueStore()
            kv.put("program", self._key, msgspec.msgpack.encode(self._program))
            for old in kv.keys("program")[:-_MAX_PROGRAMS]:
                kv.delete("program", old)


def _programs() -> Iterator[_Program]:
    for note in KeyValueStore().read("program").values():
        yield msgspec.msgpack.decode(note, type=_Program)


def program_names() -> dict[str, str]:
    return {program.job_id: program.name for program in _programs()}


def program_ends(dead_jobs: dict[str, float]) -> Iterator[EventRecord]:
    for program in _programs():
        if (at := program.ended_at or dead_jobs.get(program.job_id)) is not None:
            error = program.error if program.ended_at else DID_NOT_SHUT_DOWN
            text = describe_program_end(program.name, program.pid, error)
            yield EventRecord(at, "exit" if error is None else "failure", text, program.job_id)


def _paths() -> tuple[str, str]:
    folder = ray._private.worker._global_node.get_session_dir_path()
    return os.path.join(folder, "tidegate-watched"), os.path.join(folder, "tidegate-last-snapshot")


class Watch:
    """The watcher's half."""

    def __init__(self) -> None:
        watched, self.path = _paths()
        self._locks: list[int] = []
        with contextlib.suppress(OSError):  # The folder belongs to whoever started Ray.
            self._locks.append(os.open(watched, os.O_RDONLY | os.O_CREAT, 0o600))
            fcntl.flock(self._locks[0], fcntl.LOCK_SH)

    def close(self) -> None:
        while self._locks:
            os.close(self._locks.pop())


def see_watchers_off(take: Callable[[], Snapshot]) -> None:
    """Call this before Ray stops. It costs nothing if nobody watches."""
    node = ray._private.worker._global_node
    if node is None or not node.is_head():
        return
    watched, path = _paths()
    with contextlib.suppress(Exception), open(watched, "rb") as lock:  # Ray must stop regardless.
        if not wait_for_lock(lock.fileno(), 0):
            with open(os.open(f"{path}.part", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(msgspec.msgpack.encode(take()))
            os.replace(f"{path}.part", path)
