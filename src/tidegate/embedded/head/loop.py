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
from tidegate.embedded import wire
from tidegate.embedded.head.batching import Batching
from tidegate.embedded.head.housekeeping import Housekeeping
from tidegate.embedded.ledger.core import Ledger, ProtocolError
from tidegate.embedded.transport import folder, log, sockets
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.poller import Poller

_LAST_WRITE_TIMEOUT_S = 0.5


def _write_tickets(pipe: int, tickets: list[int]) -> list[int]:
    """Return those that did not fit. Past a user's quota for pipes, one may hold just 4 KiB."""
    try:
        return tickets[os.write(pipe, struct.pack(f"{len(tickets)}Q", *tickets)) // 8 :]
    except BlockingIOError:
        return tickets


class Head:
    def __init__(
        self,
        cluster: str,
        config: wire.ClusterConfig,
        launcher: Link,
        owner: Link,
        owned: bool,
        housekeeping: Housekeeping,
    ) -> None:
        self._folder, self._housekeeping = config.folder, housekeeping
        self._launcher, self._owner, self._owned = launcher, owner, owned
        self._epoch = time.time() - time.monotonic()  # Dates that never run backwards.
        self._ledger = Ledger(cluster, config, self._now())
        poller = self._poller = Poller()
        self._links: dict[int, Link] = {}
        self._tickets: dict[int, int] = {}
        self._nodes: set[int] = set()
        self._head_node = 0
        """The first to be launched. The cluster ends with it."""
        self._listening: set[int] = set()
        """Nodes and actors, each of which has a socket of its own."""
        self._behind: dict[int, set[int]] = {}
        """By driver that is behind with its reading, the nodes that hold its workers' output."""
        self._batching = Batching(poller, self._ledger.line_length, self._feed_client)
        self._early: list[tuple[Link, wire.Join]] = []
        self._running, self._was_told_to_stop = True, False
        self._listener = sockets.Listener(
            poller, config.folder, folder.HEAD_SOCKET, "The cluster's head", self._await_greeting
        )
        poller.register(launcher.fd, self._read_launcher)
        self._await_greeting(owner)

    def run(self) -> bool:
        """Serve until the cluster ends, and return whether that was asked for."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        gc.freeze()
        gc.set_threshold(100_000, 20, 20)  # The ledger breaks the cycles that it makes often.
        gc.enable()
        try:
            self._serve()
            self._see_watchers_off()
        except Exception as error:  # The ledger may be half changed, so nothing can go on.
            self._housekeeping.record(self._ledger.take_new_events())
            text = self._housekeeping.report_crash(error, self._ledger.recent_events())
            for number in self._links.keys() - self._listening - self._tickets.keys():
                self._links[number].send([wire.Notice(text)])
            return False
        self._housekeeping.record(self._ledger.take_new_events())
        return self._was_told_to_stop

    def _serve(self) -> None:
        poller, ledger, batching = self._poller, self._ledger, self._batching
        self._greet(self._owner)
        check_at = self._now() + sockets.CHECK_EVERY_S
        while self._settle():
            now = self._now()
            if now >= check_at:
                check_at = now + sockets.CHECK_EVERY_S
                self._restore_sockets()
                self._housekeeping.tidy(now)
            if not self._owned:
                self._housekeeping.record(ledger.take_new_events())
            if self._behind:
                self._release_output()
            due = min(ledger.next_due, check_at)
            if not batching.workers:
                poller.dispatch(poller.poll_eagerly(due - now))
                continue
            batching.review(now)
            due = min(due, batching.next_due)
            poller.dispatch(poller.poll(due - now))
            if (now := self._now()) >= due:  # Also before timers, which judge by what was read.
                batching.read_all(now)

    def _see_watchers_off(self) -> None:
        """Go on for as long as the last snapshot takes, if anyone has asked for it."""
        ledger, was_told_to_stop = self._ledger, self._was_told_to_stop
        watchers = ledger.begin_last_snapshot(self._now())
        while ledger.owes_last_snapshot:
            self._running = True
            if self._settle() and ledger.owes_last_snapshot:
                self._poller.dispatch(self._poller.poll(ledger.next_due - self._now()))
        for number in self._links.keys() & watchers:
            self._links[number].drain(_LAST_WRITE_TIMEOUT_S)
        self._was_told_to_stop = was_told_to_stop

    def _restore_sockets(self) -> None:
        names = {folder.HEAD_SOCKET, *map(str, self._listening)}
        for name in self._housekeeping.missing_sockets(names):
            if name == folder.HEAD_SOCKET:
                self._listener.restore()
                self._housekeeping.note("The cluster's sockets were deleted, and are made again.")
            else:
                self._poller.send(self._links[int(name)], [wire.Relisten()])

    def _now(self) -> float:
        return time.monotonic() + self._epoch

    # Commands

    def _settle(self) -> bool:
        while self._running:
            commands = self._ledger.settle(self._now())
            own = commands.pop(wire.HEAD, None)
            unsent: list[tuple[int, list[int]]] = []
            for number, messages in commands.items():
                link = self._links.get(number)
                if link is not None:
                    if number in self._tickets:
                        tickets = [m.ticket for m in messages if type(m) is wire.Run]
                        if tickets:
                            if rest := _write_tickets(self._tickets[number], tickets):
                                unsent.append((number, rest))
                            self._batching.consider_worker(number, link, messages)
                    if not link.send(messages):
                        self._on_backlog(number, link, messages)
            if own is None and not unsent:
                break
            for number, rest in unsent:  # A worker skips a task for which it finds no ticket.
                self._ledger.handle(number, list(map(wire.GaveBack, reversed(rest))), self._now())
            for command in own or ():
                self._obey(command)
        return self._running

    def _on_backlog(self, number: int, link: Link, messages: list[wire.Message]) -> None:
        self._poller.flush_later(link)
        if len(link.out) > wire.MAX_OUTPUT_BACKLOG_BYTES and wire.Output in map(type, messages):
            told = self._behind.setdefault(number, set())
            for node in self._nodes - told:
                self._poller.send(self._links[node], [wire.HoldOutput(number, True)])
            told |= self._nodes

    def _release_output(self) -> None:
        for driver in list(self._behind):
            link = self._links.get(driver)
            if link is None or len(link.out) < wire.MAX_OUTPUT_BACKLOG_BYTES // 2:
                for node in self._behind.pop(driver) & self._nodes:
                    self._poller.send(self._links[node], [wire.HoldOutput(driver, False)])

    def _obey(self, command: wire.Message) -> None:
        if isinstance(command, wire.TakeBack):
            self._take_back(command.worker)
        elif isinstance(command, wire.LaunchNode):
            self._head_node = self._head_node or command.node
            self._poller.send(
                self._launcher, [wire.Fork(command.node, wire.encode(command.config))]
            )
        elif isinstance(command, wire.Kill):
            self._poller.send(self._launcher, [command])
        else:
            assert isinstance(command, wire.StopCluster)
            self._was_told_to_stop = self._head_node in self._nodes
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
            self._batching.read_now(worker)  # It may have finished all that is left of its line.

    # New connections

    def _await_greeting(self, link: Link) -> None:
        self._poller.register(link.fd, functools.partial(self._greet, link))

    def _greet(self, link: Link) -> None:
        link.receive()
        if not link.inbox and not link.ended:
            return
        first = link.inbox.popleft() if link.inbox else None
        if isinstance(first, wire.Attach) and self._ledger.expects(first.number):
            self._attach(link, first)
        elif isinstance(first, wire.Join) and first.version == __version__:
            self._poller.unregister(link.fd)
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
        else:
            self._listening.add(attach.number)
        if self._ledger.expects(attach.number) == "node":
            self._nodes.add(attach.number)
        link.inbox.appendleft(attach)
        self._register(link, attach.number)

    def _register(self, link: Link, number: int) -> None:
        self._links[number] = link
        read = self._read_node if number in self._nodes else self._read_client
        self._poller.register(link.fd, functools.partial(read, number, link))
        read(number, link)

    # Events

    def _feed(self, number: int, link: Link) -> None:
        try:
            self._ledger.handle(number, link.inbox, time.monotonic() + self._epoch)
        except ProtocolError as error:
            log.write(f"tidegate dropped a connection over a message: {error}")
            link.ended = True
        link.inbox.clear()

    def _read_client(self, number: int, link: Link) -> None:
        link.receive()
        if self._batching.workers and link.inbox and type(link.inbox[-1]) is wire.Submit:
            self._batching.add_submitter(number, link)
        self._feed_client(number, link)

    def _feed_client(self, number: int, link: Link) -> None:
        self._feed(number, link)
        if link.ended:
            self._close_client(number)

    def _close_client(self, number: int) -> None:
        """Hear a client out, and then tell the ledger that it is gone."""
        link = self._links.pop(number, None)
        self._listening.discard(number)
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
        self._nodes.discard(number)
        self._listening.discard(number)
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
            log.write("The cluster stops: the process that starts its nodes has died.")
            self._running = False

    def _hang_up(self, link: Link) -> None:
        self._poller.hang_up(link)
        if link is self._owner and self._owned:
            self._running = False
