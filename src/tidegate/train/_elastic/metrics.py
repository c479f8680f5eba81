"""Metrics of whole datasets, however their rows are shared out.

A mean over rows or queries is put together from the workers' own means. For any other metric,
such as AUC or the user's own, rank 0 gets all predictions and has the library score them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tidegate.train._elastic.attempt import Holding, Recipe, Score, shards_of, targets_of
from tidegate.train._elastic.peers import Peers, Rows
from tidegate.train._schema import Block

Result = tuple[str, float, bool]
"""A metric's name, its value, and whether higher is better."""
Scorer = Callable[[Any], list[Result]]
"""Scores the untransformed predictions for some rows."""

_ROOTS_OF_MEANS = ("rmse", "rmsle")
_BY_QUERY = ("ndcg", "map", "pre")


class Means:
    """Joins the workers' results on their own rows."""

    def __init__(self, peers: Peers, targets: Block, query_weights: Callable[[Block], Any]) -> None:
        self._peers = peers
        self._by_row = self._by_query = 0.0
        if targets.arrays():
            has_weights, has_queries = targets.weight is not None, targets.query is not None
            self._by_row = float(targets.weight.sum(dtype=float) if has_weights else targets.rows)
            if has_queries and has_weights:
                self._by_query = float(query_weights(targets).sum(dtype=float))
            elif has_queries:
                self._by_query = len(targets.query_starts)

    def __call__(self, own: Callable[[], list[Result]]) -> list[Result]:
        shares = self._peers.gather((own() if self._by_row else [], self._by_row, self._by_query))
        shares = [share for share in shares if share[0]]
        joined = []
        for index, (name, _, rises) in enumerate(shares[0][0] if shares else ()):
            power = 2 if name in _ROOTS_OF_MEANS else 1
            weights = [share[2 if is_by_query(name) else 1] for share in shares]
            total = sum(
                w * s[0][index][1] ** power for w, s in zip(weights, shares, strict=True) if w
            )
            joined.append((name, (total / (sum(weights) or 1)) ** (1 / power), rises))
        results: list[Result] = self._peers.broadcast(joined)
        return results


def is_by_query(metric: str) -> bool:
    return metric.partition("@")[0].rstrip("-") in _BY_QUERY


class Gathered:
    """Has rank 0 score all rows at once."""

    def __init__(
        self, peers: Peers, held: list[Holding], scorer_of: Callable[[Block], Scorer]
    ) -> None:
        self._rows = Rows(peers, shards_of(held))
        targets = self._rows.gather_block(targets_of(held))
        self._scorer = scorer_of(targets) if peers.is_root else None

    def __call__(self, margins: Any) -> list[Result]:
        whole = self._rows.gather(margins)
        results: list[Result] = self._rows.peers.broadcast(self._scorer and self._scorer(whole))
        return results


def scores(recipe: Recipe, evaluate: Callable[[str], list[Result]]) -> list[Score]:
    """Evaluate each dataset once, and list the results in the order of `evals`."""
    results = {dataset: evaluate(dataset) for dataset in dict.fromkeys(recipe.evals.values())}
    return [
        Score(name, metric, float(value), bool(rises))
        for name, dataset in recipe.evals.items()
        for metric, value, rises in results[dataset]
    ]
