"""Prediction: in tasks, or for a few rows in the caller."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import tidegate
from tidegate.train._data.discovery import discover, gather
from tidegate.train._data.layout import Layout
from tidegate.train._dataset import Dataset
from tidegate.train._elastic.attempt import Hook, library
from tidegate.train._schema import Shard

_FEW_ROWS = 1000
"""To send the model to a task takes longer than to predict for so many."""


def library_of(model: Any, what: str = "The model") -> str:
    name = type(model).__module__.partition(".")[0]
    if type(model).__name__ != "Booster" or name not in ("xgboost", "lightgbm"):
        raise TypeError(f"{what} must be an XGBoost or LightGBM Booster, not {type(model)}.")
    return name


@tidegate.remote(name="predict")
def _predict(
    name: str, model: bytes, layout: Layout, shard: Shard, index: int, hook: Hook | None, **how: Any
) -> Any:
    backend = library(name)
    predict = backend.predictor(backend.load(model, None), **how)
    if hook is not None:
        hook("before predict", index, None)
    found = np.concatenate([predict(block) for block in layout.pieces(*shard, [])])
    if hook is not None:
        hook("after predict", index, found)
    return found


def predict(
    model: Any, data: Any, *, workers: int = 1, margin: bool = False, contributions: bool = False
) -> Any:
    """Return the model's predictions for `data`, in the order of its rows.

    `data` is a `Dataset`, or anything that one takes. Columns are found by name.

    Args:
        margin: Return the scores untransformed.
        contributions: Return SHAP values: for each row, each feature's share of the untransformed
            score, and then the bias. With several classes or labels, the shape is (rows, outputs,
            features + 1).
    """
    return predict_with(model, data, workers, {}, None, margin=margin, contributions=contributions)


def predict_with(
    model: Any, data: Any, workers: int, options: dict[str, Any], hook: Hook | None, **how: Any
) -> Any:
    """`options` are the tasks', and `how` goes to the library's predictor."""
    if not workers >= 1:
        raise ValueError(f"workers must be 1 or more, not {workers!r}.")
    name = library_of(model)
    backend = library(name)
    dataset = data if isinstance(data, Dataset) else Dataset(data)
    is_here = hook is None and not options and _has_few_rows(dataset)
    layout = discover(dataset, 0 if is_here else workers, backend.schema_of(model), to_predict=True)
    if is_here:
        predict = backend.predictor(model, **how)
        with ThreadPoolExecutor(1) as thread:  # OpenMP's threads end with it, so a fork stays safe.
            return np.concatenate(list(thread.map(predict, layout.pieces(0, layout.rows, []))))
    shared = tidegate.put(backend.dump(model, is_final=True)), tidegate.put(layout)
    task, shards = _predict.options(**options), enumerate(layout.shards(workers))
    jobs = [task.remote(name, *shared, shard, index, hook, **how) for index, shard in shards]
    return np.concatenate(gather(jobs))


def _has_few_rows(dataset: Dataset) -> bool:
    shapes = [getattr(source, "shape", None) for source in dataset._sources]
    counts = [shape[0] if shape else None for shape in shapes]
    return all(type(count) is int for count in counts) and sum(counts) <= _FEW_ROWS  # type: ignore[arg-type]
