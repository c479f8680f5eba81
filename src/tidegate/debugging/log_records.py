"""Takes workers' log records to the driver's handlers for files, queues and services."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import queue
import threading
import time
from typing import Any

from tidegate.debugging import log_handlers
from tidegate.engine import current

_PLAIN = (type(None), bool, int, float, str, bytes)
_MAX_WAITING = 10_000
_PATIENCE_S = 5.0
_TRACEBACKS = logging.Formatter()


def handlers_of(logger: logging.Logger) -> list[logging.Handler]:
    """Return those of which a worker gets no copy."""
    ours = logging.NullHandler, Forwarding
    return [h for h in logger.handlers if not (isinstance(h, ours) or log_handlers.is_terminal(h))]


def _kind_of(handler: logging.Handler) -> tuple[str, Any]:
    return type(handler).__qualname__, getattr(handler, "baseFilename", None)


class Forwarding(logging.Handler):
    """In a worker, in place of all such handlers of one logger."""

    def __init__(self, logger: logging.Logger, level: int) -> None:
        super().__init__(level)
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info and not record.exc_text:
                fields["exc_text"] = _TRACEBACKS.formatException(record.exc_info)
            fields = {name: _sendable(value) for name, value in fields.items()}
            # A module that sets up its own handler has done so here too.
            own = list(map(_kind_of, handlers_of(self._logger)))
            if current.engine is not None:
                current.engine.send_log_record(pickle.dumps((self._logger.name, own, fields)))
        except Exception:
            self.handleError(record)


def _sendable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_sendable, value))
    if type(value) is dict:
        return {_sendable(key): _sendable(part) for key, part in value.items()}
    return value if type(value) in _PLAIN else str(value)


# In the driver. Handlers are the user's code, so they run on a thread of their own.

_waiting: queue.SimpleQueue[bytes | threading.Event] | None = None


def receive(pickled: bytes) -> None:
    global _waiting
    if _waiting is None:
        _waiting = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(_waiting,), name="tidegate-logs", daemon=True).start()
    deadline = time.monotonic() + _PATIENCE_S
    while _waiting.qsize() > _MAX_WAITING and time.monotonic() < deadline:
        time.sleep(0.001)
    _waiting.put(pickled)


def flush() -> None:
    """Return once all that has come is handled."""
    if _waiting is not None and threading.current_thread().name != "tidegate-logs":
        _waiting.put(done := threading.Event())
        done.wait(_PATIENCE_S)


def _serve(waiting: queue.SimpleQueue[bytes | threading.Event]) -> None:
    while True:
        if isinstance(each := waiting.get(), threading.Event):
            each.set()
            continue
        name, own, fields = pickle.loads(each)
        record = logging.makeLogRecord(fields)
        for handler in handlers_of(logging.getLogger(name)):
            if record.levelno >= handler.level and _kind_of(handler) not in own:
                with contextlib.suppress(Exception):  # A filter that fails loses only this record.
                    handler.handle(record)


def _forget() -> None:
    global _waiting
    _waiting = None


os.register_at_fork(after_in_child=_forget)
