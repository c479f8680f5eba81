"""Serves the store's clients. What has to wait does so in a few threads, away from the loop."""

from __future__ import annotations

import functools
import os
import sys
from collections import deque
from collections.abc import Callable

from tidegate._os import descriptors
from tidegate.embedded import wire
from tidegate.embedded.node import transfer
from tidegate.embedded.node.store import Location, NoRoom, Reader, Store
from tidegate.embedded.transport import fileio
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.poller import Poller
from tidegate.embedded.worker.concurrency_groups import ThreadLane

_THREADS = {"write": 8, "restore": 4, "send": 4, "pull": 4}
"""Each kind has its own, since one may wait for another: a pull for another node's `send`."""

_Work = Callable[[], wire.Message | None]
_Job = tuple[Link, _Work]


class StoreServer:
    def __init__(
        self,
        poller: Poller,
        head: Link,
        cluster_folder: str,
        config: wire.NodeConfig,
        on_template: Callable[[Link, wire.TemplateStarted], None],
        on_deadlines: Callable[[wire.WatchDeadlines], None],
    ) -> None:
        """These two reach the node by the same socket. `on_template` takes the link over."""
        self._on_template, self._on_deadlines = on_template, on_deadlines
        self._poller, self._head, self._folder = poller, head, cluster_folder
        self.store = Store(config, lambda message: self._post(head, message, 0))
        self.arena = fileio.describe(self.store.arena.fd)
        self._lanes = {name: ThreadLane(name, count, self._run) for name, count in _THREADS.items()}
        self._unfinished = 0
        self._from_threads: deque[tuple[Link, wire.Message | None, int]] = deque()
        self._bell = descriptors.Bell()
        poller.register(self._bell.fd, self._send_posted)

    def return_idle_pages(self) -> None:
        if not self._unfinished:
            self.store.return_idle_pages()

    def pull(self, order: wire.Pull) -> None:
        work = functools.partial(transfer.pull, self.store, self._folder, order)
        if (failure := self._start("pull", self._head, work)) is not None:
            failed = wire.CopyFailed(order.source.blob, order.source.node, failure)
            self._poller.send(self._head, [failed])

    # Threads

    def _start(self, lane: str, link: Link, work: _Work) -> wire.Failure | None:
        try:
            self._lanes[lane].append((link, work))
        except RuntimeError as error:
            text = (
                f"The node's store could not start a thread ({error}). Raise `ulimit -u` or `-v`."
            )
            return wire.Failure("RaySystemError", text)
        self._unfinished += 1
        return None

    def _run(self, job: _Job) -> None:
        link, work = job
        try:
            self._post(link, work(), 1)
        except BaseException:  # Better a dead node than a client that waits for ever.
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def _post(self, link: Link, message: wire.Message | None, finished: int) -> None:
        self._from_threads.append((link, message, finished))
        self._bell.ring()

    def _send_posted(self) -> None:
        self._bell.clear()
        while self._from_threads:
            link, message, finished = self._from_threads.popleft()
            self._unfinished -= finished
            if message is not None and not link.ended:
                self._poller.send(link, [message])

    # Clients

    def add_client(self, link: Link) -> None:
        self._poller.register(link.fd, functools.partial(self._serve, link, Reader()))

    def _serve(self, link: Link, reader: Reader) -> None:
        store = self.store
        answers: list[wire.Message] = []
        link.receive()
        while link.inbox:
            message = link.inbox.popleft()
            if isinstance(message, wire.Unpin):
                store.unpin(reader, message.blobs)
            elif isinstance(message, wire.Seal) and reader.pins[message.blob]:
                store.seal(reader, message.blob, message.checksum)
            elif isinstance(message, wire.Read):
                answers.append(self._read(link, reader, message))
            elif isinstance(message, wire.Create) and not store.has(message.blob):
                answers += self._create(link, reader, message)
            elif isinstance(message, wire.Free):
                store.free(reader.written.intersection(message.blobs))
            elif isinstance(message, wire.Greet):
                reader.number, reader.name = message.number, message.name
            elif isinstance(message, wire.WatchDeadlines):
                self._on_deadlines(message)
            elif isinstance(message, wire.TemplateStarted) and not reader.number:
                self._on_template(link, message)
                return
            else:
                link.ended = True
                link.inbox.clear()
        if link.ended:
            self._poller.hang_up(link)
            if written := store.leave(reader):
                self._poller.send(self._head, [wire.Unclaimed(reader.number, written)])
        elif answers:
            self._poller.send(link, answers)

    def _read(self, link: Link, reader: Reader, ask: wire.Read) -> wire.Message:
        def answer(location: Location | None) -> wire.Message:
            if location is None:
                return wire.Refused(ask.request, None)
            offset, file = location
            # Without `restore` it is another node that asks, which has no mapping of ours.
            return wire.Place(ask.request, offset, file if ask.restore else file or self.arena)

        location = self.store.try_read(reader, ask.blob)
        if location is not None or not self.store.has(ask.blob):
            return answer(location)
        lane = "restore" if ask.restore else "send"
        failure = self._start(
            lane, link, lambda: answer(self.store.read(reader, ask.blob, ask.restore))
        )
        return wire.Delayed(ask.request) if failure is None else wire.Refused(ask.request, failure)

    def _create(self, link: Link, reader: Reader, ask: wire.Create) -> list[wire.Message]:
        store, location = self.store, None
        if not ask.ahead or store.arena.has_room(16 * ask.size_bytes):
            location = store.try_create(reader, ask.blob, ask.size_bytes)
        if location is not None:
            return [wire.Place(ask.request, *location)]
        if ask.ahead:
            return [wire.Refused(ask.request, None)]

        def wait_for_room() -> wire.Message:
            try:
                return wire.Place(ask.request, *store.create(reader, ask.blob, ask.size_bytes))
            except NoRoom as error:
                return wire.Refused(ask.request, error.failure)

        failure = self._start("write", link, wait_for_room)
        return [] if failure is None else [wire.Refused(ask.request, failure)]
