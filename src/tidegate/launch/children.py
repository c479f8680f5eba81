"""Passing signals on to a child, ending as it did, and leaving no descendant."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import NoReturn

from tidegate._os import processes

FORWARDED = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
}
_SI_KERNEL = 0x80
_KILL_TIMEOUT_S = 5.0


def forward_signals(child: subprocess.Popen[bytes]) -> None:
    """For a thread of its own. Every thread must have blocked the signals."""
    while True:
        got = signal.sigwaitinfo(FORWARDED)
        if got.si_code != _SI_KERNEL:  # What the terminal sends, it sends to the child too.
            child.send_signal(got.si_signo)


def unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)


def end_with(status: int) -> NoReturn:
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status)


def kill_descendants() -> None:
    """Return when all have gone. This process must have adopted orphans from the start."""
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while time.monotonic() < deadline:
        processes.signal_all(processes.descendants(os.getpid()), signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.005)


def python_running(module: str, python: str = sys.executable) -> list[str]:
    """With -P, no file in the working folder can stand in for a module of ours."""
    return [python, "-P", "-m", module]
