"""In the driver: has XGBoost choose the bins and the initial score, and try the parameters."""

from __future__ import annotations

import json
import re
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import xgboost

from tidegate._names import suggest
from tidegate.train._elastic.attempt import Recipe
from tidegate.train._elastic.metrics import is_by_query
from tidegate.train._schema import Block
from tidegate.train._xgboost import matrices, parameters
from tidegate.train._xgboost.rank_threads import route_log

if TYPE_CHECKING:
    from tidegate.train._data.scan import Sampling, Summary

MAX_WHOLE_VALUES = 32_000_000
"""XGBoost sketches a table of up to this many values whole, as it would by itself."""
MAX_SAMPLE_ROWS, MIN_SAMPLE_ROWS = 200_000, 20_000
_MAX_COUNTED_VALUES = 8_000_000
_MEANS = re.compile(
    r"(rmse|rmsle|mae|mape|mphe|m?logloss|m?error|quantile|expectile|gamma-deviance"
    r"|(poisson|gamma|tweedie|aft)-nloglik|interval-regression-accuracy)(@.*)?"
)


def sampling(params: dict[str, Any], rows: int, values_per_row: float, width: int) -> Sampling:
    from tidegate.train._data.scan import Sampling  # Workers load no pyarrow.

    fitting = max(MIN_SAMPLE_ROWS, int(MAX_WHOLE_VALUES / values_per_row))
    if rows <= fitting:
        return Sampling()
    bins = parameters.max_bin(params)
    counted = max(bins + 1, min(8 * bins, _MAX_COUNTED_VALUES // width))
    return Sampling(size=min(fitting, MAX_SAMPLE_ROWS), distinct=counted)


def prepare(recipe: Recipe, summary: Summary, edges: Any) -> list[str]:
    from tidegate.train._data.scan import as_rows

    route_log()
    inherited = parameters.of_objective(recipe.start) if recipe.start else {}
    if inherited and recipe.params.get("objective") in (None, inherited["objective"]):
        recipe.params = inherited | recipe.params
    recipe.objective = str(recipe.params.get("objective", "reg:squarederror"))
    texts = _differences(recipe, summary.targets) if recipe.workers > 1 else []
    texts += _try_parameters(recipe, summary.targets)
    if edges is None:
        columns = (_from_counts if summary.distinct else _from_all_rows)(recipe, summary)
        edges = as_rows(columns, hasattr(summary.sample.x, "nnz"))
    recipe.bins = edges
    return texts


# XGBoost takes no cuts from outside. But given rows that hold only a column's lowest value, its
# cuts and its highest value, it finds just those cuts again.


def _sketch(x: Any, max_bin: int, threads: int, **keywords: Any) -> list[Any]:
    matrix = xgboost.QuantileDMatrix(x, max_bin=max_bin, nthread=threads, **keywords)
    ends, cuts = matrix.get_quantile_cut()
    return np.split(cuts, ends[1:-1].astype(int))


def _edges(cuts: Any, lowest: Any, highest: Any) -> Any:
    edges = np.unique(np.r_[lowest, cuts[(cuts >= lowest) & (cuts <= highest)], highest])
    return edges[~np.isnan(edges)]


def _columns(block: Block) -> Any:
    """Yield each column's values, and their rows."""
    if not hasattr(block.x, "nnz"):
        yield from ((np.ascontiguousarray(values), slice(None)) for values in block.x.T)
        return
    x = block.x.tocsc()
    for start, stop in zip(x.indptr, x.indptr[1:], strict=False):
        yield x.data[start:stop], x.indices[start:stop]


def _from_all_rows(recipe: Recipe, summary: Summary) -> list[Any]:
    sample, schema = summary.sample, recipe.schema
    weights = {name: matrices.info(sample)[name] for name in ("weight", "group")}
    cuts = _sketch(sample.x, parameters.max_bin(recipe.params), recipe.threads, **weights)
    return [
        np.unique(values[~np.isnan(values)])
        if name in schema.categories or not len(values)
        else _edges(own, np.fmin.reduce(values), np.fmax.reduce(values))
        for name, own, (values, _) in zip(schema.features, cuts, _columns(sample), strict=True)
    ]


def _from_counts(recipe: Recipe, summary: Summary) -> list[Any]:
    """Have XGBoost sketch each column's different values, by their weights in all rows."""
    sample, distinct, bins = summary.sample, summary.distinct, parameters.max_bin(recipe.params)
    assert distinct is not None
    columns = []
    for index, (sampled, rows) in enumerate(_columns(sample)):
        lowest, highest = distinct.lowest[index], distinct.highest[index]
        if recipe.schema.features[index] in recipe.schema.categories:
            columns.append(np.arange(np.nan_to_num(highest) + 1))
            continue
        values, weights = distinct.completed(index, sampled, sample.weight[rows])
        if len(values) > bins - 2 and weights.any():
            (values,) = _sketch(values[:, None], bins, 1, weight=_levelled(weights, bins))
        columns.append(_edges(values, lowest, highest))
    return columns


def _levelled(weights: Any, bins: int) -> Any:
    """Give no value more than one bin's weight, so that the other bins go to the rarer ones."""
    heaviest = np.sort(weights[weights > 0])[::-1]
    shares = np.cumsum(heaviest[::-1])[::-1][:bins] / (bins - np.arange(min(bins, len(heaviest))))
    fitting = np.flatnonzero(heaviest[:bins] <= shares)
    cap = shares[fitting[0]] if len(fitting) else heaviest[-1]
    return np.minimum(weights / cap, 1).astype(np.float32)


def _try_parameters(recipe: Recipe, targets: Block) -> list[str]:
    """Train a round on the labels alone. That gives the initial score, and XGBoost's complaints."""
    checking = {"nthread": 1, "device": "cpu", "validate_parameters": 1, "verbosity": 1}
    params = parameters.for_library(recipe.params) | checking
    if params.get("sampling_method") == "gradient_based":  # Some versions have it only on a GPU.
        params["subsample"] = 1
    matrix = matrices.without_features(targets, len(recipe.schema.features), 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        booster = xgboost.Booster(params, [matrix])
        booster.update(matrix, 0, _no_gradients if recipe.has_objective else None)
        config = json.loads(booster.save_config())["learner"]
    recipe.initial_score = config["learner_model_param"]["base_score"]
    names = [metric["name"] for metric in config["metrics"]]
    has_queries = targets.query is not None
    recipe.metrics_are_means = (bool(names) or recipe.objective != "survival:cox") and all(
        _MEANS.fullmatch(name) or (has_queries and is_by_query(name)) for name in names
    )
    said = " ".join(str(each.message) for each in caught)
    unused = re.findall(
        r'"(.*?)"', "".join(re.findall(r"Parameters: \{(.*?)\} are not used", said))
    )
    recipe.params = {name: value for name, value in recipe.params.items() if name not in unused}
    known = _names_in(config) | {"eval_metric"}
    return [
        f"XGBoost does not use the parameter {name!r} here. {_advice(name, known)}"
        for name in dict.fromkeys(unused)
    ]


def _advice(name: str, known: set[str]) -> str:
    if name in ("n_estimators", "num_boost_round", "num_round"):
        return "Give rounds=."
    if name == "early_stopping_rounds":
        return "Give it to fit itself."
    hint = suggest(name, known)
    return hint if hint.startswith("Did") else "Leave it out."


def _names_in(config: Any) -> set[str]:
    if not isinstance(config, dict):
        return set()
    return set(config).union(*map(_names_in, config.values()))


def _no_gradients(margins: Any, _: Any) -> tuple[Any, Any]:
    return np.zeros_like(margins), np.ones_like(margins)


def _differences(recipe: Recipe, targets: Block) -> list[str]:
    """Refuse what several workers would get wrong, and say what they would make differ."""
    params, causes = recipe.params, []
    if "," in str(params.get("updater")):
        raise ValueError(
            f"XGBoost cannot run updater={params['updater']!r} on several workers. Leave it out, "
            "or use one worker."
        )
    if parameters.samples_rows(params) and (
        why := parameters.why_rows_cannot_be_drawn(params, targets)
    ):
        causes.append(f"with {why}, each worker draws the rows for subsample by itself")
    if recipe.objective.startswith("rank:") and not recipe.has_objective:
        if targets.query is None:
            raise ValueError(
                f"{recipe.objective} takes data without groups for one query, which several "
                "workers would cut up. Give the dataset a group=, or use one worker."
            )
        if params.get("lambdarank_pair_method") == "mean":
            causes.append("with lambdarank_pair_method='mean', each worker draws its own pairs")
        if parameters.is_on(params.get("lambdarank_unbiased")):
            causes.append("with lambdarank_unbiased, each worker estimates its own position bias")
        if targets.weight is not None and np.ptp(matrices.query_weights(targets)):
            causes.append("each worker scales the weights of its queries to a mean of 1")
    is_refitted = recipe.objective in parameters.QUANTILE_LEAVES and not recipe.has_objective
    if is_refitted and params.get("multi_strategy") == "multi_output_tree":
        raise ValueError(
            f"With {recipe.objective} and multi_output_tree, XGBoost {xgboost.__version__} would "
            "give each worker other leaves. Leave out multi_strategy, or use one worker."
        )
    return [f"The model will depend on the number of workers, and on deaths: {c}." for c in causes]
