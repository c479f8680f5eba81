"""The records of a function, of one call of it, and of a batch of calls."""

from __future__ import annotations

import itertools
from collections import deque
from typing import TYPE_CHECKING, Any

from tidegate.debugging import log_settings
from tidegate.engine.refs import ObjectRef
from tidegate.jobs.journal import MAX_CALLS, Ticket
from tidegate.jobs.messages import Style
from tidegate.jobs.packing import Refs, Shipped
from tidegate.serialization.series import Definitions

if TYPE_CHECKING:
    from tidegate.jobs.caching import Caching
    from tidegate.observe.maps import Tally

BATCH_S = 0.05
"""How long a batch should take. A task's own cost is then a hundredth of it, or on Ray a few."""
_LEAST_BATCH_S, _LEAST_BATCH_ON_RAY_S = 0.0003, 0.005
"""To share out less than this costs more than it gains."""
_GROWTH = 16
_CHUNKED = (Style.CHUNKS | Style.MANY).value
_MAX_PACES = 256

_NO_DEFINITIONS = Definitions()
_NO_DEFINITIONS.id = b""

_numbers = itertools.count()
_paces: dict[bytes, tuple[int, float]] = {}
"""For a function's next map: how many calls its last batch had, and the time of each."""


class Work:
    """A function as it was pickled, and how long its calls take."""

    def __init__(
        self,
        name: str,
        shipped: Shipped,
        style: Style,
        caller: bytes,
        caching: Caching | None,
        tally: Tally,
    ) -> None:
        self.tally, self.is_chunked = tally, bool(style.value & _CHUNKED)
        self.chunk_size = 1
        """An index times this is that of the call's first item."""
        self.name, self.shipped, self.style = name, shipped, style
        self.caller, self.caching, self.number = caller, caching, next(_numbers)
        self.logging = log_settings.latest()
        self.batch_size = self.least_size = 1
        self.lists: Lists | None = None
        self.is_paced = False
        """Only the runner retries its calls, since it may have to hold them back."""
        self.is_one_by_one = False
        self._call_s: float | None = None
        is_on_ray = tally.watch.engine.name == "ray"
        self._least_s = _LEAST_BATCH_ON_RAY_S if is_on_ray else _LEAST_BATCH_S
        if (known := _paces.get(shipped.shipment.id)) and known[1] < _LEAST_BATCH_S:
            self.note_pace(known[0], known[0] * known[1])

    def send_one_by_one(self) -> None:
        self.is_one_by_one, self.batch_size, self.least_size = True, 1, 1

    def note_pace(self, calls: int, duration_s: float) -> None:
        """Slow calls count at once. Fast ones must prove themselves, a few batches long."""
        if self.is_one_by_one:
            return
        call_s = max(duration_s / calls, 1e-7)
        self._call_s = max(call_s, (call_s + (self._call_s or call_s)) / 2)
        proven = max(self.batch_size, _GROWTH * calls)
        self.batch_size = max(1, min(int(BATCH_S / self._call_s), proven, MAX_CALLS))
        self.least_size = int(self._least_s / self._call_s)
        if len(_paces) >= _MAX_PACES:
            _paces.clear()
        _paces[self.shipped.shipment.id] = min(calls, _GROWTH), self._call_s


class Call:
    __slots__ = (
        "batch",
        "definitions",
        "error",
        "index",
        "input",
        "is_alone",
        "is_dropped",
        "key",
        "owner",
        "refs",
        "result",
        "result_bytes",
        "retries",
        "size_bytes",
        "work",
    )
    count = 1

    def __init__(self, work: Work, index: int, sent: Any, refs: Refs, size_bytes: int) -> None:
        self.work, self.index, self.input, self.refs = work, index, sent, refs
        self.size_bytes = size_bytes
        self.owner: Any = None
        """What the front end keeps with the call."""
        self.definitions = _NO_DEFINITIONS
        """Those that its input was pickled with. All calls of a batch have the same."""
        self.key: tuple[bytes, int] | None = None
        self.batch: Batch | None = None
        self.retries = self.result_bytes = 0
        self.is_alone = False
        """It has lost a worker, and so runs as a task of its own from now on."""
        self.is_dropped = False
        """Nobody wants it any more. Any thread may set this."""
        self.result: Any = None
        self.error: BaseException | None = None

    @property
    def has_ended(self) -> bool:
        return self.error is not None or self.result_bytes > 0

    @property
    def is_running(self) -> bool:
        """As for the standard executor's calls, this is true from a moment before its start."""
        batch = self.batch
        return batch is not None and batch.calls[:1] == [self]

    @property
    def results(self) -> list[Any]:
        """Hand them over."""
        result, self.result = self.result, None
        return [result]

    def one_by_one(self) -> list[Call]:
        return [self]


