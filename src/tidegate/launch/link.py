"""The command's end of the link to one agent."""

from __future__ import annotations

import contextlib
import queue
import re
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from tidegate.launch import children, messages
from tidegate.launch.hosts import Host

M = TypeVar("M")
_MAX_ERROR_LINES = 10
_RAYS_WARNING = re.compile(r"\[\S+ \S+ [IW] \d+ \d+\]")


class HostError(ConnectionError):
    """Its text names the host."""


class Link:
    """Make it on a thread that has blocked `children.FORWARDED`."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[messages.Message | None] = queue.SimpleQueue()
        self._errors: deque[str] = deque(maxlen=_MAX_ERROR_LINES)
        self._has_spoken = False
        command = host.command(children.python_running("tidegate.launch.agent", host.python))
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the program, which may need its hosts yet.
                preexec_fn=children.unblock_signals,
            )
        except FileNotFoundError:
            raise HostError(f"{host.name} cannot be reached: install {command[0]} here.") from None
        self._error_reader = _start(self._read_errors)
        _start(self._write)
        _start(self._read)

    def send(self, message: messages.Message) -> None:
        self._outbox.put(messages.encode(message))

    def expect(self, kind: type[M], timeout_s: float | None) -> M:
        try:
            message = self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            raise self._error(f"has not answered for {timeout_s:g} s") from None
        if isinstance(message, kind):
            return message
        if isinstance(message, messages.Failed):
            raise HostError(f"{self.host.name} {message.reason}")
        self._error_reader.join(1)
        raise self._error("was lost" if self._has_spoken else "could not be started")

    def _error(self, what: str) -> HostError:
        host, said = self.host, " ".join(self._errors)
        if self._has_spoken:
            advice = ""
        elif host.slurm_id is None and self._process.poll() in (None, 255):
            what = "cannot be reached"
            advice = f"`ssh {host.name} true` must work with no prompt. Or leave the host out."
        else:
            advice = (
                f"It needs {host.python}, with `tidegate[ray]` installed. "
                "--python names another interpreter."
            )
        return HostError(f"{host.name} {what}{f' ({said})' if said else ''}. {advice}".strip())

    def close(self) -> None:
        self._outbox.put(None)

    def wait(self, timeout_s: float) -> None:
        """An agent that hears nothing more ends by itself. srun passes SIGTERM on, as a kill."""
        for end in (self._process.terminate, self._process.kill):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout_s if self._has_spoken else min(timeout_s, 1))
                return
            end()
            timeout_s = 1
        self._process.wait()

    def _write(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while True:
                try:
                    line = self._outbox.get(timeout=messages.BEAT_EVERY_S)
                except queue.Empty:
                    line = messages.BEAT
                if line is None:
                    return
                pipe.write(line)
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for message in filter(None, map(messages.decode, pipe)):
                self._has_spoken = True
                self._inbox.put(message)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._inbox.put(None)

    def _read_errors(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            lines = (line.decode(errors="replace").strip() for line in pipe)
            self._errors.extend(line for line in lines if not _RAYS_WARNING.match(line))


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread
