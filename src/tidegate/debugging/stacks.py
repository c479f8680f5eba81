"""A worker's half of `tidegate stack`. `probing.py` is the other.

The worker holds a pipe for questions, and a nameless file for answers, whose name says where the
pipe is. Other processes of the user reach both through `/proc`. A thread of ours answers. If C code
keeps the GIL from that thread, it is sent a signal, on which faulthandler writes to the same file.
The user's threads get no signal, so none of their system calls is cut short.
"""

from __future__ import annotations

import faulthandler
import fcntl
import gc
import itertools
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

import msgspec

from tidegate import _libraries
from tidegate._os import descriptors, pages
from tidegate.serialization import frames

T = TypeVar("T")

FILE_NAME = "tidegate-stacks"
SIGNAL = signal.SIGRTMIN + 8
QUESTION_BYTES = 16
_MAX_STACKS, _MAX_FRAMES = 200, 200


class Frame(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str
    source: str


class Stack(msgspec.Struct):
    frames: tuple[Frame, ...]
    """The outermost first."""
    count: int = 1
    """How many threads or coroutines are at just this place."""


class Responder:
    """Have a thread call `answer` whenever `fd` is readable."""

    def __init__(self, thread_id: int) -> None:
        self.fd = descriptors.two_way_pipe()
        self._file = pages.anonymous_file(f"{FILE_NAME}:{self.fd}:{thread_id}", 0)
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)  # Whoever asks empties it.
        faulthandler.register(SIGNAL, self._file, all_threads=True)

    def answer(self) -> None:
        """Write the stacks between two copies of the last question."""
        try:
            question = os.read(self.fd, 1 << 16)[-QUESTION_BYTES:]
            descriptors.write_all(self._file, question + msgspec.json.encode(_stacks()) + question)
        except Exception:  # A look must never end the worker. Whoever asked goes on to the signal.
            pass


def frame_at(file: str, line: int, function: str) -> Frame:
    import linecache

    texts = file, function, linecache.getline(file, line).strip()
    file, function, source = (text.encode(errors="replace").decode() for text in texts)
    return Frame(file, line, function, source)


def users_frames(stack: Iterable[T], place: Callable[[T], tuple[str, str]]) -> list[T]:
    """A worker that is a copy of its driver has the driver's frames beneath its own."""
    own: list[T] = []
    for frame in stack:
        path, name = place(frame)
        if name == "run_and_exit" and _libraries.is_our_file(path):
            own.clear()
        own.append(frame)
    return frames.users(own, place)


def condense(found: list[list[tuple[str, int, str]]]) -> list[Stack]:
    """Keep the user's frames, and count equal stacks."""
    kept = (users_frames(each, lambda place: (place[0], place[2])) for each in found)
    counts = Counter(tuple(_both_ends(each)) for each in kept if each)
    return [
        Stack(tuple(frame_at(*place) for place in places), count)
        for places, count in list(counts.items())[:_MAX_STACKS]
    ]


def _both_ends(places: list[tuple[str, int, str]]) -> list[tuple[str, int, str]]:
    half, left_out = _MAX_FRAMES // 2, len(places) - _MAX_FRAMES
    gap = "...", 0, f"{left_out:,} more frames"
    return [*places[:half], gap, *places[-half:]] if left_out > 0 else places


def _stacks() -> list[Stack]:
    tops, main = sys._current_frames(), threading.main_thread().ident
    chains = [list(_callers(tops[key]))[::-1] for key in sorted(tops, key=lambda key: key != main)]
    chains += [list(_awaited(each)) for each in _waiting_coroutines(chains)]
    found = [
        [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_qualname) for f in chain]
        for chain in chains
    ]
    tops.clear()  # They hold this frame, which would keep the user's until a collection.
    chains.clear()
    return condense(found)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _waiting_coroutines(chains: list[list[FrameType]]) -> list[Any]:
    asyncio = sys.modules.get("asyncio.tasks")
    if asyncio is None:
        return []
    # Up to Python 3.13 there is a set of all tasks, which has those of uvloop too.
    tasks = set(vars(asyncio).get("_all_tasks") or vars(asyncio).get("_scheduled_tasks", ()))
    for frame in itertools.chain(*chains):
        if frame.f_code.co_qualname == "BaseEventLoop.run_forever":
            tasks |= asyncio.all_tasks(frame.f_locals["self"])
    coroutines = (task.get_coro() for task in tasks)
    return [each for each in coroutines if not getattr(each, "cr_running", False)]


def _awaited(step: Any) -> Iterator[FrameType]:
    """Ray awaits ours in Cython's coroutines, which have no frame and wrap what they await."""
    while step is not None:
        if type(step).__name__ == "coroutine_wrapper":
            step = next(iter(gc.get_referents(step)), None)
        if frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
            yield frame
        step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)
