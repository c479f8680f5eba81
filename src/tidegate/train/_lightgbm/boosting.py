"""One attempt's rounds, with the user's callbacks around them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import pickle
import re
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import lightgbm
import numpy as np

from tidegate._os.processes import usable_cores
from tidegate.train._elastic import metrics
from tidegate.train._elastic.attempt import (
    TRAIN,
    Attempt,
    Holding,
    Meet,
    Recipe,
    Step,
    Use,
    targets_of,
)
from tidegate.train._elastic.metrics import Gathered, Means, Result, Scorer
from tidegate.train._elastic.peers import listen_only_on
from tidegate.train._lightgbm import datasets, quantiles
from tidegate.train._lightgbm.models import load, with_objective
from tidegate.train._schema import Block

_HEAD_START_S = 0.01


def is_network_error(error: BaseException) -> bool:
    ours = isinstance(error, lightgbm.basic.LightGBMError)
    return ours and bool(re.search(r"(?i)socket|binding port|connect", str(error)))


def hold(recipe: Recipe, blocks: list[Block], use: Use, threads: int) -> Any:
    return blocks  # Each attempt needs the exact values, for the scores of the rounds so far.


class _Training:
    def __init__(
        self,
        recipe: Recipe,
        attempt: Attempt,
        data: dict[str, list[Holding]],
        meet: Meet,
        metric: Any,
    ) -> None:
        self._recipe, self._data, self._metric = recipe, data, metric
        self._blocks = {
            name: [b for each in held for b in each.data] for name, held in data.items()
        }
        self.params = params = {"num_threads": recipe.threads} | recipe.params
        self._is_alone = attempt.world_size == 1 or recipe.replicates_rows
        earlier = load(attempt.model, None) if attempt.model else None
        self._intercept = recipe.initial_score * (earlier is None)
        self._scores = {n: self._start(earlier, b) for n, b in self._blocks.items() if b}
        # Built before the network, so that no worker finds bins in its own rows.
        reference = datasets.load(recipe.bins, params)
        self._sets = {
            name: datasets.of(recipe.schema, params, self._blocks[name], reference, scores)
            for name, scores in self._scores.items()
        }
        network = self._network(attempt, meet)
        self._quantiles = None
        if not self._is_alone and recipe.objective.partition(" ")[0] in quantiles.NAMES:
            self._quantiles = quantiles.QuantileObjective(recipe, self._peers, data[TRAIN])
        self.booster = self._booster(params | network)
        if earlier is not None:
            _put_in_front(self.booster, earlier)
        self._tracked = {TRAIN} if self._quantiles else set()
        """The datasets whose untransformed scores are kept here: LightGBM does not tell them."""
        self.evaluators = {d: self._evaluator(d) for d in dict.fromkeys(recipe.evals.values())}
        self._scores = {name: each for name, each in self._scores.items() if name in self._tracked}

    def _booster(self, params: dict[str, Any]) -> Any:
        rows = self._sets[TRAIN]
        label = rows.get_label().copy()
        # These refuse labels that are all zero, as one worker's may be. The driver has checked all.
        is_masked = self._recipe.objective.startswith(("poisson", "tweedie")) and not label.any()
        if is_masked:
            rows.set_label(label + 1)
        with _silenced():  # The thread that listens for peers ignores `verbosity`.
            booster = lightgbm.Booster(params, rows)
        if is_masked:
            rows.set_label(label)
        return booster

    def _start(self, earlier: Any, blocks: list[Block]) -> Any:
        if earlier is None:
            scores = np.tile(self._intercept, (sum(block.rows for block in blocks), 1))
            scores = scores[:, 0] if len(self._intercept) == 1 else scores
        else:
            scores = self._predicted(earlier, blocks, 0, -1)
        if blocks[0].margin is None:
            return scores
        return scores + np.concatenate([block.margin for block in blocks])

    def _predicted(self, booster: Any, blocks: list[Block], first: int, rounds: int) -> Any:
        how = {"raw_score": True, "num_threads": self._recipe.threads}
        return np.concatenate([booster.predict(block.x, first, rounds, **how) for block in blocks])

    def _network(self, attempt: Attempt, meet: Meet) -> dict[str, Any]:
        if self._is_alone:
            return {}
        listen_only_on(attempt.host, lightgbm.basic._LIB)
        with socket.socket() as probe:  # Held until all have one, so that no two are the same.
            probe.bind((attempt.host, 0))
            points, self._peers = meet(probe.getsockname()[:2])
        # A rank dials those above it, and sleeps for 0.2 s if one does not listen yet.
        time.sleep(_HEAD_START_S * min(attempt.world_size - 1 - attempt.rank, 10))
        return {
            "tree_learner": "data",
            "pre_partition": True,
            "machines": ",".join(f"{host}:{port}" for host, port in points),
            "num_machines": attempt.world_size,
            "local_listen_port": points[attempt.rank][1],
        }

    def grow(self, objective: Any) -> bytes:
        booster, index = self.booster, self.booster.current_iteration()
        if self._quantiles is not None:
            self._quantiles.update(booster, self._scores[TRAIN])
        else:
            booster.update(fobj=objective)
        for name in self._scores if booster.current_iteration() > index else ():
            self._scores[name] = self._scores[name] + self._predicted(
                booster, self._blocks[name], index, 1
            )
        if (
            not index
        ):  # Move the initial score into the first trees, where LightGBM itself keeps it.
            for tree, dumped in enumerate(booster.dump_model(1)["tree_info"]):
                for leaf in range(dumped["num_leaves"]):
                    value = booster.get_leaf_output(tree, leaf) + self._intercept[tree]
                    booster.set_leaf_output(tree, leaf, value)
        text = booster.model_to_string(1, index, "split")
        return (with_objective(text, self._recipe.objective) if self._quantiles else text).encode()

    def _evaluator(self, dataset: str) -> Callable[[], list[Result]]:
        held = self._data[dataset]
        adds_up = self._recipe.metrics_are_means and self._metric is None and not self._quantiles
        if not self._is_alone and not adds_up:
            self._tracked.add(dataset)
            gathered = Gathered(self._peers, held, self._scorer_of)
            return lambda: gathered(self._scores.get(dataset))
        if dataset != TRAIN and held:
            self.booster.add_valid(self._sets[dataset], dataset)

        def own() -> list[Result]:
            return _results(self.booster.eval(self._sets[dataset], dataset, self._metric))

        if self._is_alone:
            return own
        means = Means(self._peers, targets_of(held), _query_weights)
        return lambda: means(own)

    def _scorer_of(self, targets: Block) -> Scorer:
        """A booster without trees scores its dataset's initial scores."""
        apart = concurrent.futures.ThreadPoolExecutor(1)  # The network belongs to our own thread.
        work = apart.submit(datasets.without_features, self.params, targets, self._recipe.threads)
        dataset, params = work.result()

        def score(scores: Any) -> list[Result]:
            dataset.set_init_score(scores)
            return _results(lightgbm.Booster(params, dataset).eval_train(self._metric))

        return lambda scores: apart.submit(score, scores).result()


