"""The lines of users' code that make objects, so that `explain` can name them."""

from __future__ import annotations

import os
from types import CodeType

from tidegate.embedded import wire
from tidegate.embedded.client.head import HeadClient

Site = tuple[CodeType, int]
"""A frame's code and instruction. Its line would take longer to find than a small `put` takes."""

_MAX_SITES, _MAX_RECENT = 10_000, 128
_LONGEST_TEXT = 300


def describe(site: Site | None) -> str:
    if site is None:
        return ""
    code, offset = site
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    path = os.fsencode(code.co_filename).decode(errors="replace")
    return f"{path}:{line}"[-_LONGEST_TEXT:]


class Sites:
    """Tells the head each site once, and from then on only its number."""

    def __init__(self, head: HeadClient) -> None:
        self._head = head
        self._numbers: dict[str, int] = {}
        self._recent: dict[tuple[int, int], tuple[int, CodeType]] = {}
        """By the `id` of code, which each entry keeps taken. Hashing code reads all of it."""

    def number(self, code: CodeType, offset: int) -> int:
        found = self._recent.get((id(code), offset))
        if found is None:
            if len(self._recent) >= _MAX_RECENT:  # A function that is sent again is new code.
                self._recent.clear()
            found = self._recent[id(code), offset] = self._name(describe((code, offset))), code
        return found[0]

    def _name(self, text: str) -> int:
        if text not in self._numbers and len(self._numbers) < _MAX_SITES:
            number = next(self._head.ids) & wire.COUNTER_MASK
            self._head.post(wire.NameSite(number, text))
            self._numbers[text] = number
        return self._numbers.get(text, 0)

    def tell(self, key: int, site: Site) -> None:
        """From a handler: name the site of an object that another process gave the head."""
        self._head.post(wire.MadeAt(key, self.number(*site)))
