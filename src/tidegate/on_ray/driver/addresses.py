"""Whether Ray's head can be reached."""

from __future__ import annotations

import socket

_REACH_TIMEOUT_S = 5.0


def reach(address: str) -> None:
    """Ray would try an address that nobody answers for many minutes."""
    host, _, port = address.rpartition(":")
    if not (
        host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65_536
    ):
        raise ValueError(f"{address!r} is not an address. Give 'HOST:PORT' or 'auto'.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _REACH_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise ConnectionError(
            f"No Ray cluster answers at {address} ({error}). Give the address that `ray start "
            "--head` printed, and check that no firewall is in between. For a cluster from "
            "`tidegate start`, use engine='embedded'."
        ) from None
