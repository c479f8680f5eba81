"""Turns what workers write to their standard output and error into lines for their driver."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass

from tidegate._os import descriptors
from tidegate.embedded import wire
from tidegate.embedded.transport import fileio
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.poller import Poller

_LABEL = re.compile(rb"\0([\x01-\x04][0-9a-f]{1,16} [^\0]{0,400})\0")
"""With this a worker says which of its tasks writes what follows (`worker/output_tags.py`)."""
_CUT_LABEL = re.compile(rb"\0(?:[\x01-\x04][^\0]{0,417})?\Z")
"""A pipe that fills up may take only the start of a write."""
_LONGEST_LINE = 1 << 16


class OutputPipe:
    def __init__(self, worker: int, is_stderr: bool) -> None:
        self.fd = descriptors.two_way_pipe()
        self.descriptor = fileio.describe(self.fd)
        self._worker, self._is_stderr = worker, is_stderr
        self._partial = self._cut_label = b""
        self._is_bare = False
        self._task, self._label = self._begun = 0, ""
        """`_begun` is the task to which output without a mark belongs, if that is known."""

    def read(self, pid: int, to_the_end: bool = False) -> list[wire.Output]:
        """Return the whole lines that the pipe holds; with `to_the_end`, an unfinished one too."""
        try:
            data = os.read(self.fd, 1 << 20)
        except BlockingIOError:
            data = b""
        found: list[wire.Output] = []
        pieces, self._cut_label = _LABEL.split(self._cut_label + data), b""
        if not to_the_end and (cut := _CUT_LABEL.search(pieces[-1])):
            pieces[-1], self._cut_label = pieces[-1][: cut.start()], cut[0]
        for index, piece in enumerate(pieces):
            if index % 2:
                kind, (task, _, label) = piece[0], piece[1:].partition(b" ")
                if kind == wire.MARK_FAILED or (kind == wire.MARK_BEGINS and not self._is_bare):
                    self._add(found, pid, [self._partial] if self._partial else [])
                    self._partial = b""
                if kind == wire.MARK_FAILED:
                    continue
                if kind == wire.MARK_BARE:
                    self._is_bare = task == b"1"
                    continue
                self._task, self._label = int(task, 16), label.decode(errors="replace")
                if kind == wire.MARK_BEGINS:
                    self._begun = self._task, self._label
                continue
            # A progress bar ends its lines with a bare carriage return.
            *lines, self._partial = re.split(rb"\r\n|\n|\r(?=.)", self._partial + piece)
            self._add(found, pid, lines)
        if self._partial and (to_the_end or len(self._partial) > _LONGEST_LINE):
            self._add(found, pid, [self._partial])
            self._partial = b""
        if not self._partial and data:
            self._task, self._label = self._begun  # C code and child processes write no marks.
        return found

    def _add(self, found: list[wire.Output], pid: int, lines: list[bytes]) -> None:
        if lines:
            now = self._task, self._label, self._is_bare
            if not found or (found[-1].task, found[-1].label, found[-1].is_bare) != now:
                source = self._worker, pid, self._label, self._is_stderr
                found.append(wire.Output(*source, [], self._task, self._is_bare))
            found[-1].lines += [line.decode(errors="replace") for line in lines]


@dataclass(eq=False)
class _Source:
    job: int
    pipes: list[OutputPipe]
    pid: int = 0


class Outputs:
    """While the head or a driver is behind, pipes go unread, and so workers wait as they print."""

    def __init__(self, poller: Poller, head: Link) -> None:
        self._poller, self._head = poller, head
        self._sources: dict[int, _Source] = {}
        self._held_jobs: set[int] = set()
        self.paused: set[_Source] = set()

    def open(self, worker: int, job: int) -> list[wire.Descriptor]:
        """Return a new worker's standard output and error."""
        source = self._sources[worker] = _Source(job, [])
        try:
            for is_stderr in (False, True):
                source.pipes.append(OutputPipe(worker, is_stderr))
        except OSError:
            self.close(worker)
            raise
        return [pipe.descriptor for pipe in source.pipes]

    def start(self, worker: int, pid: int) -> None:
        self._sources[worker].pid = pid
        self._listen(self._sources[worker])

    def close(self, worker: int) -> None:
        source = self._sources.pop(worker)
        self.paused.discard(source)
        for pipe in source.pipes:
            self._forward(source, pipe, to_the_end=True)
            self._poller.unregister(pipe.fd)
            os.close(pipe.fd)

    def hold(self, order: wire.HoldOutput) -> None:
        (self._held_jobs.add if order.held else self._held_jobs.discard)(order.job)

    def resume(self) -> None:
        for source in [source for source in self.paused if not self._must_wait(source)]:
            self.paused.remove(source)
            self._listen(source)

    def forward_all(self, to_the_end: bool) -> None:
        for source in self._sources.values():
            for pipe in source.pipes if to_the_end or not self._must_wait(source) else ():
                self._forward(source, pipe, to_the_end)

    def _listen(self, source: _Source) -> None:
        for pipe in source.pipes:
            self._poller.register(pipe.fd, functools.partial(self._on_readable, source, pipe))

    def _must_wait(self, source: _Source) -> bool:
        return source.job in self._held_jobs or len(self._head.out) > wire.MAX_OUTPUT_BACKLOG_BYTES

    def _on_readable(self, source: _Source, pipe: OutputPipe) -> None:
        if not self._must_wait(source):
            self._forward(source, pipe, to_the_end=False)
            return
        self.paused.add(source)
        for each in source.pipes:
            self._poller.unregister(each.fd)

    def _forward(self, source: _Source, pipe: OutputPipe, to_the_end: bool) -> None:
        if source.pid and (lines := pipe.read(source.pid, to_the_end)):
            self._poller.send(self._head, lines)
