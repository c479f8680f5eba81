"""How a driver, or a tool that manages a cluster, comes by its engine."""

from __future__ import annotations

import os
import signal
import sys
import warnings
import weakref

import msgspec

from tidegate._os import descriptors
from tidegate._version import __version__
from tidegate.debugging.wording import program_name
from tidegate.embedded import wire
from tidegate.embedded.client import runtime_envs
from tidegate.embedded.client.context import ExecutionContext
from tidegate.embedded.client.engine import EmbeddedEngine
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.forking.launch import HeadProcess
from tidegate.embedded.startup.starter import WarmStarter
from tidegate.embedded.transport import folder, sockets
from tidegate.embedded.transport.link import Link
from tidegate.engine.specs import InitSpec
from tidegate.exceptions import RaySystemError, TidegateWarning

_JOIN_TIMEOUT_S = 60.0
_managers: weakref.WeakSet[EmbeddedEngine] = weakref.WeakSet()


def _disown_managers() -> None:
    for engine in list(_managers):
        engine.disown()


os.register_at_fork(after_in_child=_disown_managers)


def connect(spec: InitSpec) -> EmbeddedEngine:
    """Start a cluster of our own, or join the one at `spec.address`."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        text = "This Python runs without the GIL, on which tidegate relies. Set PYTHON_GIL=1."
        warnings.warn(text, TidegateWarning, stacklevel=1)
    job = wire.JobConfig(
        name=program_name(),
        namespace=spec.namespace or os.urandom(8).hex(),
        sys_path=[os.fsencode(os.path.abspath(entry)) for entry in sys.path],
        cwd=os.getcwdb(),
        environ=dict(os.environb),
        runtime_env=runtime_envs.resolve(spec.runtime_env),
        log_to_driver=spec.log_to_driver,
        priority=int(os.environ.get("_TIDEGATE_PRIORITY") or 0),
    )
    start = WarmStarter(spec)
    head = HeadProcess(spec.node, fork=start.fork_head) if spec.address is None else None
    job = msgspec.structs.replace(job, warm_start=start.describe())
    engine = _join(spec.address or "", job) if head is None else own(head, job)
    if job.warm_start.way == "driver":
        engine.packer.needs.seen.update(start.inherited_modules)
    return engine


def watch(address: str) -> EmbeddedEngine:
    """Connect as a tool, which is no job and starts no workers."""
    return _join(address, None)


def addresses() -> list[str]:
    """Return those of the clusters that run. The first is the one that "auto" means."""
    return list(map(folder.address_of, folder.running()))


def stop(address: str) -> None:
    """Stop a cluster, also one that was started before an upgrade, and wait until it is gone."""
    path = folder.find(address, sockets.RESTORE_TIMEOUT_S)
    try:
        watch(address).stop_cluster()
    except ConnectionError:  # Its head lets no other version in.
        with sockets.connect(path, folder.HEAD_SOCKET) as connection:
            head_pid, _ = descriptors.peer_of(connection)
        if not head_pid:  # It is in another process namespace.
            raise
        os.kill(head_pid, signal.SIGTERM)
        folder.wait_until_stopped(path)


def _join(address: str, job: wire.JobConfig | None) -> EmbeddedEngine:
    path = folder.find(address)
    link = Link(sockets.connect(path, folder.HEAD_SOCKET))
    try:
        return _introduce(link, path, job, None)
    except BaseException:
        link.close()
        raise


def own(head: HeadProcess, job: wire.JobConfig | None = None) -> EmbeddedEngine:
    """Return an engine whose `shutdown` stops the cluster."""
    try:
        return _introduce(head.link, head.folder, job, head)
    except BaseException:
        head.stop()
        raise


def _introduce(
    link: Link, path: str, job: wire.JobConfig | None, head: HeadProcess | None
) -> EmbeddedEngine:
    link.send([wire.Join(__version__, os.getpid(), job)])
    link.drain(_JOIN_TIMEOUT_S)
    reply = link.next_message(_JOIN_TIMEOUT_S)
    if not isinstance(reply, wire.Reply):
        what = "stopped; its error is printed above" if link.ended else "does not answer"
        raise RaySystemError(f"The head of the cluster at {folder.address_of(path)} {what}.")
    if reply.error is not None:
        raise to_exception(reply.error)
    identity = msgspec.msgpack.decode(reply.body, type=wire.ClientIdentity)
    engine = EmbeddedEngine(link, identity, path, ExecutionContext(job), head)
    engine.reactor.start()
    if job is None:
        _managers.add(engine)
    return engine
