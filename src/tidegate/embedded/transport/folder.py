"""The private folder that holds a cluster's sockets. Its name is the port in the address.

A cluster's processes hold a listening socket in it, its lock, which nobody accepts on. A folder
whose lock refuses connections is stale, and is swept up. This needs no `flock`, which some file
systems lack. A socket means nothing to another host that shares the folder, so its name says whose
it is.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import socket
import stat
import time
from typing import Literal

from tidegate._os import descriptors
from tidegate._os.calls import read_file

HEAD_SOCKET = "head"

Origin = Literal["script", "object", "command"]
"""What started a cluster: `init`, a `Cluster`, or `tidegate start`. An empty file is named so."""

_LOCK = re.compile(r"lock-\w+-(\w*)-(.*)")
"""A random word, and then `_this_host`."""
_UNFINISHED = ".new"
_LOCAL_HOSTS = ("", "localhost", "127.0.0.1", "::1", "[::1]", "0.0.0.0")


def temporary_folder() -> str:
    folder = os.environ.get("TMPDIR", "")
    return os.path.abspath(folder) if os.path.isdir(folder) else "/tmp"


def _base() -> str:
    """Versions that tell a stale folder in different ways must not share this one."""
    return os.path.join(temporary_folder(), f"tidegate-clusters-{os.geteuid()}")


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


@functools.cache
def _this_host() -> tuple[str, str]:
    """A restart changes the first, and a container the second."""
    boot = read_file("/proc/sys/kernel/random/boot_id").decode()[:8]
    return boot, re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)[:56]


def _other_host(names: list[str]) -> str | None:
    boot, host = _this_host()
    locks = filter(None, map(_LOCK.fullmatch, names))
    return next((lock[2] for lock in locks if lock[1] != boot and lock[2] != host), None)


def _is_held(folder_fd: int, names: list[str]) -> bool:
    """With no lock in it, as after a cleaner's visit, the head's own socket tells."""
    for name in list(filter(_LOCK.fullmatch, names)) or [HEAD_SOCKET]:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(descriptors.short_path(folder_fd, name)) in (0, errno.EAGAIN):
                return True
    return False


def _is_live(path: str) -> bool:
    with contextlib.suppress(OSError), descriptors.opened_folder(path) as fd:
        return _is_held(fd, os.listdir(fd))
    return False


def _delete_if_stale(path: str) -> None:
    """All goes through one descriptor, since a new folder may take the name at any moment."""
    with contextlib.suppress(OSError), descriptors.opened_folder(path) as fd:
        names = os.listdir(fd)
        is_new = path.endswith(_UNFINISHED) and os.fstat(fd).st_mtime > time.time() - 3600
        if is_new or _other_host(names) or _is_held(fd, names):
            return
        for name in sorted(names, key=lambda name: bool(_LOCK.fullmatch(name))):
            try:
                os.unlink(name, dir_fd=fd)
            except FileNotFoundError:  # Another sweeps too.
                pass
            except IsADirectoryError:  # What Ray's libraries keep for a session.
                import shutil

                shutil.rmtree(name, dir_fd=fd)
        os.rmdir(path)


def _sweep(base: str) -> None:
    for name in os.listdir(base):
        _delete_if_stale(os.path.join(base, name))


def create(port: int | None, origin: Origin) -> tuple[str, int]:
    """Make a cluster's folder. Return its path, and the descriptor that holds its lock."""
    base = _base()
    with contextlib.suppress(FileNotFoundError):
        os.close(open_private(base))
        _sweep(base)
    while True:
        path = os.path.join(base, str(port or 20_000 + int.from_bytes(os.urandom(4)) % 40_000))
        try:
            return path, _make(path, origin)
        except FileExistsError:
            if port is not None:
                raise ValueError(_why_taken(path)) from None


def _why_taken(path: str) -> str:
    address = address_of(path)
    with contextlib.suppress(OSError):
        if host := _other_host(os.listdir(path)):
            return (
                f"The host {host}, which shares {path}, has a cluster at {address}. Choose "
                "another port, or set TMPDIR to a folder of this host's own."
            )
    return (
        f"A cluster is running at {address} already. Connect to it, stop it with "
        f"`tidegate stop --address {address}`, or choose another port."
    )


def _make(path: str, origin: Origin) -> int:
    """The folder gets its name only once it is locked, and only if no other has that name."""
    base = os.path.dirname(path)
    draft = os.path.join(base, os.urandom(8).hex() + _UNFINISHED)
    while not os.path.isdir(draft):
        with contextlib.suppress(FileExistsError):
            os.mkdir(base, 0o700)
        with contextlib.suppress(FileNotFoundError):  # The last cluster to stop removed it.
            os.close(open_private(base))
            os.mkdir(draft, 0o700)
    with contextlib.ExitStack() as undo:
        undo.callback(_discard, draft)
        lock = _lock(draft, origin)
        undo.callback(os.close, lock)
        try:
            os.rename(draft, path)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                raise FileExistsError(f"another cluster has taken {path}") from None
            raise
        undo.pop_all()
    return lock


def _discard(draft: str) -> None:
    import shutil

    shutil.rmtree(draft, ignore_errors=True)


def _lock(path: str, origin: Origin) -> int:
    name = "lock-{}-{}-{}".format(os.urandom(4).hex(), *_this_host())
    with descriptors.opened_folder(path) as fd, socket.socket(socket.AF_UNIX) as lock:
        lock.bind(descriptors.short_path(fd, name))
        lock.listen(0)
        _mark(path, origin)
        return lock.detach()


def _mark(path: str, origin: Origin) -> None:
    os.close(os.open(os.path.join(path, origin), os.O_CREAT, 0o600))


def lock_name(lock: int) -> str:
    with socket.socket(fileno=os.dup(lock)) as copy:
        return os.path.basename(str(copy.getsockname()))


def restore(path: str, origin: Origin, lock: int) -> None:
    """Make a running cluster's folder again after it was deleted, and have `lock` hold that."""
    locks = list(filter(_LOCK.fullmatch, os.listdir(path))) if os.path.exists(path) else None
    if not locks:
        new_lock = _make(path, origin) if locks is None else _lock(path, origin)
        os.dup2(new_lock, lock, inheritable=False)
        os.close(new_lock)
    elif lock_name(lock) in locks:
        _mark(path, origin)
    else:
        raise FileExistsError(f"another cluster has taken {path}")


def tidy(path: str) -> None:
    """Remove a stopped cluster's folder, and the folder above it if that was the last."""
    base = os.path.dirname(path)
    with contextlib.suppress(OSError):
        os.close(open_private(base))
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
    with contextlib.suppress(FileNotFoundError), descriptors.opened_folder(path) as fd:
        while _is_held(fd, os.listdir(fd)):
            time.sleep(0.002)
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
