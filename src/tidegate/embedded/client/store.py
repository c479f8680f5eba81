"""The client's end of its node's store: writing blobs, and reading them in place."""

from __future__ import annotations

import ctypes
import mmap
import os
import typing
import weakref
from typing import TYPE_CHECKING, Any

from tidegate._os import pages
from tidegate.embedded import fileio, folder, wire
from tidegate.embedded.client.codec import Parts
from tidegate.embedded.client.copying import LARGE_BYTES, copy_large
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.ref import take_all
from tidegate.embedded.link import Link
from tidegate.exceptions import LocalRayletDiedError, OutOfDiskError

if TYPE_CHECKING:
    from tidegate.embedded.client.session import Session

_AHEAD_UNDER_BYTES = 4 << 20
_NODE_DIED = "The node that this process belongs to has died, and its store with it."


class _Window(ctypes.c_char * (1 << 46)):  # type: ignore[misc]
    """The memory behind one blob. Every array read from it keeps this alive, and so the pin.

    It is declared far too long, to spare ctypes a new type for each size. Views are cut to size.
    """

    store: StoreClient
    blob: int
    arena: mmap.mmap | None
    mapped_bytes: int

    def __del__(self, unmap: Any = pages.unmap, address_of: Any = ctypes.addressof) -> None:
        try:
            if self.arena is None:
                unmap(address_of(self), self.mapped_bytes)
            self.store.on_unused(self.blob)
        except (AttributeError, TypeError):  # The interpreter is half gone.
            pass


