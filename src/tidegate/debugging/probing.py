"""Asks workers on this host for their stacks, as `stacks.py` describes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Sequence

import msgspec

from tidegate._os import processes, procfs
from tidegate.debugging import stacks
from tidegate.debugging.stacks import Stack
from tidegate.serialization.frames import parse_dump

_POLL_S = 0.01
_ANSWER_TIMEOUT_S = 0.5
"""Since the last answer from any worker, so that a busy machine gets longer."""
_DUMP_TIMEOUT_S = 1.0
_AT_ONCE = 200
_LINK = re.compile(rf"/memfd:{stacks.FILE_NAME}:(\d+):(\d+)")


class Report(msgspec.Struct):
    stacks: list[Stack]
    holds_gil: bool = False


class _Probe:
    def __init__(self, pid: int, cleanup: contextlib.ExitStack) -> None:
        self.pid, self._question = pid, os.urandom(stacks.QUESTION_BYTES // 2).hex().encode()
        self.report: Report | None = None
        self._dump = b""
        path, pipe_fd, self._thread_id = _find(pid)
        self._file = os.open(path, os.O_RDWR)
        cleanup.callback(os.close, self._file)
        deadline = time.monotonic() + 2 * (_ANSWER_TIMEOUT_S + _DUMP_TIMEOUT_S)
        while not _try_lock(self._file) and time.monotonic() < deadline:  # Another asks just now.
            time.sleep(_POLL_S)
        os.ftruncate(self._file, 0)
        pipe = os.open(procfs.descriptor_path(pipe_fd, pid), os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, self._question)
        finally:
            os.close(pipe)

    def signal(self) -> None:
        if processes.catches(self.pid, stacks.SIGNAL):  # Or else the signal would end it.
            processes.signal_thread(self.pid, self._thread_id, stacks.SIGNAL)

    def look(self) -> bool:
        """Say whether the report has come."""
        written = os.pread(self._file, os.fstat(self._file).st_size, 0)
        if len(parts := written.split(self._question)) == 3:
            self.report = Report(msgspec.json.decode(parts[1], type=list[Stack]))
        elif written == self._dump and b"most recent call first" in written:  # It has all come.
            threads = written.decode(errors="replace").split("\n\n")
            found = [parse_dump(thread)[::-1] for thread in reversed(threads)]
            self.report = Report(stacks.condense(found), holds_gil=True)
        self._dump = written
        return self.report is not None


def _find(pid: int) -> tuple[str, int, int]:
    for fd, name in procfs.open_files(pid).items():
        if found := _LINK.match(name):
            return procfs.descriptor_path(fd, pid), int(found[1]), int(found[2])
    raise FileNotFoundError


def _try_lock(fd: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def ask(pids: Sequence[int]) -> dict[int, Report]:
    """A process that has ended, is stopped, or is no worker of this user's, is left out."""
    reports: dict[int, Report] = {}
    ordered = sorted(set(pids))  # All who ask take the locks in one order.
    for start in range(0, len(ordered), _AT_ONCE):
        with contextlib.ExitStack() as cleanup:
            probes = []
            for pid in ordered[start : start + _AT_ONCE]:
                with contextlib.suppress(OSError):
                    probes.append(_Probe(pid, cleanup))
            silent = _collect(probes, _ANSWER_TIMEOUT_S)
            for probe in silent:
                probe.signal()
            _collect(silent, _DUMP_TIMEOUT_S)
            reports |= {probe.pid: probe.report for probe in probes if probe.report}
    return reports


def _collect(probes: list[_Probe], timeout_s: float) -> list[_Probe]:
    """Return those that have stayed silent."""
    heard_at = time.monotonic()
    while probes and time.monotonic() < heard_at + timeout_s:
        time.sleep(_POLL_S)
        silent = [probe for probe in probes if not probe.look()]
        if len(silent) < len(probes):
            heard_at = time.monotonic()
        probes = silent
    return probes
