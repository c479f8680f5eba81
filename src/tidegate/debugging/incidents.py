"""Kills, retries and restarts, as the driver prints them: one line each, with repeats summed up."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from tidegate.serialization.error_text import of_exception

STATE_IS_GONE = " Its state is gone, since it has no checkpoint_dir."

_FIRST_PAUSE_S, _MAX_PAUSE_S = 5.0, 300.0
_MAX_KINDS = 50
"""Of those that are repeating at one time. Further kinds are summed up as one."""
_MAX_CHARACTERS = 600
_FRAME = re.compile(r'^[ |]*File ".*', re.MULTILINE)


def gist(text: str) -> str:
    """Return an error's text as one line: for a traceback, the exception and its message."""
    first = text.partition("\n")[0]
    is_traceback = _FRAME.search(text) and " It was at (" not in first
    line = (
        of_exception(text).summary if is_traceback else first.partition(" It was at (")[0].strip()
    )
    line = line if len(line) <= _MAX_CHARACTERS else f"{line[:_MAX_CHARACTERS]}..."
    return line if line.isprintable() else repr(line)[1:-1]


def kind_of(text: str) -> str:
    """Return what errors have in common that differ only in their values."""
    if frames := _FRAME.findall(text):
        return f"{frames[-1]} {gist(text).partition(':')[0]}"
    return re.sub(r"\b[0-9a-f.,]*\d[0-9a-f]*\b", "", gist(text))


def describe_retry(who: str, error_text: str) -> tuple[str, str]:
    """Return the kind and the line for a call that has raised, and is tried again."""
    cause = gist(error_text)
    return f"{who} raised {cause.partition(':')[0]}", f"{who} runs again, after it raised {cause}"


@dataclass
class _Repeats:
    since: float
    pause_s: float = _FIRST_PAUSE_S
    count: int = 0
    last: str = ""


class Incidents:
    """The first of a kind is shown at once, and later ones together, at growing intervals.

    Finalizers use it too, so it takes no lock. A race between threads can only lose a count.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, _Repeats] = {}

    @property
    def next_due(self) -> float:
        kinds = list(self._kinds.values())
        return min((each.since + each.pause_s for each in kinds), default=math.inf)

    def is_news(self, kind: str, line: str, now: float) -> bool:
        """Say whether to show it now. If not, it has been counted for a later summary."""
        if kind not in self._kinds and len(self._kinds) >= _MAX_KINDS:
            kind = ""
        if (repeats := self._kinds.get(kind)) is None:
            self._kinds[kind] = _Repeats(now)
            return True
        repeats.count, repeats.last = repeats.count + 1, line
        return False

    def summaries(self, now: float, is_end: bool = False) -> list[str]:
        """Return the lines that are due. A kind that has stopped repeating is forgotten."""
        lines = []
        for kind, each in list(self._kinds.items()):
            if not is_end and now < each.since + each.pause_s:
                continue
            if each.count:
                times = "Once more" if each.count == 1 else f"{each.count:,} more times"
                last = "" if each.count == 1 else ", the last"
                lines.append(f"{times} in {math.ceil(now - each.since)} s{last}: {each.last}")
                self._kinds[kind] = _Repeats(now, min(2 * each.pause_s, _MAX_PAUSE_S))
            else:
                self._kinds.pop(kind, None)
        return lines
