"""The node's event loop: it starts and watches workers, and serves the store."""

from __future__ import annotations

import gc
import os
import time

import msgspec

from tidegate._os import descriptors, processes
from tidegate.embedded import wire
from tidegate.embedded.forking import forkserver
from tidegate.embedded.forking.birth import resize_thread_pools
from tidegate.embedded.node.call_rings import CallRings
from tidegate.embedded.node.output import Outputs
from tidegate.embedded.node.pressure import PressureGauge
from tidegate.embedded.node.requests import StoreServer
from tidegate.embedded.node.template_process import prepare_child
from tidegate.embedded.node.templates import Templates
from tidegate.embedded.transport import folder, sockets
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.poller import Poller
from tidegate.embedded.worker import environment
from tidegate.engine.specs import NODE_ID_LABEL
from tidegate.limits.guard import MemoryGuard
from tidegate.limits.timeouts import Watchdog

_TRIM_EVERY_S = 3.0


def run(cluster: str, config: wire.ClusterConfig, number: int, payload: bytes) -> None:
    # First of all, while we have one thread and nothing open.
    server = forkserver.start("tidegate-fork", _prepare_server)
    processes.set_process_name("tidegate-node")
    gc.enable()
    node_config = msgspec.msgpack.decode(payload, type=wire.NodeConfig)
    _Node(cluster, config, number, node_config, server).run()


def _prepare_server() -> forkserver.PrepareChild:
    # Most workers have one CPU, and then find the pools of the driver's libraries as they want.
    resize_thread_pools(environment.with_thread_counts(dict(os.environ), 1))
    return prepare_child


class _Worker(msgspec.Struct):
    limit_bytes: int | None
    is_fresh: bool
    for_actor: bool
    pid: int = 0
    inherited_bytes: int = 0
    stopped_at_bytes: int | None = None
    deadlines: wire.Descriptor | None = None
    overdue_stack: str | None = None


