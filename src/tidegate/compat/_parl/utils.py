"""The parts of `parl.utils` that remote programs use, for where PARL is not installed."""

from __future__ import annotations

import logging
import os
import socket

from tidegate.util import get_node_ip_address

_FORMAT = logging.Formatter("[%(asctime)s %(filename)s:%(lineno)d] %(message)s", "%m-%d %H:%M:%S")
_logger = logging.getLogger("tidegate.xparl")
_logger.propagate = False
_logger.setLevel(logging.INFO)
_logger.addHandler(logging.StreamHandler())
_logger.handlers[0].setFormatter(_FORMAT)

critical, debug, error, exception = (
    _logger.critical,
    _logger.debug,
    _logger.error,
    _logger.exception,
)
info, warning, set_level = _logger.info, _logger.warning, _logger.setLevel


def set_dir(dirname: str) -> None:
    """Also write to `log.log` in that folder. What is there already is kept."""
    os.makedirs(dirname, exist_ok=True)
    for old in _logger.handlers[1:]:
        _logger.removeHandler(old)
        old.close()
    _logger.addHandler(logging.FileHandler(os.path.join(dirname, "log.log"), encoding="utf-8"))
    _logger.handlers[1].setFormatter(_FORMAT)


def get_dir() -> str | None:
    files = (
        each.baseFilename for each in _logger.handlers if isinstance(each, logging.FileHandler)
    )
    return next(map(os.path.dirname, files), None)


def get_free_tcp_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def get_ip_address() -> str:
    return get_node_ip_address()
