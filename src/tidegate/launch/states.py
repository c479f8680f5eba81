"""What a job's state really is. Its record cannot say that its supervisor has died."""

from __future__ import annotations

import functools
import socket
import time

import psutil
from msgspec.structs import replace

from tidegate.launch import records, slurm
from tidegate.launch.records import Folder, Job, State, StateName

_SILENT_S = 300.0
"""After so long with no word from another host, a job is lost. Clocks may differ by a little."""
_ASK_SLURM_EVERY_S = 5.0
_BY_SLURM: dict[str, StateName] = {"CANCELLED": "CANCELLED", "TIMEOUT": "TIMEOUT"}
_STATUSES = {"CANCELLED": 130, "TIMEOUT": 124}


def current(folder: Folder) -> State:
    state = folder.state()
    if state.has_ended:
        return state
    job = folder.job()
    if job.slurm_id is not None:
        return _under_slurm(folder, job, state)
    return state if _is_supervised(folder, job, state) else _ended(folder, "LOST", "")


def is_running(name: str) -> bool:
    return any(current(folder).name == "RUNNING" for folder in records.folders(name)[-1:])


def exit_status(state: State) -> int:
    """Only a job that has finished gives 0."""
    return 0 if state.name == "FINISHED" else state.exit_status or _STATUSES.get(state.name, 1)


def _is_supervised(folder: Folder, job: Job, state: State) -> bool:
    if job.pid is None or job.host != socket.gethostname():
        return time.time() < (state.seen_at or job.submitted_at) + _SILENT_S
    try:  # A process that is being started has no command line yet.
        process = psutil.Process(job.pid)
        words = process.cmdline()
        return words[-1].endswith(folder.id) if words else process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _under_slurm(folder: Folder, job: Job, state: State) -> State:
    assert job.slurm_id is not None
    period = int(time.monotonic() / _ASK_SLURM_EVERY_S)
    try:
        queued = _queue(period).get(job.slurm_id) or slurm.queue().get(job.slurm_id)
    except OSError as error:
        return replace(state, reason=str(error))
    if queued is None:
        return _ended(folder, "LOST", "")
    if queued.has_ended:
        return _ended(folder, _BY_SLURM.get(queued.state, "LOST"), f"Slurm says {queued.state}.")
    if queued.state == "PENDING":
        why = "" if queued.reason == "None" else f" Slurm's reason: {queued.reason}."
        return replace(state, name="QUEUED", reason=f"{state.reason}{why}".strip())
    return state


@functools.lru_cache(1)
def _queue(period: int) -> dict[str, slurm.Queued]:
    return slurm.queue()


def _ended(folder: Folder, name: StateName, reason: str) -> State:
    state = folder.state()  # It may have ended in good order as we looked.
    if state.has_ended:
        return state
    if folder.cancel.exists():
        name, reason = "CANCELLED", ""
    elif name == "LOST":
        reason = f"It was killed, or its machine went down. {reason}".strip()
    return replace(state, name=name, reason=reason, ended_at=state.seen_at)
