"""A worker's first and last moments."""

from __future__ import annotations

import functools
import gc
import os
import sys

import msgspec

from tidegate._os import orphans, processes
from tidegate.embedded import wire
from tidegate.embedded.forking import birth as warm
from tidegate.embedded.forking import forkserver, seeds
from tidegate.embedded.worker import environment, shared_memory
from tidegate.embedded.worker.actor import ActorHost
from tidegate.embedded.worker.tasks import TaskHost
from tidegate.usercode import calls

_Settings = tuple[wire.JobConfig, wire.WorkerKind, dict[bytes, bytes]]

_decode_start = msgspec.msgpack.Decoder(wire.WorkerStart).decode
_decode_job = msgspec.msgpack.Decoder(wire.JobConfig).decode
_decode_kind = msgspec.msgpack.Decoder(wire.WorkerKind).decode


@functools.lru_cache(8)
def _settings(job_config: bytes, kind: bytes) -> _Settings:
    settings = _decode_job(job_config), _decode_kind(kind)
    return *settings, environment.environ_for(*settings)


@functools.cache
def _prepare_interpreter() -> None:
    calls.enter_worker()
    orphans.wrap_starters()


def prepare_worker(payload: bytes) -> None:
    """In the fork server: do what the next workers have in common. Each would copy pages for it."""
    start = _decode_start(payload)
    _, kind, environ = _settings(start.job_config, start.kind)
    _prepare_interpreter()
    if not environment.needs_fresh_interpreter(kind):
        environment.set_variables(environ)


def run_worker(payload: bytes, fresh: bool = False) -> None:
    start = _decode_start(payload)
    job, kind, environ = _settings(start.job_config, start.kind)
    if not fresh:
        try:
            environment.redirect_output(start)
        except (FileNotFoundError, ProcessLookupError, PermissionError) as error:
            node = start.stdout.pid
            if not processes.is_exiting(node, node):  # Or else it ended as we were born.
                text = f"A worker cannot reach its node's files, which it needs /proc for: {error}"
                print(f"(tidegate) {text}", file=sys.stderr, flush=True)
            return
        os.setpgid(0, 0)  # A task that signals its group must not hit the engine.
        processes.adopt_orphans()  # So that all that we start stays below us, and is counted.
        processes.prefer_as_oom_victim()
        if environment.needs_fresh_interpreter(kind):
            environment.start_interpreter(__name__, payload, environ)
    environment.set_variables(environ)
    environment.enter_folders(job, kind)
    seeds.reseed()
    warm.resize_thread_pools()
    shared_memory.track_only_our_own()
    orphans.reap_from_now_on()
    gc.enable()
    (ActorHost if kind.for_actor else TaskHost)(start, job, kind).serve()


def main() -> None:
    """Go on as a worker in a new interpreter."""
    payload = environment.read_payload()
    _prepare_interpreter()
    forkserver.run_and_exit(lambda: run_worker(payload, fresh=True))
