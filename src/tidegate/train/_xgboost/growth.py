"""Grows each round's trees, so that they do not depend on how the rows are shared out."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost

from tidegate.train._elastic.attempt import TRAIN, Attempt, Holding, Recipe, shards_of, targets_of
from tidegate.train._elastic.leaves import leaf_quantiles
from tidegate.train._elastic.peers import Rows
from tidegate.train._xgboost import matrices, parameters
from tidegate.train._xgboost.models import merge
from tidegate.train._xgboost.rank_threads import RankThread, RankThreads

Gradients = tuple[Any, Any]


class Growth:
    """For objectives in which a row's gradient is its own, or XGBoost sums over all workers."""

    def __init__(
        self, recipe: Recipe, attempt: Attempt, ranks: RankThreads, data: dict[str, list[Holding]]
    ) -> None:
        self.ranks, self.data, self._recipe = ranks, data, recipe
        self.params = params = parameters.for_library(recipe.params)
        self._reseeds = parameters.samples_columns(params)
        self._share: float | None = None
        """Of the rows that are drawn here, and not by XGBoost."""
        if self._reseeds or parameters.samples_rows(params):
            params["seed_per_iteration"] = True
        cannot_draw = parameters.why_rows_cannot_be_drawn(params, data[TRAIN][0].targets)
        if parameters.samples_rows(params) and not cannot_draw:
            self._share = float(params.pop("subsample"))
        params.pop("base_score", None)
        evaluated = [each.data for name, held in data.items() if name != TRAIN for each in held]

        def start(rank: RankThread) -> int:
            own = params | {"nthread": rank.threads}
            if attempt.model is None:
                own["base_score"] = recipe.initial_score
            cached = [rank.matrix, *(evaluated if rank is ranks.all[0] else ())]
            rank.booster = xgboost.Booster(own, cached, attempt.model and bytearray(attempt.model))
            rank.booster.feature_names = matrices.described(recipe.schema)["feature_names"]
            rank.booster.save_config()  # Configures it, which all ranks must do together.
            return int(rank.booster.num_boosted_rounds())

        self._index = ranks.each(start)[0]

    @property
    def model(self) -> Any:
        """The booster that callbacks get."""
        return self.ranks.all[0].booster

    def configure(self, config: str) -> None:
        """Give all ranks the parameters that a callback has set."""
        self.ranks.each(lambda rank: _configure(rank.booster, config, rank.threads))

    def margins(self, dataset: str) -> Any:
        """Return the untransformed predictions for this worker's rows, or None if it has none."""
        return _joined(self._predict(dataset, output_margin=True))

    def _predict(self, dataset: str, **how: Any) -> list[Any]:
        if dataset == TRAIN:
            return self.ranks.each(lambda rank: rank.booster.predict(rank.matrix, **how))
        held = self.data[dataset]
        return self.ranks.apart(lambda: [self.model.predict(each.data, **how) for each in held])

    def grow(self, objective: Callable[..., Gradients] | None) -> None:
        index, given = self._index, self._gradients(objective)

        def step(rank: RankThread) -> None:
            if self._reseeds:  # Before 3.3, the column sampler takes a seed only when it is made.
                rank.booster.load_config(rank.booster.save_config())
            if given is not None:
                kept = self._kept(rank.holding)
                grad, hess = (_masked(each, kept, rank.matrix.num_row()) for each in given[rank])
                rank.booster.boost(rank.matrix, index, grad=grad, hess=hess)
            else:
                self._update(rank, rank.booster)

        self.ranks.each(step)
        self._index += 1

    def last_trees(self) -> bytes:
        last = slice(self._index - 1, self._index)
        return self.ranks.apart(lambda: bytes(self.model[last].save_raw("json")))

    def _gradients(
        self, objective: Callable[..., Gradients] | None
    ) -> dict[RankThread, Gradients] | None:
        if objective is None:
            return None
        margins = self._predict(TRAIN, output_margin=True, training=True)
        pairs = zip(self.ranks.all, margins, strict=True)
        return {rank: objective(own, rank.matrix) for rank, own in pairs}

    def _update(self, rank: RankThread, booster: Any) -> Any:
        """Boost a round with the built-in objective. Return the weights that the rows had in it."""
        given, kept = rank.holding.targets.weight, self._kept(rank.holding)
        if kept is None:
            booster.update(rank.matrix, self._index)
            return given
        weights = kept.astype(np.float32) if given is None else kept * given
        rank.matrix.set_weight(weights)
        booster.update(rank.matrix, self._index)
        if self.ranks.is_alone and TRAIN in self._recipe.evals.values():
            rank.matrix.set_weight(np.ones_like(weights) if given is None else given)
        return weights

    def _kept(self, holding: Holding) -> Any:
        """Draw the rows for `subsample`, each from the seed, the round and its own number."""
        if self._share is None:
            return None
        seed = [int(self.params.get("seed", 0)) % (1 << 64), self._index]
        draws = (np.random.PCG64(seed).advance(a).random_raw(b - a) for a, b in holding.shards)
        return np.concatenate([each < np.uint64(self._share * 2.0**64) for each in draws])

    def _by_rank(self, array: Any) -> dict[RankThread, Any]:
        ends = np.cumsum([rank.matrix.num_row() for rank in self.ranks.all])
        return dict(zip(self.ranks.all, np.split(array, ends[:-1]), strict=True))


