"""A line from each training process to rank 0, for what needs all rows and the libraries lack."""

from __future__ import annotations

import contextlib
import os
import socket
import warnings
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any

import numpy as np

from tidegate._os import listeners
from tidegate.exceptions import TidegateWarning
from tidegate.train._schema import Block, Shard

LOOPBACK = "127.0.0.1"


def listen_only_on(host: str, library: Any) -> None:
    """Call it before the library's own collective forms. `library` is its handle from ctypes."""
    if host == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # Between GPUs, XGBoost uses NCCL.
    if not listeners.confine(library, host):
        text = (
            f"{library._name} cannot be made to listen on {host} alone, and listens on all "
            "interfaces. Install the library's own wheel, or use one worker."
        )
        warnings.warn(text, TidegateWarning, stacklevel=2)


class PeerLost(Exception):
    """Another training process has gone."""


class Peers:
    """All ranks must make the same calls in the same order. It connects at the first."""

    def __init__(self, host: str, rank: int, size: int) -> None:
        self.is_root, self._rank, self._size = rank == 0, rank, size
        self.invitation: Any = None
        """Rank 0's address and key, which the others must be given."""
        self._lines: dict[int, Any] = {}
        if self.is_root and size > 1:
            key = os.urandom(32)
            self._listener = Listener((host, 0), backlog=size, authkey=key)
            self.invitation = self._listener.address, key

    @contextlib.contextmanager
    def _connected(self) -> Iterator[list[Any]]:
        try:
            if not self.is_root and not self._lines:
                address, key = self.invitation
                self._lines[0] = _without_delay(Client(address, authkey=key))
                self._lines[0].send(self._rank)
            while self.is_root and len(self._lines) < self._size - 1:
                with contextlib.suppress(AuthenticationError):
                    line = _without_delay(self._listener.accept())
                    self._lines[line.recv()] = line
            yield [self._lines[rank] for rank in sorted(self._lines)]
        except (EOFError, OSError) as error:
            raise PeerLost(f"The line to another worker broke: {error!r}") from None

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's value at rank 0, and nothing elsewhere."""
        with self._connected() as lines:
            if self.is_root:
                return [value, *(line.recv() for line in lines)]
            lines[0].send(value)
            return []

    def scatter(self, values: list[Any]) -> Any:
        """Return to each rank its own of rank 0's values."""
        with self._connected() as lines:
            if not self.is_root:
                return lines[0].recv()
            for line, value in zip(lines, values[1:], strict=True):
                line.send(value)
            return values[0]

    def broadcast(self, value: Any) -> Any:
        return self.scatter([value] * self._size)


def _without_delay(line: Any) -> Any:
    with socket.socket(fileno=os.dup(line.fileno())) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return line


class Rows:
    """One dataset's rows, as they are shared out. Rank 0 sees them in the dataset's own order."""

    def __init__(self, peers: Peers, shards: list[Shard]) -> None:
        self.peers = peers
        self._pieces = []
        """Each shard's first row, its rank, and where it lies among that rank's rows."""
        for rank, held in enumerate(peers.gather(shards)):
            ends = np.cumsum([stop - start for start, stop in held])
            for (start, stop), end in zip(held, ends, strict=True):
                self._pieces.append((start, rank, slice(end - (stop - start), end)))
        self._pieces.sort(key=lambda piece: piece[0])

    def gather(self, array: Any) -> Any:
        """Return the array of all rows at rank 0, and None elsewhere."""
        return self._ordered(self.peers.gather(array))

    def gather_block(self, block: Block) -> Block:
        blocks = self.peers.gather(block.arrays())
        names = {name for arrays in blocks for name in arrays}
        return Block(**{n: self._ordered([arrays.get(n) for arrays in blocks]) for n in names})

    def _ordered(self, arrays: list[Any]) -> Any:
        pieces = [arrays[rank][place] for _, rank, place in self._pieces]
        return np.concatenate(pieces) if pieces else None

    def scatter(self, whole: Any) -> Any:
        """Undo `gather`. Every rank must have rows."""
        shares: dict[int, list[tuple[int, Any]]] = {}
        at = 0
        for _, rank, place in self._pieces:
            size = place.stop - place.start
            shares.setdefault(rank, []).append((place.start, whole[at : at + size]))
            at += size
        ordered = (sorted(shares[rank], key=lambda share: share[0]) for rank in sorted(shares))
        return self.peers.scatter([np.concatenate([a for _, a in each]) for each in ordered])