class StoreClient:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._link: Link | None = None
        self._arena: mmap.mmap | None = None
        self._arena_address = 0
        self._windows: weakref.WeakValueDictionary[int, _Window] = weakref.WeakValueDictionary()
        self._open_windows = 0
        self._abandoned: dict[int, int] = {}
        self._ahead: wire.Create | None = None
        self._last_size = 0
        self._closed = False
        self._unpinned: list[int] = []
        self._discarded: list[int] = []

    def write(self, parts: Parts, for_call: bool = False) -> wire.Stored:
        session, size = self._session, parts.size_bytes
        if session.dropped:
            session.send()  # What was just dropped may be the room that this needs.
        with session.lock:
            create, self._ahead = self._ahead, None
        place = self._answer(create) if create else None
        if create is None or place is None or create.size_bytes != size:
            if create is not None and place is not None:
                self._unpinned.append(create.blob)
            create = wire.Create(0, next(session.ids), size)
            place = self._ask(create)
        assert place is not None
        blob = create.blob
        try:
            checksum = self._fill(place, parts)
        except BaseException:
            self._unpinned.append(blob)
            raise
        seal = wire.Seal(blob, checksum)
        repeats, self._last_size = size == self._last_size, size
        with session.lock:
            if for_call and repeats and size < _AHEAD_UNDER_BYTES and self._ahead is None:
                # A loop that sends one array a call: its next block comes while this call runs.
                self._ahead = wire.Create(0, next(session.ids), size, ahead=True)
                session.ask(self._ahead, lambda ask: self._send(seal, ask))
            else:
                self._send(seal)
        return wire.Stored(blob, size, session.identity.node)

    def _fill(self, place: wire.Place, parts: Parts) -> int:
        if place.file is not None:
            try:
                with fileio.borrowed(place.file) as fd:
                    return fileio.write(fd, place.offset, parts.pieces)
            except OSError as error:
                raise OutOfDiskError(f"An object could not be written to disk: {error}") from None
        arena = self._arena
        assert arena is not None
        address = self._arena_address + place.offset
        if parts.size_bytes >= LARGE_BYTES > max(len(piece) for _, piece in parts.pieces):
            pages.prefault(address, parts.size_bytes)
        with memoryview(arena) as view:  # It also keeps the arena from being closed under us.
            for offset, piece in parts.pieces:
                if len(piece) >= LARGE_BYTES:
                    copy_large(address + offset, piece)
                else:
                    view[place.offset + offset : place.offset + offset + len(piece)] = piece
        return 0

    def read(self, stored: wire.Stored) -> memoryview | None:
        """Return a read-only view of a blob, or None if our node does not have it."""
        window = self._windows.get(stored.blob)
        if window is None:
            place = self._ask(wire.Read(0, stored.blob, True))
            if place is None:
                return None
            window = self._windows[stored.blob] = self._open(stored, place)
        return memoryview(window).cast("B")[: stored.size_bytes].toreadonly()

    def _open(self, stored: wire.Stored, place: wire.Place) -> _Window:
        address = self._arena_address + place.offset
        if place.file is not None:
            try:
                with fileio.borrowed(place.file, os.O_RDONLY) as fd:
                    address = pages.map_file(fd, place.offset, stored.size_bytes)
            except BaseException:
                self._unpinned.append(stored.blob)
                raise
        window = typing.cast(_Window, _Window.from_address(address))
        window.store, window.blob, window.mapped_bytes = self, stored.blob, stored.size_bytes
        window.arena = self._arena if place.file is None else None
        self._open_windows += 1
        return window

    def on_unused(self, blob: int) -> None:
        self._windows.pop(blob, None)
        self._open_windows -= 1
        if self._closed:
            self.close()
            return
        self._unpinned.append(blob)
        self._session.ring_once()

    def discard(self, blob: int) -> None:
        """From a finalizer: free a blob of which the head never heard."""
        self._discarded.append(blob)
        self._session.ring_once()

    def give_up_guess(self) -> None:
        """Return the block that was asked for ahead of time, if any."""
        if self._ahead is None:
            return
        with self._session.lock:
            create, self._ahead = self._ahead, None
            if create is not None:
                self._session.forget_request(create.request)
                self._unpinned.append(create.blob)  # Behind its Create, and harmless if refused.

    def flush(self) -> None:
        if self._unpinned or self._discarded:
            self._send()

    def _send(self, *messages: wire.Message) -> None:
        session = self._session
        with session.lock:
            if self._closed:
                return
            link = self._link or self._connect()
            if self._unpinned:
                messages = (wire.Unpin(take_all(self._unpinned)), *messages)
            if self._discarded:
                messages = (wire.Free(take_all(self._discarded)), *messages)
            if not link.send(messages):
                link.drain()

    def _ask(self, request: wire.Create | wire.Read) -> wire.Place | None:
        self._session.ask(request, self._send)
        return self._answer(request)

    def _answer(self, request: wire.Create | wire.Read) -> wire.Place | None:
        answer = None
        try:
            answer = self._session.answer(request.request)
        finally:
            if answer is None:  # Interrupted. The pin must go when its answer comes.
                self._abandoned[request.request] = request.blob
        if isinstance(answer, wire.Refused) and answer.failure is not None:
            raise to_exception(answer.failure)
        return answer if isinstance(answer, wire.Place) else None

    def _on_place(self, place: wire.Place) -> None:
        if not self._session.on_reply(place) and place.request in self._abandoned:
            self._unpinned.append(self._abandoned.pop(place.request))

    def _connect(self) -> Link:
        session, identity = self._session, self._session.identity
        try:
            link = Link(folder.connect(session.folder, identity.node))
            with fileio.borrowed(identity.arena) as fd:
                self._arena = mmap.mmap(fd, 0)
        except (FileNotFoundError, ConnectionError):
            raise LocalRayletDiedError(_NODE_DIED) from None
        self._arena_address = ctypes.addressof(ctypes.c_char.from_buffer(self._arena))
        link.send([wire.Greet(identity.number, f"{session.role.title} (pid {os.getpid()})")])
        handlers: Any = {wire.Place: self._on_place, wire.Refused: session.on_reply}
        session.reactor.add(link, handlers, self._on_node_gone)
        self._link = link
        return link

    def _on_node_gone(self) -> None:
        self._session.role.on_head_gone()
        self._session.end(_NODE_DIED)

    def close(self) -> None:
        """Let go. The link, which holds our pins, stays until the last array that we read does."""
        self._closed, self._arena = True, None
        if self._link is not None and not self._open_windows:
            self._link.close()

    def disown(self) -> None:
        self._closed, self._arena = True, None
        if self._link is not None:
            self._link.close()
