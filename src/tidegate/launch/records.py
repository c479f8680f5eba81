"""A submitted job's folder. Each file has one writer, so a network file system needs no locks.

`job.json` is written by `submit`, `state.json` by the job's supervisor, and `cancel` by `cancel`.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from tidegate._names import suggest
from tidegate.engine.records import MapRecord

VERSION = 1
MAX_ENDED = 200
NAME = r"\w[\w-]{0,63}"

StateName = Literal["QUEUED", "RUNNING", "FINISHED", "FAILED", "CANCELLED", "TIMEOUT", "LOST"]
T = TypeVar("T")


class Job(msgspec.Struct, kw_only=True):
    version: int
    name: str
    arguments: list[bytes]
    """What follows `python`. As bytes, since a file's name need not be text."""
    submitted_at: float
    host: str
    engine: str
    """That of a job on one machine, or "ray"."""
    hosts: list[str] = []
    python: str | None = None
    sbatch: list[str] | None = None
    priority: int = 0
    pid: int | None = None
    slurm_id: str | None = None


class Progress(msgspec.Struct, frozen=True):
    done: int
    total: int | None
    unit: str
    left_s: float | None = None
    map: MapRecord | None = None


class State(msgspec.Struct, kw_only=True):
    version: int
    name: StateName = "QUEUED"
    reason: str = ""
    runs: int = 0
    runs_without_progress: int = 0
    has_kept: bool = False
    started_at: float | None = None
    seen_at: float | None = None
    ended_at: float | None = None
    exit_status: int | None = None
    """As a shell gives it: 128 and the number, for a signal."""
    progress: Progress | None = None
    host: str = ""
    """Where the program runs. With the next three, that finds its cluster."""
    python: str = ""
    address: str = ""
    temporary_folder: str = ""

    @property
    def has_ended(self) -> bool:
        return self.name not in ("QUEUED", "RUNNING")


class _Versioned(msgspec.Struct):
    version: int


class Folder:
    """Its name is the job's id: the job's name, a dot, and a number."""

    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.name, _, number = self.id.rpartition(".")
        self.number = int(number)
        self.log, self.cancel, self.token = path / "log", path / "cancel", path / "token"

    def job(self) -> Job:
        return self._read("job.json", Job)

    def state(self) -> State:
        os.listdir(self.path)  # NFS then forgets which files it believed to be there.
        try:
            return self._read("state.json", State)
        except FileNotFoundError:
            return State(version=VERSION)

    def save(self, record: Job | State) -> None:
        name = "job.json" if isinstance(record, Job) else "state.json"
        write_privately(self.path / name, msgspec.json.encode(record))

    def _read(self, name: str, kind: type[T]) -> T:
        text = (path := self.path / name).read_bytes()
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).version) <= VERSION:
                return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is damaged ({error}). Delete its folder.") from None
        raise ValueError(f"{path} has format {version}, from a later tidegate. Upgrade to read it.")


def write_privately(path: Path, data: bytes) -> None:
    part = path.with_suffix(".part")
    with open(os.open(part, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    os.replace(part, path)


def root() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get("TIDEGATE_JOBS_DIR") or Path(state, "tidegate/jobs")).absolute()


def folders(name: str | None = None) -> list[Folder]:
    """Return the oldest of each name first."""
    names = os.listdir(root()) if root().is_dir() else []
    found = (Folder(root() / each) for each in names if re.fullmatch(rf"{NAME}\.[0-9]+", each))
    return sorted((f for f in found if name in (None, f.name)), key=lambda f: (f.name, f.number))


def find(name_or_id: str) -> Folder:
    """A name stands for the last job that had it."""
    every = folders()
    for folder in reversed(every):
        if name_or_id in (folder.name, folder.id):
            return folder
    hint = suggest(name_or_id, {f.name for f in every}) if every else f"{root()} has none."
    raise ValueError(f"There is no job {name_or_id!r}. {hint}")


def create(job: Job, number: int) -> Folder | None:
    """Return None if another has taken that number just now. It appears with its record in it."""
    root().mkdir(0o700, parents=True, exist_ok=True)
    folder = Folder(root() / f"{job.name}.{number}")
    draft = Folder(root() / f".{os.urandom(8).hex()}.0")
    draft.path.mkdir(0o700)
    try:
        draft.save(job)
        write_privately(draft.log, b"")
        os.rename(draft.path, folder.path)
    except OSError:
        remove(draft)
        if not folder.path.exists():
            raise
        return None
    return folder


def remove(folder: Folder) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(folder.path)
