"""The names of columns: how they are matched, and how they are spelt for a library."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tidegate._names import suggest

_AWKWARD = r'[\s\[\]{}<",:]'


def key_of(name: str) -> str:
    """Return the form in which names are compared when they are not equal as they stand."""
    plain = " ".join(unicodedata.normalize("NFC", name).removeprefix("# ").split())
    return re.sub(_AWKWARD, "_", plain).casefold()


def match(wanted: Iterable[str], columns: Sequence[str]) -> dict[str, str]:
    """Return the column for each wanted name that has one: its equal, or else its look-alike."""
    names, own = dict.fromkeys(wanted), set(columns)
    found = {name: name for name in names if name in own}
    if len(found) == len(names):
        return found
    alike = defaultdict(list)
    for column in dict.fromkeys(columns):
        alike[key_of(column)].append(column)
    for name in (name for name in names if name not in found):
        candidates = alike[key_of(name)]
        if len(candidates) > 1:
            shown = " or ".join(map(repr, candidates))
            raise ValueError(f"{name!r} could be its column {shown}. Spell it as one of those")
        if candidates:
            found[name] = candidates[0]
    return found


def spelt_for_library(names: Sequence[str], refused: str = _AWKWARD) -> list[str]:
    """Return the names with each refused character as an underscore, and no two the same."""
    spelt: dict[str, None] = {}
    for name in names:
        safe = re.sub(refused, "_", name) or "_"
        while safe in spelt:
            safe += "_"
        spelt[safe] = None
    return list(spelt)


def with_columns_numbered(params: dict[str, Any], features: Sequence[str]) -> dict[str, Any]:
    """Return the parameters with the features' places wherever constraints have their names."""

    def place(name: Any, parameter: str) -> int:
        if not isinstance(name, str):
            return int(name)
        if not (found := match([name], features)):
            raise ValueError(
                f"{parameter} names {name!r}, which is no feature. {suggest(name, features[:200])}"
            )
        return features.index(found[name])

    numbered = dict(params)
    if isinstance(signs := params.get("monotone_constraints"), dict):
        by_place = {place(name, "monotone_constraints"): sign for name, sign in signs.items()}
        numbered["monotone_constraints"] = [by_place.get(i, 0) for i in range(len(features))]
    if isinstance(sets := params.get("interaction_constraints"), list | tuple):
        places = [[place(name, "interaction_constraints") for name in each] for each in sets]
        numbered["interaction_constraints"] = places
    return numbered
