"""The last messages that the ledger handled, for the log of a crash. It keeps no payloads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from operator import attrgetter

from tidegate.embedded import wire

MAX_TRACED = 1000

_ID_FIELDS = "id", "ticket", "stream", "blob", "worker", "node", "number", "request"


def _id_field(kind: type[wire.Message]) -> str | None:
    return next((name for name in _ID_FIELDS if name in kind.__struct_fields__), None)


def id_reader(kind: type[wire.Message]) -> Callable[[wire.Message], object]:
    """Return a function that gives the one number worth noting of such a message."""
    field = _id_field(kind)
    return type if field is None else attrgetter(field)  # `type` is only the cheapest call.


class Trace:
    def __init__(self) -> None:
        self._ring: deque[tuple[float, int, type[wire.Message], object]] = deque(maxlen=MAX_TRACED)
        self.note = self._ring.append
        """Takes the time, the sender, the kind of message, and what its `id_reader` gave."""

    def lines(self) -> list[str]:
        lines = []
        for at, sender, kind, number in self._ring:
            field = _id_field(kind)
            about = f" {field}={number:#x}" if isinstance(number, int) else ""
            lines.append(f"{at:.6f} from {sender:#x}: {kind.__name__}{about}")
        return lines
