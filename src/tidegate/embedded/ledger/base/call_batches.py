"""Actors' calls as their rings had them. They come by the thousand, and few are ever looked at."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.runs import Run

_WORDS = wire.CALL_ENTRY.size // 8


class CallBatch(Struct, gc=False):
    """One actor's news at one look."""

    entries: bytes
    ids: list[int]
    received_at: float
    job: int
    node: int
    pid: int
    actor: int
    inherited_bytes: int
    is_batch: bool

    def run(self, place: int) -> Run:
        call, started_at, duration_s, peak, name = wire.CALL_ENTRY.unpack_from(
            self.entries, place * wire.CALL_ENTRY.size
        )
        return Run(
            call,
            name.rstrip(b"\0").decode(errors="ignore"),
            self.job,
            attempts=1,
            submitted_at=None,
            ended_at=started_at + max(duration_s, 0),
            node=self.node,
            pid=self.pid,
            started_at=started_at,
            peak_bytes=max(0, peak - self.inherited_bytes),
            is_batch=self.is_batch,
            actor=self.actor,
        )

    def running(self) -> list[Run]:
        durations = self._durations()
        return [self.run(place) for place, each in enumerate(durations) if each == wire.RUNNING]

    def succeeded(self) -> Iterator[Run]:
        """Yield them with the newest first. An entry that was just being written has zeros."""
        durations = self._durations()
        places = reversed(range(len(durations)))
        return (self.run(place) for place in places if durations[place] > 0)

    def peak_bytes(self) -> int:
        peaks = memoryview(self.entries).cast("Q")[wire.PEAK :: _WORDS]
        return max(0, max(peaks) - self.inherited_bytes)

    def _durations(self) -> Sequence[float]:
        return memoryview(self.entries).cast("d")[wire.DURATION :: _WORDS].tolist()


def ids_in(entries: bytes) -> list[int]:
    return memoryview(entries).cast("Q")[::_WORDS].tolist()
