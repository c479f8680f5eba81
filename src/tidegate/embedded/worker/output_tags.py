"""Marks in a worker's output, which tell its node which task has written what."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import select
import sys
from collections.abc import Callable
from typing import Any

from tidegate.embedded import wire

_AFTER_A_SLOW_TASK = 4


class Marks:
    """Python's output is marked as it is written. For that of C code and child processes, a mark
    is needed at the task's start. That would slow short tasks, so only the first few tasks get
    one, and the few that follow a slow one."""

    def __init__(self, label: Callable[[], tuple[int, str]]) -> None:
        """Have what Python code prints leave at once."""
        if isinstance(sys.__stdout__, io.TextIOWrapper):  # A library may have kept it as it loaded.
            sys.__stdout__.reconfigure(line_buffering=True)
        self.open_lines: set[int] = set()
        """The descriptors whose last line has no end yet."""
        self._files = [_Labelled(fd, label, self.open_lines) for fd in (1, 2)]
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)
            for file in self._files
        )
        faulthandler.enable(2)
        self.starts_left, self._is_bare = _AFTER_A_SLOW_TASK, False

    def set_bare(self, is_bare: bool) -> None:
        if is_bare != self._is_bare:
            self._is_bare = is_bare
            self._write(_mark(wire.MARK_BARE, is_bare, ""))

    def note_slow_task(self) -> None:
        self.starts_left = _AFTER_A_SLOW_TASK

    def begin(self, task: int, label: str) -> None:
        """Call this only while `starts_left`. The last mark says that no more follow."""
        self.starts_left -= 1
        self._write(_mark(wire.MARK_BEGINS, *((task, label) if self.starts_left else (0, ""))))

    def break_stdout(self) -> None:
        """From now on `print` raises BrokenPipeError, as it would in the driver."""
        with contextlib.suppress(OSError, ValueError):
            if self._files[0].leads_to_node():
                read_end, write_end = os.pipe()
                os.close(read_end)
                os.dup2(write_end, 1)
                os.close(write_end)

    def end_lines(self) -> None:
        """At the end of a task that has `open_lines`, so that they stay in its own record."""
        self.open_lines.clear()
        if not self._is_bare:  # A pool's output is as the standard pool's.
            self.fail()

    def fail(self) -> None:
        self._write(_mark(wire.MARK_FAILED, 0, ""))

    def _write(self, mark: bytes) -> None:
        """A task that prints nothing must not wait for a pipe that is full."""
        poller = select.poll()
        for file in self._files:
            with contextlib.suppress(OSError, ValueError):  # The user has closed it.
                if file.leads_to_node():
                    poller.register(file, select.POLLOUT)
        for fd, _ in poller.poll(0):
            with contextlib.suppress(BrokenPipeError):
                os.write(fd, mark)


def _mark(kind: int, task: int, label: str) -> bytes:
    return b"\0%c%x %b\0" % (kind, task, label.replace("\0", "").encode(errors="replace")[:400])


class _Labelled(io.FileIO):
    def __init__(self, fd: int, label: Callable[[], tuple[int, str]], open_lines: set[int]) -> None:
        super().__init__(fd, "w", closefd=False)
        self._label, self._open_lines = label, open_lines
        self._pipe = os.fstat(fd).st_ino

    def leads_to_node(self) -> bool:
        """The user may have pointed the descriptor elsewhere, where a mark would be litter."""
        return os.fstat(self.fileno()).st_ino == self._pipe

    def write(self, data: Any) -> int:
        mark = _mark(wire.MARK_WRITES, *self._label()) if self.leads_to_node() else b""
        rest = memoryview(mark + bytes(data))
        size = len(rest) - len(mark)
        if size:
            is_ended = rest[-1] == ord("\n")
            (self._open_lines.discard if is_ended else self._open_lines.add)(self.fileno())
        while size and rest:
            rest = rest[os.write(self.fileno(), rest) :]
        return size
