"""Fixes the bin edges once, from a sample that does not depend on files, shards or workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

import tidegate
from tidegate.train._layout import Layout, Shard, join
from tidegate.train._schema import Block
from tidegate.train._survey import gather

_MOST_SAMPLE_ROWS, _LEAST_SAMPLE_ROWS, _SAMPLE_VALUES = 200_000, 20_000, 20_000_000


@dataclass
class Bins:
    edges: Any
    """A few rows from which either library derives the same bins on every worker."""
    label: Any
    weight: Any
    """Of the sample, for the score from which boosting starts."""
    fingerprint: str


@dataclass
class _Scan:
    sample: Block
    lowest: Any
    highest: Any
    has_missing: Any
    checksum: int


def _checksum(block: Block, first_row: int) -> int:
    """Return a sum that depends on each value and its place, but not on how rows are batched."""
    weights = np.arange(first_row, first_row + block.rows, dtype=np.uint64) * np.uint64(
        2
    ) + np.uint64(1)
    total = 0
    for role, array in enumerate((block.x, block.label, block.weight, block.margin)):
        if array is None:
            continue
        if hasattr(array, "nnz"):
            cells = array.tocoo()
            places = weights[cells.row] * (cells.col.astype(np.uint64) + np.uint64(1))
            total += int((cells.data.view(np.uint32) * places).sum())
        else:
            bits = np.ascontiguousarray(array).view(np.uint32).reshape(block.rows, -1)
            sums = (bits * weights[:, None]).sum(0).tolist()
            total += sum(each * (4 * column + role + 1) for column, each in enumerate(sums))
    return total


def _scan(layout: Layout, shard: Shard) -> _Scan:
    size = int(
        np.clip(_SAMPLE_VALUES * 4 / layout.bytes_per_row, _LEAST_SAMPLE_ROWS, _MOST_SAMPLE_ROWS)
    )
    chosen = np.sort(np.random.RandomState(0).randint(0, layout.rows, size))
    chosen = np.arange(layout.rows) if layout.rows <= size else chosen
    width, at = len(layout.schema.features), shard[0]
    lowest, highest = np.full((2, width), np.nan, np.float32)
    has_missing, checksum, samples = np.zeros(width, bool), 0, []
    for piece in layout.pieces(*shard, []):
        rows = chosen[slice(*np.searchsorted(chosen, [at, at + piece.rows]))] - at
        arrays = (piece.x, piece.label, piece.weight)
        samples.append(Block(*(None if array is None else array[rows] for array in arrays)))
        if hasattr(piece.x, "nnz"):
            np.fmin.at(lowest, piece.x.indices, piece.x.data)
            np.fmax.at(highest, piece.x.indices, piece.x.data)
        else:
            lowest = np.fmin(lowest, np.fmin.reduce(piece.x))
            highest = np.fmax(highest, np.fmax.reduce(piece.x))
            has_missing |= np.isnan(piece.x).any(0)
        checksum += _checksum(piece, at)
        at += piece.rows
    return _Scan(join(samples), lowest, highest, has_missing, checksum)


def _combine(layout: Layout, max_bin: int, *scans: _Scan) -> Bins:
    sample, schema = join([scan.sample for scan in scans]), layout.schema
    lowest = np.fmin.reduce([scan.lowest for scan in scans])
    highest = np.fmax.reduce([scan.highest for scan in scans])
    is_sparse = hasattr(sample.x, "nnz")
    by_column = sample.x.tocsc() if is_sparse else None
    columns = []
    for index, name in enumerate(schema.features):
        if name in schema.categories:
            columns.append(np.arange(len(schema.categories[name]), dtype=np.float32))
            continue
        if by_column is None:
            values = sample.x[:, index]
        else:
            values = by_column.data[by_column.indptr[index] : by_column.indptr[index + 1]]
        values = np.sort(np.r_[values, lowest[index], highest[index]])
        columns.append(_quantiles(values[~np.isnan(values)], max_bin))
    height = max(1, *map(len, columns)) + 1
    if is_sparse:
        import scipy.sparse

        ends = np.cumsum([0, *map(len, columns)])
        rows = np.concatenate([np.arange(len(column)) for column in columns])
        cells = (np.concatenate(columns), rows, ends)
        edges = scipy.sparse.csc_matrix(cells, (height, len(columns))).tocsr()
    else:
        filled = [np.resize(c, height) if len(c) else np.full(height, np.nan) for c in columns]
        edges = np.column_stack(filled).astype(np.float32)
        # LightGBM gives missing values a bin only if it has seen one.
        edges[-1, np.logical_or.reduce([scan.has_missing for scan in scans])] = np.nan
    checksum = sum(scan.checksum for scan in scans) % (1 << 64)
    queries = b"" if layout.query_starts is None else layout.query_starts.tobytes()
    fingerprint = xxhash.xxh3_64(f"{layout.rows} {checksum} {schema.dumps()}".encode() + queries)
    return Bins(edges, sample.label, sample.weight, fingerprint.hexdigest())


def _quantiles(ordered: Any, count: int) -> Any:
    distinct = np.unique(ordered)
    if len(distinct) <= count:
        return distinct
    return np.unique(ordered[np.linspace(0, len(ordered) - 1, count).round().astype(int)])


_scan_remotely = tidegate.remote(num_cpus=0, name="sample")(lambda *args: _scan(*args))
_combine_remotely = tidegate.remote(num_cpus=0, name="bin")(lambda *args: _combine(*args))


def fix_bins(layout: Layout, max_bin: int, tasks: int) -> Bins:
    """Read every row once, which also refuses bad values before training starts."""
    shared = tidegate.put(layout)
    scans = [_scan_remotely.remote(shared, shard) for shard in layout.shards(tasks)]
    bins: Bins = gather(_combine_remotely.remote(shared, max_bin, *scans))
    return bins
