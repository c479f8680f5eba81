"""The embedded cluster that one machine's submitted jobs share.

The first job starts a process that owns it. Each job holds a connection to that process, which ends
with the last of them, however they end.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from tidegate._os import descriptors
from tidegate._version import __version__
from tidegate.launch import children

_TIMEOUT_S = 60.0


def _name() -> str:
    """Workers run on the cluster's Python, so each environment has its own."""
    key = repr((os.geteuid(), tempfile.gettempdir(), sys.prefix, __version__))
    return f"\0tidegate-jobs-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


@contextlib.contextmanager
def shared_cluster() -> Iterator[str]:
    """Yield its address."""
    deadline = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as connection:
            if address := _join(connection):
                yield address
                return
        time.sleep(0.05)  # Its owner was just ending, or another job was just starting one.
    raise ConnectionError("The cluster that jobs share does not start. Its error is printed above.")


def _join(connection: socket.socket) -> str:
    with contextlib.suppress(OSError), socket.create_server(_name(), family=socket.AF_UNIX) as ours:
        subprocess.Popen(
            [*children.python_running(__name__), str(ours.fileno())],
            pass_fds=[ours.fileno()],
            stdin=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            preexec_fn=children.unblock_signals,
        )
    try:
        connection.settimeout(_TIMEOUT_S)
        connection.connect(_name())
        if descriptors.peer_of(connection)[1] == os.geteuid():
            return connection.recv(256).decode()
    except OSError:
        return ""
    raise PermissionError("Another user has taken the name of your jobs' cluster. Change TMPDIR.")


def _own(listener: socket.socket) -> None:
    from tidegate.embedded.forking.launch import HeadProcess
    from tidegate.embedded.startup import connect
    from tidegate.engine.specs import NodeSpec

    jobs: list[socket.socket] = []
    cluster = connect.own(HeadProcess(NodeSpec(), None, None, "object"))
    address = cluster.context().address
    with contextlib.ExitStack() as ending, listener:
        ending.callback(cluster.shutdown)
        while ready := select.select([listener, *jobs], [], [], None if jobs else _TIMEOUT_S)[0]:
            if address not in connect.addresses():  # It was killed. The next job starts one.
                return
            for each in ready:
                if each is not listener:
                    jobs.remove(each)
                    each.close()
                    continue
                jobs.append(job := listener.accept()[0])
                with contextlib.suppress(OSError):
                    if descriptors.peer_of(job)[1] == os.geteuid():
                        job.sendall(address.encode())
                    else:
                        job.shutdown(socket.SHUT_RDWR)
            if not jobs:
                return


if __name__ == "__main__":
    _own(socket.socket(fileno=int(sys.argv[1])))
