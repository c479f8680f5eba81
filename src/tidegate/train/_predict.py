"""Prediction in tasks."""

from __future__ import annotations

from typing import Any

import numpy as np

import tidegate
from tidegate.train._attempt import library
from tidegate.train._dataset import Dataset
from tidegate.train._layout import Layout, Shard
from tidegate.train._survey import gather, survey


def library_of(model: Any) -> str:
    name = type(model).__module__.partition(".")[0]
    if type(model).__name__ != "Booster" or name not in ("xgboost", "lightgbm"):
        raise TypeError(f"The model must be an XGBoost or LightGBM Booster, not {type(model)}.")
    return name


@tidegate.remote(name="predict")
def _predict(name: str, model: bytes, layout: Layout, shard: Shard, margin: bool) -> Any:
    backend = library(name)
    predict = backend.predictor(backend.load(model, None), margin)
    return np.concatenate([predict(block) for block in layout.pieces(*shard, [])])


def predict(model: Any, data: Any, *, workers: int = 1, margin: bool = False) -> Any:
    """Return the model's predictions for `data`, in the order of its rows.

    `data` is a `Dataset`, or anything that one takes. Columns are found by name, and a category
    that training never saw counts as missing. With `margin`, the scores are untransformed.
    """
    if not workers >= 1:
        raise ValueError(f"workers must be 1 or more, not {workers!r}.")
    name = library_of(model)
    backend = library(name)
    dataset = data if isinstance(data, Dataset) else Dataset(data)
    layout = survey(dataset, workers, backend.schema_of(model))
    for roles in (layout.named, layout.given):
        roles.pop("label", None)
    shared = tidegate.put(backend.dump(model)), tidegate.put(layout)
    jobs = [_predict.remote(name, *shared, shard, margin) for shard in layout.shards(workers)]
    return np.concatenate(gather(jobs))
