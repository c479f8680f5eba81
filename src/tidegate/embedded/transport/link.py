"""Messages over a Unix socket. A frame is four bytes of length and a list of messages.

A link keeps the rules in `client/interrupts.py`: what a system call returns is stored in the same
step (`results += map(call, ...)`), so an interrupted `flush` or `receive` loses nothing.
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
ATOMIC_BYTES = 1 << 14  # Linux takes a write of this size whole or not at all.
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
FLAGS = (_NO_SIGNAL,)
_RELAY_BYTES = 64 << 20
"""Room for the head to pass on a message's payload together with a call's arguments."""


def frames(messages: Sequence[Message], max_bytes: int = MAX_FRAME_BYTES - _RELAY_BYTES) -> bytes:
    """Return what to add to a link's `out` in order to send these."""
    body = encode(messages)
    size = len(body)
    if size <= max_bytes:
        return _pack_length(size) + body
    if len(messages) == 1:
        raise ValueError(
            "A function, class or exception may take at most 960 MiB when serialized. Pass "
            "large data as an argument instead."
        )
    del body
    half = len(messages) // 2
    return frames(messages[:half], max_bytes) + frames(messages[half:], max_bytes)


class Link:
    """Never blocks, unless told to `drain`. One thread at a time may send, and one receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.socket = connection
        self.fd = connection.fileno()
        self.inbox: deque[Message] = deque()
        self.out = bytearray()
        """Frames that the socket has yet to take."""
        self.ended = False
        """The peer has closed, or has sent what is not a frame."""
        self.send_now, self._recv = connection.send, connection.recv
        self._chunks: list[bytes] = []
        self._needed = 0
        self._written: list[int] = []

    def send(self, messages: Sequence[Message]) -> bool:
        """Return whether all is written. If not, call `flush` when the socket is writable."""
        data = frames(messages, MAX_FRAME_BYTES)
        size = len(data)
        if size < ATOMIC_BYTES and not self.out:
            try:
                written = self.send_now(data, _NO_SIGNAL)
            except BlockingIOError:
                written = 0
            except OSError:  # The peer is gone, as the next receive will show.
                return True
            if written == size:
                return True
            data = data[written:]
        self.out += data
        return self.flush()

    def flush(self) -> bool:
        """Write what the socket will take, and return whether that was all."""
        out, written = self.out, self._written
        while True:
            if written:
                del out[: written[0]], written[0]
            if not out:
                return True
            try:
                written += map(self.send_now, (out,), FLAGS)
            except BlockingIOError:
                return False
            except OSError:  # The peer is gone. No signal handler has run, to raise one.
                del out[:]

    def drain(self, timeout_s: float | None = None) -> None:
        """Block until all is written, or until the peer has taken nothing for `timeout_s`."""
        while not self.flush() and self.wait_until_writable(timeout_s):
            pass

    def wait_until_writable(self, timeout_s: float | None) -> bool:
        return self._wait(select.POLLOUT, timeout_s)

    def receive(self) -> bool:
        """Read once, and add whole messages to `inbox`. Return whether anything was read."""
        progressed = False
        try:
            self._chunks += map(self._recv, _ONE_READ)
            progressed = self._chunks[-1] != b""
            self.ended |= not progressed
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        chunks = self._chunks
        if len(chunks) == 1:
            self._parse(chunks, chunks[0])
        elif chunks and self._is_complete(chunks):
            self._parse(chunks, b"".join(chunks))
        return progressed

    def _is_complete(self, chunks: list[bytes]) -> bool:
        at_most = len(chunks[0]) + len(chunks) * _ONE_READ[0]  # Spares a long frame many sums.
        return at_most >= self._needed and sum(map(len, chunks)) >= self._needed

    def _parse(self, chunks: list[bytes], data: bytes) -> None:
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
        rest = [data[start:]] if start < size else []
        if self._chunks is chunks:  # Or else a finalizer has read in the meantime.
            self._chunks, self._needed = rest, needed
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
