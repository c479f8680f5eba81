"""Where a worker notes each result of a batch as it is made, so that another process can read it.

That is how finished results outlive their worker, how a death is pinned on one call, and how calls
are taken back from a worker whose present one holds the GIL. A `Journals` is a nameless file with
a slot for each unfinished batch. Its owner is the caller, or on another host an actor of the
caller's, and workers reach it through /proc.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import signal
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tidegate._os import pages, procfs
from tidegate._sizes import KIB, MIB
from tidegate.limits.guard import signal_tree

MAX_CALLS = 8000
SLOT_BYTES = MIB
INTERRUPT = signal.SIGRTMIN + 10
"""Not SIGINT, which Ray's workers block so that a terminal's Ctrl-C does not reach them."""

SERIAL, ATTEMPTS, BEGAN_NS, PID, SEALED, ENDS = range(6)
"""A slot's 64-bit words. The owner writes only `SEALED`, where it puts the batch's serial. From
`ENDS` on stands where each record ends, or 0."""
RECORDS_AT = 64 * KIB
MAX_NUMBER = 1 << 63
"""Or there stands `~result`, which is negative, for a whole number from 0 up to this."""

_HEADER = struct.Struct(f"{SEALED}Q")
_WORD = struct.Struct("Q")
SLACK_S = 0.02
"""Calls under a `rate_limit` that are late by this much make up for it. Their spacing has room."""
_TURN, _TURN_AT = struct.Struct("d"), RECORDS_AT - 8
"""In the first slot, past its ends: when the next call under a `rate_limit` may start."""
_SETTLE_S = 0.0005
"""Python has no memory fence. A core sees another's write in a thousandth of this time."""


class Address(NamedTuple):
    path: str
    name: str


class Ticket(NamedTuple):
    slot: int
    serial: int


class Progress(NamedTuple):
    """Of a sealed batch. The call after the last record may be running, and no later one starts."""

    records: list[Any]
    attempts: int
    age_s: float


class Journals:
    def __init__(self) -> None:
        name = f"tidegate-journals-{os.urandom(8).hex()}"
        self._fd = pages.anonymous_file(name, 0)
        fcntl.flock(self._fd, fcntl.LOCK_EX)  # Its release tells workers that the run is over.
        self._address = Address(procfs.descriptor_path(self._fd, os.getpid()), name)

    def address(self) -> Address:
        return self._address

    def seal(self, tickets: Sequence[Ticket], older_than_s: float | None) -> dict[int, Progress]:
        """Stop batches after their present call. Return, by serial, those that began here.

        With `older_than_s`, only those are sealed that have run for so long.
        """
        if older_than_s is not None:
            began_by = time.monotonic_ns() - older_than_s * 1e9
            tickets = [each for each in tickets if 0 < self._header(each)[BEGAN_NS] < began_by]
        if not tickets:
            return {}
        for slot, serial in tickets:
            try:
                os.pwrite(self._fd, _WORD.pack(serial), slot * SLOT_BYTES + 8 * SEALED)
            except OSError:  # It is past `ulimit -f`, and so no worker has this slot either.
                pass
        time.sleep(_SETTLE_S)
        headers = {ticket: self._header(ticket) for ticket in tickets}
        ends = {ticket: self._ends(ticket) for ticket in tickets if headers[ticket][SERIAL]}
        time.sleep(_SETTLE_S)
        return {each.serial: self._progress(each, headers[each], ends[each]) for each in ends}

    def interrupt(self, tickets: Sequence[Ticket], force: bool) -> None:
        """Signal these batches' workers. Ray's `cancel` cannot kill one whose GIL is held."""
        for ticket in tickets:
            pid = self._header(ticket)[PID]
            with contextlib.suppress(OSError):
                files = procfs.open_files(pid).values() if pid else ()
                if any(self._address.name in each for each in files):  # It is still that process.
                    signal_tree(pid, signal.SIGKILL) if force else os.kill(pid, INTERRUPT)

    def _header(self, ticket: Ticket) -> tuple[int, ...]:
        return _header_of(self._fd, ticket)

    def _ends(self, ticket: Ticket) -> list[int]:
        words = os.pread(self._fd, 8 * MAX_CALLS, ticket.slot * SLOT_BYTES + 8 * ENDS)
        ends = [*memoryview(words).cast("q"), 0]
        return ends[: ends.index(0)]

    def _progress(self, ticket: Ticket, header: tuple[int, ...], ends: list[int]) -> Progress:
        data = os.pread(self._fd, SLOT_BYTES, ticket.slot * SLOT_BYTES) if ends else b""
        records: list[Any] = []
        start = RECORDS_AT
        for end in ends:
            records.append(~end if end < 0 else data[start : (start := end)])
        age_s = (time.monotonic_ns() - header[BEGAN_NS]) / 1e9
        return Progress(records, header[ATTEMPTS], age_s)

    def close(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)  # A forked child would keep the lock alive.
        os.close(self._fd)