def _put_in_front(booster: Any, other: Any) -> None:
    """Give it the other's trees, so that callbacks see the whole model."""
    lightgbm.basic._LIB.LGBM_BoosterMerge(booster._handle, other._handle)


def _results(rows: Any) -> list[Result]:
    return [(row[1], row[2], row[3]) for row in rows]


def _query_weights(targets: Block) -> Any:
    return np.add.reduceat(targets.weight, targets.query_starts) / targets.group_sizes


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    saved = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def boost(
    recipe: Recipe, attempt: Attempt, data: dict[str, list[Holding]], meet: Meet
) -> Iterator[Step]:
    objective, metric, callbacks = pickle.loads(recipe.user_code)
    peers = None
    if recipe.replicates_rows and attempt.world_size > 1:
        hosts, peers = meet(attempt.host)
        if peers.is_root:  # Those who stand by on this machine leave it their CPUs.
            threads = min(recipe.threads * hosts.count(attempt.host), usable_cores())
            recipe = replace(recipe, threads=threads)
        else:  # Its booster is only for callbacks to look at.
            first = data[TRAIN][0]
            recipe, data = replace(recipe, evals={}), {TRAIN: [replace(first, data=first.data[:1])]}
    training = _Training(recipe, attempt, data, meet, metric)
    booster, steered = training.booster, False
    callbacks.sort(key=lambda callback: getattr(callback, "order", 0))

    def call_back(done: int, results: Any) -> bool:
        nonlocal steered
        before = repr(booster.params)
        seen = lightgbm.callback.CallbackEnv(
            booster, training.params, done, 0, recipe.rounds, results
        )
        try:
            for callback in callbacks:
                if bool(getattr(callback, "before_iteration", False)) == (results is None):
                    callback(seen)
        except lightgbm.callback.EarlyStopException:
            return True
        steered |= repr(booster.params) != before
        return False

    for done in range(attempt.done, recipe.rounds):
        if call_back(done, None):
            return
        if peers is None or peers.is_root:
            trees = training.grow(objective)
            scores = metrics.scores(recipe, lambda dataset: training.evaluators[dataset]())
            if peers is not None:
                peers.broadcast((trees, scores))
        else:
            trees, scores = peers.broadcast(None)
            _put_in_front(booster, load(trees, None))
        stop = call_back(done, [(s.dataset, s.metric, s.value, s.higher_is_better) for s in scores])
        yield Step(trees, scores, stop, steered)
        if stop:
            return
