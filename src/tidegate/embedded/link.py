"""Messages over a Unix socket. A frame is four bytes of length and a list of messages.

Ctrl-C can interrupt the main thread after any call. So a system call's result is stored by C code
(`list.extend(map(call, ...))`), and state changes in statements with no call between them.
"""

from __future__ import annotations

import select
import socket
import struct
from collections import deque
from collections.abc import Sequence

import msgspec

from tidegate.embedded.wire import Message, decode_frame, encode

MAX_FRAME_BYTES = 1 << 30

_pack_length = struct.Struct("<I").pack
_unpack_length = struct.Struct("<I").unpack_from
_ONE_READ = (1 << 16,)
_ATOMIC_BYTES = 1 << 14  # Linux takes a write of this size whole or not at all.
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_NOTHING = memoryview(b"")


class Link:
    """Never blocks, unless told to `drain`. One thread at a time may send, and one receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.socket = connection
        self.fd = connection.fileno()
        self.inbox: deque[Message] = deque()
        self.ended = False
        """The peer has closed, or has sent what is not a frame."""
        self.backlogged = False
        self._send, self._recv = connection.send, connection.recv
        self._chunks: list[bytes] = []
        self._needed = 0
        self._queued: list[bytes] = []
        self._writing = _NOTHING
        self._written: list[int] = []

    def send(self, messages: Sequence[Message]) -> bool:
        """Return whether all is written. If not, call `flush` when the socket is writable."""
        body = encode(messages)
        size = len(body)
        if size > MAX_FRAME_BYTES:
            return self._send_halves(messages)
        frame = _pack_length(size) + body
        if size < _ATOMIC_BYTES and not self.backlogged:
            try:
                written = self._send(frame, _NO_SIGNAL)
            except BlockingIOError:
                written = 0
            except OSError:  # The peer is gone, as the next receive will show.
                return True
            if written > size + 3:
                return True
            frame = frame[written:]
        was_backlogged, self.backlogged = self.backlogged, True
        self._queued.append(frame)
        return not was_backlogged and self.flush()

    def _send_halves(self, messages: Sequence[Message]) -> bool:
        if len(messages) == 1:
            raise ValueError(
                "A function, class or exception may take at most 1 GiB when serialized. Pass "
                "large data as an argument instead."
            )
        self.send(messages[: len(messages) // 2])
        return self.send(messages[len(messages) // 2 :])

    def flush(self) -> bool:
        """Write what the socket will take, and return whether that was all."""
        while True:
            if self._written:
                self._writing, self._written = self._writing[self._written[0] :], []
            if not self._writing:
                if not self._queued:
                    self.backlogged, self._writing = False, _NOTHING
                    return True
                self._writing, self._queued = memoryview(b"".join(self._queued)), []
            try:
                self._written.extend(map(self._send, (self._writing,), (_NO_SIGNAL,)))
            except BlockingIOError:
                return False
            except OSError:
                self._writing, self._queued = _NOTHING, []

    def drain(self, timeout_s: float | None = None) -> None:
        """Block until all is written, or until the peer has taken nothing for `timeout_s`."""
        while not self.flush() and self._wait(select.POLLOUT, timeout_s):
            pass

    def receive(self) -> bool:
        """Read once, and add whole messages to `inbox`. Return whether anything was read."""
        chunks = self._chunks
        try:
            chunks.extend(map(self._recv, _ONE_READ))
            progressed = True
            if not chunks[-1]:
                self.ended, progressed = True, False
        except BlockingIOError:
            progressed = False
        except OSError:
            self.ended, progressed = True, False
        if len(chunks) == 1:
            self._parse(chunks[0])
        elif chunks and self._is_complete(chunks):
            self._parse(b"".join(chunks))
        return progressed

    def _is_complete(self, chunks: list[bytes]) -> bool:
        at_most = len(chunks[0]) + len(chunks) * _ONE_READ[0]  # Spares a long frame many sums.
        return at_most >= self._needed and sum(map(len, chunks)) >= self._needed

    def _parse(self, data: bytes) -> None:
        messages: list[Message] = []
        start, size, needed = 0, len(data), 0
        try:
            while size - start >= 4:
                end = start + 4 + _unpack_length(data, start)[0]
                if end > size:
                    needed = end - start
                    break
                messages += decode_frame(data[start + 4 : end])
                start = end
        except (msgspec.DecodeError, ValueError, RecursionError):
            needed = MAX_FRAME_BYTES + 5
        if needed > MAX_FRAME_BYTES + 4:
            self.ended, start = True, size
        self._chunks, self._needed = [data[start:]] if start < size else [], needed
        self.inbox += messages

    def next_message(self, timeout_s: float | None = None) -> Message | None:
        """Block for one message. Return None if the link ends, or is silent for `timeout_s`."""
        while not self.inbox and not self.ended and self._wait(select.POLLIN, timeout_s):
            self.receive()
        return self.inbox.popleft() if self.inbox else None

    def close(self) -> None:
        self.ended = True
        self.socket.close()

    def _wait(self, event: int, timeout_s: float | None) -> bool:
        poller = select.poll()
        poller.register(self.fd, event)
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))
