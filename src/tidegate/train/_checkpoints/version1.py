"""The bin edges and the data's fingerprint of checkpoint format 1, whose runs go on with them.

The edges are evenly spaced ranks of a sample. Nothing here may change.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

import tidegate
from tidegate.train._data.discovery import gather
from tidegate.train._data.layout import Layout
from tidegate.train._data.scan import as_rows
from tidegate.train._schema import Block, Shard, join

_MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS, _SAMPLE_VALUES = 200_000, 20_000, 20_000_000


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
        np.clip(_SAMPLE_VALUES * 4 / layout.bytes_per_row, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
    )
    chosen = np.sort(np.random.RandomState(0).randint(0, layout.rows, size))
    chosen = np.arange(layout.rows) if layout.rows <= size else chosen
    width, at = len(layout.schema.features), shard[0]
    lowest, highest = np.full((2, width), np.nan, np.float32)
    has_missing, checksum, samples = np.zeros(width, bool), 0, []
    for piece in layout.pieces(*shard, []):
        rows = chosen[slice(*np.searchsorted(chosen, [at, at + piece.rows]))] - at
        samples.append(Block(piece.x[rows]))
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


def _combine(layout: Layout, max_bin: int, *scans: _Scan) -> tuple[Any, str]:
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
    edges = as_rows(columns, is_sparse, extra_rows=1)
    if not is_sparse:
        # LightGBM gives missing values a bin only if it has seen one.
        edges[-1, np.logical_or.reduce([scan.has_missing for scan in scans])] = np.nan
    checksum = sum(scan.checksum for scan in scans) % (1 << 64)
    queries = b"" if layout.query_starts is None else layout.query_starts.tobytes()
    fingerprint = xxhash.xxh3_64(f"{layout.rows} {checksum} {schema.dumps()}".encode() + queries)
    return edges, fingerprint.hexdigest()


def _quantiles(ordered: Any, count: int) -> Any:
    distinct = np.unique(ordered)
    if len(distinct) <= count:
        return distinct
    return np.unique(ordered[np.linspace(0, len(ordered) - 1, count).round().astype(int)])


_scan_remotely = tidegate.remote(num_cpus=0, name="sample")(lambda *args: _scan(*args))


def edges_and_fingerprint(layout: Layout, max_bin: int, tasks: int) -> tuple[Any, str]:
    shared = tidegate.put(layout)
    scans = [_scan_remotely.remote(shared, shard) for shard in layout.shards(tasks)]
    return _combine(layout, max_bin, *gather(scans))
