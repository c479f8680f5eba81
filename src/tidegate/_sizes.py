"""Sizes in bytes, as people write and read them."""

from __future__ import annotations

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS[_letter] = _UNITS[f"{_letter}b"] = 1000**_power
    _UNITS[f"{_letter}i"] = _UNITS[f"{_letter}ib"] = 1024**_power
_LARGEST = 1 << 60
_SIZE = r"\s*((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)\s*([a-z]*)\s*"


def parse_size(value: object, name: str) -> int:
    """Return the bytes in `value`: a number, or text such as "350MB" or "1.5GiB"."""
    amount: float | None = None
    if isinstance(value, str):
        match = re.fullmatch(_SIZE, value[:64].lower())
        if match and len(value) <= 64 and match[2] in _UNITS:
            amount = float(match[1]) * _UNITS[match[2]]
    elif not isinstance(value, bool) and hasattr(value, "__float__"):
        amount = value if isinstance(value, int) else value.__float__()
    if amount is None or not 0 <= amount < _LARGEST:
        raise ValueError(
            f"{name}={value!r} is not a size. Give a number of bytes, or text such as "
            '"350MB" or "1.5GiB".'
        )
    return int(amount)


def format_size(size_bytes: float) -> str:
    """Return a short text such as "512 MiB"."""
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size_bytes >= scale:
            amount = size_bytes / scale
            return f"{amount:.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"
    return f"{size_bytes:.0f} B"
