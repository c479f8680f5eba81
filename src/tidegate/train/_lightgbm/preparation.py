"""In the driver: has LightGBM choose the bins and the initial score."""

from __future__ import annotations

import ctypes
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightgbm
import numpy as np

from tidegate.train._elastic.attempt import Recipe
from tidegate.train._elastic.metrics import is_by_query
from tidegate.train._lightgbm import datasets, parameters
from tidegate.train._schema import Block

if TYPE_CHECKING:
    from tidegate.train._data.scan import Sampling, Summary

_MEANS = (
    "l1",
    "l2",
    "rmse",
    "quantile",
    "huber",
    "fair",
    "poisson",
    "mape",
    "gamma",
    "tweedie",
    "binary_logloss",
    "binary_error",
    "multi_logloss",
    "multi_error",
    "cross_entropy",
    "kullback_leibler",
)
_CONSTANT_HESSIAN = ("regression", "regression_l1", "huber", "quantile", "mape")
MAX_REPLICATED_BYTES = 256 << 20
_MAX_ROWS = (1 << 31) - 1


def sampling(params: dict[str, Any], rows: int, values_per_row: float, width: int) -> Sampling:
    """Return the very rows that LightGBM would draw."""
    from tidegate.train._data.scan import Sampling  # Workers load no pyarrow.

    names = ("bin_construct_sample_cnt", "data_random_seed", "seed", "verbosity")
    text = " ".join(f"{name}={params[name]}" for name in names if name in params).encode()
    total, count = ctypes.c_int32(min(rows, _MAX_ROWS)), ctypes.c_int32()
    library = lightgbm.basic._LIB
    lightgbm.basic._safe_call(library.LGBM_GetSampleCount(total, text, ctypes.byref(count)))
    room = np.empty(count.value, np.int32)
    lightgbm.basic._safe_call(
        library.LGBM_SampleIndices(
            total, text, ctypes.c_void_p(room.ctypes.data), ctypes.byref(count)
        )
    )
    drawn = room[: count.value].astype(np.int64)
    return Sampling(drawn if rows <= _MAX_ROWS else (drawn * (rows / _MAX_ROWS)).astype(np.int64))


def prepare(recipe: Recipe, summary: Summary, edges: Any) -> list[str]:
    targets = summary.targets
    if targets.label is None or targets.label.ndim > 1:
        raise ValueError("LightGBM takes one label, and no bounds. Use library='xgboost'.")
    texts = []
    if recipe.feature_weights is not None or targets.label_lower_bound is not None:
        texts.append("LightGBM does not use feature_weights or label bounds. Leave them out.")
    params, asked = recipe.params, str(recipe.params.pop("tree_learner", ""))
    params |= {"objective": "none"} if recipe.has_objective else {}
    metrics = _try_objective(recipe, targets)
    texts += parameters.unused(params, recipe.objective, metrics)
    sample = Block(summary.sample.x if edges is None else edges)
    if edges is not None:
        params |= {"min_data_in_bin": 1, "feature_pre_filter": False}
    # It drops a feature that cannot give a leaf of this size, and takes the sample for all rows.
    smallest = int(params.get("min_data_in_leaf", 20)) * sample.rows // summary.rows
    own = {"num_threads": recipe.threads} | params | {"min_data_in_leaf": smallest}
    own |= {"device_type": "cpu"} if params.get("device_type") != "cuda" else {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bins")
        datasets.of(recipe.schema, own, [sample], None, None).subset([0]).construct().save_binary(
            path
        )
        recipe.bins = path.read_bytes()
    return texts + (_share_out(recipe, summary, asked) if recipe.workers > 1 else [])


def _try_objective(recipe: Recipe, targets: Block) -> list[str]:
    """Train a round on the labels alone: a tree that cannot split is just the initial score.

    Return the names of the metrics.
    """
    params = recipe.params
    recipe.initial_score = np.zeros(int(params.get("num_class", 1)))
    dataset, own = datasets.without_features(params, targets, 1)
    booster = lightgbm.Booster(own, dataset)
    names = [result[1] for result in booster.eval_train()]
    recipe.metrics_are_means = all(n.partition("@")[0] in _MEANS or is_by_query(n) for n in names)
    if found := re.search(r"(?m)^objective=(.*)$", booster.model_to_string()):
        recipe.objective = found[1]
    is_averaged = (
        parameters.is_on(params.get("boost_from_average", True)) and targets.margin is None
    )
    if is_averaged and not recipe.has_objective and "rank" not in recipe.objective:
        booster.update()
        recipe.initial_score = np.ravel(booster.predict([[0]], raw_score=True, num_threads=1))
    return names


def _share_out(recipe: Recipe, summary: Summary, asked: str) -> list[str]:
    """Decide whether workers share out the rows or each holds all, and say what will then differ.

    Among shards of rows, LightGBM estimates how many rows a leaf has from their Hessians. That is
    exact only if all have the same. Otherwise `min_data_in_leaf` is not kept to.

    Alone, it also gives up a feature below a node in which that had no gain. Among shards it does
    not, which shows where penalties take gains away.
    """
    params, name, weight = recipe.params, recipe.objective.partition(" ")[0], summary.targets.weight
    is_random = parameters.samples(params) or name == "rank_xendcg"
    is_estimated = name not in _CONSTANT_HESSIAN or weight is not None
    x, room_bytes = summary.sample.x, min(MAX_REPLICATED_BYTES, (recipe.max_memory or np.inf) / 8)
    row_bytes = (12 * x.nnz if hasattr(x, "nnz") else x.nbytes) / x.shape[0]
    fits = row_bytes * (summary.rows + recipe.evaluated_rows) <= room_bytes
    needs_all = params.get("monotone_constraints_method", "basic") != "basic"
    penalised = parameters.penalties(params)
    penalised += ["categories"] * bool(recipe.schema.categories.keys() - recipe.schema.ordered)
    is_constrained = bool(params.get("interaction_constraints"))
    is_forced = "forcedsplits_filename" in params
    is_better = any((is_random, is_estimated, needs_all, penalised, is_constrained, is_forced))
    recipe.replicates_rows = asked == "serial" if asked else is_better and fits
    if recipe.replicates_rows:
        return []
    if is_constrained:
        raise ValueError(
            "LightGBM fails on interaction_constraints once the rows are in shards. Use one "
            "worker, or tree_learner='serial', with which each holds all rows."
        )
    causes = []
    if needs_all:
        causes.append("among shards, LightGBM has only the 'basic' monotone_constraints_method")
    if is_estimated:
        causes.append(
            "among shards, LightGBM only estimates the rows in a leaf, and may go below "
            "min_data_in_leaf. With tree_learner='serial' all hold all rows, and one trains"
        )
        if name == "gamma":  # A leaf's value is then without bound, as its Hessians near zero.
            smallest = int(params.get("min_data_in_leaf", 20)) / 10
            mean = 1 if weight is None else float(weight.mean())
            params.setdefault("min_sum_hessian_in_leaf", max(1e-3, smallest * mean))
    elif is_random:
        causes.append("each worker draws its own random numbers")
    elif penalised:
        causes.append(f"with {penalised[0]}, LightGBM tries other splits among shards than alone")
    return [f"The trees will depend on the number of workers: {cause}." for cause in causes]