def _header_of(fd: int, ticket: Ticket) -> tuple[int, ...]:
    """Return zeros if the slot is still another batch's."""
    data = os.pread(fd, _HEADER.size, ticket.slot * SLOT_BYTES).ljust(_HEADER.size, b"\0")
    header = _HEADER.unpack(data)
    return header if header[SERIAL] == ticket.serial else (0,) * len(header)


def turn_after(turn_at: float, interval_s: float) -> float:
    """Return when the next call may start, as one takes its turn."""
    return max(turn_at, time.monotonic() - SLACK_S) + interval_s


class Writer:
    """A worker's way into the `Journals` of its host."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def find(cls, addresses: Sequence[Address]) -> Writer | None:
        for path, name in addresses:
            try:
                if name in os.readlink(path):  # On another host, this is some other process.
                    writer = cls(os.open(path, os.O_RDWR))
                    if name in os.readlink(procfs.descriptor_path(writer._fd)):
                        return writer
            except OSError:
                pass
        return None

    def begin(self, ticket: Ticket, calls: int) -> int:
        """Claim the slot, and return which attempt this is, or 0 if there is no room for it."""
        fd, start = self._fd, ticket.slot * SLOT_BYTES
        if start + SLOT_BYTES > pages.largest_file_bytes():
            return 0
        attempt = _header_of(fd, ticket)[ATTEMPTS] + 1
        os.pwrite(fd, bytes(8 * min(calls + 1, MAX_CALLS)), start + 8 * ENDS)
        header = _HEADER.pack(ticket.serial, attempt, time.monotonic_ns(), os.getpid())
        os.pwrite(fd, header, start)
        return attempt

    def wait_for_a_turn(self, interval_s: float) -> None:
        """The runner spaces calls out, but those that then waited for a CPU come all at once."""
        fcntl.lockf(self._fd, fcntl.LOCK_EX, _TURN.size, _TURN_AT)
        try:
            (next_at,) = _TURN.unpack(os.pread(self._fd, _TURN.size, _TURN_AT).ljust(8, b"\0"))
            os.pwrite(self._fd, _TURN.pack(turn_after(next_at, interval_s)), _TURN_AT)
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, _TURN.size, _TURN_AT)
        time.sleep(max(0, next_at - time.monotonic()))

    def map(self, ticket: Ticket) -> mmap.mmap:
        start = ticket.slot * SLOT_BYTES
        os.pwrite(self._fd, b"\0", start + SLOT_BYTES - 1)
        mapping = mmap.mmap(self._fd, SLOT_BYTES, offset=start)
        mapping.seek(RECORDS_AT)
        return mapping

    def wait_for_the_end(self) -> None:
        """Return once the owner has closed its file, or has died."""
        fcntl.flock(self._fd, fcntl.LOCK_SH)

    def __del__(self, close: object = os.close) -> None:
        close(self._fd)  # type: ignore[operator]
