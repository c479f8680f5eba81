"""An inspected dataset: how it is cut into shards, and how any range of its rows is loaded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import tidegate
from tidegate.train._data.coding import Coder, numbers
from tidegate.train._data.inputs import Batch, Part
from tidegate.train._schema import Block, Schema, Shard, join


@dataclass
class Source:
    """A part, with its own names for the schema's features and for the columns of each role."""

    part: Part
    features: list[str]
    roles: dict[str, list[str]]


@dataclass
class Layout:
    schema: Schema
    sources: list[Source]
    starts: Any
    """Each source's first row, and then the end."""
    given: dict[str, Any]
    """References to the arrays of the roles that no column holds."""
    query_starts: Any = None
    query_ids: Any = None

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @property
    def roles(self) -> set[str]:
        return {*self.given, *self.sources[0].roles}

    @property
    def values_per_row(self) -> float:
        sparse = max(source.part.bytes_per_row for source in self.sources) / 8
        return max(1, sparse) if self.sources[0].part.is_sparse else len(self.schema.features)

    @property
    def bytes_per_row(self) -> float:
        """Count each value as float32, and an index with it in a sparse matrix."""
        return 4 + self.values_per_row * (8 if self.sources[0].part.is_sparse else 4)

    def shards(self, count: int) -> list[Shard]:
        """Cut into at most `count` of like size: between queries, or else between row groups."""
        cuts = np.arange(1, count) * self.rows // count
        allowed = self.query_starts
        if allowed is None:
            inner = [
                start + np.array(source.part.breaks, int)
                for start, source in zip(self.starts, self.sources, strict=False)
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
                    yield run.pop(0), block

    def pieces(self, start: int, stop: int, cuts: list[int]) -> Iterator[Block]:
        """Yield the rows in small blocks, none of which spans one of `cuts`."""
        given = {role: tidegate.get(ref) for role, ref in self.given.items()}
        coder = Coder(self.schema)
        for source, first, end in zip(self.sources, self.starts, self.starts[1:], strict=False):
            at, until = max(start, first), min(stop, end)
            if at >= until:
                continue
            wanted = list(dict.fromkeys(itertools.chain(source.features, *source.roles.values())))
            with source.part.blamed():
                for batch in source.part.read(wanted, at - first, until - first):
                    edges = [at, *(c for c in cuts if at < c < at + batch.rows), at + batch.rows]
                    for low, high in itertools.pairwise(edges):
                        rows = batch.cut(low - at, high - at)
                        arrays = {role: [array[low:high]] for role, array in given.items()}
                        arrays |= {r: [rows.table[n] for n in ns] for r, ns in source.roles.items()}
                        block = Block(_features(coder, rows, source))
                        for role, columns in arrays.items():
                            setattr(block, role, self._role(coder, role, columns, low - first))
                        if self.query_starts is not None:
                            places = np.arange(low, high)
                            block.query = np.searchsorted(self.query_starts, places, "right")
                        yield block
                    at += batch.rows
                if at != until:
                    raise ValueError("it has changed since training began")

    def _role(self, coder: Coder, role: str, columns: list[Any], first_row: int) -> Any:
        code = coder.label if role == "label" else numbers
        coded = [each if getattr(each, "ndim", 1) == 2 else code(each) for each in columns]
        kind = np.float64 if role == "margin" and self.schema.float64 else np.float32
        with np.errstate(over="ignore"):
            values: Any = np.array(
                coded[0] if len(coded) == 1 else np.column_stack(coded), kind, order="C"
            )
        is_valid = np.isfinite(values) | ((values > 0) & (role == "label_upper_bound"))
        if len(bad := np.argwhere(~is_valid | ((values < 0) & (role == "weight")))):
            row = first_row + bad[0][0] + 1
            raise ValueError(f"the {role} of data row {row} is missing or invalid")
        return values


def _features(coder: Coder, batch: Batch, source: Source) -> Any:
    if batch.matrix is None:
        return coder.table([batch.table[name] for name in source.features])
    if source.features == source.part.columns:
        return coder.matrix(batch.matrix)
    places = {name: index for index, name in enumerate(source.part.columns)}
    return coder.matrix(batch.matrix[:, [places[name] for name in source.features]])
