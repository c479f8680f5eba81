"""Tells `tidegate run --report` of a cluster, and waits until it is watched."""

from __future__ import annotations

import contextlib
import os

from tidegate.engine.protocol import Engine

VARIABLE = "_TIDEGATE_ANNOUNCE"
"""Has the name of the abstract Unix socket on which the command listens."""
_TIMEOUT_S = 30.0


def announce(engine: Engine) -> None:
    if name := os.environ.get(VARIABLE):
        import socket

        # The command has ended, if this process outlives the program. Then nobody is to be told.
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(f"\0{name}")
            connection.sendall(f"{engine.name} {engine.context().address}\n".encode())
            connection.recv(1)
