"""A worker's first and last moments."""

from __future__ import annotations

import gc
import os
import sys

import msgspec

from tidegate._os import pages, processes
from tidegate.embedded import forkserver, wire
from tidegate.embedded.launch import python_command
from tidegate.embedded.worker import environment, shared_memory
from tidegate.embedded.worker.actor import ActorHost
from tidegate.embedded.worker.tasks import TaskHost

_decode_start = msgspec.msgpack.Decoder(wire.WorkerStart).decode
_decode_job = msgspec.msgpack.Decoder(wire.JobConfig).decode
_decode_kind = msgspec.msgpack.Decoder(wire.WorkerKind).decode


def run_worker(_: int, payload: bytes, fresh: bool = False) -> None:
    start = _decode_start(payload)
    job, kind = _decode_job(start.job_config), _decode_kind(start.kind)
    if not fresh:
        try:
            environment.redirect_output(start)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            return  # The node ended as we were born.
        os.setpgid(0, 0)  # A task that signals its group must not hit the engine.
        processes.adopt_orphans()  # So that all that we start stays below us, and is counted.
        processes.prefer_as_oom_victim()
        if environment.needs_fresh_interpreter(kind):
            fd = pages.anonymous_file("tidegate-start", 0)
            os.write(fd, payload)
            os.set_inheritable(fd, True)
            command = python_command(__name__, str(fd))
            os.execve(command[0], command, environment.environ_for(job, kind))
    environment.enter(job, kind)
    shared_memory.track_only_our_own()
    gc.enable()
    (ActorHost if kind.for_actor else TaskHost)(start, job, kind).serve()


def main() -> None:
    """Go on as a worker in a new interpreter."""
    with open(int(sys.argv[1]), "rb") as file:
        file.seek(0)
        payload = file.read()
    forkserver.run_and_exit(lambda: run_worker(0, payload, fresh=True))
