"""The output of the Ray workers on this host, from Ray's log files."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import ray

from tidegate.engine.records import MAX_OUTPUT_LINES, LogRecord

_FILE = re.compile(r"worker-[0-9a-f]+-([0-9a-f]+)-(\d+)\.(out|err)")
_MARK = re.compile(r":(job_id|task_name|actor_name|info_message):(.*)")
_MAX_LINES, _MAX_CHARACTERS, _MAX_BYTES_A_LOOK = 10_000, 4_000_000, 1 << 20
_MAX_BYTES_OF_A_TASK = 1 << 16


def read_output(attempts: Iterable[Any]) -> tuple[list[str], bool]:
    """Return a task's last lines, by each attempt's place in the files, and whether any lack."""
    lines: list[str] = []
    is_cut = False
    for info in attempts:
        for stream in ("stdout", "stderr"):
            path, first = getattr(info, f"{stream}_file"), getattr(info, f"{stream}_start")
            try:
                has_end = info.HasField(f"{stream}_end")  # Not while it runs, or if it was killed.
                end = getattr(info, f"{stream}_end") if has_end else path and os.path.getsize(path)
                if path and end > first:
                    start = max(first, end - _MAX_BYTES_OF_A_TASK)
                    is_cut |= start > first
                    with open(path, "rb") as file:
                        read = os.pread(file.fileno(), end - start, start)
                    text = read.decode(errors="replace").removesuffix("\n")
                    lines += (line for line in text.split("\n") if not _MARK.match(line))
            except OSError:  # It ran on another host.
                is_cut = True
    return lines[-MAX_OUTPUT_LINES:], is_cut or len(lines) > MAX_OUTPUT_LINES


class Logs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines_seen = self._characters = 0
        self._lines: deque[LogRecord] = deque()
        self._offsets: dict[str, int] = {}
        self._marks: dict[str, dict[str, str]] = {}

    def newest_first(self) -> list[LogRecord]:
        """Read what has been added since the last call. Lines get the time of their file."""
        folder = ray._private.worker.global_worker.node.get_logs_dir_path()
        with self._lock:
            files = []
            for entry in os.scandir(folder):
                with contextlib.suppress(FileNotFoundError):
                    if _FILE.fullmatch(entry.name) and entry.stat():  # The entry keeps the answer.
                        files.append(entry)
            for name in self._offsets.keys() - {entry.name for entry in files}:
                del self._offsets[name], self._marks[name]
            for entry in sorted(files, key=lambda entry: entry.stat().st_mtime):
                with contextlib.suppress(FileNotFoundError):
                    self._read(entry)
            return list(reversed(self._lines))

    def _read(self, entry: os.DirEntry[str]) -> None:
        status, parts = entry.stat(), _FILE.fullmatch(entry.name)
        assert parts is not None
        start = max(self._offsets.get(entry.name, 0), status.st_size - _MAX_BYTES_A_LOOK)
        if start >= status.st_size:
            return
        with open(entry.path, "rb") as file:
            file.seek(start)
            whole, newline, _ = file.read(_MAX_BYTES_A_LOOK).rpartition(b"\n")
        self._offsets[entry.name] = start + len(whole + newline)
        marks = self._marks.setdefault(entry.name, {"job_id": parts[1]})
        node_id, pid = ray.get_runtime_context().get_node_id(), int(parts[2])
        for line in whole.decode(errors="replace").split("\n") if newline else ():
            if mark := _MARK.match(line):
                marks[mark[1]] = mark[2]
                continue
            self._lines_seen += 1
            label = marks.get("actor_name") or marks.get("task_name", "")
            source = marks["job_id"], node_id, pid, label, parts[3] == "err"
            self._lines.append(LogRecord(self._lines_seen, status.st_mtime, *source, line))
            self._characters += len(line)
            while len(self._lines) > _MAX_LINES or self._characters > _MAX_CHARACTERS:
                self._characters -= len(self._lines.popleft().text)
