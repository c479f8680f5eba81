"""Has workers flush their files before their driver leaves, after which Ray kills them.

Ray has no call that reaches an idle worker. So the driver holds a lock on a file, for which a
thread of each worker on its host waits. Workers hold a lock on a second file until they are done.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import threading
import time

import ray

from tidegate._os import files

_TIMEOUT_S = 2.0
_RAY_ENDS = b"ends"


def _paths() -> tuple[str, str]:
    folder = ray._private.worker._global_node.get_session_dir_path()
    stem = os.path.join(folder, f"tidegate-{ray.get_runtime_context().get_job_id()}")
    return f"{stem}.running", f"{stem}.unflushed"


def enter_worker() -> None:
    rays_own = files.open_for_writing()
    atexit.register(files.flush_all, finish=True, ignored=rays_own)
    with contextlib.suppress(OSError):  # The driver is on another host, or has left.
        running, unflushed = (os.open(path, os.O_RDONLY) for path in _paths())
        fcntl.flock(unflushed, fcntl.LOCK_SH | fcntl.LOCK_NB)

        def flush_at_the_end() -> None:
            fcntl.flock(running, fcntl.LOCK_SH)
            # Where Ray goes on, this may be a detached actor, which still needs its files.
            files.flush_all(finish=os.read(running, 16) == _RAY_ENDS, ignored=rays_own)
            fcntl.flock(unflushed, fcntl.LOCK_UN)

        threading.Thread(target=flush_at_the_end, name="tidegate-flush", daemon=True).start()


class Flusher:
    """The driver's half."""

    def __init__(self) -> None:
        self._paths = _paths()
        self._fds: list[int] = []
        with contextlib.suppress(OSError):  # The folder belongs to whoever started Ray.
            self._fds.append(os.open(self._paths[0], os.O_RDWR | os.O_CREAT, 0o644))
            fcntl.flock(self._fds[0], fcntl.LOCK_EX)
            self._fds.append(os.open(self._paths[1], os.O_RDWR | os.O_CREAT, 0o644))

    def flush_workers(self) -> None:
        fds, self._fds = self._fds, []
        with contextlib.suppress(OSError, ValueError):
            running, unflushed = fds
            node = ray._private.worker._global_node
            os.write(running, _RAY_ENDS if node is not None and node.is_head() else b"")
            fcntl.flock(running, fcntl.LOCK_UN)
            wait_for_lock(unflushed, _TIMEOUT_S)
        for fd, path in zip(fds, self._paths, strict=False):
            os.close(fd)
            with contextlib.suppress(OSError):
                os.unlink(path)


def wait_for_lock(fd: int, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.002)
