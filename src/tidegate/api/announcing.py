"""Tells `tidegate run --report` of a session's start and its failure, and waits while it looks."""

from __future__ import annotations

import contextlib
import os

from tidegate.engine.protocol import Engine
from tidegate.exceptions import RayError

VARIABLE = "_TIDEGATE_ANNOUNCE"
"""Has the name of the abstract Unix socket on which the command listens."""
PROFILE_VARIABLE = "_TIDEGATE_PROFILE"
"""Set by `tidegate run --profile`."""
_TIMEOUT_S = 30.0


def announce(engine: Engine) -> None:
    _tell("init", engine, "")


def announce_failure(engine: Engine, error: str) -> None:
    """Shutting down cancels what waits, so the command takes its last look before that."""
    if VARIABLE in os.environ:
        with contextlib.suppress(RayError):
            engine.flush_output()
            # A Ray of our own leaves a last snapshot, with all that its tables have yet to get.
            _tell("look" if engine.name == "ray" and engine.owns_cluster else "end", engine, error)


def _tell(what: str, engine: Engine, text: str) -> None:
    if name := os.environ.get(VARIABLE):
        import socket

        # The command has ended, if this process outlives the program. Then nobody is to be told.
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(f"\0{name}")
            connection.sendall(f"{what} {engine.name} {engine.context().address} {text}".encode())
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