class _Node:
    def __init__(
        self,
        cluster: str,
        cluster_config: wire.ClusterConfig,
        number: int,
        config: wire.NodeConfig,
        server: Link,
    ) -> None:
        self._cluster, self._number, self._server = cluster, number, server
        self._folder = cluster_config.folder
        self._heartbeat_s = cluster_config.silence_limit_s / wire.HEARTBEATS_PER_LIMIT
        self._labels = {**config.labels, NODE_ID_LABEL: wire.to_hex(cluster, number)}
        self._workers: dict[int, _Worker] = {}
        self._by_pid: dict[int, int] = {}
        self._guard, self._watchdog = MemoryGuard(self._warn), Watchdog()
        self._pressure = PressureGauge(self._guard, config.budget_bytes)

        poller = self._poller = Poller()
        head = self._head = Link(sockets.connect_patiently(self._folder, folder.HEAD_SOCKET))
        self._outputs, self._call_rings = Outputs(poller, head), CallRings()
        self._templates = Templates(poller, server, cluster_config, number, self._on_news)
        self._store = StoreServer(
            poller, head, self._folder, config, self._templates.adopt, self._on_deadlines
        )
        self._listener = sockets.Listener(
            poller, self._folder, number, "The node", self._store.add_client
        )
        poller.register(head.fd, self._read_head)
        self._tell_head(wire.Attach(number, os.getpid(), self._store.arena))

    def run(self) -> None:
        guard, pressure, poller = self._guard, self._pressure, self._poller
        watchdog, next_beat, next_trim = self._watchdog, 0.0, 0.0
        while not self._head.ended and not self._server.ended:
            now = time.monotonic()
            if now >= guard.next_check:
                for pid, used_bytes in guard.check(now):
                    self._workers[self._by_pid[pid]].stopped_at_bytes = used_bytes
                    guard.stop(pid)
            if now >= watchdog.next_check:
                for pid, stack in watchdog.check(now):
                    self._workers[self._by_pid[pid]].overdue_stack = stack
                    guard.stop(pid)
            if now >= pressure.next_check and (news := pressure.check(now, self._by_pid)):
                self._tell_head(news)
                if news.short:
                    self._templates.give_memory_back()
            if now >= pressure.next_room_check:  # This can wait until something else wakes us.
                actors = {worker.pid for worker in self._workers.values() if worker.for_actor}
                if room := pressure.check_task_room(now, actors):
                    self._tell_head(room)
            if now >= next_beat:
                next_beat = now + self._heartbeat_s
                self._tell_head(wire.Heartbeat())
                self._templates.check(now)
                if now >= next_trim:
                    next_trim = now + _TRIM_EVERY_S
                    self._store.return_idle_pages()
            if self._outputs.paused:
                self._outputs.resume()
            due = min(guard.next_check, watchdog.next_check, pressure.next_check, next_beat)
            poller.dispatch(poller.poll_eagerly(due - now))

    # The head

    def _tell_head(self, message: wire.Message) -> None:
        self._poller.send(self._head, [message])

    def _warn(self, pid: int, text: str) -> None:
        self._tell_head(wire.WorkerWarning(self._by_pid[pid], text))

    def _read_head(self) -> None:
        head = self._head
        head.receive()
        while head.inbox:
            order = head.inbox.popleft()
            if isinstance(order, wire.Free):
                self._store.store.free(order.blobs)
            elif isinstance(order, wire.Spawn):
                self._spawn(order)
            elif isinstance(order, wire.Kill):
                self._templates.kill(order.number)
            elif isinstance(order, wire.JobEnded):
                self._templates.end_job(order.job)
            elif isinstance(order, wire.Pull):
                self._store.pull(order)
            elif isinstance(order, wire.Probe):
                self._report(order)
            elif isinstance(order, wire.HoldOutput):
                self._outputs.hold(order)
            elif isinstance(order, wire.Relisten):
                self._listener.restore()

    def _report(self, probe: wire.Probe) -> None:
        self._outputs.forward_all(to_the_end=probe.flush)
        self._poller.dispatch([e for e in self._poller.poll(0) if e[0] != self._head.fd])  # Unpins.
        record, on_disk = self._store.store.report()
        used_by_pid = self._guard.usage() if probe.usage else {}
        usage = {self._by_pid[pid]: used for pid, used in used_by_pid.items()}
        if probe.calls and (rings := self._call_rings.take_news()):
            self._poller.send(self._head, [self._ring_news(n, *each) for n, each in rings.items()])
        self._tell_head(
            wire.NodeReport(probe.number, record, on_disk if probe.objects else [], usage)
        )

    def _ring_news(self, worker: int, entries: bytes, succeeded: int) -> wire.RingNews:
        return wire.RingNews(worker, entries, succeeded, self._workers[worker].inherited_bytes)

    # Workers

    def _spawn(self, spawn: wire.Spawn) -> None:
        try:
            outputs = self._outputs.open(spawn.worker, spawn.job)
        except OSError as error:
            self._warn_of_no_worker(spawn.worker, error)
            return
        kind = msgspec.msgpack.decode(spawn.kind, type=wire.WorkerKind)
        self._workers[spawn.worker] = _Worker(
            kind.max_memory_bytes, environment.needs_fresh_interpreter(kind), kind.for_actor
        )
        identity = wire.ClientIdentity(
            self._cluster, spawn.worker, spawn.job, self._number, self._labels, self._store.arena
        )
        ring = self._call_rings.open(spawn.worker) if kind.for_actor else None
        stdout, stderr = outputs
        start = wire.WorkerStart(
            identity, self._folder, spawn.job_config, spawn.kind, stdout, stderr, ring
        )
        self._templates.fork(spawn, kind, wire.encode(start))

    def _warn_of_no_worker(self, worker: int, error: OSError) -> None:
        why = descriptors.explain_shortage(error, "Its node")
        self._tell_head(wire.WorkerWarning(worker, f"could not be started. {why}"))
        self._tell_head(wire.Exited(worker, 1))

    def _on_news(self, news: wire.Message) -> None:
        if isinstance(news, wire.Forked):
            self._on_forked(news)
        elif isinstance(news, wire.Exited):
            calls = self._ring_news(news.number, *self._call_rings.close(news.number))
            worker = self._workers.pop(news.number)
            self._by_pid.pop(worker.pid, None)
            self._guard.forget(worker.pid)
            self._watchdog.forget(worker.pid)
            self._outputs.close(news.number)
            why = worker.stopped_at_bytes, worker.overdue_stack
            self._poller.send(self._head, [calls, wire.Exited(news.number, news.status, *why)])
        else:
            self._tell_head(news)

    def _on_forked(self, forked: wire.Forked) -> None:
        worker = self._workers[forked.number]
        worker.pid, self._by_pid[forked.pid] = forked.pid, forked.number
        self._outputs.start(forked.number, forked.pid)
        worker.inherited_bytes = 0 if worker.is_fresh else forked.inherited_bytes
        try:
            self._guard.watch(worker.pid, worker.limit_bytes, worker.inherited_bytes)
        except OSError as error:
            why = descriptors.explain_shortage(error, "Its node")
            self._warn(worker.pid, f"is stopped, as its memory cannot be watched. {why}")
            self._templates.kill(forked.number)
        self._watch_deadlines(forked.number, worker)

    def _on_deadlines(self, ask: wire.WatchDeadlines) -> None:
        if (worker := self._workers.get(ask.worker)) is not None:
            worker.deadlines = ask.file
            self._watch_deadlines(ask.worker, worker)

    def _watch_deadlines(self, number: int, worker: _Worker) -> None:
        """The worker's word and its fork server's may come in either order."""
        file = worker.deadlines
        if file is None or file.pid != worker.pid:
            return
        try:
            fd = descriptors.borrow_descriptor(file.pid, file.fd, file.inode, os.O_RDWR)
        except (FileNotFoundError, ProcessLookupError):  # It has died.
            return
        except OSError as error:
            why = descriptors.explain_shortage(error, "Its node")
            self._warn(worker.pid, f"is stopped, as its time cannot be watched. {why}")
            self._templates.kill(number)
        else:
            self._watchdog.watch(worker.pid, fd)
