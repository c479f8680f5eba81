"""The columns that a model is trained on, and the arrays that a worker holds of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

VERSION = 2
_FIELDS_OF_VERSION_1 = ("features", "named", "categories", "classes", "missing")
FOREIGN_CATEGORIES = (
    "This model's categories were not coded by tidegate. Use the library itself to predict with it "
    "or to add rounds to it."
)

Shard = tuple[int, int]
"""A first row and an end, counted over the whole dataset."""


@dataclass(frozen=True)
class Schema:
    """Stored in the model, so that prediction finds the columns and codes categories alike."""

    features: list[str]
    named: bool
    categories: dict[str, list[Any]]
    """By feature, sorted unless it is `ordered`. A value's place is its code, unless `uncoded`."""
    classes: list[str] | None = None
    missing: float | None = None
    version: int = VERSION
    """Data for a model of version 1 is read as it was then."""
    float64: bool = False
    """Whether the library tells apart values that float32 would merge."""
    uncoded: list[str] = field(default_factory=list)
    """Categorical features of small whole numbers, each of which is its own code."""
    category_types: dict[str, str] = field(default_factory=dict)
    """NumPy's name for the type of each feature's categories, where they are numbers."""
    dates: list[str] = field(default_factory=list)
    """Features that hold dates or times, which are days since 1970 unless they are categories."""
    ordered: list[str] = field(default_factory=list)
    """Features whose categories have an order, so that their codes are split as numbers."""

    def dumps(self) -> str:
        stored = asdict(self)
        names = _FIELDS_OF_VERSION_1 if self.version == 1 else stored
        return json.dumps({"version": self.version, **{name: stored[name] for name in names}})

    @classmethod
    def loads(cls, text: str) -> Schema:
        stored = json.loads(text)
        if stored["version"] > VERSION:
            raise ValueError("This model was saved by a later tidegate. Upgrade to use it.")
        return cls(**stored)


@dataclass
class Block:
    """Rows, coded. Each array has an entry for each row."""

    x: Any = None
    """Floats with NaN for missing, or a CSR matrix."""
    label: Any = None
    weight: Any = None
    margin: Any = None
    label_lower_bound: Any = None
    label_upper_bound: Any = None
    query: Any = None
    """The number of each row's query."""

    def arrays(self) -> dict[str, Any]:
        found = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: array for name, array in found.items() if array is not None}

    @property
    def rows(self) -> int:
        return int(next(iter(self.arrays().values())).shape[0])

    @property
    def query_starts(self) -> Any:
        import numpy as np

        return np.flatnonzero(np.diff(self.query, prepend=-1))

    @property
    def group_sizes(self) -> Any:
        import numpy as np

        return None if self.query is None else np.diff(self.query_starts, append=self.rows)

    def take(self, rows: Any) -> Block:
        return Block(**{name: array[rows] for name, array in self.arrays().items()})

    def targets(self) -> Block:
        """Return all but the features."""
        return Block(**self.arrays() | {"x": None})


def join(blocks: Sequence[Block]) -> Block:
    import numpy as np

    def stacked(name: str) -> Any:
        arrays = [getattr(block, name) for block in blocks]
        if hasattr(arrays[0], "nnz"):
            import scipy.sparse

            return scipy.sparse.vstack(arrays, "csr")
        return np.concatenate(arrays)

    if len(blocks) == 1:
        return blocks[0]
    return Block(**{name: stacked(name) for name in blocks[0].arrays()})
