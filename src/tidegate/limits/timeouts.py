"""`timeout_s`: a worker keeps its deadline in shared memory, and another process watches that.

So a timed call costs little more than two writes to memory, and stopping it needs neither the GIL
nor its consent. The watcher first sends a signal, on which faulthandler writes the stacks behind
the deadline.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import math
import mmap
import os
import re
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any, TypeVar

from tidegate import _import_hooks, _libraries
from tidegate._os import pages
from tidegate.serialization import command_output
from tidegate.serialization.frames import parse_dump

T = TypeVar("T")

_DEADLINE, _SUSPECTED, _THREAD = range(3)
"""The file's first words, as floats. Only the watcher writes `_SUSPECTED`."""
_WORDS = struct.Struct("3d")
_SIGNAL = signal.SIGRTMIN + 7
_LOOK_EVERY_S = 0.05
_STACK_POLL_S = 0.005
_STACK_TIMEOUT_S = 1.0
_KILL_TIMEOUT_S = 60.0
_MAX_STACK_BYTES = 1 << 20
_LAST_FRAME = re.compile(r'timeouts\.py", line \S+ in (run|call|_steps)\n|\n  \.\.\.')
"""Our call of the user's function, or the mark of a stack that is too deep to be written whole."""

stopwatch: Stopwatch | None = None
"""This worker's, while it runs a task that has a timeout."""
_made: list[Stopwatch] = []


def new_file() -> int:
    return pages.anonymous_file("tidegate-deadline", pages.PAGE_BYTES)


def _write_output(fd: int, _: int, frame: FrameType | None) -> None:
    """It follows the stacks, between two NULs, if the thread can still run Python."""
    os.write(fd, f"\0{command_output.of_waiting(frame)}\0".encode())


