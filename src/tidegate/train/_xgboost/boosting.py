"""One attempt's rounds, with the user's callbacks around them."""

from __future__ import annotations

import concurrent.futures
import pickle
from collections.abc import Iterator
from typing import Any

import xgboost

from tidegate._os.processes import usable_cores
from tidegate.train._elastic import metrics
from tidegate.train._elastic.attempt import (
    TRAIN,
    Attempt,
    Holding,
    Meet,
    Recipe,
    Step,
    shards_of,
    targets_of,
)
from tidegate.train._xgboost import matrices, parameters
from tidegate.train._xgboost.growth import Growth, growth_for
from tidegate.train._xgboost.rank_threads import RankThreads
from tidegate.train._xgboost.scoring import evaluator


def is_network_error(error: BaseException) -> bool:
    return isinstance(error, xgboost.core.XGBoostError) and "collective/" in str(error)


class _Callbacks:
    def __init__(self, callbacks: list[Any], growth: Growth) -> None:
        self._callbacks, self._growth = callbacks, growth
        self.log: dict[str, dict[str, list[float]]] = {}
        self.have_steered = False

    def around_training(self, stage: str) -> None:
        def call(model: Any) -> None:
            for callback in self._callbacks:
                model = getattr(callback, stage)(model)
            self._growth.ranks.all[0].booster = model

        self._with_config_shared(call, stage == "before_training")

    def around_round(self, stage: str, done: int) -> bool:
        """Return whether any asks to stop."""
        stops: list[bool] = []
        self._with_config_shared(
            lambda m: stops.extend(getattr(c, stage)(m, done, self.log) for c in self._callbacks)
        )
        return any(stops)

    def _with_config_shared(self, call: Any, more_follows: bool = True) -> None:
        """They get the first rank's booster. What they set there must reach the other ranks."""
        if not self._callbacks:
            return
        growth, model = self._growth, self._growth.model
        before = growth.ranks.apart(model.save_config)
        call(model)
        if more_follows and (after := growth.ranks.apart(growth.model.save_config)) != before:
            self.have_steered = True
            growth.configure(after)


def boost(
    recipe: Recipe, attempt: Attempt, data: dict[str, list[Holding]], meet: Meet
) -> Iterator[Step]:
    objective, metric, given = pickle.loads(recipe.user_code)
    threads, world_size = int(recipe.params.get("nthread", 0)), sum(attempt.holdings)
    threads = threads if threads > 0 else recipe.threads
    if parameters.is_on_gpu(recipe.params):  # Ranks cannot share one.
        held, world_size = data[TRAIN], attempt.world_size
        blocks = [block for each in held for block in each.data]
        data = data | {TRAIN: [Holding(shards_of(held), targets_of(held), blocks)]}

    def bin_the_rest() -> None:
        for each in (each for each in data[TRAIN] if isinstance(each.data, list)):
            each.data = matrices.binned(
                recipe, each.data, min(attempt.setup_threads, usable_cores())
            )

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        binning = thread.submit(bin_the_rest)
        ranks = RankThreads(
            attempt, data[TRAIN], world_size, threads, meet, bool(objective or given)
        )
    binning.result()
    growth = growth_for(recipe, ranks)(recipe, attempt, ranks, data)
    datasets = dict.fromkeys(recipe.evals.values())
    evaluators = {dataset: evaluator(recipe, growth, metric, dataset) for dataset in datasets}
    callbacks = _Callbacks(given, growth)
    callbacks.around_training("before_training")
    for done in range(attempt.done, recipe.rounds):
        if callbacks.around_round("before_iteration", done):
            break
        growth.grow(objective)
        scores = metrics.scores(recipe, lambda dataset: evaluators[dataset]())
        for score in scores:
            by_metric = callbacks.log.setdefault(score.dataset, {})
            by_metric.setdefault(score.metric, []).append(score.value)
        stop = callbacks.around_round("after_iteration", done)
        yield Step(growth.last_trees(), scores, stop, callbacks.have_steered)
        if stop:
            break
    callbacks.around_training("after_training")
