"""What a command had last written into its caller's pipes, when either ran out of time."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

_MAX_BYTES, _MAX_LINES = 600, 10
_FOR_EVER_S = 1e6


def _described(outputs: Iterable[bytes | str | None]) -> str:
    lines = []
    for output in filter(None, outputs):
        tail = output[-_MAX_BYTES:]
        text = tail if isinstance(tail, str) else tail.decode(errors="replace")
        lines += text.splitlines()[-_MAX_LINES:]
    shown = (line if line.isprintable() else repr(line)[1:-1] for line in lines)
    return "\n  | ".join(["The command's last output:", *shown]) if lines else ""


def explain(error: BaseException) -> None:
    """`subprocess` keeps the output in its error, and leaves it out of the message."""
    module: Any = sys.modules.get("subprocess")
    if module is not None and isinstance(error, module.TimeoutExpired):
        note = _described((error.stdout, error.stderr))
        if note and note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def of_waiting(frame: FrameType | None) -> str:
    """Describe the output that `Popen.communicate` has read, if this frame is within that."""
    while frame is not None and frame.f_code.co_qualname != "Popen._communicate":
        frame = frame.f_back
    chunks = getattr(frame and frame.f_locals["self"], "_fileobj2output", {})
    return _described(b"".join(each[-_MAX_BYTES:]) for each in chunks.values())


def keep_in_reach(is_timed: Callable[[], bool], subprocess: Any) -> None:
    """With one pipe and no timeout, `communicate` would collect the output inside a call of C."""
    plain = subprocess.Popen.communicate

    @functools.wraps(plain)
    def communicate(self: Any, input: Any = None, timeout: float | None = None) -> Any:
        if timeout is None and (self.stdout is None) != (self.stderr is None) and is_timed():
            timeout = _FOR_EVER_S
        return plain(self, input, timeout)

    subprocess.Popen.communicate = communicate
