"""Python drops a Ctrl-C that lands in a finalizer, so it has to be sent again."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType


def send_again_after(frame: FrameType) -> None:
    """Interrupt the main thread once it has left this frame."""

    def send() -> None:
        while frame in _main_stack():
            time.sleep(0.001)
        interrupt_main_thread()

    _thread.start_new_thread(send, ())


def _main_stack() -> Iterator[FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def interrupt_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
