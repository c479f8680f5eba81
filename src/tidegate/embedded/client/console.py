"""What the driver prints: its workers' output, warnings, incidents, and unfetched errors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from time import monotonic

from tidegate.debugging import screen, user_tools
from tidegate.debugging.incidents import Incidents, gist, kind_of
from tidegate.embedded import wire

_BROUGHT_ABOUT = (
    "ActorPlacementGroupRemoved",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    wire.ACTOR_ENDED,
)
"""What the program did itself is no news to it."""


_UNFETCHED = "An error was never fetched with get():"


class Console:
    """`after` is the reactor's. `on_closed` is called once nothing reads our standard output."""

    def __init__(
        self, after: Callable[[float, Callable[[], object]], None], on_closed: Callable[[], object]
    ) -> None:
        self._after, self._incidents = after, Incidents()
        self._on_closed: Callable[[], object] = on_closed
        self.shows_sources = True

    def show_output(self, output: wire.Output) -> None:
        prefix = f"({output.label} pid={output.pid})" if output.label else f"(pid={output.pid})"
        prefix = f"{prefix} " if self.shows_sources and not output.is_bare else ""
        text = "".join(f"{prefix}{line}\n" for line in output.lines)
        if not _show(text, output.is_stderr) and not output.is_stderr:
            self._on_closed()
            self._on_closed = bool

    def show_bars(self, bars: wire.Bars) -> None:
        screen.show(str(bars.worker), bars.lines)

    def pass_on_log_record(self, record: wire.LogRecord) -> None:
        from tidegate.debugging import log_records

        log_records.receive(record.pickled)

    def show_notice(self, notice: wire.Notice) -> None:
        self._say(notice.text)

    def show_incident(self, incident: wire.Incident) -> None:
        self._say_once(incident.kind, incident.line, incident.line)

    def show_unfetched(self, failure: wire.Failure) -> None:
        if failure.kind.partition("@")[0] not in _BROUGHT_ABOUT:
            text = failure.text.rstrip()
            kind, line = f"{_UNFETCHED} {kind_of(text)}", f"{_UNFETCHED} {gist(text)}"
            self._say_once(kind, line, f"{_UNFETCHED}\n{text}")

    def close(self) -> None:
        self._sum_up(is_end=True)

    def _say_once(self, kind: str, line: str, in_full: str) -> None:
        if self._incidents.is_news(kind, line, monotonic()):
            self._say(in_full)
            user_tools.show_past_capture(kind, line)
            self._sum_up()

    def _sum_up(self, is_end: bool = False) -> None:
        for line in self._incidents.summaries(monotonic(), is_end):
            self._say(line)
        if not is_end and (due := self._incidents.next_due) < math.inf:
            self._after(due - monotonic(), self._sum_up)

    def _say(self, text: str) -> None:
        _show(f"(tidegate) {text}\n")


def _show(text: str, is_stderr: bool = True) -> bool:
    """Return False if the stream's reader has gone."""
    stream = sys.stderr if is_stderr else sys.stdout
    try:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        return False
    except (OSError, ValueError, AttributeError, RuntimeError):  # Closed, missing or mid-write.
        pass
    return True
