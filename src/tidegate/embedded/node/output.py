"""Turns what workers write to their standard output and error into lines for their driver."""

from __future__ import annotations

import os
import re

from tidegate._os import descriptors
from tidegate.embedded import fileio, wire

_LABEL = re.compile(rb"\0\x01([^\0]{0,400})\0")
_LONGEST_LINE = 1 << 16


def label_mark(label: str) -> bytes:
    """Return the bytes with which a worker says which of its tasks writes what follows."""
    return b"\0\x01" + label.replace("\0", "").encode(errors="replace")[:400] + b"\0"


class OutputPipe:
    def __init__(self, worker: int, is_stderr: bool) -> None:
        self.fd = descriptors.two_way_pipe()
        self.descriptor = fileio.describe(self.fd)
        self._worker, self._is_stderr = worker, is_stderr
        self._partial = b""
        self._label = ""

    def read(self, pid: int, to_the_end: bool = False) -> list[wire.Output]:
        """Return the whole lines that the pipe holds; with `to_the_end`, an unfinished one too."""
        try:
            data = os.read(self.fd, 1 << 20)
        except BlockingIOError:
            data = b""
        found: list[wire.Output] = []
        for index, piece in enumerate(_LABEL.split(data)):
            if index % 2:
                self._label = piece.decode(errors="replace")
                continue
            # A progress bar ends its lines with a bare carriage return.
            *lines, self._partial = re.split(rb"\r\n|\n|\r(?=.)", self._partial + piece)
            self._add(found, pid, lines)
        if self._partial and (to_the_end or len(self._partial) > _LONGEST_LINE):
            self._add(found, pid, [self._partial])
            self._partial = b""
        if not self._partial and data:
            self._label = ""  # C code and child processes write no marks.
        return found

    def _add(self, found: list[wire.Output], pid: int, lines: list[bytes]) -> None:
        if lines:
            if not found or found[-1].label != self._label:
                found.append(wire.Output(self._worker, pid, self._label, self._is_stderr, []))
            found[-1].lines += [line.decode(errors="replace") for line in lines]
