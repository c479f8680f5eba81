"""All that comes before training: the layouts, the bins, and the checkpoint's claim to the job."""

from __future__ import annotations

import concurrent.futures
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from tidegate.exceptions import TidegateWarning
from tidegate.train._checkpoints import version1, version2
from tidegate.train._checkpoints.log import Checkpoint
from tidegate.train._data.columns import match, with_columns_numbered
from tidegate.train._data.discovery import discover
from tidegate.train._data.inference import Traits
from tidegate.train._data.layout import Layout
from tidegate.train._data.scan import Sampling, scan
from tidegate.train._dataset import Dataset
from tidegate.train._elastic.attempt import TRAIN, Recipe, library
from tidegate.train._schema import VERSION, Schema
from tidegate.usercode import fingerprint

NEEDS_LABEL = "Data to train or evaluate on must be a train.Dataset with a label (--label)."
_BOUNDS = {"label_lower_bound", "label_upper_bound"}


@dataclass
class Job:
    """What decides the model and its metrics, as the user gave it."""

    library: str
    params: dict[str, Any]
    data: Dataset
    evals: dict[str, Dataset]
    objective: Any = None
    metric: Any = None
    callbacks: tuple[Any, ...] = ()
    start: bytes | None = None
    start_schema: Schema | None = None


def discover_all(job: Job, tasks: int, checkpoint: Checkpoint | None) -> dict[str, Layout]:
    """Return the layouts of the training rows and of each other dataset."""
    backend = library(job.library)
    traits = Traits(backend.KEEPS_FLOAT64, backend.MAX_OWN_CODE, backend.KEEPS_ORDER)
    version, schema = VERSION, job.start_schema
    if checkpoint is not None and checkpoint.version == 1:
        version, schema = 1, schema and replace(schema, version=1, float64=False)
    layouts = {TRAIN: discover(job.data, tasks, schema, traits=traits, version=version)}
    for name, dataset in job.evals.items():
        if dataset is not job.data:
            layouts[name] = discover(dataset, tasks, layouts[TRAIN].schema)
    if any("label" not in each.roles and not each.roles >= _BOUNDS for each in layouts.values()):
        raise ValueError(NEEDS_LABEL)
    schema = layouts[TRAIN].schema
    for name in match(job.data._categorical, schema.features).values():
        if name in schema.category_types and name not in schema.uncoded:
            text = (
                f"The categories of {name!r} are not whole numbers from 0 to "
                f"{traits.max_own_code:,}, so the model has codes for them. Its own predict needs "
                "that column with the type 'category'; train.predict takes it as it is."
            )
            warnings.warn(text, TidegateWarning, stacklevel=3)
    for name in (name for name in schema.dates if name in schema.categories):
        text = (
            f"The categories of {name!r} are dates or times, which the model's own predict cannot "
            "match. Make them text, or serve the model with train.predict."
        )
        warnings.warn(text, TidegateWarning, stacklevel=3)
    return layouts


def complete(
    recipe: Recipe,
    job: Job,
    layouts: dict[str, Layout],
    tasks: int,
    checkpoint: Checkpoint | None,
) -> None:
    """Fix the bins and the initial score, and refuse a checkpoint that is of another job."""
    backend, layout = library(job.library), layouts[TRAIN]
    features, edges = recipe.schema.features, None
    recipe.evaluated_rows = sum(each.rows for each in layouts.values()) - layout.rows
    recipe.params = with_columns_numbered(recipe.params, features)
    if recipe.feature_weights is not None and len(recipe.feature_weights) != len(features):
        count = len(recipe.feature_weights)
        raise ValueError(f"feature_weights has {count} values, for {len(features)} features.")
    sampling = backend.sampling(recipe.params, layout.rows, layout.values_per_row, len(features))
    summary = scan(layout, tasks, sampling, checkpoint is not None)
    if checkpoint is not None and checkpoint.version == 1:
        max_bin = int(recipe.params.get("max_bin", 256 if job.library == "xgboost" else 255))
        edges, of_data = version1.edges_and_fingerprint(layout, max_bin, tasks)
        _claim_version1(checkpoint, job, layouts, of_data)
    elif checkpoint is not None:
        _claim(checkpoint, job, layouts, summary.checksum, tasks)
    # In a thread of its own, with which OpenMP's threads end, for they make a fork unsafe.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        texts = thread.submit(backend.prepare, recipe, summary, edges).result()
    for text in texts:
        warnings.warn(text, TidegateWarning, stacklevel=3)


def _claim(
    checkpoint: Checkpoint, job: Job, layouts: dict[str, Layout], checksum: int, tasks: int
) -> None:
    checksums = {
        name: checksum
        if name == TRAIN
        else scan(each, tasks, Sampling(np.arange(0)), True).checksum
        for name, each in layouts.items()
    }
    steering = [c for c in job.callbacks if isinstance(c, library(job.library).STEERING_CALLBACKS)]
    digest = version2.digest if checkpoint.version == 2 else _digest
    described = {
        "library": job.library,
        "parameters": _as_json(job.params, digest),
        "data": digest([checksum, layouts[TRAIN].schema.dumps(), job.data._feature_weights]),
        "evals": [[name, checksums.get(name, checksum)] for name in job.evals],
        "objective": digest(job.objective),
        "metric": digest(job.metric),
        "start_from": job.start and xxhash.xxh3_64_hexdigest(job.start),
        "callbacks that steer training": digest(steering),
        "callbacks": digest(job.callbacks),
    }
    # One that only logs or saves may well differ from run to run, as by a folder's name.
    had_a_say = any(record["stop"] or record["steered"] for record in checkpoint.rounds)
    if checkpoint.claim(described, () if had_a_say else ("callbacks",)):
        text = (
            "The checkpoint is of a run with other callbacks. Those changed no parameter, so it is "
            "resumed; these do not see its rounds. To start anew, choose another checkpoint_dir."
        )
        warnings.warn(text, TidegateWarning, stacklevel=4)
    if checkpoint.version == 2 and version2.overlooks_a_value((job.objective, job.metric)):
        text = (
            "The checkpoint is of format 2, which knows a value such as a compiled pattern only by "
            "its type. It is resumed as if the objective and the metric read the same as then."
        )
        warnings.warn(text, TidegateWarning, stacklevel=4)


def _digest(value: Any) -> str:
    """Finished trees stay valid when a library is upgraded, so versions do not count."""
    return fingerprint.digest(value, with_versions=False, lenient=True).hex()


def _as_json(value: Any, digest: Callable[[Any], str]) -> Any:
    """Return a parameter as JSON can hold it, with nothing left out."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(each, digest) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each, digest) for each in value]
    if isinstance(value, float) and value != value:
        return "nan"
    return value if isinstance(value, str | int | float | None) else digest(value)


def _claim_version1(
    checkpoint: Checkpoint, job: Job, layouts: dict[str, Layout], of_data: str
) -> None:
    described = {
        "library": job.library,
        "parameters": job.params,
        "data": of_data,
        "evals": {name: layouts.get(name, layouts[TRAIN]).rows for name in job.evals},
        "objective": getattr(job.objective, "__qualname__", job.objective is not None),
        "start_from": job.start and xxhash.xxh3_64_hexdigest(job.start),
    }
    checkpoint.claim(described)
    if job.objective or job.metric or len(layouts) > 1:
        text = (
            "The checkpoint is of format 1, which knows an objective only by its name, evals only "
            "by their length, and no metric. It is resumed as if they were the same."
        )
        warnings.warn(text, TidegateWarning, stacklevel=4)
