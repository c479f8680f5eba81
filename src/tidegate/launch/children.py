"""Passing signals on to a child, ending as it did, and leaving no descendant."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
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
_WITNESS = """
import os, signal, time
while asked := os.read(0, 1):
    got = signal.sigtimedwait(asked, 0) or time.sleep(0.02) or signal.sigtimedwait(asked, 0)
    os.write(1, b"%d" % (got.si_pid if got else -1))
"""
"""Takes the signal that it is asked about, and names the sender, who may be going round a list."""


class _Witness:
    """An idle process beside the child. Only so can we tell a signal to the group from our own.

    It inherits our blocked signals, and ends when we do. Its command line does not name us, so
    that `pkill -f tidegate` is not taken for a signal to all.
    """

    def __init__(self) -> None:
        self._link, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
            )

    def has_had(self, got: signal.struct_siginfo) -> bool:
        is_from_terminal = got.si_code == _SI_KERNEL
        try:
            self._link.send(bytes([got.si_signo]))
            sender = int(self._link.recv(32))
        except (OSError, ValueError):  # It has been killed, or could not start.
            return is_from_terminal and got.si_signo != signal.SIGHUP
        return sender >= 0 if is_from_terminal else sender == got.si_pid


def forward_signals(child: subprocess.Popen[bytes]) -> None:
    """For a thread of its own. Every thread must have blocked the signals."""
    witness = _Witness()
    while True:
        got = signal.sigwaitinfo(FORWARDED)
        if not (witness.has_had(got) and _is_in_our_group(child)):
            child.send_signal(got.si_signo)
        elif again := signal.sigtimedwait({got.si_signo}, 0):  # `timeout` signals us, then all.
            witness.has_had(again)


def _is_in_our_group(child: subprocess.Popen[bytes]) -> bool:
    try:
        return os.getpgid(child.pid) == os.getpgrp()
    except ProcessLookupError:
        return False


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
