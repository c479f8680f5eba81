"""Leaves whose values are quantiles of their rows' residuals, found from all rows.

Across workers, both libraries take the mean of each worker's own quantile. That is another model
for each way of sharing out the rows, and a bad one where they are sorted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tidegate.train._elastic.peers import Rows

Quantile = Callable[[Any, Any], float]
"""Takes sorted residuals, and their weights or None."""


def leaf_quantiles(
    rows: Rows, leaves: Any, residuals: Any, weights: Any, quantile: Quantile
) -> dict[int, float]:
    """Return the quantile for each leaf that has rows. Rows without weight are left out."""
    leaves, residuals = rows.gather(leaves.astype(np.int32)), rows.gather(residuals)
    weights = None if weights is None else rows.gather(weights)
    found = {}
    if rows.peers.is_root:
        order = np.argsort(leaves, kind="stable")
        order = order if weights is None else order[weights[order] > 0]
        for own in (
            np.split(order, np.flatnonzero(np.diff(leaves[order])) + 1) if len(order) else ()
        ):
            if weights is None:
                found[int(leaves[own[0]])] = quantile(np.sort(residuals[own]), None)
            else:
                own = own[np.argsort(residuals[own], kind="stable")]
                found[int(leaves[own[0]])] = quantile(residuals[own], weights[own])
    values: dict[int, float] = rows.peers.broadcast(found)
    return values
