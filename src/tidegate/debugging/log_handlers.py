"""Describes a driver's logging handler, and makes its like in a worker."""

from __future__ import annotations

import contextlib
import functools
import logging
import pickle
import sys
from typing import Any

from tidegate.serialization import pickler

_BASIC = logging.Formatter(logging.BASIC_FORMAT)


def _stream_of(handler: logging.Handler) -> object:
    console = getattr(handler, "console", None)  # Rich's handler has one.
    return getattr(handler, "stream", None) or getattr(console, "file", handler)


def is_terminal(handler: logging.Handler) -> bool:
    return id(_stream_of(handler)) in map(
        id, (sys.stderr, sys.__stderr__, sys.stdout, sys.__stdout__)
    )


def describe(logger: logging.Logger) -> tuple[int, bool, bytes] | None:
    """Return the level, stream and style of the first handler that writes to the terminal."""
    for handler in filter(is_terminal, logger.handlers):
        is_stderr = id(_stream_of(handler)) in map(id, (sys.stderr, sys.__stderr__))
        return handler.level, is_stderr, _style(handler)
    return None


def _style(handler: logging.Handler) -> bytes:
    formatter = handler.formatter
    if not handler.filters and (formatter is None or type(formatter) is logging.Formatter):
        with contextlib.suppress(Exception):  # The same, in a tenth of the time.
            return pickle.dumps((formatter, []))
    for style in ((formatter, handler.filters), (formatter, [])):
        with contextlib.suppress(Exception):
            return pickler.dumps(style)
    return pickle.dumps((_BASIC, []))


class _Borrowed(logging.StreamHandler):  # type: ignore[type-arg]
    """It gives way to any handler that the worker's own code puts on the same logger."""

    def __init__(self, logger: logging.Logger, level: int, is_stderr: bool) -> None:
        logging.Handler.__init__(self, level)
        self._logger, self._is_stderr = logger, is_stderr

    @property
    def stream(self) -> Any:
        return sys.stderr if self._is_stderr else sys.stdout

    def emit(self, record: logging.LogRecord) -> None:
        others = (each for each in self._logger.handlers if each is not self and not _is_ours(each))
        if all(isinstance(each, logging.NullHandler) for each in others):
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        try:
            return super().format(record)
        except (KeyError, ValueError):  # The format has a field that only the driver fills in.
            return _BASIC.format(record)


def _is_ours(handler: logging.Handler) -> bool:
    return type(handler).__module__ == "tidegate.debugging.log_records"


def add(logger: logging.Logger, level: int, is_stderr: bool, style: bytes) -> None:
    handler = _Borrowed(logger, level, is_stderr)
    try:
        handler.formatter, handler.filters = pickle.loads(style)
    except Exception:  # It needs a module that this worker lacks.
        handler.formatter = _BASIC
    logger.addHandler(handler)
    if logger is logging.root:
        keep_basic_config_working()


def remove(logger: logging.Logger) -> None:
    for handler in [each for each in logger.handlers if isinstance(each, _Borrowed)]:
        logger.removeHandler(handler)


@functools.cache
def keep_basic_config_working() -> None:
    """It does nothing if the root has a handler, and many tasks call it."""
    configure = logging.basicConfig

    @functools.wraps(configure)
    def configure_in_place_of_ours(**options: Any) -> None:
        for handler in list(logging.root.handlers):
            # A format that was chosen for the whole job stays.
            if isinstance(handler, _Borrowed) and not hasattr(handler.formatter, "is_for_job"):
                logging.root.removeHandler(handler)
        forwarding = list(filter(_is_ours, logging.root.handlers))
        logging.root.handlers[:] = [each for each in logging.root.handlers if not _is_ours(each)]
        try:
            configure(**options)
        finally:
            logging.root.handlers += forwarding

    logging.basicConfig = configure_in_place_of_ours
