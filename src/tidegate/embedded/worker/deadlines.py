"""Puts a worker's tasks under their `timeout_s`, which its node enforces."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.transport import fileio, sockets
from tidegate.embedded.transport.link import Link
from tidegate.limits import timeouts


def watched_stopwatch(cluster_folder: str, identity: wire.ClientIdentity) -> timeouts.Stopwatch:
    """Make this worker's stopwatch, and tell the node where its deadlines stand."""
    fd = timeouts.new_file()
    stopwatch = timeouts.Stopwatch(fd)
    link = Link(sockets.connect_patiently(cluster_folder, identity.node))
    try:
        link.send([wire.WatchDeadlines(identity.number, fileio.describe(fd))])
        link.drain()
    finally:
        link.close()
    return stopwatch
