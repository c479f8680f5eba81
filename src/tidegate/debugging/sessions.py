"""A worker's pdb session, from the wait for `tidegate debug` until the work goes on."""

from __future__ import annotations

import bdb
import contextlib
import dis
import io
import os
import pdb
import socket
import sys
import threading
import time
import traceback
from types import FrameType, TracebackType
from typing import Any

import msgspec

from tidegate._os import descriptors
from tidegate.debugging import sockets, user_tools
from tidegate.debugging.incidents import gist
from tidegate.debugging.stacks import users_frames
from tidegate.engine import current
from tidegate.limits import timeouts

_WAKE_EVERY_S = 0.5
"""A signal that another thread has taken, as that of a cancel may be, ends no wait."""
_SUSPENDING = dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]

_local = threading.local()


class _Terminal(io.TextIOBase):
    """pdb's input and output. Once the debugger has gone, it reads as ended and takes anything."""

    encoding = "utf-8"

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")

    def write(self, text: str) -> int:
        self._send(text.replace(sockets.READING, ""))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self._send(sockets.READING)
        try:
            return self._lines.readline().decode(errors="replace")
        except (OSError, ValueError):
            return ""

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(text.encode(errors="replace"), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._lines.close()
        self._connection.close()


class _Debugger(pdb.Pdb):
    def __init__(self, connection: socket.socket, outermost: FrameType | None) -> None:
        """The session ends when `outermost` does, or when no stop can follow."""
        terminal: Any = _Terminal(connection)
        self._terminal, self._outermost = terminal, outermost
        super().__init__(stdin=terminal, stdout=terminal, skip=["tidegate.*"], nosigint=True)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> Any:
        stack, index = super().get_stack(f, t)
        kept = users_frames(stack, lambda entry: _place(entry[0])) or stack
        return kept, kept.index(stack[index]) if stack[index] in kept else len(kept) - 1

    def interaction(self, *args: Any) -> None:
        with timeouts.paused():
            super().interaction(*args)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            trace = super().trace_dispatch(frame, event, arg)
        except BaseException:
            self.end()
            raise
        has_returned = event == "return" and frame.f_code.co_code[frame.f_lasti] not in _SUSPENDING
        if sys.gettrace() is None or (has_returned and frame is self._outermost):
            self.end()
            return None
        return trace

    def do_EOF(self, arg: str) -> bool:
        """Detach, and let the work go on."""
        self.clear_all_breaks()
        self.set_continue()
        return True

    def end(self) -> None:
        if getattr(_local, "debugger", None) is self:
            _local.debugger = None
            self.clear_all_breaks()
            self.set_continue()
        self._outermost = None
        self.forget()
        self._terminal.close()


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_code.co_filename, frame.f_code.co_name


def _users(stack: list[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    return users_frames(stack, lambda entry: _place(entry[0]))


def stop_in(frame: FrameType, folder: str) -> None:
    if (debugger := getattr(_local, "debugger", None)) is None:
        outermost, *_ = _users(list(traceback.walk_stack(frame))[::-1]) or [(frame, 0)]
        connection = _await_debugger(folder, frame, frame.f_lineno, "is at a breakpoint")
        debugger = _local.debugger = _Debugger(connection, outermost[0])
    elif sys.gettrace() is None:  # It was called from the prompt.
        return
    debugger.set_trace(frame)


def post_mortem(error: Exception, folder: str) -> None:
    stack = _users(list(traceback.walk_tb(error.__traceback__)))
    if not stack or isinstance(error, bdb.BdbQuit):
        return
    what = f"raised {gist(''.join(traceback.format_exception_only(error)))},"
    try:
        debugger = _Debugger(_await_debugger(folder, *stack[-1], what), None)
    except OSError as problem:  # The user's own error matters more.
        print(f"(tidegate) There can be no post-mortem: {problem}", file=sys.stderr)
        return
    try:
        debugger.reset()
        debugger.interaction(None, error.__traceback__)
    finally:
        debugger.clear_all_breaks()
        debugger.end()


def _await_debugger(folder: str, frame: FrameType, line: int, what: str) -> socket.socket:
    code, pid = frame.f_code, os.getpid()
    where = f"in {code.co_qualname} at {code.co_filename}:{line}".encode(errors="replace").decode()
    stop = sockets.Stop(pid, f"{_who()} (pid {pid}) {what} {where}", time.time())
    greeting = msgspec.json.encode(stop) + b"\n"
    with timeouts.paused(), sockets.listening(folder) as listener:
        _announce(where, stop)
        listener.settimeout(_WAKE_EVERY_S)
        while True:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                continue
            with contextlib.closing(connection), contextlib.suppress(OSError):
                if descriptors.peer_of(connection)[1] == os.geteuid():
                    connection.settimeout(sockets.GREETING_TIMEOUT_S)
                    connection.sendall(greeting, socket.MSG_NOSIGNAL)
                    if connection.recv(len(sockets.ATTACH)) == sockets.ATTACH:
                        connection.settimeout(None)
                        return connection.dup()


def _who() -> str:
    context = None if current.engine is None else current.engine.context()
    if context is None or not context.task_name:
        return "A worker"
    return f"{'Call' if context.actor_id else 'Task'} {context.task_name}"


def _announce(where: str, stop: sockets.Stop) -> None:
    if (engine := current.engine) is None:  # A worker's child.
        line = f"(tidegate) {stop.description}, and waits for: tidegate debug {stop.pid}"
        print(line, file=sys.stderr, flush=True)
        return
    context = engine.context()
    command = f"tidegate debug {stop.pid} --address {context.address}"
    if engine.name != "embedded":
        command += f" --engine {engine.name}"
    host = "" if engine.name == "embedded" else f" on {context.host}"
    engine.tell_driver(
        user_tools.STOP + where, f"{stop.description}, and waits{host} for: {command}"
    )
