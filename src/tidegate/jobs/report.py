"""What `imap` says: which item an error is of, its bar, and its last line."""

from __future__ import annotations

import contextlib
import math
import reprlib
import sys
import time
from typing import Any

from tidegate._sizes import format_size
from tidegate.exceptions import RayTaskError
from tidegate.jobs import packing
from tidegate.jobs.calls import Call
from tidegate.jobs.outcomes import Counts
from tidegate.observe.progress import bar
from tidegate.observe.text import plain

SHOW_EVERY_S = 0.1

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def naming_its_item(call: Call) -> BaseException:
    """Return the call's error, with the item's place as `item_index` and in its text."""
    error, shown = call.error, ""
    assert error is not None
    with contextlib.suppress(Exception):
        if (item := packing.small_input(call.input)) is not ...:
            shown = f", {_brief.repr(item)}"
    text = f"This was item {call.index:,} of imap's inputs{shown}."
    vars(error)["item_index"] = call.index
    if isinstance(error, RayTaskError):
        error.traceback_str = f"{error.traceback_str.rstrip()}\n{text}"
    elif len(error.args) == 1 and isinstance(said := error.args[0], str):
        error.args = (f"{said}\n{text}" if "\n" in said else f"{said} {text}",)
    else:
        error.add_note(text)
    return error


class Report:
    def __init__(self, name: str, total: int | None, counts: Counts) -> None:
        self._name, self._counts = plain(name), counts
        self.reused = self.refused = 0
        """The items that never reached a worker."""
        self._stack = contextlib.ExitStack()
        self._show: Any = self._stack.enter_context(bar(self._name, total, quiet_in_files=True))
        self._began, self.show_at = time.monotonic(), 0.0

    def show(self) -> None:
        counts = self._counts
        self.show_at = time.monotonic() + SHOW_EVERY_S
        ended = counts.done + counts.failed + counts.timed_out + counts.killed
        self._show(ended + self.reused + self.refused)

    def end(self, why_again: str | None) -> None:
        self.show()
        self._stack.close()
        self.show_at, counts = math.inf, self._counts
        failed = counts.failed + self.refused
        parts = [
            f"{counts.done + self.reused:,} done",
            f"{self.reused:,} reused",
            f"{counts.retried:,} retried",
            f"{counts.timed_out:,} timed out",
            f"{counts.killed:,} killed",
            *([f"{failed:,} failed"] if failed else []),
            f"peak memory {format_size(counts.peak_bytes)}",
            f"{time.monotonic() - self._began:.1f} s",
        ]
        why = f"; computed again because {plain(why_again)}" if why_again else ""
        print(f"{self._name}: {', '.join(parts)}{why}", file=sys.stderr, flush=True)
