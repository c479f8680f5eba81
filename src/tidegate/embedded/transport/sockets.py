"""Unix sockets in a cluster's folder."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator

from tidegate._os import descriptors
from tidegate.embedded import wire
from tidegate.embedded.transport import folder
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.poller import Poller
from tidegate.exceptions import RaySystemError

CHECK_EVERY_S = 1.0
"""The head looks this often whether a cleaner of temporary files has deleted any socket."""
RESTORE_TIMEOUT_S = 3 * CHECK_EVERY_S


@contextlib.contextmanager
def _socket_at(cluster_folder: str, name: str | int) -> Iterator[tuple[socket.socket, str]]:
    fd = folder.open_private(cluster_folder)
    try:
        endpoint = socket.socket(socket.AF_UNIX)
        try:
            yield endpoint, descriptors.short_path(fd, str(name))
        except BaseException:
            endpoint.close()
            raise
    finally:
        os.close(fd)


def connect(cluster_folder: str, name: str | int) -> socket.socket:
    while True:
        try:
            with _socket_at(cluster_folder, name) as (connection, path):
                connection.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
                connection.connect(path)
        except OSError as error:
            if error.errno != errno.EMFILE or not descriptors.raise_limit():
                raise
        else:
            descriptors.keep_room_above(connection.fileno())
            return connection


def connect_patiently(cluster_folder: str, name: str | int) -> socket.socket:
    """Connect to a process that is known to be alive, and so makes a deleted socket again."""
    deadline = time.monotonic() + RESTORE_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            return connect(cluster_folder, name)
        except FileNotFoundError:
            time.sleep(0.02)
    raise RaySystemError(
        f"The cluster's sockets were deleted from the folder {cluster_folder}, and have not come "
        "back. Set TMPDIR to a folder that nothing cleans, and start again."
    )


class Listener:
    """Accepts connections of this user. One for which there is no descriptor is told so."""

    def __init__(
        self,
        poller: Poller,
        cluster_folder: str,
        name: str | int,
        title: str,
        on_link: Callable[[Link], object],
    ) -> None:
        self._poller, self._folder, self._name = poller, cluster_folder, name
        self._title, self._on_link = title, on_link
        self._reserve: int | None = os.open("/", os.O_PATH)
        self._quiet_until = 0.0
        self._socket = self._listen()

    def _listen(self) -> socket.socket:
        with _socket_at(self._folder, self._name) as (listener, path):
            listener.bind(path)
            listener.listen(4096)
            listener.setblocking(False)
        self._poller.register(listener.fileno(), self._accept)
        return listener

    def restore(self) -> None:
        """Listen anew, if the socket has been deleted."""
        try:
            listener = self._listen()
        except OSError:  # It is still there, or the folder has gone again, as the head will see.
            return
        while self._accept():
            pass
        self._poller.unregister(self._socket.fileno())
        self._socket.close()
        self._socket = listener

    def _accept(self) -> bool:
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return False
        except OSError as error:
            if error.errno != errno.EMFILE or not descriptors.raise_limit():
                self._turn_away(error)
            return False
        descriptors.keep_room_above(connection.fileno())
        if descriptors.peer_of(connection)[1] == os.geteuid():
            self._on_link(Link(connection))
        else:
            connection.close()
        return True

    def _turn_away(self, error: OSError) -> None:
        text = descriptors.explain_shortage(error, f"{self._title} (pid {os.getpid()})")
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + 10
            print(f"(tidegate) A connection was refused. {text}", file=sys.stderr, flush=True)
        if self._reserve is not None:
            os.close(self._reserve)
            self._reserve = None
        try:
            with contextlib.closing(Link(self._socket.accept()[0])) as link:
                link.send([wire.Reply(0, b"", wire.Failure("ConnectionError", text))])
            self._reserve = os.open("/", os.O_PATH)
        except OSError:  # Another thread took the descriptor. The connection waits for the next.
            time.sleep(0.01)
