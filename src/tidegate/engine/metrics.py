"""The metrics that a program records itself, and how those of many processes add up."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_SERIES = 10_000
MAX_CHARACTERS, MAX_TAGS, MAX_BOUNDARIES = 500, 32, 500

_MAX_COUNT = 1 << 62

Kind = Literal["counter", "gauge", "histogram"]
_Text = Annotated[str, Meta(max_length=MAX_CHARACTERS)]

_Index = Annotated[int, Meta(ge=0, le=MAX_BOUNDARIES)]
_Count = Annotated[int, Meta(ge=0, le=_MAX_COUNT)]


class Definition(Struct, frozen=True, array_like=True):
    name: _Text
    kind: Kind
    description: _Text
    boundaries: Annotated[tuple[float, ...], Meta(max_length=MAX_BOUNDARIES)] = ()


Tags = Annotated[tuple[tuple[_Text, _Text], ...], Meta(max_length=MAX_TAGS)]


class Series(Struct, array_like=True):
    """One metric under one set of tags."""

    definition: Definition
    tags: Tags
    value: float
    """A gauge's last value, or else the sum."""
    counts: dict[_Index, _Count] = {}
    """A histogram's observations, by the index of the first boundary that is not below them."""


class Table:
    """When it is full, it forgets the series that has gone longest without a change."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, Tags], Series] = {}

    def all(self) -> list[Series]:
        return list(self._series.values())

    def add(self, changes: Iterable[Series]) -> None:
        """This takes over `changes`, and may alter them later."""
        for new in changes:
            key = new.definition.name, new.tags
            old = self._series.pop(key, None)
            if old is not None and are_alike(old, new) and new.definition.kind != "gauge":
                old.value += new.value
                for index, count in new.counts.items():
                    old.counts[index] = min(old.counts.get(index, 0) + count, _MAX_COUNT)
                new = old
            self._series[key] = new
            if len(self._series) > MAX_SERIES:
                del self._series[next(iter(self._series))]


def are_alike(one: Series, other: Series) -> bool:
    """A name may be defined again in another way, as in a notebook."""
    first, second = one.definition, other.definition
    return first.kind == second.kind and first.boundaries == second.boundaries