def _joined(arrays: list[Any]) -> Any:
    return np.concatenate(arrays) if arrays else None


def _masked(values: Any, kept: Any, rows: int) -> Any:
    return values if kept is None else np.asarray(values).reshape(rows, -1) * kept[:, None]


def _configure(booster: Any, config: str, threads: int) -> None:
    booster.load_config(config)
    booster.set_param("nthread", threads)
    booster.save_config()


class CoxGrowth(Growth):
    """A row's gradient depends on all who outlive it, and XGBoost looks only at a rank's own."""

    @functools.cached_property
    def _rows(self) -> Rows:
        return Rows(self.ranks.peers, shards_of(self.data[TRAIN]))

    @functools.cached_property
    def _targets(self) -> tuple[Any, Any, Any]:
        whole = self._rows.gather_block(targets_of(self.data[TRAIN]))
        order = None if whole.label is None else np.argsort(np.abs(whole.label), kind="stable")
        return whole.label, whole.weight, order

    def _gradients(self, objective: Any) -> dict[RankThread, Gradients]:
        label, weight, order = self._targets
        margins = self._rows.gather(self.margins(TRAIN))
        hazards = self._rows.gather(_joined(self._predict(TRAIN)))
        pairs = None
        if self._rows.peers.is_root:
            pairs = np.empty((len(order), 2))
            pairs[order] = _cox(label[order], margins[order], hazards[order])
            pairs = (pairs if weight is None else pairs * weight[:, None]).astype(np.float32)
        by_rank = self._by_rank(self._rows.scatter(pairs))
        return {rank: (own[:, 0].copy(), own[:, 1].copy()) for rank, own in by_rank.items()}


def _cox(label: Any, margins: Any, hazards: Any) -> Any:
    """Return Breslow's gradients and Hessians, for rows in the order of their times.

    The sums are rounded as XGBoost's are, whose total is of hazards in single precision.
    """
    risks, died = np.exp(margins.astype(float)), label > 0
    is_later = np.diff(np.abs(label), prepend=-1) > 0
    leaving = np.add.reduceat(risks, np.flatnonzero(is_later))
    total = np.cumsum(hazards, dtype=float)[-1]
    at_risk = np.subtract.accumulate(np.r_[total, leaving[:-1]])[np.cumsum(is_later) - 1]
    with np.errstate(divide="ignore"):
        first = np.cumsum(np.where(died, 1 / at_risk, 0))
        second = np.cumsum(np.where(died, 1 / (at_risk * at_risk), 0))
    return np.column_stack([risks * first - died, risks * first - risks * risks * second])


