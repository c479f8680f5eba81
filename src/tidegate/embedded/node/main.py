"""The node's event loop: it starts and watches workers, and serves the store."""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tidegate._os import descriptors, processes
from tidegate.embedded import fileio, folder, forkserver, wire
from tidegate.embedded.link import Link
from tidegate.embedded.node import transfer
from tidegate.embedded.node.output import OutputPipe
from tidegate.embedded.node.store import Location, NoRoom, Reader, Store
from tidegate.embedded.node.watch import PressureWatch
from tidegate.embedded.poller import Poller
from tidegate.embedded.worker.main import run_worker
from tidegate.memory._guard import MemoryGuard

_TRIM_EVERY_S = 3.0


def run(cluster: str, config: wire.ClusterConfig, number: int, payload: bytes) -> None:
    # First of all, while we have one thread and nothing open.
    server = forkserver.start("tidegate-fork", lambda: run_worker)
    processes.set_process_name("tidegate-node")
    gc.enable()
    node_config = msgspec.msgpack.decode(payload, type=wire.NodeConfig)
    _Node(cluster, config, number, node_config, server).run()


@dataclass
class _Worker:
    pipes: tuple[OutputPipe, OutputPipe]
    limit_bytes: int | None
    pid: int = 0
    stopped_at_bytes: int | None = None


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
        self._labels = {**config.labels, wire.NODE_ID_LABEL: wire.to_hex(cluster, number)}
        self._workers: dict[int, _Worker] = {}
        self._by_pid: dict[int, int] = {}
        self._guard = MemoryGuard()
        self._pressure = PressureWatch(self._guard, config.budget_bytes)

        self._bell = descriptors.Bell()
        self._from_threads: deque[tuple[Link, wire.Message]] = deque()
        self._threads: set[threading.Thread] = set()
        self._store = Store(config, lambda message: self._post(self._head, message))
        self._arena = fileio.describe(self._store.arena.fd)

        self._listener = folder.listen(self._folder, number)
        self._head = Link(folder.connect(self._folder, folder.HEAD_SOCKET))
        self._board = Poller()
        self._board.watch(self._head.fd, self._read_head)
        self._board.watch(server.fd, self._read_server)
        self._board.watch(self._listener.fileno(), self._accept)
        self._board.watch(self._bell.fd, self._send_posted)
        self._tell_head(wire.Attach(number, os.getpid(), self._arena))

    def run(self) -> None:
        guard, pressure, board = self._guard, self._pressure, self._board
        next_beat = next_trim = 0.0
        while not self._head.ended and not self._server.ended:
            now = time.monotonic()
            if now >= guard.next_check:
                for pid, used_bytes in guard.check(now):
                    self._workers[self._by_pid[pid]].stopped_at_bytes = used_bytes
                    guard.stop(pid)
            if now >= pressure.next_check and (news := pressure.check(now, self._by_pid)):
                self._tell_head(news)
            if now >= next_beat:
                next_beat = now + self._heartbeat_s
                self._tell_head(wire.Heartbeat())
                if now >= next_trim and not self._threads:
                    next_trim = now + _TRIM_EVERY_S
                    self._store.return_idle_pages()
            board.dispatch(board.poll(min(guard.next_check, pressure.next_check, next_beat) - now))

    def _tell_head(self, *messages: wire.Message) -> None:
        if messages:
            self._board.send(self._head, messages)

    # Work that waits runs in threads, which hand their answers to the loop.

    def _in_thread(self, link: Link, work: Callable[[], wire.Message]) -> None:
        def run() -> None:
            try:
                self._post(link, work())
            except BaseException:  # Better a dead node than a client that waits for ever.
                sys.excepthook(*sys.exc_info())
                os._exit(1)
            self._threads.discard(thread)

        thread = threading.Thread(target=run, daemon=True)
        self._threads.add(thread)
        thread.start()

    def _post(self, link: Link, message: wire.Message) -> None:
        self._from_threads.append((link, message))
        self._bell.ring()

    def _send_posted(self) -> None:
        self._bell.clear()
        while self._from_threads:
            link, message = self._from_threads.popleft()
            if not link.ended:
                self._board.send(link, [message])

    # The head

    def _read_head(self) -> None:
        head = self._head
        head.receive()
        while head.inbox:
            order = head.inbox.popleft()
            if isinstance(order, wire.Free):
                self._store.free(order.blobs)
            elif isinstance(order, wire.Spawn):
                self._spawn(order)
            elif isinstance(order, wire.Kill):
                if order.number in self._workers:
                    self._board.send(self._server, [order])
            elif isinstance(order, wire.Pull):
                self._in_thread(
                    head, functools.partial(transfer.pull, self._store, self._folder, order)
                )
            elif isinstance(order, wire.Probe):
                self._report(order)

    def _report(self, probe: wire.Probe) -> None:
        for worker in self._workers.values():
            self._forward_output(worker, worker.pipes, to_the_end=probe.flush)
        self._board.dispatch([e for e in self._board.poll(0) if e[0] != self._head.fd])  # Unpins.
        record, on_disk = self._store.report()
        usage = {self._by_pid[pid]: used for pid, used in self._guard.usage().items()}
        self._tell_head(
            wire.NodeReport(probe.number, record, on_disk if probe.objects else [], usage)
        )

    # Workers

    def _spawn(self, spawn: wire.Spawn) -> None:
        pipes = OutputPipe(spawn.worker, False), OutputPipe(spawn.worker, True)
        kind = msgspec.msgpack.decode(spawn.kind, type=wire.WorkerKind)
        worker = self._workers[spawn.worker] = _Worker(pipes, kind.max_memory_bytes)
        for pipe in pipes:
            self._board.watch(pipe.fd, functools.partial(self._forward_output, worker, (pipe,)))
        identity = wire.ClientIdentity(
            self._cluster, spawn.worker, spawn.job, self._number, self._labels, self._arena
        )
        outputs = (pipe.descriptor for pipe in pipes)
        start = wire.WorkerStart(identity, self._folder, spawn.job_config, spawn.kind, *outputs)
        self._board.send(self._server, [wire.Fork(spawn.worker, wire.encode(start))])

    def _read_server(self) -> None:
        server = self._server
        server.receive()
        while server.inbox:
            news = server.inbox.popleft()
            if isinstance(news, wire.Forked):
                worker = self._workers[news.number]
                worker.pid, self._by_pid[news.pid] = news.pid, news.number
                self._guard.watch(news.pid, worker.limit_bytes)
            elif isinstance(news, wire.Exited):
                worker = self._workers.pop(news.number)
                self._by_pid.pop(worker.pid, None)
                self._guard.forget(worker.pid)
                self._forward_output(worker, worker.pipes, to_the_end=True)
                for pipe in worker.pipes:
                    self._board.unwatch(pipe.fd)
                    os.close(pipe.fd)
                self._tell_head(wire.Exited(news.number, news.status, worker.stopped_at_bytes))

    def _forward_output(
        self, worker: _Worker, pipes: tuple[OutputPipe, ...], to_the_end: bool = False
    ) -> None:
        # Until the fork server has told us the process id, the output stays in the pipe.
        for pipe in pipes if worker.pid else ():
            self._tell_head(*pipe.read(worker.pid, to_the_end))

    # The store's clients

    def _accept(self) -> None:
        connection = folder.accept(self._listener)
        if connection is not None:
            link = Link(connection)
            self._board.watch(link.fd, functools.partial(self._serve, link, Reader()))

    def _serve(self, link: Link, reader: Reader) -> None:
        store = self._store
        link.receive()
        while link.inbox:
            message = link.inbox.popleft()
            if isinstance(message, wire.Unpin):
                store.unpin(reader, message.blobs)
            elif isinstance(message, wire.Seal) and reader.pins[message.blob]:
                store.seal(reader, message.blob, message.checksum)
            elif isinstance(message, wire.Read) or (
                isinstance(message, wire.Create) and not store.has(message.blob)
            ):
                self._locate(link, reader, message)
            elif isinstance(message, wire.Free):
                store.free(reader.written.intersection(message.blobs))
            elif isinstance(message, wire.Greet):
                reader.number, reader.name = message.number, message.name
            else:
                link.ended = True
                link.inbox.clear()
        if link.ended:
            self._board.hang_up(link)
            if written := store.leave(reader):
                self._tell_head(wire.Unclaimed(reader.number, written))

    def _locate(self, link: Link, reader: Reader, ask: wire.Create | wire.Read) -> None:
        store = self._store
        if isinstance(ask, wire.Read):
            location = store.try_read(reader, ask.blob)
        elif not ask.ahead or store.arena.has_room(16 * ask.size_bytes):
            location = store.try_create(reader, ask.blob, ask.size_bytes)
        else:
            location = None
        if location is None and isinstance(ask, wire.Create) and ask.ahead:
            self._board.send(link, [wire.Refused(ask.request, None)])
            return
        if location is not None:
            self._board.send(link, [self._place(ask, location)])
            return

        def wait() -> wire.Message:
            if isinstance(ask, wire.Read):
                location = store.read(reader, ask.blob, ask.restore)
                return self._place(ask, location) if location else wire.Refused(ask.request, None)
            try:
                return self._place(ask, store.create(reader, ask.blob, ask.size_bytes))
            except NoRoom as error:
                return wire.Refused(ask.request, error.failure)

        self._in_thread(link, wait)

    def _place(self, ask: wire.Create | wire.Read, location: Location) -> wire.Place:
        offset, file = location
        if isinstance(ask, wire.Read) and not ask.restore:  # Another node, with no mapping of ours.
            file = file or self._arena
        return wire.Place(ask.request, offset, file)
