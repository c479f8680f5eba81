"""Tells a submitted job's supervisor whether another run would help."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Literal

VARIABLE = "TIDEGATE_PROGRESS_FILE"
"""A program that keeps its own state creates this file. Our marks are its name with a suffix."""


@functools.cache
def note(what: Literal["kept", "resumed"]) -> None:
    """Say that a result was stored, or that a stored one was used."""
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError):  # This host does not share the job's folder.
            os.close(os.open(f"{path}.{what}", os.O_CREAT | os.O_WRONLY, 0o600))