class QuantileGrowth(Growth):
    """Sets the leaves from all rows. Trees cannot be changed, so each round has a new booster."""

    def __init__(
        self, recipe: Recipe, attempt: Attempt, ranks: RankThreads, data: dict[str, list[Holding]]
    ) -> None:
        super().__init__(recipe, attempt, ranks, data)
        self._rows = Rows(ranks.peers, shards_of(data[TRAIN]))
        self._pieces = [attempt.model] if attempt.model else []
        self._shown = len(self._pieces)
        self._margins = {name: self._predict(name, output_margin=True) for name in data}
        self._config = ranks.apart(self.model.save_config)
        learner = json.loads(self._config)["learner"]
        self._intercept = {"base_score": learner["learner_model_param"]["base_score"]}
        alphas = learner["objective"].get("quantile_loss_param")
        self._alphas = alphas and json.loads(alphas["quantile_alpha"].translate({40: "[", 41: "]"}))

    @property
    def model(self) -> Any:
        booster = super().model
        if len(self._pieces) > self._shown:
            self._pieces, self._shown = [merge(self._pieces)], 1
            attributes = booster.attributes()
            booster.load_model(bytearray(self._pieces[0]))
            self.ranks.apart(lambda: _configure(booster, self._config, self.ranks.all[0].threads))
            booster.set_attr(**attributes)
        return booster

    def configure(self, config: str) -> None:
        self._config = config

    def margins(self, dataset: str) -> Any:
        return _joined(self._margins[dataset])

    def grow(self, objective: Any) -> None:
        margins = dict(zip(self.ranks.all, self._margins[TRAIN], strict=True))

        def step(rank: RankThread) -> tuple[bytes, Any, Any]:
            rank.matrix.set_base_margin(margins[rank])
            booster = xgboost.Booster(self.params | self._intercept, [rank.matrix])
            _configure(booster, self._config, rank.threads)
            weights = self._update(rank, booster)
            leaves = booster.predict(rank.matrix, pred_leaf=True).reshape(len(margins[rank]), -1)
            return bytes(booster.save_raw("json")), leaves, weights

        models, leaves, weights = zip(*self.ranks.each(step), strict=True)
        piece = self._with_true_leaves(
            models[0],
            np.concatenate(leaves),
            None if weights[0] is None else np.concatenate(weights),
        )
        self.ranks.apart(lambda: self._add(piece))
        self._pieces.append(piece)
        self._last, self._index = piece, self._index + 1

    def last_trees(self) -> bytes:
        return self._last

    def _with_true_leaves(self, piece: bytes, leaves: Any, weights: Any) -> bytes:
        whole, settings = json.loads(piece), json.loads(self._config)["learner"]["gradient_booster"]
        model = whole["learner"]["gradient_booster"]["model"]
        rate = np.float32(settings["tree_train_param"]["eta"])
        rate /= np.float32(model["gbtree_model_param"]["num_parallel_tree"])
        label = targets_of(self.data[TRAIN]).label.reshape(len(leaves), -1)
        residuals = label - self.margins(TRAIN).reshape(len(leaves), -1)
        for tree, output, own in zip(model["trees"], model["tree_info"], leaves.T, strict=True):
            alpha = float(np.float32(self._alphas[output] if self._alphas else 0.5))
            rule = functools.partial(_quantile, alpha)
            found = leaf_quantiles(self._rows, own, residuals[:, output], weights, rule)
            for leaf, value in found.items():
                tree["split_conditions"][leaf] = float(np.float32(value) * rate)
        return json.dumps(whole, ensure_ascii=False).encode()

    def _add(self, piece: bytes) -> None:
        booster = xgboost.Booster({"nthread": self._recipe.threads}, model_file=bytearray(piece))
        for name, held in self.data.items():
            for index, holding in enumerate(held):
                holding.data.set_base_margin(self._margins[name][index])
                self._margins[name][index] = booster.predict(holding.data, output_margin=True)


def _quantile(alpha: float, ordered: Any, weights: Any) -> float:
    """Return what XGBoost does, to the last bit: Weibull's quantile, or with weights the lower."""
    count = len(ordered)
    if weights is not None:
        totals = np.cumsum(weights, dtype=np.float32)
        place = np.searchsorted(totals, np.float32(float(totals[-1]) * alpha))
        return float(ordered[min(int(place), count - 1)])
    if not 1 / (count + 1) < alpha < count / (count + 1):
        return float(ordered[0 if alpha <= 1 / (count + 1) else -1])
    below, fraction = divmod(alpha * (count + 1) - 1, 1)
    low, high = ordered[int(below)], ordered[int(below) + 1]
    return float(low) + fraction * float(high - low)


def growth_for(recipe: Recipe, ranks: RankThreads) -> type[Growth]:
    if ranks.is_alone or recipe.has_objective:
        return Growth
    if recipe.objective in parameters.QUANTILE_LEAVES:
        return QuantileGrowth
    return CoxGrowth if recipe.objective == "survival:cox" else Growth
