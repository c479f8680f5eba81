"""A fork server that first imports libraries, so that its workers are born with them.

Each is forked from the one before it, and has what that has. If an import makes it unsafe to fork,
it says which and ends, and its node makes another without that library.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from tidegate import _libraries
from tidegate._os import processes
from tidegate.embedded import wire
from tidegate.embedded.forking import birth, forkserver, hazards, libraries, seeds
from tidegate.embedded.transport import sockets
from tidegate.embedded.transport.link import Link
from tidegate.embedded.worker import environment
from tidegate.embedded.worker.main import prepare_worker, run_worker

_decode_start = msgspec.msgpack.Decoder(wire.TemplateStart).decode


def prepare_child(number: int, payload: bytes) -> Callable[[], object]:
    """For any of a node's fork servers. Templates have negative numbers."""
    if number > 0:
        seeds.find_generators()
        prepare_worker(payload)
        return lambda: run_worker(payload)
    if _decode_start(payload).job_config:
        return lambda: _run_template(number, payload)
    return lambda: environment.start_interpreter(__name__, payload, os.environb, str(number))


def main() -> None:
    """Go on in a new interpreter, which has nothing of the driver that the engine came from."""
    payload = environment.read_payload()
    forkserver.run_and_exit(lambda: _run_template(int(sys.argv[2]), payload))


def _run_template(number: int, payload: bytes) -> None:
    start = _decode_start(payload)
    processes.set_process_name("tidegate-warm")
    link = Link(sockets.connect_patiently(start.folder, start.node))
    link.send([wire.TemplateStarted(number)])
    if start.job_config:
        job = msgspec.msgpack.decode(start.job_config, type=wire.JobConfig)
        kind = msgspec.msgpack.decode(start.kind, type=wire.WorkerKind)
        environment.set_variables(environment.environ_for(job, replace(kind, threads=1)))
        environment.enter_folders(job, kind)
        birth.resize_thread_pools()
        if reason := _import_all(link, start.modules, job.warm_start.way == "named"):
            link.send([wire.TemplateReady(reason)])
            link.drain()
            link.next_message()  # The node kills us once it has heard why.
            return
        birth.note_thread_pools()
    link.send([wire.TemplateReady(None)])
    link.drain()
    forkserver.serve("tidegate-warm", link, prepare_child)


def _import_all(link: Link, modules: list[str], are_named: bool) -> str | None:
    """Return why this process is no longer fit to fork, if it is not."""
    saved_stderr = os.dup(2)  # What libraries print as they load is each worker's to print.
    os.dup2(0, 2)
    own_fds, told = frozenset({link.fd, saved_stderr}), ""
    checked = libraries.Bookmark()
    checked.move_to_end()
    for name in modules:
        package = libraries.package_of(name)
        if name in sys.modules or not (are_named or _is_library(package)):
            continue
        if package != told:
            told = package
            link.send([wire.Importing(package)])
        try:
            importlib.import_module(name)
        except BaseException as error:
            if are_named or name == package or not isinstance(error, ImportError):
                return f"importing {name} raised {error!r}"
        if reason := hazards.before_fork(own_fds) or _threads_after_a_fork():
            return reason
        new = set(checked.take_new()) - _MAIN
        if not are_named and (users := [n for n in new if _libraries.is_users(sys.modules[n])]):
            return f"it imports {min(users)}, which is not an installed library"
    os.dup2(saved_stderr, 2)
    os.close(saved_stderr)
    return None


_MAIN = {"__main__", "__mp_main__", "sitecustomize", "usercustomize"}


def _is_library(package: str) -> bool:
    """This environment's path may lead to another module of that name."""
    if package in sys.modules:
        return not _libraries.is_users(sys.modules[package])
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
            return all(_libraries.is_library_file(f"{place}{os.sep}") for place in places)
    return False


def _threads_after_a_fork() -> str | None:
    if not hazards.native_threads():
        return None
    pid = forkserver.fork_quietly()
    if not pid:
        os._exit(0)
    os.kill(pid, 9)  # A handler of forks may hang in it.
    os.waitpid(pid, 0)
    return hazards.after_fork()
