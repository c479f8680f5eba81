"""The objectives whose leaves are quantiles, for several workers.

LightGBM's own scores cannot be corrected once it has set a tree's leaves. So these hand it their
gradients, as a custom objective does, and keep the scores themselves.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tidegate.train._elastic.attempt import Holding, Recipe, shards_of, targets_of
from tidegate.train._elastic.leaves import leaf_quantiles
from tidegate.train._elastic.peers import Peers, Rows

NAMES = ("regression_l1", "quantile", "mape")


class QuantileObjective:
    def __init__(self, recipe: Recipe, peers: Peers, held: list[Holding]) -> None:
        targets, (self._name, *options) = targets_of(held), recipe.objective.split()
        self._rows, self._held, self._threads = Rows(peers, shards_of(held)), held, recipe.threads
        self._label = label = targets.label
        if "sqrt" in options:
            self._label = label = np.sign(label) * np.sqrt(np.abs(label))
        self._alpha = np.float32(
            recipe.params.get("alpha", 0.9) if self._name == "quantile" else 0.5
        )
        self._hessians = np.ones_like(label) if targets.weight is None else targets.weight
        self._weights = targets.weight
        if self._name == "mape":
            self._weights = 1 / np.maximum(1, np.abs(label)) * self._hessians

    def update(self, booster: Any, scores: Any) -> None:
        index, excess = booster.current_iteration(), scores - self._label
        slopes = np.sign(excess)
        if self._name == "quantile":
            slopes = np.where(excess.astype(np.float32) >= 0, 1 - self._alpha, -self._alpha)
        gradients = slopes if self._weights is None else slopes * self._weights
        if booster.update(fobj=lambda *_: (gradients, self._hessians)):
            return  # It found no split.
        how = {"pred_leaf": True, "num_threads": self._threads}
        blocks = (block for holding in self._held for block in holding.data)
        leaves = np.concatenate([booster.predict(block.x, index, 1, **how) for block in blocks])
        found = leaf_quantiles(self._rows, leaves.ravel(), -excess, self._weights, self._quantile)
        rate = float(booster.params.get("learning_rate", 0.1))
        for leaf, value in found.items():
            booster.set_leaf_output(index, leaf, value * rate)

    def _quantile(self, ordered: Any, weights: Any) -> float:
        """Return what LightGBM does, which interpolates only across a weight of 1 or more."""
        if weights is None:
            return float(np.quantile(ordered, float(self._alpha)))
        totals = np.cumsum(weights, dtype=float)
        wanted = totals[-1] * float(self._alpha)
        place = min(int(np.searchsorted(totals, wanted, "right")), len(ordered) - 1)
        if place in (0, len(ordered) - 1):
            return float(ordered[place])
        around = slice(place - 1, place + 1)
        if totals[place] - totals[place - 1] < 1:
            return float(ordered[place - 1])
        return float(np.interp(wanted, totals[around], ordered[around]))
