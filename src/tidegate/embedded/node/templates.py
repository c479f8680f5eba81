"""A node's fork servers: the first, which it has from its birth, and the templates below that."""

from __future__ import annotations

import functools
import itertools
import math
import os
import signal
import time
from collections.abc import Callable

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.forking import hazards, libraries
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.poller import Poller
from tidegate.embedded.worker.environment import needs_fresh_interpreter
from tidegate.engine.specs import STAGE_VARIABLE, RuntimeEnv

_IMPORT_TIMEOUT_S = 60.0
_MAX_GENERATIONS = 16
_MAX_ENVIRONMENTS = 8
"""Of one job, that have templates at once."""
_READ_ONLY_WHEN_USED = {"PL_DISABLE_FORK", "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", STAGE_VARIABLE}
"""Tune, Train and `imap` set these for workers, and no import reads them. Of other variables that
cannot be known: C code reads them unseen, and some libraries go through all that there are."""

_Environment = tuple[RuntimeEnv, tuple[str, ...]]
"""What libraries may read as they load: the variables and paths, and the GPUs."""


class _JobSettings(msgspec.Struct):
    environ: msgspec.Raw
    runtime_env: RuntimeEnv
    warm_start: wire.WarmStart


_decode_settings = msgspec.msgpack.Decoder(_JobSettings).decode


class _Server(msgspec.Struct, eq=False):
    number: int
    parent: _Server | None
    link: Link | None = None
    is_ready: bool = False
    generation: int = 0
    module_count: int = 0
    """How many of its job's modules it has dealt with."""
    importing: str = ""
    deadline: float = math.inf
    children: dict[int, wire.Fork] = msgspec.field(default_factory=dict)
    """Workers and templates, with the order for each."""
    running: set[int] = msgspec.field(default_factory=set)
    """Those that it has forked."""
    spawn: wire.Spawn | None = None
    """For a job's template, the order that it was made for."""


class _Job(msgspec.Struct):
    modules: list[str] = msgspec.field(default_factory=list)
    refused: set[str] = msgspec.field(default_factory=set)
    newest: dict[_Environment, _Server | None] = msgspec.field(default_factory=dict)
    """None for an environment that has had just one worker, and may never have another."""


