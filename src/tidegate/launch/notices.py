"""What the commands say beside a program's own output."""

from __future__ import annotations

import contextlib
import sys

from tidegate.observe.text import plain


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"(tidegate) {plain(text)}\n")
        sys.stderr.flush()
