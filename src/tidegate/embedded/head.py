"""The event loop around the ledger: it feeds it what arrives, and carries out what it says."""

from __future__ import annotations

import functools
import gc
import os
import signal
import struct
import sys
import time

from tidegate._os import descriptors
from tidegate._version import __version__
from tidegate.embedded import folder, wire
from tidegate.embedded.ledger.core import Ledger
from tidegate.embedded.link import Link
from tidegate.embedded.poller import Poller

_COLLECT_EVERY_S = 20.0
_QUICK_COLLECTION_BLOCKS = 1_000_000


def _collect() -> None:
    """Free the rarer cycles, such as a forgotten node, which our thresholds let pile up."""
    if sys.getallocatedblocks() < _QUICK_COLLECTION_BLOCKS:
        gc.collect()


class Head:
    def __init__(
        self, cluster: str, config: wire.ClusterConfig, launcher: Link, owner: Link, owned: bool
    ) -> None:
        self._folder = config.folder
        self._launcher, self._owner, self._owned = launcher, owner, owned
        self._epoch = time.time() - time.monotonic()  # Dates that never run backwards.
        self._ledger = Ledger(cluster, config, self._now())
        self._board = Poller()
        self._links: dict[int, Link] = {}
        self._tickets: dict[int, int] = {}
        self._early: list[tuple[Link, wire.Join]] = []
        self._running = True
        self._listener = folder.listen(config.folder, folder.HEAD_SOCKET)
        self._board.watch(self._listener.fileno(), self._accept)
        self._board.watch(launcher.fd, self._read_launcher)
        self._board.watch(owner.fd, functools.partial(self._greet, owner))

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        gc.freeze()
        gc.set_threshold(100_000, 20, 20)  # The ledger breaks the cycles that it makes often.
        gc.enable()
        board, ledger = self._board, self._ledger
        self._greet(self._owner)
        collect_at = self._now() + _COLLECT_EVERY_S
        while self._settle():
            now = self._now()
            if now > collect_at:
                collect_at = now + _COLLECT_EVERY_S
                _collect()
            board.dispatch(board.poll(ledger.next_due - now))

    def _now(self) -> float:
        return time.monotonic() + self._epoch

    # Commands

    def _settle(self) -> bool:
        while self._running:
            commands = self._ledger.settle(self._now())
            own = commands.pop(wire.HEAD, None)
            for number, messages in commands.items():
                link = self._links.get(number)
                if link is not None:
                    if number in self._tickets:
                        tickets = [m.ticket for m in messages if type(m) is wire.Run]
                        if tickets:
                            packed = struct.pack(f"{len(tickets)}Q", *tickets)
                            os.write(self._tickets[number], packed)
                    self._board.send(link, messages)
            if own is None:
                break
            for command in own:
                self._obey(command)
        return self._running

    def _obey(self, command: wire.Message) -> None:
        if isinstance(command, wire.TakeBack):
            self._take_back(command.worker)
        elif isinstance(command, wire.LaunchNode):
            self._board.send(self._launcher, [wire.Fork(command.node, wire.encode(command.config))])
        elif isinstance(command, wire.Kill):
            self._board.send(self._launcher, [command])
        else:
            assert isinstance(command, wire.StopCluster)
            self._running = False

    def _take_back(self, worker: int) -> None:
        """A worker reads a task's ticket just before it starts it. So what we read, it has not."""
        if worker in self._tickets:
            try:
                data = os.read(self._tickets[worker], 1 << 16)
            except BlockingIOError:
                data = b""
            took = wire.TookBack(list(struct.unpack(f"{len(data) // 8}Q", data)))
            self._ledger.handle(worker, [took], self._now())

    # New connections

    def _accept(self) -> None:
        connection = folder.accept(self._listener)
        if connection is not None:
            link = Link(connection)
            self._board.watch(link.fd, functools.partial(self._greet, link))

    def _greet(self, link: Link) -> None:
        link.receive()
        if not link.inbox and not link.ended:
            return
        first = link.inbox.popleft() if link.inbox else None
        if isinstance(first, wire.Attach) and self._ledger.expects(first.number):
            self._attach(link, first)
        elif isinstance(first, wire.Join) and first.version == __version__:
            self._board.unwatch(link.fd)
            self._early.append((link, first))
        else:
            if isinstance(first, wire.Join):
                text = (
                    f"The cluster runs tidegate {__version__}, and this process "
                    f"{first.version[:40]}. Use the same version for both."
                )
                link.send([wire.Reply(0, b"", wire.Failure("ConnectionError", text))])
            self._hang_up(link)
        while self._early and self._ledger.is_ready:
            link, join = self._early.pop(0)
            self._register(link, self._ledger.join(join, self._now()))

    def _attach(self, link: Link, attach: wire.Attach) -> None:
        pipe = attach.descriptor
        if pipe is not None and self._ledger.expects(attach.number) == "worker":
            try:
                self._tickets[attach.number] = descriptors.borrow_descriptor(
                    pipe.pid, pipe.fd, pipe.inode, os.O_RDWR | os.O_NONBLOCK
                )
            except OSError:  # It died already, or we have no descriptors left. It then exits.
                self._hang_up(link)
                return
        link.inbox.appendleft(attach)
        self._register(link, attach.number)

    def _register(self, link: Link, number: int) -> None:
        self._links[number] = link
        read = self._read_node if self._ledger.expects(number) == "node" else self._read_client
        self._board.watch(link.fd, functools.partial(read, number, link))
        read(number, link)

    # Events

    def _feed(self, number: int, link: Link) -> None:
        try:
            self._ledger.handle(number, link.inbox, time.monotonic() + self._epoch)
        except Exception:
            print("tidegate dropped a connection over a message:", file=sys.stderr)
            sys.excepthook(*sys.exc_info())
            link.ended = True
        link.inbox.clear()

    def _read_client(self, number: int, link: Link) -> None:
        link.receive()
        self._feed(number, link)
        if link.ended:
            self._close_client(number)

    def _close_client(self, number: int) -> None:
        """Hear a client out, and then tell the ledger that it is gone."""
        link = self._links.pop(number, None)
        if link is not None:
            self._take_back(number)
            while not link.ended and link.receive():
                pass
            self._feed(number, link)
            self._hang_up(link)
            self._ledger.handle(number, [wire.Closed()], self._now())
            if number in self._tickets:
                os.close(self._tickets.pop(number))
        folder.unlink(self._folder, number)

    def _read_node(self, number: int, link: Link) -> None:
        link.receive()
        for message in link.inbox:
            if type(message) is wire.Exited:
                self._close_client(message.number)
        self._feed(number, link)
        if link.ended:
            self._close_node(number)
            self._ledger.handle(number, [wire.Closed()], self._now())

    def _close_node(self, number: int) -> None:
        for worker in self._ledger.workers_on(number):
            self._close_client(worker)
        if number in self._links:
            self._hang_up(self._links.pop(number))
        folder.unlink(self._folder, number)

    def _read_launcher(self) -> None:
        launcher = self._launcher
        launcher.receive()
        while launcher.inbox:
            news = launcher.inbox.popleft()
            if isinstance(news, wire.Exited):
                self._close_node(news.number)
                self._ledger.handle(wire.HEAD, [news], self._now())
        if launcher.ended:
            self._running = False

    def _hang_up(self, link: Link) -> None:
        self._board.hang_up(link)
        if link is self._owner and self._owned:
            self._running = False