class Span(Call):
    """Calls in a row that have no record each. `result` is a list, and `input` a list or a range.

    If any of them fails or holds the others up, they become calls of their own.
    """

    __slots__ = ()

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.input)

    @property
    def results(self) -> list[Any]:
        return self.result  # type: ignore[no-any-return]

    def split_off(self, count: int) -> Span:
        """Return the first so many, and keep the rest."""
        size_bytes = self.size_bytes * count // len(self.input)
        first = Span(self.work, self.index, self.input[:count], (), size_bytes)
        first.owner, first.definitions = self.owner, self.definitions
        first.is_dropped = self.is_dropped
        self.input = self.input[count:]
        self.index, self.size_bytes = self.index + count, self.size_bytes - size_bytes
        return first

    def one_by_one(self) -> list[Call]:
        each_bytes, odd_bytes = divmod(self.size_bytes, len(self.input))
        calls = [
            Call(self.work, *each, (), each_bytes) for each in enumerate(self.input, self.index)
        ]
        calls[0].size_bytes += odd_bytes
        for call in calls:
            call.owner, call.is_dropped, call.batch = self.owner, self.is_dropped, self.batch
            call.definitions = self.definitions
        return calls


class Batch:
    ref: ObjectRef[Any] | None = None
    lane: Any = None
    is_cancelled = False
    """Its calls have been failed, however it ends."""

    def __init__(self, ticket: Ticket, calls: list[Call], sent_at: float) -> None:
        self.ticket, self.work, self.sent_at = ticket, calls[0].work, sent_at
        self.calls = calls
        """Those that are neither finished nor taken back."""
        self.first_index = calls[0].index
        self.is_single = len(calls) == 1 == calls[0].count and not self.work.is_paced
        """As a task, it is then retried by the engine."""
        self.finished = 0
        self.is_sealed = self.work.lists is not None or self.work.is_one_by_one

    def take_apart(self) -> list[Call]:
        """Return its calls, each by itself from now on."""
        if len(self.calls) == 1:
            self.calls = self.calls[0].one_by_one()
        return self.calls


class Lists:
    """For `batch_size`: decides which calls of one function go together."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._most: dict[int, int] = {}
        """By index, for calls whose list has failed."""

    def is_full(self, waiting: deque[Call]) -> bool:
        count = sum(waiting[at].count for at in range(min(len(waiting), self.size)))
        return count >= self.size or waiting[0].index in self._most

    def take(self, waiting: deque[Call]) -> list[Call]:
        calls: list[Call] = []
        most = self._most.get(waiting[0].index)
        room = min(most or self.size, self.size)
        while waiting and len(calls) < room and self._most.get(waiting[0].index) == most:
            first = waiting[0]
            if type(first) is Span and first.count > room - len(calls):
                calls += first.split_off(room - len(calls)).one_by_one()
            else:
                calls += waiting.popleft().one_by_one()
        for call in calls if most != 1 else ():  # One that is alone stays so for its retries.
            self._most.pop(call.index, None)
        return calls

    def halve(self, calls: list[Call], error: BaseException) -> None:
        """For a list of several that has failed. Which of them is to blame is not yet known."""
        half = (len(calls) + 1) // 2
        self._most.update({call.index: half for call in calls})
        if len(calls) == self.size and _is_about_memory(error):
            self.size = half


def _is_about_memory(error: BaseException) -> bool:
    """Ours, PyTorch's and CuPy's have this name, and no common base."""
    return any(kind.__name__.endswith("MemoryError") for kind in type(error).__mro__)
