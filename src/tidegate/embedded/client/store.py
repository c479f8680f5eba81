"""The client's end of its node's store: writing blobs, and reading them in place."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from tidegate._os import pages, processes
from tidegate._os.mappings import MappedFile
from tidegate.embedded import wire
from tidegate.embedded.client.codec import Parts
from tidegate.embedded.client.copying import LARGE_BYTES, copy_large
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.reactor import Action, IdQueue, Reactor
from tidegate.embedded.client.refs import PRIVATE, Ref, References
from tidegate.embedded.client.requests import Pending, Requests
from tidegate.embedded.transport import fileio, sockets
from tidegate.embedded.transport.link import Link, frames
from tidegate.exceptions import LocalRayletDiedError, OutOfDiskError

_AHEAD_UNDER_BYTES = 4 << 20
_NODE_DIED = "The node that this process belongs to has died, and its store with it."


class _NodeFiles:
    """Opens the node's files, and tells a dead node from other trouble."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor

    def note_death(self) -> NoReturn:
        """A worker exits here, and its call runs again elsewhere. An error would be for good."""
        self._reactor.end(_NODE_DIED)
        raise LocalRayletDiedError(_NODE_DIED) from None

    @contextlib.contextmanager
    def borrowed(self, file: wire.Descriptor, flags: int = os.O_RDWR) -> Iterator[int]:
        try:
            with fileio.borrowed(file, flags) as fd:
                yield fd
        except OSError:
            if not processes.is_exiting(file.pid, file.pid):
                raise
            self.note_death()

    def mapped(self, file: wire.Descriptor, reuse: bool) -> MappedFile:
        return MappedFile(functools.partial(self.borrowed, file, os.O_RDONLY), reuse)


class _Connection:
    """The link holds our pins, so it stays open, past the session's end, while any is in use."""

    def __init__(
        self, link: Link, arena: mmap.mmap, arena_file: MappedFile, ring_once: Action
    ) -> None:
        self.link, self.arena, self.ring_once = link, arena, ring_once
        self.arena_file = arena_file
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(arena))
        self.unpinned = IdQueue(wire.Unpin)
        self.pins: dict[int, weakref.ref[Pin]] = {}
        """By blob, those through which it is being read."""

    def __del__(self) -> None:
        try:
            self.link.close()
        except AttributeError:  # Half made.
            pass


class Pin(Pending):
    """A request for a blob's place. Once granted, the blob stays there while this object lives."""

    is_held = False
    file: MappedFile | None = None
    """Of a blob that lies on disk."""

    def __init__(self, connection: _Connection, blob: int, size_bytes: int) -> None:
        self.connection, self.blob, self.size_bytes = connection, blob, size_bytes

    def take(self, answer: wire.Place | wire.Refused) -> None:
        self.answer, self.is_held = answer, type(answer) is wire.Place

    def place(self) -> wire.Place | None:
        """Return the answer, or None if the store has no such blob. Raise if it has no room."""
        if isinstance(self.answer, wire.Place):
            return self.answer
        if self.answer.failure is not None:
            raise to_exception(self.answer.failure)
        return None

    def __del__(self) -> None:
        try:
            if self.is_held:
                self.connection.pins.pop(self.blob, None)
                self.is_held = False
                self.connection.unpinned.append(self.blob)
                self.connection.ring_once()
        except (AttributeError, TypeError):  # The interpreter is half gone.
            pass


