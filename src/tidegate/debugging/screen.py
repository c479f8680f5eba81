"""Draws all workers' progress bars in the driver: in a terminal, in a notebook, or into a file."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

from tidegate._locks import RLock
from tidegate.debugging import reporter

EXPIRY_S = 8.0
"""A process repeats its bars well within this. If it does not, it has died or holds the GIL."""
_FILE_EVERY_S = 30.0
_MAX_LINES = 40
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x1f\x7f-\x9f]")
_ERASE_BELOW = "\x1b[J"


class _Surface(Protocol):
    def draw(self, lines: list[str]) -> None: ...

    def close(self) -> None: ...


_sources: dict[str, tuple[float, list[str]]] = {}
_surface: _Surface | None = None
_lock = RLock()


def show(source: str, lines: list[str]) -> None:
    """These take the place of all that the same process has shown."""
    _sources[source] = time.monotonic(), [_CONTROLS.sub("", line) for line in lines]
    reporter.keep_calling(_draw)


def close() -> None:
    _sources.clear()
    if _surface is not None:
        with contextlib.suppress(Exception):
            _draw()


def _draw() -> bool:
    global _surface
    with _lock:
        now, lines = time.monotonic(), []
        for source, (heard_at, own) in list(_sources.items()):
            lines += own
            if now > heard_at + EXPIRY_S:
                _sources.pop(source, None)
        if lines:
            _surface = _surface or _new_surface()
            _surface.draw(lines)
        elif _surface is not None:
            ended, _surface = _surface, None
            ended.close()
        return bool(lines)


def _new_surface() -> _Surface:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook()
    return _Terminal() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else _File()


def _cut(lines: list[str], count: int) -> list[str]:
    rest = len(lines) - count + 1
    return [*lines[: count - 1], f"... and {rest:,} more bars"] if rest > 1 else lines


class _Terminal:
    """The bars stand below the cursor, so drawing them never erases anybody's output."""

    def __init__(self) -> None:
        self._fd = sys.stderr.fileno()
        self._shown: list[str] = []
        self._streams: list[Any] = []
        for stream in (sys.stdout, sys.stderr):
            # On the object itself, since logging's handlers hold on to that.
            with contextlib.suppress(AttributeError, TypeError, ValueError):
                if stream.isatty() and "write" not in vars(stream):
                    vars(stream)["write"] = self._erasing_first(stream.write)
                    self._streams.append(stream)

    def _erasing_first(self, write: Callable[[str], int]) -> Callable[[str], int]:
        def erase_and_write(text: str) -> int:
            if not (text and isinstance(text, str)):
                return write(text)
            write(_ERASE_BELOW + text)
            self._shown = []
            return len(text)

        return erase_and_write

    def draw(self, lines: list[str]) -> None:
        columns, rows = os.get_terminal_size(self._fd)
        lines = [line[: columns or None] for line in _cut(lines, max(2, (rows or 24) // 2))]
        if lines != self._shown:
            self._shown, count = lines, len(lines)
            make_room = "\x1bD" * count + f"\x1b[{count}A"  # Unlike a newline, it keeps the column.
            bars = "".join(f"\r\x1b[B\x1b[K{line}" for line in lines)
            # The cursor is saved and restored, and wide characters must not wrap.
            self._write(f"{make_room}\x1b7\x1b[?7l{bars}{_ERASE_BELOW}\x1b[?7h\x1b8")

    def close(self) -> None:
        for stream in self._streams:
            vars(stream).pop("write", None)
        self._write(_ERASE_BELOW)

    def _write(self, text: str) -> None:
        data = text.encode(sys.stderr.encoding or "utf-8", "replace")
        while data:
            data = data[os.write(self._fd, data) :]


class _Notebook:
    def __init__(self) -> None:
        self._handle: Any = None
        self._shown: list[str] = []

    def draw(self, lines: list[str]) -> None:
        if lines != self._shown:
            self._shown, forms = lines, {"text/plain": "\n".join(_cut(lines, _MAX_LINES))}
            if self._handle is None:
                self._handle = sys.modules["IPython"].display.display(
                    forms, raw=True, display_id=True
                )
            else:
                self._handle.update(forms, raw=True)

    def close(self) -> None:
        self.draw([])


class _File:
    """Nothing can be drawn again there, so a long job leaves a line now and then."""

    def __init__(self) -> None:
        self._shown: list[str] = []
        self._shown_at = time.monotonic()

    def draw(self, lines: list[str]) -> None:
        if time.monotonic() > self._shown_at + _FILE_EVERY_S:
            new = [line for line in lines if line not in self._shown]
            self._shown, self._shown_at = lines, time.monotonic()
            print("".join(f"{line}\n" for line in _cut(new, _MAX_LINES)), end="", file=sys.stderr)

    def close(self) -> None:
        pass


def _after_fork() -> None:
    global _surface
    _surface = None
    _sources.clear()
    _lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_after_fork)
