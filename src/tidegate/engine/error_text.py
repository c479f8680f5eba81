"""What is kept of an error for those who look in later."""

from __future__ import annotations

import re

from msgspec import Struct

MAX_CHARACTERS = 4000
"""Of a traceback, an event or a cause of death."""
_MAX_SUMMARY = 300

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
    lines = _OF_A_GROUP.findall(traceback)[:1] or _AFTER_FRAMES.findall(traceback)[-1:]
    summary = (lines or [traceback.partition("\n")[0]])[0][:_MAX_SUMMARY]
    return ErrorText(summary.partition(":")[0].rpartition(".")[2], summary, shortened(traceback))


def of_fault(error_type: str, text: str) -> ErrorText:
    """For what befell a task, such as its worker's death."""
    return ErrorText(error_type, text.partition("\n")[0][:_MAX_SUMMARY], shortened(text))
