"""What is wanted of each part of a dataset, and which of its columns that comes to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tidegate._names import suggest
from tidegate.train._data.columns import match
from tidegate.train._schema import VERSION, Schema


class BadData(ValueError):
    """All that is wrong with one part. Each argument goes on from "The file cannot be used: "."""


@dataclass
class Request:
    """Names are spelt as the user or the model spells them."""

    roles: dict[str, list[str]]
    features: list[str] | None
    ignored: list[str]
    categorical: list[str]
    known: Schema | None = None
    """The schema that the data must fit, unless it is to give one."""
    version: int = VERSION
    """Of the schema. In version 1, dates are text and folders' keys are no columns."""
    names: list[str] | None = None
    encoding: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    to_predict: bool = False

    @property
    def role_names(self) -> list[str]:
        return [name for names in self.roles.values() for name in names]

    @property
    def expected(self) -> list[str]:
        """Return the names that a header would hold."""
        return [*self.role_names, *(self.features or ()), *self.ignored, *self.categorical]


@dataclass
class Choice:
    """Names are spelt as the part spells them."""

    roles: dict[str, list[str]]
    features: list[str]
    categorical: set[str]

    @property
    def used(self) -> list[str]:
        roles = (name for names in self.roles.values() for name in names)
        return list(dict.fromkeys([*self.features, *roles]))


def choose(request: Request, columns: list[str], on_request: list[str]) -> Choice:
    """Say which column is what. Those of `on_request` are used only where they are named."""
    available = [*columns, *on_request]
    found = match(request.expected, available)
    problems = [
        f"it has no column {name!r}, given as {role}. {suggest(name, available[:50])}"
        for role, names in request.roles.items()
        for name in names
        if name not in found
    ]
    roles = {r: [found[n] for n in names if n in found] for r, names in request.roles.items()}
    if request.features is None:
        left_out = {found.get(name) for name in (*request.role_names, *request.ignored)}
        features = [name for name in columns if name not in left_out]
    else:
        features = list(dict.fromkeys(found[n] for n in request.features if n in found))
    categorical = {found[name] for name in request.categorical if name in found}
    if (known := request.known) is not None:
        own = match(known.features, features)
        if len(own) < len(known.features) and not known.named:
            own = dict(zip(known.features, features, strict=False))
        categorical |= {own[name] for name in known.categories if name in own}
    choice, counts = Choice(roles, features, categorical), Counter(columns)
    twice = (name for name in choice.used if counts[name] > 1)
    problems += [f"it has two columns named {name!r}. Rename one" for name in twice]
    if problems:
        raise BadData(*problems)
    return choice
