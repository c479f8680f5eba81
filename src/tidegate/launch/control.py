"""Submitting a job, waiting for it and cancelling it."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import subprocess
import time

from tidegate.launch import children, records, slurm, states
from tidegate.launch.records import Folder, Job, State

_POLL_S = 0.1
_CANCEL_TIMEOUT_S = 60.0


def submit(job: Job, may_rename: bool) -> Folder:
    if not re.fullmatch(records.NAME, job.name):
        raise ValueError(f"A job's name has up to 64 letters, digits, _ and -: not {job.name!r}.")
    folder = _claim(job, may_rename)
    command = [*children.python_running("tidegate.launch.supervisor"), str(folder.path)]
    try:
        if job.sbatch is not None:
            job.slurm_id = slurm.submit(job.name, job.sbatch, command, str(folder.log))
        else:
            with open(folder.log, "ab") as log:
                job.pid = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                ).pid
    except Exception:
        records.remove(folder)
        raise
    folder.save(job)
    _forget_oldest()
    return folder


def _claim(job: Job, may_rename: bool) -> Folder:
    stem = job.name[:56]
    others = (f"{stem}-{number}" for number in itertools.count(2))
    while True:
        earlier = records.folders(job.name)
        if earlier and not _has_ended(earlier[-1]):
            if not may_rename:
                raise ValueError(
                    f"The job {job.name} has not ended. Choose another --name, or run "
                    f"`tidegate cancel {job.name}`."
                )
            job.name = next(others)
        elif folder := records.create(job, earlier[-1].number + 1 if earlier else 1):
            return folder


def _has_ended(folder: Folder) -> bool:
    try:
        return states.current(folder).has_ended
    except (OSError, ValueError):  # What we cannot read, we neither replace nor delete.
        return False


def _forget_oldest() -> None:
    every = records.folders()
    if len(every) > records.MAX_ENDED:
        with contextlib.suppress(FileNotFoundError):  # Another `submit` is at it.
            ended = sorted(filter(_has_ended, every), key=lambda f: f.path.stat().st_mtime)
            for folder in ended[: -records.MAX_ENDED]:
                records.remove(folder)


def wait(folder: Folder, timeout_s: float = math.inf) -> State:
    """Return its state, which after a timeout has not ended."""
    began = time.monotonic()
    while not (state := states.current(folder)).has_ended:
        if (waited_s := time.monotonic() - began) > timeout_s:
            break
        time.sleep(min(_POLL_S + waited_s / 100, 2.0))
    return state


def cancel(folder: Folder) -> State:
    """The supervisor looks for the file, so this works from any host that sees the folder."""
    records.write_privately(folder.cancel, b"")
    slurm_id = folder.job().slurm_id
    if slurm_id is None or states.current(folder).name == "RUNNING":
        wait(folder, _CANCEL_TIMEOUT_S)
    if slurm_id is not None and not folder.state().has_ended:
        slurm.call("scancel", "--quiet", slurm_id)
        wait(folder, _CANCEL_TIMEOUT_S)
    if not (state := states.current(folder)).has_ended:
        raise TimeoutError(f"{folder.name} has been told to stop, but has not answered yet.")
    return state
