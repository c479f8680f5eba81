"""A surveyed dataset: how it is cut into shards, and how any range of its rows is loaded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import tidegate
from tidegate.train._parts import Part
from tidegate.train._schema import Block, Schema, key_of

Shard = tuple[int, int]
"""A first row and an end, counted over the whole dataset."""


@dataclass
class Layout:
    schema: Schema
    parts: list[Part]
    starts: Any
    """Each part's first row, and then the end."""
    named: dict[str, list[str]]
    """The keys of the columns that hold the label and the other roles."""
    given: dict[str, Any]
    """References to the arrays that hold the rest of them."""
    columns: list[list[str]] = field(default_factory=list)
    query_starts: Any = None

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @property
    def bytes_per_row(self) -> float:
        return 4 + (max(part.bytes_per_row for part in self.parts) or 4 * len(self.schema.features))

    def shards(self, count: int) -> list[Shard]:
        """Cut into at most `count` of like size: between queries, or else between row groups."""
        cuts = np.arange(1, count) * self.rows // count
        allowed = self.query_starts
        if allowed is None:
            inner = [
                start + np.array(p.breaks, int)
                for start, p in zip(self.starts, self.parts, strict=False)
            ]
            allowed = np.unique(np.concatenate([self.starts, *inner]))
        after = np.searchsorted(allowed, cuts).clip(1, len(allowed) - 1)
        nearest = allowed[after - (cuts - allowed[after - 1] < allowed[after] - cuts)]
        close = abs(nearest - cuts) < self.rows / count / 4
        cuts = np.where(close | (self.query_starts is not None), nearest, cuts)
        return list(itertools.pairwise(sorted({0, *cuts.tolist(), self.rows})))

    def load(self, shards: list[Shard]) -> Iterator[tuple[Shard, Block]]:
        """Yield each shard as one block. Adjacent shards are read in one pass."""
        shards = sorted(shards)
        while shards:
            run = [shards.pop(0)]
            while shards and shards[0][0] == run[-1][1]:
                run.append(shards.pop(0))
            pieces, at = [], run[0][0]
            for piece in self.pieces(at, run[-1][1], [stop for _, stop in run]):
                pieces.append(piece)
                at += piece.rows
                if at == run[0][1]:
                    block, pieces = join(pieces), []
                    if self.query_starts is not None:
                        first, last = np.searchsorted(self.query_starts, run[0])
                        block.group_sizes = np.diff(self.query_starts[first : last + 1])
                    yield run.pop(0), block

    def pieces(self, start: int, stop: int, cuts: list[int]) -> Iterator[Block]:
        """Yield the rows in small blocks, none of which spans one of `cuts`."""
        given = {role: tidegate.get(ref) for role, ref in self.given.items() if role != "group"}
        for part, columns, first, end in zip(
            self.parts, self.columns, self.starts, self.starts[1:], strict=False
        ):
            at, until = max(start, first), min(stop, end)
            if at >= until:
                continue
            names = {key_of(name): name for name in part.columns}
            roles = {r: [names[k] for k in keys] for r, keys in self.named.items() if r != "group"}
            wanted = list(dict.fromkeys(itertools.chain(columns, *roles.values())))
            with part.blamed():
                for batch in part.read(wanted, at - first, until - first):
                    rows = batch.shape[0]
                    edges = [0, *(cut - at for cut in cuts if at < cut < at + rows), rows]
                    for low, high in itertools.pairwise(edges):
                        arrays = {role: [a[at + low : at + high]] for role, a in given.items()}
                        arrays |= {r: [batch[n][low:high] for n in ns] for r, ns in roles.items()}
                        yield self._code(batch[low:high], columns, arrays, at + low - first)
                    at += rows
                if at != until:
                    raise ValueError("it has changed since training began")

    def _code(
        self, batch: Any, columns: list[str], arrays: dict[str, list[Any]], row: int
    ) -> Block:
        block = Block(self._features(batch, columns))
        for role, sources in arrays.items():
            classes = self.schema.classes if role == "label" else None
            coded = [s if getattr(s, "ndim", 1) == 2 else _numbers(s, classes) for s in sources]
            values = np.asarray(coded[0] if len(coded) == 1 else np.column_stack(coded), np.float32)
            bad = np.argwhere(~np.isfinite(values) | ((values < 0) & (role == "weight")))
            if len(bad):
                raise ValueError(
                    f"the {role} of data row {row + bad[0][0] + 1} is missing or invalid"
                )
            setattr(block, role, values)
        return block

    def _features(self, batch: Any, columns: list[str]) -> Any:
        schema = self.schema
        if not isinstance(batch, pa.Table) and len(columns) != batch.shape[1]:
            batch = batch[:, [int(name[1:]) for name in columns]]
        x: Any
        with np.errstate(over="ignore"):
            x = (
                np.empty((len(batch), len(columns)), np.float32)
                if isinstance(batch, pa.Table)
                else batch.astype(np.float32)
            )
            for index, name in enumerate(schema.features):
                categories = schema.categories.get(name)
                if isinstance(batch, pa.Table):
                    x[:, index] = _numbers(batch[columns[index]], categories)
                elif categories:
                    x[:, index] = _numbers(batch[:, index], categories)
        values = x.data if hasattr(x, "nnz") else x
        if schema.missing is not None:
            is_missing = values == np.float32(schema.missing)
            if values is x:
                is_missing &= [name not in schema.categories for name in schema.features]
            values[is_missing] = np.nan
        if np.isinf(values).any():
            index = np.argwhere(np.isinf(values))[0][-1]
            name = schema.features[index if values is x else x.indices[index]]
            raise ValueError(f"column {name!r} holds an infinite value, or one beyond float32")
        return x


def _numbers(column: Any, categories: list[Any] | None) -> Any:
    """Return a column as floats: its numbers, or its categories' codes. The unknown is NaN."""
    column = pa.array(column, from_pandas=True) if isinstance(column, np.ndarray) else column
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if categories is not None:
        known = pa.array(categories)
        if pa.types.is_integer(known.type):
            known = known.cast(pa.float64(), safe=False)
        column = pc.index_in(column.cast(known.type, safe=False), known)
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def join(blocks: list[Block]) -> Block:
    def stacked(name: str) -> Any:
        arrays = [getattr(block, name) for block in blocks]
        if hasattr(arrays[0], "nnz"):
            import scipy.sparse

            return scipy.sparse.vstack(arrays, "csr")
        return None if arrays[0] is None else np.concatenate(arrays)

    return Block(*map(stacked, ("x", "label", "weight", "margin")))
