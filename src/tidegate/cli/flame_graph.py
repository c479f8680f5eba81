"""`tidegate run --flame-graph`: py-spy, on a program and all the processes below it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path

import click

from tidegate.launch.notices import say

_TIMEOUT_S = 60.0


class FlameGraph:
    def __init__(self, path: Path) -> None:
        places = os.pathsep.join((sysconfig.get_path("scripts"), *os.get_exec_path()))
        if (tool := shutil.which("py-spy", path=places)) is None:
            raise click.ClickException("--flame-graph needs py-spy. Install tidegate[profile].")
        self._tool, self._path = tool, path
        self._part = path.with_name(f".{path.name}.{os.getpid()}")
        self._process: subprocess.Popen[str] | None = None

    def start(self, pid: int) -> None:
        """It samples without stopping anybody, and in a session that Ctrl-C does not reach."""
        options = "--subprocesses", "--nonblocking", f"--pid={pid}", f"--output={self._part}"
        self._process = self._process or subprocess.Popen(
            [self._tool, "record", *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )

    def finish(self) -> bool:
        """Return whether the graph has been written."""
        problem = "The program started no cluster."
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)
            try:
                problem = self._process.communicate(timeout=_TIMEOUT_S)[1].strip()
            except subprocess.TimeoutExpired:
                self._process.kill()
                problem = "py-spy did not end."
        if self._part.exists() and self._part.stat().st_size:
            self._part.replace(self._path)
            say(f"The flame graph is in {self._path}")
            return True
        self._part.unlink(missing_ok=True)
        say(f"There is no flame graph. {problem}")
        return False