class StoreClient:
    def __init__(self, refs: References, cluster_folder: str) -> None:
        self._refs, self._head, self._reactor = refs, refs.head, refs.reactor
        self._folder, self._files = cluster_folder, _NodeFiles(refs.reactor)
        self._requests = Requests(refs.reactor)
        self._connection: _Connection | None = None
        self._is_connected = False
        self._ahead: Pin | None = None
        self._last_size = 0

    # Writing

    def write(self, parts: Parts, for_call: bool = False) -> Ref:
        """Return a private reference to a new blob."""
        head, size = self._head, parts.size_bytes
        head.post_releases()  # What was just dropped may be the room that this needs.
        pin, self._ahead = self._ahead, None
        if pin is None or pin.size_bytes != size or not self._granted(pin):
            pin = None  # Given back first, for the same reason.
            pin = self._create(size, ahead=False)
            self._granted(pin)
        checksum = _fill(pin, parts, self._files)
        stored = wire.Stored(pin.blob, size, head.identity.node)
        ref = Ref(self._refs, next(head.ids), PRIVATE, stored, False)
        link, seal = pin.connection.link, frames([wire.Seal(pin.blob, checksum)])
        repeats, self._last_size = size == self._last_size, size
        if for_call and repeats and size < _AHEAD_UNDER_BYTES:
            # A loop that sends one array a call: its next block comes while this call runs.
            with self._reactor.lock:
                link.out += seal
                pin.is_held = False
                self._ahead = self._create(size, ahead=True)
        else:
            self._reactor.post(link, seal, setattr, pin, "is_held", False)
        return ref

    def _create(self, size_bytes: int, ahead: bool) -> Pin:
        pin = Pin(self._connect(), next(self._head.ids), size_bytes)
        return self._ask(wire.Create(0, pin.blob, size_bytes, ahead), pin)

    def _granted(self, pin: Pin) -> bool:
        self._head.wait(pin.is_answered, math.inf, math.inf)
        return pin.place() is not None

    def give_up_guess(self) -> None:
        """Return the block that was asked for ahead of time, if any."""
        self._ahead = None

    # Reading

    def pin(self, stored: wire.Stored) -> Pin:
        """Ask for a blob, unless we are reading it already. Once answered, call `view`."""
        connection = self._connect()
        known = connection.pins.get(stored.blob)
        return (known and known()) or self._ask(
            wire.Read(0, stored.blob, True), Pin(connection, stored.blob, stored.size_bytes)
        )

    def view(self, pin: Pin) -> memoryview | None:
        """Return a read-only view of the blob, or None if our node does not have it."""
        place, connection = pin.place(), pin.connection
        if place is None:
            return None
        if place.file is None:
            address = connection.address + place.offset
            view = connection.arena_file.window(address, place.offset, pin.size_bytes, pin)
        else:
            pin.file = pin.file or self._files.mapped(place.file, reuse=False)
            view = pin.file.view(place.offset, pin.size_bytes, pin)
        connection.pins[pin.blob] = weakref.ref(pin)
        return view.toreadonly()

    # The link

    def _ask(self, request: wire.Create | wire.Read, pin: Pin) -> Pin:
        with self._reactor.lock:
            self._queue_what_is_due(pin.connection)
            self._requests.post(pin.connection.link, request, pin)
        return pin

    def flush(self) -> None:
        """Send what finalizers have left."""
        connection = self._connection
        if connection is not None and (connection.unpinned or self._refs.discarded):
            with self._reactor.lock:
                self._queue_what_is_due(connection)
                self._reactor.post(connection.link, b"")

    def _queue_what_is_due(self, connection: _Connection) -> None:
        if connection.unpinned:
            connection.unpinned.move_to(connection.link)
        if self._refs.discarded:
            self._refs.discarded.move_to(connection.link)

    def _connect(self) -> _Connection:
        if self._is_connected and self._connection is not None:
            return self._connection
        with self._reactor.lock:
            if self._reactor.ended is not None:
                raise self._reactor.error()
            connection = self._connection = self._connection or self._open()
            handlers: Any = {
                wire.Place: self._requests.on_answer,
                wire.Refused: self._requests.on_answer,
                wire.Delayed: self._requests.on_delayed,
                wire.Reply: self._on_turned_away,
            }
            self._reactor.add(connection.link, handlers, self._on_end)
            self._is_connected = True
            return connection

    def _open(self) -> _Connection:
        identity = self._head.identity
        try:
            with self._files.borrowed(identity.arena) as fd:
                arena = pages.map_store(fd)
            link = Link(sockets.connect_patiently(self._folder, identity.node))
        except (FileNotFoundError, ConnectionError):
            self._files.note_death()
        arena_file = self._files.mapped(identity.arena, reuse=True)
        connection = _Connection(link, arena, arena_file, self._reactor.ring_once)
        link.send([wire.Greet(identity.number, f"{self._head.context.title} (pid {os.getpid()})")])
        return connection

    def _on_turned_away(self, refusal: wire.Reply) -> None:
        """The node has no descriptor for us. The next request tries again."""
        assert refusal.error is not None
        self._requests.refuse_all(refusal.error)
        if self._connection is not None:
            self._reactor.hang_up(self._connection.link)
        self._connection, self._is_connected = None, False

    def _on_end(self) -> None:
        if self._connection is not None:
            self._reactor.end(_NODE_DIED)

    def close(self) -> None:
        self._requests.clear()
        if self._connection is not None:
            self._connection.arena_file.close()
        self._connection = self._ahead = None

    def disown(self) -> None:
        """While we read blobs, our copy of the link keeps their pins, should the parent die."""
        if self._connection is not None and not self._connection.pins:
            self._connection.link.close()
        self.close()


def _fill(pin: Pin, parts: Parts, files: _NodeFiles) -> int:
    """Copy the parts to their place, and return their checksum if that is in a file."""
    place: wire.Place = pin.answer
    if place.file is not None:
        try:
            with files.borrowed(place.file) as fd:
                return fileio.write(fd, place.offset, parts.pieces)
        except OSError as error:
            raise OutOfDiskError(f"An object could not be written to disk: {error}") from None
    arena, address = pin.connection.arena, pin.connection.address + place.offset
    if parts.size_bytes >= LARGE_BYTES > max(len(piece) for _, piece in parts.pieces):
        pages.prefault(address, parts.size_bytes)
    for offset, piece in parts.pieces:
        if len(piece) >= LARGE_BYTES:
            copy_large(address + offset, piece)
        else:
            arena[place.offset + offset : place.offset + offset + len(piece)] = piece
    return 0
