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

_LASTING_FAULTS = {
    "running on same CUDA": "Give each worker a GPU of its own, with gpus_per_worker=1.",
    "Failed to load NCCL": "Several workers with GPUs need NCCL. Install it, or use one worker.",
}
"""What XGBoost's collective says where a restart cannot help, and what can."""


def is_network_error(error: BaseException) -> bool:
    """Where it only looks like one, add a note on what to do."""
    if not isinstance(error, xgboost.core.XGBoostError):
        return False
    for words, advice in _LASTING_FAULTS.items():
        if words in str(error):
            error.add_note(advice)
            return False
    return "collective/" in str(error)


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

    def make_the_rest() -> None:
        setup_threads = min(attempt.setup_threads, usable_cores())
        for name, held in data.items():
            make = matrices.binned if name == TRAIN else matrices.unbinned
            for each in (each for each in held if isinstance(each.data, list)):
                each.data = make(recipe, each.data, setup_threads)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        making = thread.submit(make_the_rest)
        ranks = RankThreads(
            attempt, data[TRAIN], world_size, threads, meet, bool(objective or given)
        )
    making.result()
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
