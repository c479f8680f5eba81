"""Reads dates, with or without a time of day, as people write them."""

from __future__ import annotations

import datetime
import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_PATTERN = (
    r"(?i)^(?P<day>\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}\.?[- ][a-z]{3,9}[-, ]+\d{2,4}"
    r"|[a-z]{3,9} \d{1,2},? \d{4})"
    r"(?:(?:T|,? +)(?P<hours>[01]?\d|2[0-3]):(?P<minutes>[0-5]\d)(?::(?P<seconds>\d\d(?:\.\d+)?))?"
    r" *(?P<half>[ap]m)? *(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<east>\d\d):?(?P<more>\d\d)?)?)?$"
)
_PLAIN = ("%Y-%m-%d", "%d-%b-%Y", "%d-%B-%Y", "%d-%b-%y", "%b-%d-%Y", "%B-%d-%Y")
_BY_DAYFIRST = {True: ("%d-%m-%Y", "%d-%m-%y"), False: ("%m-%d-%Y", "%m-%d-%y")}
_EPOCH = datetime.datetime(1970, 1, 1)


@functools.lru_cache(maxsize=1 << 16)
def _days(text: str, dayfirst: bool) -> int | None:
    fields = "".join(c if c.isalnum() else " " for c in text).split()
    if "." in text and len(text) < 8:  # A version, such as 1.2.10.
        return None
    for form in (*_PLAIN, *_BY_DAYFIRST[dayfirst or "." in text]):
        try:
            return (datetime.datetime.strptime("-".join(fields), form) - _EPOCH).days
        except ValueError:
            pass
    return None


def parse(texts: Any, dayfirst: bool) -> Any:
    """Return timestamps, with null for what is no date. One with a zone is turned into UTC."""
    parts = pc.extract_regex(texts, _PATTERN)

    def part(name: str) -> Any:
        return pc.struct_field(parts, name)

    def number(name: str) -> Any:
        return pc.if_else(pc.equal(part(name), ""), "0", part(name)).cast(pa.float64())

    if parts.null_count == len(parts):
        return pa.nulls(len(parts), pa.timestamp("us"))
    coded = part("day").dictionary_encode()
    days = pa.array([_days(day, dayfirst) for day in coded.dictionary.to_pylist()], pa.int64())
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
