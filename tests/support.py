"""Helpers that tests, and the tasks that they run, share."""

import importlib.util
import os
import subprocess
import sys
import textwrap
import time

import psutil

MIB = 1 << 20
MARK = "TIDEGATE_TEST_MARK"


def eventually(condition, timeout_s=30):
    """Return `condition()` once it is true. Fail if it never is."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout_s} s"
        time.sleep(0.005)
    return result


class Flag:
    """A file that processes signal each other with, and that counts its signals."""

    def __init__(self, path):
        self.path = str(path)

    def set(self, text="set"):
        with open(self.path, "a") as file:
            file.write(f"{text}\n")

    def lines(self):
        if not os.path.exists(self.path):
            return []
        with open(self.path) as file:
            return file.read().splitlines()

    def wait(self, count=1, timeout_s=60):
        eventually(lambda: len(self.lines()) >= count, timeout_s)
        return self.lines()


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def marked_processes(name=None):
    """Return the processes that the current test started, at any remove."""
    found = []
    for process in psutil.process_iter():
        try:
            ours = process.environ().get(MARK) == os.environ[MARK] and process.pid != os.getpid()
            if ours and name in (None, process.name()):
                found.append(process)
        except psutil.Error:
            pass
    return found


def only_process(name):
    """Return the test's one process of this name.

    A child has its parent's name from the fork until it sets its own, so this waits for that.
    """

    def alone():
        found = marked_processes(name)
        return len(found) == 1 and found[0]

    return eventually(alone)


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def start_script(folder, source, **popen):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, write_script(folder, source)]
    return subprocess.Popen(command, text=True, **pipes, **popen)


def run_script(folder, source, status=0, **popen):
    """Run a program to its end, and return what it printed."""
    process = start_script(folder, source, **popen)
    out, err = process.communicate(timeout=150)
    assert process.returncode == status, out + err
    return subprocess.CompletedProcess(process.args, status, out, err)


def command(*arguments, status=0):
    """Run `tidegate ...`, and return what it printed."""
    full = [sys.executable, "-m", "tidegate", *map(str, arguments)]
    done = subprocess.run(full, capture_output=True, text=True, timeout=150)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr if status else done.stdout


def needs_namespace():
    import pytest  # Here, because workers import this module too.

    if os.environ.get("TIDEGATE_OFFLINE") != "1":
        pytest.skip(
            "Ray and collectives bind outward addresses: run under scripts/offline (make test)"
        )


def needs_ray():
    import pytest

    needs_namespace()
    if sys.version_info >= (3, 15) and importlib.util.find_spec("ray") is None:
        pytest.skip("Ray has no build for this Python")


def needs_module(name):
    """Skip without it. Unlike `importorskip`, this keeps it out of the tests' own process."""
    import pytest

    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{name} is not installed")


def embedded_only(engine, difference):
    """Skip on Ray. Each such difference has a row in the table of docs/clusters.md."""
    import pytest

    if engine != "embedded":
        pytest.skip(f"on Ray, {difference}")


def printed(capfd, *texts):
    """Return what has been printed, once it holds each of `texts`.

    This reads the files that `capfd` puts behind both descriptors. Its own `readouterr` rewinds
    and empties them, which loses what another thread writes meanwhile.
    """

    def so_far():
        return "\n".join(os.pread(fd, 16 * MIB, 0).decode(errors="replace") for fd in (1, 2))

    eventually(lambda: all(text in so_far() for text in texts))
    return so_far()
