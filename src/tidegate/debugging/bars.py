"""A process's progress bars, on their way to the driver's screen.

Only a bar's last state is printed, and so reaches the logs. Finalizers close bars, so there is no
lock here.
"""

from __future__ import annotations

import os
import time
from typing import Any

from tidegate._import_hooks import when_imported
from tidegate.debugging import reporter, screen
from tidegate.engine import current

_MAX_BARS, _MAX_CHARACTERS = 20, 300

_lines: dict[int, str] = {}
_prefixes: dict[int, str] = {}
_told: tuple[float, list[str]] = 0.0, []


def show(key: int, text: str) -> None:
    engine = current.engine
    if key not in _lines:
        context = None if engine is None or engine.is_driver else engine.context()
        name = context and context.task_name
        _prefixes[key] = f"({f'{name} ' if name else ''}pid={os.getpid()}) " if context else ""
    _lines[key] = (_prefixes.get(key, "") + text)[:_MAX_CHARACTERS]
    reporter.keep_calling(_tell)


def drop(key: int) -> None:
    _prefixes.pop(key, None)
    _lines.pop(key, None)


def _tell() -> bool:
    global _told
    lines = [line.encode(errors="replace").decode() for line in list(_lines.values())[:_MAX_BARS]]
    now, engine = time.monotonic(), current.engine
    if lines != _told[1] or now > _told[0] + screen.EXPIRY_S / 4:
        _told = now, lines
        if engine is None or engine.is_driver:
            screen.show("", lines)
        else:
            engine.show_bars(lines)
    return bool(lines)


def enter_worker() -> None:
    when_imported("tqdm.std", lambda module: _take_over(module.tqdm))


def _take_over(tqdm: Any) -> None:
    """Its carriage returns and cursor moves mean nothing among the lines of many workers."""
    display, clear, close = tqdm.display, tqdm.clear, tqdm.close

    def display_in_driver(bar: Any, msg: str | None = None, pos: int | None = None) -> Any:
        if not _writes_to_driver(bar):
            return display(bar, msg, pos)
        if not bar.disable:
            show(id(bar), str(bar))
        elif msg is None:  # It is closing, and stays. tqdm ends the line.
            bar.fp.write(str(bar))
        return False

    def clear_unless_in_driver(bar: Any, *args: Any, **kwargs: Any) -> None:
        if not _writes_to_driver(bar):
            clear(bar, *args, **kwargs)

    def close_in_driver(bar: Any) -> None:
        try:
            close(bar)
        finally:
            if id(bar) in _lines:
                drop(id(bar))

    tqdm.display, tqdm.clear = display_in_driver, clear_unless_in_driver
    tqdm.close = close_in_driver


def _writes_to_driver(bar: Any) -> bool:
    try:
        return current.engine is not None and bar.fp.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):
        return False


os.register_at_fork(after_in_child=_lines.clear)
