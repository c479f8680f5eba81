"""What is kept of one task or call."""

from __future__ import annotations

from msgspec import Struct

from tidegate.serialization.error_text import ErrorText


class Run(Struct, gc=False):
    """A task or actor call, as its last attempt left it."""

    id: int
    name: str
    job: int
    attempts: int
    submitted_at: float | None
    ended_at: float
    node: int = 0
    pid: int = 0
    started_at: float | None = None
    peak_bytes: int = 0
    is_batch: bool = False
    actor: int = 0
    error: ErrorText | None = None
    """That of its last failed attempt."""
    failed: bool = False
    cancelled: bool = False
    output: list[str] | None = None
    """Of a failure, the lines that the journal has dropped."""
    lacks_output: bool = False
    characters: int = 0
    item: tuple[int | None, str | None] = None, None
    """Of a map's item, its index and short form."""
