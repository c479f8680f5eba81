"""Has XGBoost work out each round's metrics."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import xgboost

from tidegate.train._elastic.attempt import Recipe, targets_of
from tidegate.train._elastic.metrics import Gathered, Means, Result, Scorer
from tidegate.train._schema import Block
from tidegate.train._xgboost import matrices
from tidegate.train._xgboost.growth import Growth

_HIGHER_IS_BETTER = ("auc", "map", "ndcg", "pre", "ams", "interval-regression-accuracy")
_OF_FEATURES = ("monotone_constraints", "interaction_constraints", "device")


def _results(booster: Any, matrix: Any, metric: Any, has_objective: bool) -> list[Result]:
    text = booster.eval_set([(matrix, "rows")], 0, output_margin=has_objective)
    # It reads "[0]\trows-auc:0.9\trows-error:0.1".
    found = [entry.removeprefix("rows-").rsplit(":", 1) for entry in text.split("\t")[1:]]
    if metric is not None:
        own = metric(booster.predict(matrix, output_margin=has_objective), matrix)
        found += own if isinstance(own, list) else [own]
    return [(name, float(value), _rises(name)) for name, value in found]


def _rises(metric: str) -> bool:
    return metric.startswith(_HIGHER_IS_BETTER) and metric != "mape"


def evaluator(
    recipe: Recipe, growth: Growth, metric: Any, dataset: str
) -> Callable[[], list[Result]]:
    ranks, held = growth.ranks, growth.data[dataset]
    if ranks.is_alone and len(held) == 1:
        return lambda: _results(growth.model, held[0].data, metric, recipe.has_objective)

    def scorer_of(targets: Block) -> Scorer:
        """A booster without trees predicts whatever margins its matrix has."""
        params = {name: value for name, value in growth.params.items() if name not in _OF_FEATURES}
        params |= {"base_score": recipe.initial_score, "nthread": recipe.threads}
        matrix = ranks.apart(lambda: matrices.without_features(targets, 1, recipe.threads))
        booster = ranks.apart(lambda: xgboost.Booster(params, [matrix]))
        ranks.apart(lambda: booster.predict(matrix, training=True))  # From 3.5, it must be set up.

        def score(margins: Any) -> list[Result]:
            matrix.set_base_margin(margins)
            return _results(booster, matrix, metric, recipe.has_objective)

        return lambda margins: ranks.apart(lambda: score(margins))

    if metric is not None or not recipe.metrics_are_means:
        gathered = Gathered(ranks.peers, held, scorer_of)
        return lambda: gathered(growth.margins(dataset))
    means = Means(ranks.peers, targets_of(held), matrices.query_weights)
    own = functools.cache(lambda: scorer_of(targets_of(held)))

    def evaluate() -> list[Result]:
        margins = growth.margins(dataset)
        return means(lambda: own()(margins))

    return evaluate
