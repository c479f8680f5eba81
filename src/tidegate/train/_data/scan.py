"""One pass over all rows, in tasks. What it gathers does not depend on files, shards or workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

import tidegate
from tidegate.train._data.discovery import gather
from tidegate.train._data.distinct import DistinctValues
from tidegate.train._data.layout import Layout
from tidegate.train._schema import Block, Shard, join

MAX_TARGET_ROWS = 4_000_000
"""The score from which boosting starts is that of all labels, or of a sample of this many."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Sampling:
    """What a library needs to choose its bins: certain rows, or else a sample and counts."""

    rows: Any = None
    """Their sorted numbers, or None for all."""
    size: int = 0
    distinct: int = 0
    """How many different values of each column to count in all rows."""


@dataclass
class Summary:
    rows: int
    sample: Block
    targets: Block
    """Labels, weights and the like, of all rows or of very many."""
    distinct: DistinctValues | None
    checksum: int


def random_rows(rows: int, count: int) -> Any:
    """Return about `count` sorted row numbers, always the same ones."""
    if rows <= count:
        return np.arange(rows)
    return np.unique(np.random.RandomState(0).randint(0, rows, count, np.int64))


def _mixed(bits: Any) -> Any:
    """Return SplitMix64's finaliser of each, so that no change is cancelled by another."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _checksum(block: Block, first_row: int) -> int:
    """Return a sum that depends on each value and its place, but not on how rows are batched."""
    total = 0
    for name, array in block.arrays().items():
        if hasattr(array, "nnz"):
            cells = array.tocoo()
            values, rows, columns = cells.data, cells.row, cells.col
        else:
            values = array.reshape(block.rows, -1)
            rows, columns = np.ogrid[: values.shape[0], : values.shape[1]]
        salt = np.uint64(xxhash.xxh3_64_intdigest(name.encode()))
        places = _mixed(rows.astype(np.uint64) + np.uint64(first_row) + salt)
        places = places + _mixed(columns.astype(np.uint64) + np.uint64(1))
        total += int(_mixed(values.astype(np.float64).view(np.uint64) ^ places).sum())
    return total


class _PrioritySample:
    """Keeps the rows whose weight, divided by a draw from their number, is highest.

    So heavy rows are all but sure to be in it, however few they are.
    """

    def __init__(self, size: int) -> None:
        self._size, self._floor = size, 0.0
        self.kept: list[tuple[Any, Block]] = []
        self._count = 0

    def add(self, block: Block, first_row: int) -> None:
        draws = _mixed(np.arange(first_row, first_row + block.rows, dtype=np.uint64) + _GOLDEN)
        weight = np.ones(block.rows, np.float32) if block.weight is None else block.weight
        priorities = weight / ((draws + 1.0) / 2.0**64)
        chosen = np.flatnonzero(priorities > self._floor)
        self.kept.append((priorities[chosen], Block(block.x[chosen], weight=weight[chosen])))
        self._count += len(chosen)
        if self._count > 1.5 * self._size:
            self.cut()

    def cut(self) -> None:
        every = np.concatenate([priorities for priorities, _ in self.kept])
        if len(every) >= self._size:
            self._floor = np.partition(every, -self._size)[-self._size]
            self.kept = [
                (p[p >= self._floor], rows.take(p >= self._floor)) for p, rows in self.kept
            ]
        self._count = min(len(every), self._size)

    def rows(self) -> Block:
        """Return the sample. A row's weight stands also for those like it that were left out."""
        self.cut()
        sample = join([rows for _, rows in self.kept])
        return Block(sample.x, weight=np.maximum(sample.weight, self._floor))


@dataclass
class _Scan:
    samples: list[Any]
    targets: Block
    distinct: DistinctValues | None
    checksum: int


def _scan(layout: Layout, shard: Shard, sampling: Sampling, checked: bool) -> _Scan:
    at, checksum, samples, targets = shard[0], 0, [], []
    is_long = layout.rows > MAX_TARGET_ROWS
    labelled = random_rows(layout.rows, MAX_TARGET_ROWS) if is_long else None
    drawn = _PrioritySample(sampling.size)
    values = DistinctValues(len(layout.schema.features), sampling.distinct)

    def among(chosen: Any, rows: int) -> Any:
        if chosen is None:
            return np.arange(rows)
        return chosen[slice(*np.searchsorted(chosen, [at, at + rows]))] - at

    for piece in layout.pieces(*shard, []):
        targets.append(piece.targets().take(among(labelled, piece.rows)))
        if sampling.size:
            drawn.add(piece, at)
            values.add(piece.x, piece.weight)
        else:
            samples.append(piece.take(among(sampling.rows, piece.rows)))
        checksum += _checksum(piece, at) if checked else 0
        at += piece.rows
    if not sampling.size:
        return _Scan(samples, join(targets), None, checksum)
    drawn.cut()
    return _Scan(drawn.kept, join(targets), values.compacted(), checksum)


_scan_remotely = tidegate.remote(num_cpus=0, name="sample")(lambda *args: _scan(*args))


def scan(layout: Layout, tasks: int, sampling: Sampling, checked: bool) -> Summary:
    """Read every row once, which also refuses bad values. `checked` asks for the checksum."""
    shared, wanted = tidegate.put(layout), tidegate.put(sampling)
    jobs = [_scan_remotely.remote(shared, shard, wanted, checked) for shard in layout.shards(tasks)]
    scans: list[_Scan] = gather(jobs)
    samples, drawn = (
        [piece for each in scans for piece in each.samples],
        _PrioritySample(sampling.size),
    )
    drawn.kept = samples
    return Summary(
        layout.rows,
        drawn.rows() if sampling.size else join(samples),
        join([each.targets for each in scans]),
        DistinctValues.merged([each.distinct for each in scans if each.distinct]),
        sum(each.checksum for each in scans) % (1 << 64),
    )


def as_rows(columns: list[Any], is_sparse: bool, extra_rows: int = 0) -> Any:
    """Return a matrix in which each column holds just those values."""
    height = max(1, *map(len, columns)) + extra_rows
    if not is_sparse:
        filled = [np.resize(c, height) if len(c) else np.full(height, np.nan) for c in columns]
        return np.column_stack(filled).astype(np.float32)
    import scipy.sparse

    ends = np.cumsum([0, *map(len, columns)])
    rows = np.concatenate([np.arange(len(column)) for column in columns])
    cells = (np.concatenate(columns).astype(np.float32), rows, ends)
    return scipy.sparse.csc_matrix(cells, (height, len(columns))).tocsr()
