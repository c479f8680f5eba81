"""What the driver prints: its workers' output, warnings, and errors that nobody fetched."""

from __future__ import annotations

import sys

from tidegate.embedded import wire

_BROUGHT_ABOUT = (
    "ActorPlacementGroupRemoved",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    wire.ACTOR_ENDED,
)
"""What the program did itself is no news to it."""


def show_unfetched(failure: wire.Failure) -> None:
    if failure.kind.partition("@")[0] not in _BROUGHT_ABOUT:
        _show(f"(tidegate) An error was never fetched with get():\n{failure.text.rstrip()}\n")


def show_output(output: wire.Output) -> None:
    prefix = f"({output.label} pid={output.pid})" if output.label else f"(pid={output.pid})"
    _show("".join(f"{prefix} {line}\n" for line in output.lines), output.is_stderr)


def _show(text: str, is_stderr: bool = True) -> None:
    stream = sys.stderr if is_stderr else sys.stdout
    try:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except (OSError, ValueError, AttributeError, RuntimeError):  # Closed, missing or mid-write.
        pass


def show_notice(notice: wire.Notice) -> None:
    _show(f"(tidegate) {notice.text}\n")
