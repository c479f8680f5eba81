"""What reaches a program that runs below processes of ours."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import eventually, marked_processes

REPORTING = [sys.executable, "-m", "tidegate", "run", "--report", "run.html"]
GUARDING = [sys.executable, "-c"]
GUARDING += [
    """
import signal, sys, threading
from tidegate.launch import children, program
signal.pthread_sigmask(signal.SIG_BLOCK, children.FORWARDED)
below = program.Program(sys.argv[1:], None).process
threading.Thread(target=children.forward_signals, args=(below,), daemon=True).start()
children.end_with(below.wait())
"""
]
ECHOING = """
import signal
heard = {signal.SIGINT, signal.SIGUSR1, signal.SIGHUP}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print(input(), flush=True)
while (number := signal.sigwait(heard)) != signal.SIGHUP:
    print(number.name, flush=True)
exit(5)
"""


@pytest.mark.parametrize("above", [[], GUARDING], ids=["report", "as-on-hosts"])
def test_each_signal_reaches_the_program_once(tmp_path, above):
    """The command leads its session, as under `ssh -t`, so a hangup is sent to it alone."""
    keys, terminal = os.openpty()
    with subprocess.Popen(
        [*above, *REPORTING, "-c", ECHOING],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: (out := os.dup(1), os.login_tty(terminal), os.dup2(out, 1)),
    ) as running:
        os.close(terminal)
        try:
            os.write(keys, b"typed\n")
            assert running.stdout.readline() == "typed\n"
            running.send_signal(signal.SIGUSR1)
            assert running.stdout.readline() == "SIGUSR1\n"
            for interrupt in (
                lambda: os.killpg(running.pid, signal.SIGINT),
                lambda: running.send_signal(signal.SIGINT),
                lambda: os.write(keys, b"\x03"),
            ):
                interrupt()
                assert running.stdout.readline() == "SIGINT\n"
                running.send_signal(signal.SIGUSR1)  # A second SIGINT would be ahead of it.
                assert running.stdout.readline() == "SIGUSR1\n"
            os.close(keys)
            assert running.wait(20) == 5
        finally:
            running.kill()
    eventually(lambda: not marked_processes())
