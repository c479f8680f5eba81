"""When each worker ran what, over a run of any length, in bounded memory."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from msgspec import Struct

from tidegate.engine.records import SpanRecord

MAX_SPANS, MAX_SLOWEST = 1000, 100
_LEAST_STEPS = 100
"""Gaps that are closed are no longer than the whole run divided by this."""


class _Span(Struct, gc=False):
    key: tuple[int, str, bool]
    start: float
    end: float
    count: int
    first: Any


class Timeline:
    """As it fills, it joins neighbours of one name in one worker, across ever wider gaps."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._last: dict[tuple[int, str, bool], _Span] = {}
        self._gap_s = -1e9
        self._slowest: list[tuple[float, int, Any]] = [(0.0, -n, None) for n in range(MAX_SLOWEST)]
        self._slowest.sort()
        self._numbers = itertools.count(1)

    def add(self, runs: Iterable[Any], failed: bool = False, joins_last: bool = False) -> None:
        """Take ended tasks, oldest first. With `joins_last`, unknown ones have run before them."""
        last, slowest, gap_s = self._last, self._slowest, 1e18 if joins_last else self._gap_s
        for run in runs:
            start, end, key = run.started_at, run.ended_at, (run.pid, run.name, failed)
            if start is None:
                continue
            if end - start > slowest[0][0]:
                heapq.heapreplace(slowest, (end - start, next(self._numbers), run))
            span = last.get(key)
            if span is not None and start - span.end < gap_s and start >= span.start:
                span.count += 1
                if end > span.end:
                    span.end = end
            else:
                last[key] = span = _Span(key, start, end, 1, run)
                self._spans.append(span)
                if len(self._spans) > MAX_SPANS:
                    self._coarsen()
                    gap_s = max(gap_s, self._gap_s)

    def _coarsen(self) -> None:
        self._spans.sort(key=attrgetter("start"))
        widest_s = (max(span.end for span in self._spans) - self._spans[0].start) / _LEAST_STEPS
        while len(self._spans) > MAX_SPANS // 2:
            if self._gap_s >= widest_s:  # There are too many workers or names to keep apart.
                for span in self._spans:
                    span.key = 0, "", span.key[2]
            self._gap_s = max(self._gap_s, min(widest_s, max(2 * self._gap_s, widest_s / 64)))
            spans, self._spans = self._spans, []
            self._last.clear()
            for span in spans:
                before = self._last.get(span.key)
                if before is not None and span.start - before.end <= self._gap_s:
                    before.end, before.count = max(before.end, span.end), before.count + span.count
                else:
                    self._last[span.key] = span
                    self._spans.append(span)

    def spans(self, id_of: Callable[[Any], str]) -> list[SpanRecord]:
        return [
            SpanRecord(*s.key, s.start, s.end, s.count, id_of(s.first) if s.count == 1 else None)
            for s in self._spans
        ]

    def slowest(self) -> list[Any]:
        return [run for _, _, run in sorted(self._slowest, reverse=True) if run is not None]
