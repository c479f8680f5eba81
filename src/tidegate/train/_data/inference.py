"""Works out a new model's schema from what was found in the parts of its training data."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tidegate.train._data.coding import number_in
from tidegate.train._data.inspection import DATES, MAX_CATEGORIES, Finding
from tidegate.train._schema import Schema

Found = list[tuple[Finding, str]]
"""One column: each part that has it, with the part's name for it."""


@dataclass(frozen=True)
class Traits:
    """What a library does with values."""

    float64: bool = False
    max_own_code: int = 0
    """Whole numbers up to this can stand for their own category."""
    keeps_order: bool = False


def classes(label: Found, given: Any) -> list[str] | None:
    if given is not None:
        texts = given.ravel().tolist() if given.dtype.kind in "OUST" else ()
        found = sorted({text for text in texts if isinstance(text, str)})
    else:
        found = _sorted(set().union(*(f.values.get(name, ()) for f, name in label)), "The label")
    return found if found and isinstance(found[0], str) else None


def infer(columns: dict[str, Found], named: bool, traits: Traits, version: int) -> Schema:
    categories, uncoded, types, ordered = {}, [], {}, []
    for name, found in columns.items():
        values = set().union(*(finding.values.get(own, ()) for finding, own in found))
        declared = [finding.declared[own] for finding, own in found if own in finding.declared]
        if version > 1:
            # The library's own predict refuses a frame that lists a category that the model lacks.
            listed = values.union(*declared)
            values = listed if len(listed) <= MAX_CATEGORIES else values
            if any(f.part.dialect is not None and own in f.choice.categorical for f, own in found):
                values = _as_numbers(values)
        if not values:
            continue
        categories[name] = known = _sorted(values, f"Column {name!r}")
        if version > 1 and traits.keeps_order and (order := _order(found, values)):
            categories[name] = order
            ordered.append(name)
        if version == 1 or isinstance(known[0], str):
            continue
        kinds = [finding.types[own] for finding, own in found if own in finding.types]
        types[name] = np.result_type(*kinds or [np.array(known).dtype.name]).name
        is_small = known[0] >= 0 and known[-1] <= traits.max_own_code
        if not declared and is_small and all(value == int(value) for value in known):
            uncoded.append(name)
    if version == 1:
        return Schema(list(columns), named, categories, version=1)
    dates = [
        name
        for name, found in columns.items()
        if any(f.kinds.get(own) == DATES or own in f.timed for f, own in found)
    ]
    rest = traits.float64, uncoded, types, dates, ordered
    return Schema(list(columns), named, categories, None, None, version, *rest)


def _order(found: Found, values: set[Any]) -> list[Any] | None:
    """Return the order of all of a column's categories, if the parts agree on one."""
    orders = {order for finding, own in found for order in finding.orders.get(own, ())}
    longest = max(orders, key=len, default=())
    agree = all(list(o) == [*filter(set(o).__contains__, longest)] for o in orders)
    return list(longest) if agree and set(longest) == values else None


def _as_numbers(values: set[Any]) -> set[Any]:
    """Read a CSV file's categories as numbers, so that 1.0 is 1, unless their spelling matters."""
    texts = [value for value in values if isinstance(value, str)]
    numbers = {number_in(text) for text in texts}
    spellings = {re.sub(r"[.,]0*$", "", text).replace(",", ".") for text in texts}
    if None in numbers or len(numbers) < len(spellings) or any(re.match(r"0\d", t) for t in texts):
        return values
    return numbers | values.difference(texts)


def _sorted(values: set[Any], what: str) -> list[Any]:
    if len({isinstance(value, str) for value in values}) > 1:
        raise ValueError(f"{what} holds text in some files and numbers in others.")
    return sorted(values)
