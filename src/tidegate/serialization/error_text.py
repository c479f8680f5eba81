"""What is kept of an error for those who look in later."""

from __future__ import annotations

import re

from msgspec import Struct

MAX_CHARACTERS = 4000
"""Of a traceback, an event or a cause of death."""
_MAX_SUMMARY = 300
_TAIL = 1900
"""No less than this is kept of a traceback's end, on either engine."""
_RAISED = "In short, it raised "

_AFTER_FRAMES = re.compile(r'^  File "[^\n]*\n(?: [^\n]*\n)*(?=(\S[^\n]*))', re.MULTILINE)
_OF_A_GROUP = re.compile(r"^  \| (\S[^\n]*)", re.MULTILINE)


class ErrorText(Struct, frozen=True, gc=False):
    error_type: str
    summary: str
    traceback: str


def shortened(text: str, max_characters: int = MAX_CHARACTERS) -> str:
    """Keep both ends: a traceback starts with what failed, and ends with why."""
    half = max_characters // 2
    return text if len(text) <= max_characters else f"{text[:half]} [...] {text[-half:]}"


def of_exception(traceback: str) -> ErrorText:
    """Find the exception's own line in what `traceback.format_exception` made of it."""
    last = traceback.rstrip("\n").rpartition("\n")[2]
    lines = [last.removeprefix(_RAISED)] if last.startswith(_RAISED) else []
    lines = lines or _OF_A_GROUP.findall(traceback)[:1] or _AFTER_FRAMES.findall(traceback)[-1:]
    summary = (lines or [traceback.partition("\n")[0]])[0][:_MAX_SUMMARY]
    return ErrorText(summary.partition(":")[0].rpartition(".")[2], summary, shortened(traceback))


def with_summary(traceback: str, error: BaseException) -> str:
    """Add a last line that names `error`, if `of_exception` would not find it, even in the tail."""
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    try:
        message = str(error).strip().partition("\n")[0].strip()
    except Exception:
        message = ""
    summary = f"{module}{kind.__qualname__}{': ' * bool(message)}{message}"[:_MAX_SUMMARY]
    if all(of_exception(part).summary == summary for part in {traceback, traceback[-_TAIL:]}):
        return traceback
    return f"{traceback}{_RAISED}{summary}\n"


def of_fault(error_type: str, text: str) -> ErrorText:
    """For what befell a task, such as its worker's death."""
    summary = text.partition("\n")[0].partition(" It was at (")[0]
    return ErrorText(error_type, summary[:_MAX_SUMMARY], shortened(text))