class Templates:
    def __init__(
        self,
        poller: Poller,
        first: Link,
        config: wire.ClusterConfig,
        node: int,
        tell: Callable[[wire.Message], object],
    ) -> None:
        """`tell` gets each worker's `Forked` and `Exited`, and each `NotPreloaded`."""
        self._poller, self._config, self._node, self._tell = poller, config, node, tell
        self._first = _Server(0, None, first, is_ready=True)
        self._clean = None if config.is_forked_from_driver else self._first
        self._servers = {0: self._first}
        self._homes: dict[int, _Server] = {}
        """By the number of each worker and template, its server."""
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count(-1, -1)
        poller.register(first.fd, functools.partial(self._read, self._first))

    # Workers

    def fork(self, spawn: wire.Spawn, kind: wire.WorkerKind, payload: bytes) -> None:
        if spawn.modules:
            self._learn(spawn.job, spawn.modules)
        self._order(self._choose(spawn, kind), wire.Fork(spawn.worker, payload))

    def kill(self, number: int) -> None:
        server = self._homes.get(number)
        if server is not None and server.is_ready and server.link is not None:
            self._poller.send(server.link, [wire.Kill(number)])
        elif server is not None:
            self._on_exit(wire.Exited(number, -signal.SIGKILL))

    def _learn(self, job_number: int, modules: list[str]) -> None:
        job = self._jobs.setdefault(job_number, _Job())
        job.modules += modules
        for package in set(map(libraries.package_of, modules)) & set(hazards.NEVER_FORKED):
            self._refuse(job_number, package, "it does not survive a fork")

    def _refuse(self, job: int, package: str, why: str) -> None:
        if job in self._jobs and package not in self._jobs[job].refused:
            self._jobs[job].refused.add(package)
            self._tell(wire.NotPreloaded(job, package, why))

    def _choose(self, spawn: wire.Spawn, kind: wire.WorkerKind) -> _Server:
        job = self._jobs.get(spawn.job)
        if needs_fresh_interpreter(kind) or (job is None and self._clean is self._first):
            return self._first
        settings = _decode_settings(spawn.job_config)
        environment = _read_at_import(kind.runtime_env, settings), kind.gpu_devices
        is_usual = environment == (_read_at_import(settings.runtime_env, settings), ())
        server = job.newest.get(environment) if job else None
        if server is None:
            is_drivers = is_usual and settings.warm_start.way == "driver"
            server = self._first if is_drivers else self._clean_server()
        if job is None or server.module_count == len(job.modules):
            return server
        if not is_usual and environment not in job.newest:
            self._make_room(job)
            job.newest[environment] = None
            return server
        is_importing = server.spawn is not None and not server.is_ready
        if is_importing or server.generation >= _MAX_GENERATIONS:
            return server
        newer = job.newest[environment] = self._start_template(server, spawn, job)
        return newer

    def _make_room(self, job: _Job) -> None:
        if len(job.newest) >= _MAX_ENVIRONMENTS:
            del job.newest[next(key for key in job.newest if key != next(iter(job.newest)))]
            self._drop_unused()

    # Templates

    def _clean_server(self) -> _Server:
        if self._clean is None:
            self._clean = self._start(self._first, b"", b"", [])
        return self._clean

    def _start_template(self, parent: _Server, spawn: wire.Spawn, job: _Job) -> _Server:
        new = job.modules[parent.module_count :]
        modules = [name for name in new if libraries.package_of(name) not in job.refused]
        server = self._start(parent, spawn.job_config, spawn.kind, modules)
        server.spawn, server.module_count = spawn, len(job.modules)
        return server

    def _start(self, parent: _Server, job: bytes, kind: bytes, modules: list[str]) -> _Server:
        number = next(self._numbers)
        server = self._servers[number] = _Server(number, parent, generation=parent.generation + 1)
        start = wire.TemplateStart(self._config.folder, self._node, job, kind, modules)
        self._order(parent, wire.Fork(number, wire.encode(start)))
        return server

    def _order(self, server: _Server, order: wire.Fork) -> None:
        server.children[order.number], self._homes[order.number] = order, server
        if server.is_ready and server.link is not None:
            self._poller.send(server.link, [order])

    def adopt(self, link: Link, started: wire.TemplateStarted) -> None:
        """Take over the link of a template that has connected to the node."""
        server = self._servers.get(started.number)
        if server is None or server.link is not None:
            self._poller.hang_up(link)
            return
        server.link = link
        self._poller.register(link.fd, functools.partial(self._read, server))
        self._read(server)

    def _read(self, server: _Server) -> None:
        link = server.link
        assert link is not None
        link.receive()
        while link.inbox:
            news = link.inbox.popleft()
            if isinstance(news, wire.Forked):
                server.running.add(news.number)
                if news.number > 0:
                    self._tell(news)
            elif isinstance(news, wire.Exited):
                self._on_exit(news)
            elif isinstance(news, wire.Importing):
                server.importing = news.package
                server.deadline = time.monotonic() + _IMPORT_TIMEOUT_S
            elif isinstance(news, wire.TemplateReady) and news.obstacle is not None:
                self._blame(server, news.obstacle)
                self.kill(server.number)
            elif isinstance(news, wire.TemplateReady):
                server.is_ready, server.importing, server.deadline = True, "", math.inf
                self._poller.send(link, list(server.children.values()))
        if link.ended and server is not self._first:  # Its own server will tell of its exit.
            self._poller.hang_up(link)
            server.link = None

    def _blame(self, server: _Server, why: str) -> None:
        if server.spawn is not None and server.importing:
            self._refuse(server.spawn.job, server.importing, why)

    def _on_exit(self, exited: wire.Exited) -> None:
        home = self._homes.pop(exited.number, None)
        if home is None:
            return
        del home.children[exited.number]
        home.running.discard(exited.number)
        if exited.number > 0:
            self._tell(exited)
        else:
            self._on_template_exit(self._servers[exited.number], exited)
        if home.spawn is not None and not home.children:
            self._drop_unused()

    def _on_template_exit(self, server: _Server, exited: wire.Exited) -> None:
        """What it had forked has died with it. What it had yet to fork goes to another."""
        if server.link is not None:
            self._read(server)
        if server.link is not None:
            self._poller.hang_up(server.link)
        del self._servers[server.number]
        self._blame(server, f"the process that imported it ended with status {exited.status}")
        self._clean = None if self._clean is server else self._clean
        parent, spawn = server.parent, server.spawn
        assert parent is not None
        job = self._jobs.get(spawn.job) if spawn else None
        waiting = [number for number in server.children.keys() - server.running if number > 0]
        heir = parent if parent.number in self._servers and spawn else None
        # One that never got as far as an import might fail in the same way again.
        if heir and job and spawn and (server.importing or server.is_ready) and waiting:
            heir = self._start_template(parent, spawn, job)
        for environment, newest in job.newest.items() if job else ():
            if job and newest is server:
                job.newest[environment] = heir if heir and heir.spawn else None
        for number, order in list(server.children.items()):
            if heir and number in waiting:
                self._order(heir, order)
            else:
                self._on_exit(wire.Exited(number, -signal.SIGKILL))

    # Upkeep

    def check(self, now: float) -> None:
        for server in [server for server in self._servers.values() if now > server.deadline]:
            server.deadline = math.inf
            self._blame(server, f"its import took over {_IMPORT_TIMEOUT_S:g} s")
            self.kill(server.number)

    def end_job(self, job: int) -> None:
        self._jobs.pop(job, None)
        self._drop_unused()

    def give_memory_back(self) -> None:
        """End each template that has no workers. The next worker has it made again."""
        for job in self._jobs.values():
            for environment, server in job.newest.items():
                if server is not None and not server.children:
                    job.newest[environment] = None
        self._drop_unused()

    def _drop_unused(self) -> None:
        in_use = {server for job in self._jobs.values() for server in job.newest.values()}
        for server in list(self._servers.values()):
            if server.spawn is not None and not server.children and server not in in_use:
                server.importing = ""
                self.kill(server.number)


def _read_at_import(runtime_env: RuntimeEnv, settings: _JobSettings) -> RuntimeEnv:
    """Leave out the variables that can make no difference to a library as it loads."""
    if not runtime_env.env_vars:
        return runtime_env
    environ = msgspec.msgpack.decode(settings.environ, type=dict[bytes, bytes])
    env_vars = tuple(
        (name, value)
        for name, value in runtime_env.env_vars
        if name not in _READ_ONLY_WHEN_USED
        and ("$" in value or environ.get(os.fsencode(name)) != os.fsencode(value))
    )
    return msgspec.structs.replace(runtime_env, env_vars=env_vars)
