"""The private folder that holds a cluster's sockets. Its name is the port in the address.

A cluster's processes hold a lock on its folder. One that nobody holds is stale, and is swept up.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator
from typing import Literal

HEAD_SOCKET = "head"

Origin = Literal["script", "object", "command"]
"""What started a cluster: `init`, a `Cluster`, or `tidegate start`. An empty file is named so."""

_LOCAL_HOSTS = ("", "localhost", "127.0.0.1", "::1", "[::1]", "0.0.0.0")


def temporary_folder() -> str:
    folder = os.environ.get("TMPDIR", "")
    return os.path.abspath(folder) if os.path.isdir(folder) else "/tmp"


def _base() -> str:
    return os.path.join(temporary_folder(), f"tidegate-{os.geteuid()}")


def open_private(path: str) -> int:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(fd)
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
        os.close(fd)
        raise PermissionError(
            f"{path} must belong to you and be closed to others (mode 700), because whoever can "
            "enter it can run code as you. Remove it, or set TMPDIR to a folder of your own."
        )
    return fd


@contextlib.contextmanager
def _locked_base(base: str) -> Iterator[None]:
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(base, 0o700)
        try:
            fd = open_private(base)
        except FileNotFoundError:  # The last cluster to stop removed it just now.
            continue
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            if os.path.isdir(base) and os.path.samestat(os.fstat(fd), os.stat(base)):
                yield
                return
        finally:
            os.close(fd)


def _is_live(path: str) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def _delete(path: str) -> None:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False):  # What Ray's libraries keep for a session.
                import shutil

                shutil.rmtree(entry)
            else:
                os.unlink(entry)
        os.rmdir(path)


def _sweep(base: str) -> None:
    for name in os.listdir(base):
        if not _is_live(os.path.join(base, name)):
            _delete(os.path.join(base, name))


def create(port: int | None, origin: Origin) -> tuple[str, int]:
    """Make a cluster's folder. Return its path, and the descriptor that holds its lock."""
    base = _base()
    with _locked_base(base):
        _sweep(base)
        taken = os.listdir(base)
        if str(port) in taken:
            raise ValueError(
                f"A cluster is running at localhost:{port} already. Connect to it, stop it with "
                f"`tidegate stop --address localhost:{port}`, or choose another port."
            )
        while port is None or str(port) in taken:
            port = 20_000 + int.from_bytes(os.urandom(4)) % 40_000
        path = os.path.join(base, str(port))
        return path, _make(path, origin)


def _make(path: str, origin: Origin) -> int:
    os.mkdir(path, 0o700)
    lock = open_private(path)
    fcntl.flock(lock, fcntl.LOCK_EX)
    _mark(path, origin)
    return lock


def _mark(path: str, origin: Origin) -> None:
    os.close(os.open(os.path.join(path, origin), os.O_CREAT, 0o600))


def restore(path: str, origin: Origin, lock: int) -> None:
    """Make a running cluster's folder again after it was deleted, and have `lock` hold that."""
    with _locked_base(os.path.dirname(path)):
        if not os.path.exists(path):
            new_lock = _make(path, origin)
            os.dup2(new_lock, lock, inheritable=False)
            os.close(new_lock)
        elif os.path.samestat(os.fstat(lock), os.stat(path)):
            _mark(path, origin)
        else:
            raise FileExistsError(f"another cluster has taken {path}")


def tidy(path: str) -> None:
    """Remove a stopped cluster's folder, and the folder above it if that was the last."""
    base = os.path.dirname(path)
    with contextlib.suppress(OSError), _locked_base(base):
        _sweep(base)
        os.rmdir(base)


def address_of(path: str) -> str:
    return f"localhost:{os.path.basename(path)}"


def running(origin: Origin | None = None) -> list[str]:
    """Return the folders of this user's clusters, newest first, but scripts' own ones last."""
    base, found = _base(), []
    with contextlib.suppress(FileNotFoundError):
        os.close(open_private(base))
        for name in os.listdir(base):
            path = os.path.join(base, name)
            with contextlib.suppress(FileNotFoundError):
                if _is_live(path) and os.path.exists(os.path.join(path, origin or HEAD_SOCKET)):
                    to_be_joined = not os.path.exists(os.path.join(path, "script"))
                    started_at = os.stat(os.path.join(path, HEAD_SOCKET)).st_mtime_ns
                    found.append((to_be_joined, started_at, path))
    return [path for *_, path in sorted(found, reverse=True)]


def wait_until_stopped(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH)
        finally:
            os.close(fd)
    tidy(path)


def log_path(path: str) -> str:
    """Return where a cluster from `tidegate start` has its log, which outlasts a crash."""
    return f"{path}.log"


def find(address: str, timeout_s: float = 0) -> str:
    """Return the folder of the running cluster that `address` names."""
    deadline = time.monotonic() + timeout_s
    while not (clusters := running()) and time.monotonic() < deadline:
        time.sleep(0.05)  # All were deleted, perhaps, and are about to be made again.
    if address == "auto" and clusters:
        return clusters[0]
    if address != "auto":
        port = port_of(address)
        for path in clusters:
            if os.path.basename(path) == str(port):
                return path
    others = f" Running now: {', '.join(map(address_of, clusters))}." if clusters else ""
    with contextlib.suppress(OSError):
        logs = {os.path.join(_base(), name) for name in os.listdir(_base()) if ".log" in name}
        if orphaned := sorted(logs - set(map(log_path, clusters))):
            others += f" One that ended badly left a log: {', '.join(orphaned)}."
    where = ": no tidegate program is running" if address == "auto" else f" at {address!r}"
    raise ConnectionError(
        f"No cluster of yours was found{where}.{others} A program has one while it runs, and "
        "`tidegate start --head` starts one that stays. Use the same user and the same TMPDIR."
    )


def port_of(address: str) -> int:
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65_536):
        raise ValueError(f"{address!r} is not an address. Give 'localhost:PORT' or 'auto'.")
    if host not in (*_LOCAL_HOSTS, socket.gethostname()):
        raise ConnectionError(
            f"{address!r} is on another host, and the embedded engine stays on one machine. "
            "For a Ray cluster, pass engine='ray'. For a cluster here, give 'localhost:PORT'."
        )
    return int(port)


def unlink(folder: str, name: str | int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, str(name)))
