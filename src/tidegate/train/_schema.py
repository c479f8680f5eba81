"""The columns that a model is trained on, and the arrays that a worker holds of them."""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import asdict, dataclass
from typing import Any

_VERSION = 1


def key_of(name: str) -> str:
    """Return the form in which column names are compared: no case, and no odd spaces or signs."""
    return safe_name(" ".join(unicodedata.normalize("NFC", name).split())).casefold()


def safe_name(name: str) -> str:
    """Return a name that both libraries accept."""
    return re.sub(r'[\s\[\]{}<",:]', "_", name)


@dataclass(frozen=True)
class Schema:
    """Stored in the model, so that prediction finds the columns and codes categories alike."""

    features: list[str]
    named: bool
    categories: dict[str, list[Any]]
    """By feature, sorted. A value's place is its code."""
    classes: list[str] | None = None
    missing: float | None = None

    def dumps(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @classmethod
    def loads(cls, text: str) -> Schema:
        fields = json.loads(text)
        if fields.pop("version") > _VERSION:
            raise ValueError("This model was saved by a later tidegate. Upgrade to use it.")
        return cls(**fields)


@dataclass
class Block:
    """Consecutive rows, coded: `x` is float32 with NaN for missing, or a CSR matrix."""

    x: Any
    label: Any = None
    weight: Any = None
    margin: Any = None
    group_sizes: Any = None

    @property
    def rows(self) -> int:
        return int(self.x.shape[0])
