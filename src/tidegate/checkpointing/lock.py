"""One process at a time has an actor's folder: by a lock, and between hosts by turns."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

from tidegate import _turns

_POLL_S = 0.01


class Lock:
    def __init__(self, folder: str, patience_s: float) -> None:
        """An earlier holder may be on its way out, so this waits for it."""
        self._folder = folder
        self.turn: _turns.Turn | None = None
        self._file = open(os.path.join(folder, "lock"), "ab", buffering=0)  # noqa: SIM115
        deadline = time.monotonic() + patience_s
        while not self._take():
            if time.monotonic() > deadline:
                self._file.close()
                raise self._in_use()
            time.sleep(_POLL_S)

    def _take(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # A file system without locks.
            pass
        if _turns.are_needed(self._folder):
            try:
                turn = _turns.Turn(self._folder)
                turn.take()
            except _turns.InUseError:
                return False
            self.turn = turn
        return True

    def keep(self) -> None:
        """Call this before each write, and about once a second."""
        if self.turn is not None and not self.turn.take():
            self.turn = None
            self.release()
        if self._file.closed:
            raise self._in_use()

    def _in_use(self) -> OSError:
        return _turns.InUseError(
            f"Another actor is using {self._folder}. Wait for its program to end, or give this "
            "one another checkpoint_dir or name."
        )

    def release(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._file:
            turn, self.turn = self.turn, None
            if turn is not None and turn.take():  # So that the next host need not wait.
                os.unlink(os.path.join(self._folder, _turns.FILE_NAME))
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A forked child would keep it.
