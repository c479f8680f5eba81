"""Reaches the cluster of a submitted job, which can be looked into only from the program's host."""

from __future__ import annotations

import base64
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from tidegate.launch import children, hosts, records, slurm, states
from tidegate.launch.records import Folder

_MARK = b"tidegate:"
_IS_THERE = "_TIDEGATE_AT_JOB"


class RunningJob:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._job, self._state = folder, folder.job(), states.current(folder)
        if not self._state.address or self._state.name != "RUNNING":
            now = "is starting" if self._state.name == "RUNNING" else f"is {self._state.name}"
            raise ConnectionError(
                f"The job {folder.name} {now}, and has no cluster to look into. "
                f"See `tidegate jobs` and `tidegate logs {folder.name}`."
            )
        names = socket.gethostname(), slurm.this_node()
        self.is_here = _IS_THERE in os.environ or self._state.host in names

    def enter(self) -> tuple[str, str]:
        """Let this process, which must be on the job's host, in. Return the address and engine."""
        os.environ["TMPDIR"] = self._state.temporary_folder
        if self._job.engine == "ray":
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=self._folder.token.read_text())
        return self._state.address, self._job.engine

    def command(self, module: str, arguments: Sequence[str]) -> list[str]:
        """Return a command that runs a module of ours on the job's host."""
        there = hosts.Host(self._state.host, slurm_id=self._job.slurm_id)
        settings = [f"TIDEGATE_JOBS_DIR={records.root()}", f"{_IS_THERE}=1", "PYTHONUNBUFFERED=1"]
        python = children.python_running(module, self._state.python)
        return there.command(["env", *settings, *python, *arguments])


class FarSampler:
    """Has the methods of the dashboard's `Sampler`, which runs on the job's host."""

    def __init__(self, folder: Folder) -> None:
        self._lock = threading.Lock()
        self._command = RunningJob(folder).command(__name__, [str(folder.path)])

    def start(self) -> None:
        pipe = subprocess.PIPE
        self._far = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, start_new_session=True)
        self.page()

    def stop(self) -> None:
        self._far.communicate()

    def __getattr__(self, method: str) -> Any:
        def call(*args: object, **kwargs: object) -> Any:
            assert self._far.stdin is not None and self._far.stdout is not None
            with self._lock:
                try:
                    _send(self._far.stdin, (method, args, kwargs))
                    return _receive(self._far.stdout)
                except (EOFError, BrokenPipeError):
                    raise ConnectionError("The job has ended, or its host is gone.") from None

        return call


def _send(stream: IO[bytes], value: object) -> None:
    """As a line, since srun passes on nothing less."""
    stream.write(_MARK + base64.b64encode(pickle.dumps(value)) + b"\n")
    stream.flush()


def _receive(stream: IO[bytes]) -> Any:
    for line in stream:
        if _MARK in line:
            return pickle.loads(base64.b64decode(line.partition(_MARK)[2]))
    raise EOFError


def _sample(folder: Folder) -> None:
    from tidegate.observe.sampler import Sampler

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sampler = Sampler(*RunningJob(folder).enter())
    sampler.start()
    try:
        while True:
            method, args, kwargs = _receive(sys.stdin.buffer)
            _send(answers, getattr(sampler, method)(*args, **kwargs))
    except (EOFError, BrokenPipeError):
        sampler.stop()


if __name__ == "__main__":
    _sample(Folder(Path(sys.argv[1])))
