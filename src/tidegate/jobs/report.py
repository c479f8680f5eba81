"""What `imap` says: which item an error is of, its bar, and its last line."""

from __future__ import annotations

import contextlib
import math
import sys
import time

from tidegate._sizes import format_size
from tidegate.exceptions import RayTaskError
from tidegate.jobs.calls import Call
from tidegate.jobs.counting import shown_input
from tidegate.observe.maps import Tally

SHOW_EVERY_S = 0.1
LINE_EVERY_S = 30.0
"""Where there is no terminal for a bar."""


def naming_its_item(call: Call) -> BaseException:
    """Return the call's error, with the item's place as `item_index` and in its text."""
    error, shown = call.error, shown_input(call)
    assert error is not None
    text = f"This was item {call.index:,} of imap's inputs{', ' * bool(shown)}{shown}."
    vars(error)["item_index"] = call.index
    if isinstance(error, RayTaskError):
        error.traceback_str = f"{error.traceback_str.rstrip()}\n{text}"
    elif len(error.args) == 1 and isinstance(said := error.args[0], str):
        error.args = (f"{said}\n{text}" if "\n" in said else f"{said} {text}",)
    else:
        error.add_note(text)
    return error


class Report:
    def __init__(self, tally: Tally) -> None:
        from tidegate.observe import progress, text

        self._name, self._tally, self._text = text.plain(tally.name), tally, text
        self._stack = contextlib.ExitStack()
        self._began, self.show_at = time.monotonic(), 0.0
        self._line_at = self._began + LINE_EVERY_S
        self._bar = None
        if progress.can_draw():
            self._bar = self._stack.enter_context(progress.bar(self._name, tally.total))

    def show(self) -> None:
        now = time.monotonic()
        self.show_at = now + SHOW_EVERY_S
        if self._bar is not None:
            self._bar(self._tally.done + self._tally.failed)
        elif now >= self._line_at:
            self._line_at = now + LINE_EVERY_S
            print(self._text.map_line(self._tally.record()), file=sys.stderr, flush=True)

    def end(self, why_again: str | None) -> None:
        self._line_at = math.inf
        self.show()
        self._stack.close()
        self.show_at, tally = math.inf, self._tally
        failed = tally.failed - tally.timed_out - tally.killed
        parts = [
            f"{tally.done:,} done",
            f"{tally.reused:,} reused",
            f"{tally.retried:,} retried",
            f"{tally.timed_out:,} timed out",
            f"{tally.killed:,} killed",
            *([f"{failed:,} failed"] if failed > 0 else []),
            f"peak memory {format_size(tally.peak_bytes)}",
            f"{time.monotonic() - self._began:.1f} s",
        ]
        why = f"; computed again because {self._text.plain(why_again)}" if why_again else ""
        print(f"{self._name}: {', '.join(parts)}{why}", file=sys.stderr, flush=True)
