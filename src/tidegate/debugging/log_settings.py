"""Has workers log as their driver does: with its levels, and in its format.

The settings travel with each function and class. When the user's code changes them, those are sent
again, so a call pays nothing. Neither side imports `logging` for this.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import msgspec

from tidegate import _libraries
from tidegate._import_hooks import when_imported
from tidegate._locks import RLock
from tidegate.engine import current
from tidegate.usercode import process

ROOT = ""
DEFAULT_ROOT_LEVEL = 30
_OWN_WAYS = ("ray", "tidegate")
"""These set up their loggers differently in a driver and in a worker."""


class Handler(msgspec.Struct, array_like=True):
    """One that writes to the terminal."""

    level: int
    is_stderr: bool
    style: bytes
    """The pickle of its formatter and its filters."""
    propagate: bool
    """Of its logger."""


class Settings(msgspec.Struct, array_like=True):
    levels: dict[str, int] = {}
    handlers: dict[str, Handler] = {}
    forwarded: dict[str, tuple[int, bool]] = {}
    """The least level of its other handlers, and whether it propagates. All by its name."""
    disabled_up_to: int = 0


_NONE = _taken = _received = _applied = Settings()
_sent: tuple[int, bytes] | None = None
"""When the driver took them, and the encoded settings."""
_lock = RLock()


def latest() -> tuple[int, bytes] | None:
    """Return what a worker gives to `receive`, after the imports that its code needs."""
    if _is_driver():
        when_imported("logging", _on_import)
        _take()
    return _sent


def as_of_now() -> Callable[[], None] | None:
    return None if (sent := latest()) is None else functools.partial(receive, *sent)


def flush_records() -> None:
    """In a driver: return once the records that have come from workers are handled."""
    if records := sys.modules.get("tidegate.debugging.log_records"):
        records.flush()


def _is_driver() -> bool:
    return current.engine is not None and current.engine.is_driver


def _on_import(logging: Any) -> None:
    # `setLevel` and `disable` both end with the first.
    for owner, name in ((logging.root.manager, "_clear_cache"), (logging.Logger, "addHandler")):
        if hasattr(owner, name):
            setattr(owner, name, _noticed(getattr(owner, name), os.path.dirname(logging.__file__)))
    _apply()


# In the driver


def _noticed(change: Callable[..., None], loggings_folder: str) -> Callable[..., None]:
    """What a library changes as it loads is no cause to send code again."""

    @functools.wraps(change)
    def change_and_notice(*args: Any, **kwargs: Any) -> None:
        change(*args, **kwargs)
        if _is_driver():
            frame: FrameType | None = sys._getframe().f_back
            while frame and frame.f_code.co_filename.startswith(loggings_folder):
                frame = frame.f_back
            if frame and not _libraries.is_library_file(frame.f_code.co_filename) and _take():
                process.note_change()

    return change_and_notice


def _take() -> bool:
    """Say whether they have changed."""
    global _taken, _sent
    logging = sys.modules.get("logging")
    now = _read(logging) if hasattr(logging, "root") else _taken
    if now == _taken:
        return False
    _taken, _sent = now, (time.time_ns(), msgspec.msgpack.encode(now))
    return True


def _read(logging: Any) -> Settings:
    settings = Settings(disabled_up_to=logging.root.manager.disable)
    for name, logger in [(ROOT, logging.root), *logging.root.manager.loggerDict.copy().items()]:
        # A logger of another class must be made by its library.
        if name and (type(logger) is not logging.Logger or not (logger.level or logger.handlers)):
            continue
        package = name.partition(".")[0]
        if package in _OWN_WAYS:
            continue
        if logger.level != (0 if name else DEFAULT_ROOT_LEVEL):
            settings.levels[name] = logger.level
        if any(type(each) is not logging.NullHandler for each in logger.handlers):
            from tidegate.debugging import log_handlers, log_records

            is_users = not _is_library(sys.modules.get(package))
            if is_users and (described := log_handlers.describe(logger)):
                settings.handlers[name] = Handler(*described, bool(logger.propagate))
            if levels := [each.level for each in log_records.handlers_of(logger)]:
                settings.forwarded[name] = min(levels), bool(logger.propagate)
    return settings


def _is_library(module: ModuleType | None) -> bool:
    return _libraries.is_library_file(_libraries.attributes_of(module).get("__file__") or "")


# In a worker


def receive(taken_at: int, encoded: bytes) -> None:
    global _sent, _received
    with _lock:
        if not _is_driver() and (_sent is None or taken_at > _sent[0]):
            _sent, _received = (taken_at, encoded), msgspec.msgpack.decode(encoded, type=Settings)
            when_imported("logging", _on_import)
            _apply()


def _apply() -> None:
    """Change just what the driver has changed."""
    global _applied
    logging: Any = sys.modules.get("logging")
    if logging is None or _received is _applied:
        return
    from tidegate.debugging import log_handlers, log_records

    before, _applied = _applied, _received
    for name in {*before.levels, *_applied.levels}:
        default = 0 if name else DEFAULT_ROOT_LEVEL
        old, new = before.levels.get(name, default), _applied.levels.get(name, default)
        if old != new and (name or logging.root.level == old):  # Or else the worker has chosen.
            logging.getLogger(name).setLevel(new)
    for name in {*before.handlers, *_applied.handlers}:
        if (handler := _applied.handlers.get(name)) != before.handlers.get(name):
            logger = logging.getLogger(name)
            log_handlers.remove(logger)
            logger.propagate = handler is None or handler.propagate
            if handler is not None:
                log_handlers.add(logger, handler.level, handler.is_stderr, handler.style)
    for name in {name for name, _ in before.forwarded.items() ^ _applied.forwarded.items()}:
        logger = logging.getLogger(name)
        logger.handlers = [h for h in logger.handlers if type(h) is not log_records.Forwarding]
        if name in _applied.forwarded:
            level, logger.propagate = _applied.forwarded[name]
            logger.addHandler(log_records.Forwarding(logger, level))
            log_handlers.keep_basic_config_working()
    if before.disabled_up_to != _applied.disabled_up_to:
        logging.disable(_applied.disabled_up_to)


def _start_afresh() -> None:
    """A worker may be a fork of a driver that has had an earlier session."""
    global _taken, _sent
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    if _received is _NONE:
        _taken, _sent = _NONE, None


os.register_at_fork(after_in_child=_start_afresh)
