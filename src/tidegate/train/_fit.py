"""`fit`: checks the request, prepares the data, and hands over to the coordinator."""

from __future__ import annotations

import contextlib
import math
import os
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

import tidegate
from tidegate._names import suggest
from tidegate._sizes import parse_size
from tidegate.api.lifecycle import engine
from tidegate.exceptions import RayError, TidegateWarning
from tidegate.train._checkpoints.log import Checkpoint
from tidegate.train._curves import Curves
from tidegate.train._dataset import Dataset
from tidegate.train._elastic import attempt
from tidegate.train._elastic.attempt import TRAIN, Hook, Recipe
from tidegate.train._elastic.coordinator import Coordinator, Rules
from tidegate.train._elastic.pool import Policy, WorkerPool
from tidegate.train._elastic.progress import EarlyStopping, Progress
from tidegate.train._predict import library_of
from tidegate.train._prepare import NEEDS_LABEL, Job, complete, discover_all
from tidegate.train._result import Event, Result, Round, TrainingError

_NO_METRIC = (
    "There is no metric, so evals and early stopping have no effect. Name one that the library "
    "knows, or give metric=."
)


def fit(
    params: Mapping[str, Any],
    data: Dataset,
    rounds: int = 100,
    *,
    workers: int = 1,
    library: str = "xgboost",
    cpus_per_worker: float | None = None,
    gpus_per_worker: float = 0,
    resources_per_worker: dict[str, float] | None = None,
    max_memory: int | str | None = None,
    min_workers: int = 1,
    max_restarts: int = 10,
    missing_workers: Policy = "hand_over",
    freeze_timeout_s: float = 10,
    evals: Mapping[str, Dataset] | None = None,
    early_stopping_rounds: int | None = None,
    maximize: bool | None = None,
    objective: Callable[..., Any] | None = None,
    metric: Callable[..., Any] | None = None,
    callbacks: Sequence[Any] = (),
    checkpoint_dir: str | os.PathLike[str] | None = None,
    start_from: Any = None,
    on_progress: Callable[[Round | Event], object] | None = None,
    _hook: Hook | None = None,
    _worker_options: Mapping[str, Any] | None = None,
    _after_round: Callable[[Result, Callable[[], Any]], object] | None = None,
) -> Result:
    """Train a model of `rounds` rounds, on workers that may come and go.

    Args:
        params: The library's own parameters. Constraints may name columns, and `objective` may
            be a function. One that is misspelt or has no effect is warned about.
        library: "xgboost" or "lightgbm".
        cpus_per_worker: By default, an even share of the cluster's CPUs.
        max_memory: Each worker's limit, as for any actor.
        min_workers: Training starts, and goes on, with this many.
        max_restarts: How many deaths to survive; -1 for any number.
        missing_workers: What becomes of a missing worker's rows. "hand_over": the others take
            them on, or wait if they lack the memory. "wait": they always wait. "skip_rows":
            they go on without them.
        freeze_timeout_s: A worker that is silent for this long counts as dead.
        evals: Datasets to score each round, by name. `data` itself may be one.
        early_stopping_rounds: Stop when the last metric on the last of `evals` has not improved
            for this long. The model then ends at its best round.
        maximize: Whether higher is better for that metric, if its name does not tell.
        objective: A custom objective, as the library's own `train` takes it. It is called on
            parts of the rows, so a row's gradient must not depend on other rows.
        metric: A custom metric, likewise. It is called on all rows of a dataset at once. With
            several workers, the matrix that it gets has labels, weights and groups but no features.
        callbacks: The library's own. Each worker runs fresh copies after each change of workers.
        checkpoint_dir: Where to record each round. The same call resumes from there, and
            a call with other data, parameters, evals or functions is refused.
        start_from: A model to which the rounds are added.
        on_progress: Called here, in the driver, with each `Round` and `Event`.
    """
    backend, params, evals = attempt.library(library), dict(params), evals or {}
    if callable(params.get("objective")):
        if objective is not None:
            raise ValueError("There are two objectives: one in params, and objective=. Give one.")
        objective = params.pop("objective")
    settings = backend.check(params)
    if start_from is not None and library_of(start_from, "start_from") != library:
        raise ValueError(f"start_from is no model of {library}. Give the library= that made it.")
    given_start = None if start_from is None else backend.dump(start_from)
    start = None if given_start is None else backend.as_start(given_start)
    _check_counts(rounds=rounds, workers=workers, min_workers=min_workers)
    if not isinstance(evals, Mapping):
        raise TypeError("evals takes datasets by name, such as {'valid': Dataset(...)}.")
    if not all(isinstance(dataset, Dataset) for dataset in (data, *evals.values())):
        raise ValueError(NEEDS_LABEL)
    if any(not name or ":" in name or "\t" in name for name in evals):
        raise ValueError("The names in evals must not be empty, or hold a colon or a tab.")
    if min_workers > workers:
        raise ValueError(f"min_workers is {min_workers}, which is above workers, {workers}.")
    if missing_workers not in (policies := typing.get_args(Policy)):
        raise ValueError(
            f"missing_workers is {missing_workers!r}. {suggest(missing_workers, policies)}"
        )
    if early_stopping_rounds is not None:
        _check_counts(early_stopping_rounds=early_stopping_rounds)
        if not evals:
            raise ValueError("early_stopping_rounds needs evals to watch.")
    if not freeze_timeout_s >= 1:
        raise ValueError(f"freeze_timeout_s must be 1 or more, not {freeze_timeout_s!r}.")
    if gpus_per_worker:
        params.setdefault("device", "cuda" if library == "xgboost" else "gpu")
        settings.setdefault("device" if library == "xgboost" else "device_type", params["device"])
    job = Job(library, params, data, dict(evals), objective, metric, tuple(callbacks), given_start)
    job.start_schema = None if start_from is None else backend.schema_of(start_from)
    user_code = cloudpickle.dumps((objective, metric, list(callbacks)))
    cpus = even_share(workers) if cpus_per_worker is None else cpus_per_worker
    options = {"num_cpus": cpus, "num_gpus": gpus_per_worker, "resources": resources_per_worker}
    options |= _worker_options or {}
    limit_bytes = None if max_memory is None else parse_size(max_memory, "max_memory")
    if limit_bytes is not None:
        options["max_memory"] = limit_bytes
    curves = Curves(library, rounds)

    def listen(news: Round | Event) -> None:
        curves.update(progress.result, news)
        if isinstance(news, Round) and evals and not news.round and not news.metrics:
            warnings.warn(_NO_METRIC, TidegateWarning, stacklevel=2)
        if on_progress is not None:
            on_progress(news)
        if _after_round is not None and isinstance(news, Round):
            _after_round(
                progress.result, lambda: backend.load(progress.model_so_far() or b"", schema)
            )

    stopping = EarlyStopping(early_stopping_rounds, maximize)
    if library == "lightgbm":
        min_delta = float(settings.get("early_stopping_min_delta", 0))
        first_metric = str(settings.get("first_metric_only")).lower() in ("true", "+")
        stopping = EarlyStopping(early_stopping_rounds, maximize, min_delta, first_metric)
    progress = Progress(backend, rounds, start, stopping, listen)
    progress.result._evals = tuple(evals)

    with contextlib.ExitStack() as cleanup:
        cleanup.push(lambda _, error, __: curves.end(progress.result, error))
        checkpoint = None
        if checkpoint_dir is not None:
            checkpoint = cleanup.enter_context(contextlib.closing(Checkpoint(checkpoint_dir)))
        # The workers load their library while the data is inspected.
        pool = WorkerPool(workers, library, options, _hook)
        cleanup.callback(_stop_workers, pool)
        tasks = max(1, min(workers, int(tidegate.cluster_resources().get("CPU", 1))))
        layouts = discover_all(job, tasks, checkpoint)
        schema, names = layouts[TRAIN].schema, {n: n if n in layouts else TRAIN for n in evals}
        rest = objective is not None, start, data._feature_weights, _cluster()
        recipe = Recipe(settings, schema, names, rounds, max(1, int(cpus)), user_code, *rest)
        recipe.workers, recipe.max_memory = workers, limit_bytes
        complete(recipe, job, layouts, tasks, checkpoint)
        if checkpoint is not None:
            progress.resume(checkpoint)
        pool.prepare(recipe)
        pool.share_out(layouts)
        if (started := len(pool.members)) < workers:
            progress.event("note", f"The data has rows or queries for only {started} workers.")
        rules = Rules(min(min_workers, started), max_restarts, missing_workers, freeze_timeout_s)
        try:
            Coordinator(pool, progress, rules).train()
            if checkpoint is not None:
                checkpoint.sync()
        except TrainingError as error:
            error.result = progress.conclude(schema, error)
            raise
        return progress.conclude(schema)


def _cluster() -> dict[str, str]:
    context = engine().context()
    return {"address": context.address, "namespace": context.namespace, "engine": engine().name}


def _check_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if not hasattr(value, "__index__") or value < 1:
            raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}.")


def _stop_workers(pool: WorkerPool) -> None:
    with contextlib.suppress(RayError):  # The cluster's end has stopped them already.
        pool.stop_workers()


def even_share(workers: int) -> float:
    """Return the most CPUs that each worker can have with all of them placed; 1 if none exist."""
    cpus = [node["Resources"].get("CPU", 0) for node in tidegate.nodes() if node["Alive"]]
    shares = sorted(
        (each / count for each in cpus for count in range(1, workers + 1)), reverse=True
    )
    share = float(shares[workers - 1])
    return 1 if not share else math.floor(share) or math.floor(share * 1000) / 1000
