"""Decides which of the calls that wait go into the next batch."""

from __future__ import annotations

from collections import deque
from typing import Any

from tidegate._sizes import MIB
from tidegate.jobs.calls import Call, Span

_MAX_BATCH_BYTES = MIB
_MAX_MIXED_IN = 32


def next_calls(waiting: deque[Call], room: int, width: int) -> list[Call]:
    # Toward the end batches shrink, so that all workers finish together.
    count = len(waiting) + sum(waiting[at].count - 1 for at in range(min(len(waiting), 16)))
    least = waiting[0].work.least_size
    share = count if count < 2 * least else max(-(-count // width), least)
    if type(span := waiting[0]) is Span:
        return _next_of(waiting, span, min(room, span.work.batch_size, share), width)
    first = waiting.popleft()
    work, refs, calls, size_bytes = first.work, first.refs, [first], first.size_bytes
    most = min(room, work.batch_size, share, len(waiting) + 1)
    for _ in range(0 if first.is_alone else most - 1):
        if not waiting:
            break
        call = waiting[0]
        size_bytes += call.size_bytes
        if call.work is not work or call.refs != refs or call.is_alone or call.is_dropped:
            break
        if size_bytes > _MAX_BATCH_BYTES or call.definitions is not first.definitions:
            break
        if type(call) is Span:  # Among other inputs it is short, and no cause to end a batch.
            if call.count > _MAX_MIXED_IN or len(calls) + call.count > most:
                break
            calls += waiting.popleft().one_by_one()
        elif len(calls) < most:
            calls.append(waiting.popleft())
    return calls


def _next_of(waiting: deque[Call], span: Span, most: int, width: int) -> list[Call]:
    waiting.popleft()
    while span.count < most and waiting and _follows(span, waiting[0]):
        more = waiting.popleft()
        span.input = _joined(span.input, more.input)
        span.size_bytes += more.size_bytes
    if span.count <= _MAX_MIXED_IN < most and waiting and type(waiting[0]) is not Span:
        waiting.extendleft(reversed(span.one_by_one()))
        return next_calls(waiting, most, width)
    most = max(1, min(most, _MAX_BATCH_BYTES * span.count // span.size_bytes))
    if most < span.count:
        waiting.appendleft(span)
        span = span.split_off(most)
    return span.one_by_one() if span.count == 1 else [span]


def _follows(span: Span, call: Call) -> bool:
    is_next = call.index == span.index + span.count and call.definitions is span.definitions
    return type(call) is Span and is_next and call.work is span.work


def _joined(first: Any, second: Any) -> Any:
    """Both are parts of one map's inputs, and a range has no other kind of part."""
    if type(first) is range:
        return range(first.start, second.stop, first.step)
    first += second
    return first