class Stopwatch:
    """The worker's side. Make it, and use it, on the thread that runs tasks."""

    def __init__(self, fd: int) -> None:
        self.timeout_s = math.inf
        self._words = memoryview(mmap.mmap(fd, pages.PAGE_BYTES)).cast("d")
        self._words[_THREAD] = threading.get_ident()
        os.lseek(fd, pages.PAGE_BYTES, os.SEEK_SET)
        with contextlib.suppress(ValueError):  # This is not the main thread.
            signal.signal(_SIGNAL, functools.partial(_write_output, fd))
        is_handled = callable(signal.getsignal(_SIGNAL))
        faulthandler.register(_SIGNAL, fd, all_threads=True, chain=is_handled)
        hook = functools.partial(command_output.keep_in_reach, lambda: bool(self._words[_DEADLINE]))
        _import_hooks.when_imported("subprocess", hook, "timeout")
        _made.append(self)

    def start(self, timeout_s: float) -> None:
        self._words[_DEADLINE] = time.monotonic() + timeout_s

    def stop(self) -> None:
        """Past the deadline this never returns: the watcher's signal may have ended a wait in C,
        and what the call made of that is no result."""
        words = self._words
        if 0 < words[_DEADLINE] <= time.monotonic():
            time.sleep(_KILL_TIMEOUT_S)
            os.write(2, b"A call has passed its timeout_s, and nothing has come to stop it.\n")
            os._exit(1)
        words[_DEADLINE] = 0
        while words[_SUSPECTED]:  # The watcher's kill must not hit the next call.
            time.sleep(_STACK_POLL_S)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        deadline = self._words[_DEADLINE]
        if not deadline or self._words[_THREAD] != threading.get_ident():
            yield
            return
        left_s = deadline - time.monotonic()
        self.stop()
        try:
            yield
        finally:
            self.start(left_s)

    def run(self, timeout_s: float, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a task's function. It may `pause`, and then time parts of itself."""
        global stopwatch
        self.timeout_s, stopwatch = timeout_s, self
        try:
            self.start(timeout_s)
            result = function(*args, **kwargs)
        finally:
            stopwatch = None
            self.stop()
        return self._steps(timeout_s, result) if type(result) is GeneratorType else result

    def _steps(self, timeout_s: float, items: Iterable[T]) -> Iterator[T]:
        """Give a generator its time for all steps together, without its waits for the reader."""
        iterator, left_s = iter(items), timeout_s
        try:
            while True:
                began = time.monotonic()
                try:
                    self.start(left_s)
                    item = next(iterator)
                except StopIteration:
                    return
                finally:
                    self.stop()
                left_s -= time.monotonic() - began
                yield item
                del item
        finally:
            getattr(iterator, "close", bool)()


def pause() -> None:
    """In a task that wraps the user's function: what follows is not the user's time."""
    if stopwatch is not None:
        stopwatch.stop()


def paused() -> contextlib.AbstractContextManager[None]:
    """Keep this time, as that at a debugger's prompt, out of the running task's timeout."""
    return _made[-1].paused() if _made else contextlib.nullcontext()


def timed(function: Callable[..., T]) -> Callable[..., T]:
    """Give each call of `function` the whole timeout of the running task, if that has one."""
    watch = stopwatch
    if watch is None:
        return function
    timeout_s, start, stop = watch.timeout_s, watch.start, watch.stop

    def call(*args: Any, **kwargs: Any) -> T:
        start(timeout_s)
        try:
            return function(*args, **kwargs)
        finally:
            stop()

    return call


class _Watched:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.suspected: tuple[float, float] | None = None
        """The deadline that has passed, and when to stop waiting for the stack."""
        self.stacks_at = 0


class Watchdog:
    """The watcher's side. It has no thread: its owner calls `check` at `next_check`."""

    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}
        self.next_check = math.inf

    def watch(self, pid: int, fd: int) -> None:
        """Take over a descriptor of the worker's file."""
        self.forget(pid)
        self._watched[pid], self.next_check = _Watched(fd), 0.0
        _set_suspected(fd, False)  # By an earlier watcher.

    def forget(self, pid: int) -> None:
        if (watched := self._watched.pop(pid, None)) is not None:
            os.close(watched.fd)

    def check(self, now: float) -> list[tuple[int, str]]:
        """Return each process that must now be killed, and where it was. It is then forgotten."""
        overdue = []
        self.next_check = now + _LOOK_EVERY_S if self._watched else math.inf
        for pid, watched in list(self._watched.items()):
            deadline, _, thread = _WORDS.unpack(os.pread(watched.fd, _WORDS.size, 0))
            if watched.suspected is not None and watched.suspected[0] != deadline:
                watched.suspected = None  # The call has ended just in time.
                _set_suspected(watched.fd, False)
            if not deadline or deadline > now:
                self.next_check = min(self.next_check, deadline or math.inf)
            elif (stack := self._suspect(pid, watched, deadline, int(thread), now)) is None:
                self.next_check = min(self.next_check, now + _STACK_POLL_S)
            else:
                overdue.append((pid, stack))
                self.forget(pid)
        return overdue

    def _suspect(
        self, pid: int, watched: _Watched, deadline: float, thread: int, now: float
    ) -> str | None:
        """Return where the thread is once that is written whole, or has failed to come."""
        if watched.suspected is None:
            watched.suspected = deadline, now + _STACK_TIMEOUT_S
            watched.stacks_at = os.fstat(watched.fd).st_size
            _set_suspected(watched.fd, True)
            try:
                os.kill(pid, _SIGNAL)
            except (ProcessLookupError, PermissionError):
                pass
            return None
        text = os.pread(watched.fd, _MAX_STACK_BYTES, watched.stacks_at).decode(errors="replace")
        stacks, *output = text.lstrip("\0").split("\0")
        own = next((s for s in stacks.split("\n\n") if f"{thread:x}" in s.partition("\n")[0]), "")
        is_whole = _LAST_FRAME.search(own) and (len(output) > 1 or " in _communicate\n" not in own)
        if not is_whole and now < watched.suspected[1]:
            return None
        return "\n".join(filter(None, [_users_stack(own), *output[:1]]))


def _set_suspected(fd: int, is_suspected: bool) -> None:
    os.pwrite(fd, struct.pack("d", is_suspected), 8 * _SUSPECTED)


def _users_stack(stack: str) -> str:
    """Turn faulthandler's lines for one thread into those of a traceback."""
    import linecache

    frames = parse_dump(stack)
    # Inward from our call of the user's function, and not into our `get`.
    while frames and _libraries.is_our_file(frames[0][0]):
        del frames[0]
    ours = (at for at, (path, _, _) in enumerate(frames) if path == __file__)
    lines = []
    for path, line, name in reversed(frames[: next(ours, None)]):
        if not _libraries.is_our_file(path):
            lines.append(f'  File "{path}", line {line}, in {name}')
            linecache.checkcache(path)
            if source := linecache.getline(path, line).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)
