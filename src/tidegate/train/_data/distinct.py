"""Counts different values over all rows, so that a sample's blindness to rare ones does no harm.

For each column it keeps the `limit` values whose hashes are lowest, with their exact weights: a
bottom-k sketch. A column with fewer values is known in full. Sketches of shards merge into just
the sketch of the whole.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_FACTOR = np.uint32(0x9E3779B1)
_INVERSE = np.uint32(pow(int(_FACTOR), -1, 1 << 32))
_ANY_HASH = np.uint32(0xFFFFFFFF)
_HALF = np.uint64(32)


def _hashes(values: Any) -> Any:
    return (values + np.float32(0)).view(np.uint32) * _FACTOR  # Adding makes 0.0 of -0.0.


class DistinctValues:
    def __init__(self, width: int, limit: int) -> None:
        self.lowest, self.highest = np.full((2, width), np.nan, np.float32)
        self._limit = limit
        self._ceilings = np.full(width, _ANY_HASH)
        # A key is a column's number above a value's hash. The first pair is sorted and cut.
        self._counts: list[tuple[Any, Any]] = [(np.empty(0, np.uint64), np.empty(0))]
        self._pending = 0

    def add(self, x: Any, weight: Any) -> None:
        if hasattr(x, "nnz"):
            cells = x.tocoo()
            np.fmin.at(self.lowest, cells.col, cells.data)
            np.fmax.at(self.highest, cells.col, cells.data)
            hashes = _hashes(cells.data)
            kept = (hashes <= self._ceilings[cells.col]) & ~np.isnan(cells.data)
            rows, columns, hashes = cells.row[kept], cells.col[kept], hashes[kept]
        else:
            self.lowest = np.fmin(self.lowest, np.fmin.reduce(x))
            self.highest = np.fmax(self.highest, np.fmax.reduce(x))
            hashes = _hashes(x).ravel()
            places = np.flatnonzero((hashes.reshape(x.shape) <= self._ceilings) & ~np.isnan(x))
            (rows, columns), hashes = np.divmod(places, x.shape[1]), hashes[places]
        keys = columns.astype(np.uint64) << _HALF | hashes
        counts = np.unique(keys, return_counts=True) if weight is None else (keys, weight[rows])
        self._counts.append(counts)
        self._pending += len(counts[0])
        if self._pending > len(self._counts[0][0]):
            self.compacted()

    def compacted(self) -> DistinctValues:
        every, weights = (np.concatenate(arrays) for arrays in zip(*self._counts, strict=True))
        keys, places = np.unique(every, return_inverse=True)
        weights, columns = np.bincount(places, weights, len(keys)), (keys >> _HALF).astype(int)
        ranks = np.arange(len(keys)) - np.searchsorted(columns, columns)
        is_last = ranks == self._limit - 1
        self._ceilings[columns[is_last]] = keys[is_last].astype(np.uint32)
        self._counts, self._pending = (
            [(keys[ranks < self._limit], weights[ranks < self._limit])],
            0,
        )
        return self

    @staticmethod
    def merged(sketches: list[DistinctValues]) -> DistinctValues | None:
        if not sketches:
            return None
        whole = DistinctValues(len(sketches[0].lowest), sketches[0]._limit)
        whole.lowest = np.fmin.reduce([each.lowest for each in sketches])
        whole.highest = np.fmax.reduce([each.highest for each in sketches])
        whole._counts = [counts for each in sketches for counts in each._counts]
        return whole.compacted()

    def completed(self, column: int, sampled: Any, weights: Any) -> tuple[Any, Any]:
        """Return a column's sorted values and their weights in all rows.

        Those that were not counted come from `sampled`, whose `weights` are scaled to all rows.
        """
        (keys, counted), bounds = self._counts[0], np.array([column, column + 1], np.uint64)
        own = slice(*np.searchsorted(keys, bounds << _HALF))
        values, counted = (keys[own].astype(np.uint32) * _INVERSE).view(np.float32), counted[own]
        others = (_hashes(sampled) > self._ceilings[column]) & ~np.isnan(sampled)
        values, places = np.unique(np.r_[values, sampled[others]], return_inverse=True)
        return values, np.bincount(places, np.r_[counted, weights[others]], len(values))
