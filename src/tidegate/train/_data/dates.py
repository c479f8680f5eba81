"""Reads dates, with or without a time of day, as people write them."""

from __future__ import annotations

import contextlib
import datetime
import functools
import re
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

Order = Literal["day", "month", "year"]
"""Which comes first, in a date of three numbers that does not begin with four digits."""

_PATTERN = (
    r"(?i)^(?P<day>\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}\.?[- ][a-z]{3,9}[-, ]+\d{2,4}"
    r"|[a-z]{3,9} \d{1,2},? \d{4})"
    r"(?:(?:T|,? +)(?P<hours>[01]?\d|2[0-3]):(?P<minutes>[0-5]\d)(?::(?P<seconds>\d\d(?:\.\d+)?))?"
    r" *(?P<half>[ap]m)? *(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<east>\d\d):?(?P<more>\d\d)?)?)?$"
)
_PLAIN = ("%Y-%m-%d", "%d-%b-%Y", "%d-%B-%Y", "%d-%b-%y", "%b-%d-%Y", "%B-%d-%Y")
_FORMATS: dict[Order, tuple[str, ...]] = {
    "day": ("%d-%m-%Y", "%d-%m-%y"),
    "month": ("%m-%d-%Y", "%m-%d-%y"),
    "year": ("%y-%m-%d",),
}
_EPOCH = datetime.datetime(1970, 1, 1)


@functools.lru_cache(maxsize=1 << 16)
def _days(text: str, order: Order) -> int | None:
    for form in (*_PLAIN, *_FORMATS[order]):
        with contextlib.suppress(ValueError):
            return (datetime.datetime.strptime(re.sub(r"\W+", "-", text), form) - _EPOCH).days
    return None


def days_in(texts: Any) -> Any:
    """Return each date's text without its time of day, and null for what is no date."""
    coded = pc.struct_field(pc.extract_regex(texts, _PATTERN), "day").dictionary_encode()
    found = coded.dictionary.to_pylist()
    valid = [day if any(_days(day, o) is not None for o in _FORMATS) else None for day in found]
    return pa.array(valid, pa.string()).take(coded.indices)


def choose_order(columns: dict[str, set[str]], dayfirst: bool | None) -> Order:
    """Return the order that fits all of a file's dates, or raise ValueError if in doubt."""
    shown = {day: f"{day!r} in {name!r}" for name, days in columns.items() for day in sorted(days)}
    for days in columns.values() if dayfirst is None else ():
        if all("." in day and len(day) < 8 for day in days):
            raise ValueError(
                f"{shown[min(days)]} may be a date or a version. Give dayfirst=, or list the "
                "column in categorical="
            )
    allowed: list[Order] = [o for o in _FORMATS if dayfirst is None or dayfirst == (o == "day")]
    against = {o: next((shown[d] for d in shown if _days(d, o) is None), None) for o in allowed}
    possible = [order for order in allowed if not against[order]]
    if not possible:
        examples = " and ".join(dict.fromkeys(filter(None, against.values())))
        raise ValueError(f"its dates do not all have the {allowed[0]} first: see {examples}")
    for day, where in shown.items() if dayfirst is None else ():
        # With points between its numbers, the month comes first only where nothing else fits.
        rivals = [order for order in possible if order != "month" or "." not in day]
        if len({_days(day, order) for order in rivals}) > 1:
            raise ValueError(
                f"the date {where} can be read with the {' or the '.join(rivals)} first. Give "
                f"dayfirst=True for the day, or False for the {possible[1]}, or write 2024-12-31"
            )
    return possible[0]


def parse(texts: Any, order: Order) -> Any:
    """Return timestamps, with null for what is no date. One with a zone is turned into UTC."""
    parts = pc.extract_regex(texts, _PATTERN)

    def part(name: str) -> Any:
        return pc.struct_field(parts, name)

    def number(name: str) -> Any:
        return pc.if_else(pc.equal(part(name), ""), "0", part(name)).cast(pa.float64())

    if parts.null_count == len(parts):
        return pa.nulls(len(parts), pa.timestamp("us"))
    coded = part("day").dictionary_encode()
    days = pa.array([_days(day, order) for day in coded.dictionary.to_pylist()], pa.int64())
    hours, half = number("hours"), pc.utf8_lower(part("half"))
    of_half = pc.if_else(pc.equal(hours, 12), 0.0, hours)
    of_half = pc.if_else(pc.equal(half, "pm"), pc.add(of_half, 12), of_half)
    hours = pc.if_else(pc.equal(half, ""), hours, of_half)
    offset = pc.add(pc.multiply(number("east"), 60), number("more"))
    offset = pc.if_else(pc.equal(part("sign"), "-"), pc.negate(offset), offset)
    minutes = pc.subtract(pc.add(pc.multiply(hours, 60), number("minutes")), offset)
    seconds = pc.add(pc.multiply(minutes, 60), number("seconds"))
    since_midnight = pc.round(pc.multiply(seconds, 1e6)).cast(pa.int64())
    midnight = pc.multiply(days.take(coded.indices), 86_400_000_000)
    return pc.add(midnight, since_midnight).cast(pa.timestamp("us"))
