"""Runs the user's program below a small process that ends all that the program has started.

It does so when the program ends, and when the command that started it does, even by SIGKILL.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from tidegate._os import processes
from tidegate.launch import children


class Program:
    """Make it while `children.FORWARDED` are blocked. `process` ends as the program does."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        theirs, self._lifeline = os.pipe()
        os.set_inheritable(theirs, True)
        self.process = subprocess.Popen(
            [*children.python_running(__name__), str(theirs), *command],
            env=environment,
            close_fds=False,
        )
        os.close(theirs)

    def kill(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # It has ended.
            os.write(self._lifeline, b"\n")


def _guard(lifeline: int, command: Sequence[str]) -> None:
    own_pid = os.getpid()

    def prepare() -> None:
        processes.die_with_parent(own_pid)
        children.unblock_signals()

    def kill_when_told() -> None:
        os.read(lifeline, 1)
        child.kill()

    os.set_inheritable(lifeline, False)
    processes.adopt_orphans()
    child = subprocess.Popen(command, close_fds=False, preexec_fn=prepare)
    threading.Thread(target=children.forward_signals, args=(child,), daemon=True).start()
    threading.Thread(target=kill_when_told, daemon=True).start()
    with contextlib.suppress(ChildProcessError):  # Passing a signal on may have reaped it.
        while child.returncode is None:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            if ended is None or ended.si_pid == child.pid:
                break
            os.waitpid(ended.si_pid, 0)  # An orphan.
    status = child.wait()
    children.kill_descendants()
    children.end_with(status)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), sys.argv[2:])
