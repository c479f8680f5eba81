"""xgboost_ray's `train` and `predict`, as calls of tidegate's."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xgboost

from tidegate.api import checks
from tidegate.compat._xgboost_ray.callback import Hooks, InTraining
from tidegate.compat._xgboost_ray.matrix import RayDMatrix
from tidegate.exceptions import RayTaskError, TidegateWarning
from tidegate.train import Event, Result, Round, TrainingError, fit
from tidegate.train._predict import predict_with

if TYPE_CHECKING:
    from tidegate.compat._xgboost_ray.tune import Trial

__version__ = "0.1.19"
"""The xgboost_ray whose API this is."""


class RayXGBoostTrainingError(RuntimeError):
    """Training gave up. `model` has the finished rounds, if it is known."""

    model: Any = None


@dataclass
class RayParams:
    """Each has xgboost_ray's meaning. Every round is kept, whatever `checkpoint_frequency` is."""

    num_actors: int = 0
    cpus_per_actor: float = 0
    gpus_per_actor: float = -1
    resources_per_actor: dict[str, float] | None = None
    elastic_training: bool = False
    max_failed_actors: int = 0
    max_actor_restarts: int = 0
    checkpoint_frequency: int = 5
    distributed_callbacks: list[Any] | None = None
    verbose: bool | None = None
    placement_options: dict[str, Any] | None = None

    def get_tune_resources(self) -> Any:
        """Return what a Tune trial must reserve to train with these actors."""
        from tidegate.compat._xgboost_ray import tune

        if self.num_actors < 1 or self.cpus_per_actor <= 0:
            raise ValueError("get_tune_resources() needs num_actors and cpus_per_actor above 0.")
        bundle = {"CPU": self.cpus_per_actor, "GPU": max(0, self.gpus_per_actor)}
        bundle |= self.resources_per_actor or {}
        return tune.resources(bundle, self.num_actors, self.placement_options or {})


def _trial(callbacks: Sequence[Any]) -> Trial | None:
    if "ray.tune" not in sys.modules:
        return None
    from tidegate.compat._ray.libraries.trials import is_in_trial

    if not is_in_trial():
        return None
    from tidegate.compat._xgboost_ray import tune

    return tune.Trial(callbacks)


def _checked(given: RayParams | dict[str, Any] | None, *matrices: Any) -> RayParams:
    for matrix in matrices:
        if not isinstance(matrix, RayDMatrix):
            raise ValueError(f"Data must be a RayDMatrix, not a {type(matrix).__name__}. Wrap it.")
    ray_params = RayParams(**given or {}) if not isinstance(given, RayParams) else given
    if ray_params.num_actors < 1:
        raise ValueError("num_actors is not set. Pass ray_params=RayParams(num_actors=N).")
    checks.count(ray_params.checkpoint_frequency, "checkpoint_frequency")
    return ray_params


def _with_hist(params: dict[str, Any]) -> dict[str, Any]:
    params = {name: value for name, value in params.items() if value is not None}
    if params.get("tree_method") == "approx":
        text = "tree_method='approx' is trained as 'hist', whose bins stay the same through deaths."
        warnings.warn(text, TidegateWarning, stacklevel=3)
        return params | {"tree_method": "hist"}
    if params.get("tree_method") == "gpu_hist":
        return params | {"tree_method": "hist", "device": "cuda"}
    return params


def train(
    params: dict[str, Any],
    dtrain: RayDMatrix,
    num_boost_round: int = 10,
    *,
    evals: Sequence[tuple[RayDMatrix, str]] = (),
    evals_result: dict[str, Any] | None = None,
    additional_results: dict[str, Any] | None = None,
    ray_params: RayParams | dict[str, Any] | None = None,
    _remote: bool | None = None,
    obj: Any = None,
    feval: Any = None,
    custom_metric: Any = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: Any = None,
    callbacks: Sequence[Any] | None = None,
) -> Any:
    """Train, and return the Booster. The keywords after `_remote` are XGBoost's own."""
    evals, began_at = list(evals or ()), time.monotonic()
    ray_params, params = _checked(ray_params, dtrain, *(m for m, _ in evals)), _with_hist(params)
    count, elastic = ray_params.num_actors, ray_params.elastic_training
    if elastic and not (ray_params.max_failed_actors and ray_params.max_actor_restarts):
        raise ValueError("elastic_training needs max_failed_actors and max_actor_restarts above 0.")
    on_gpu = str(params.get("device")).startswith(("cuda", "gpu"))
    if isinstance(xgb_model, str | os.PathLike | bytes | bytearray):
        source = bytearray(xgb_model) if isinstance(xgb_model, bytes) else xgb_model
        xgb_model = xgboost.Booster(model_file=source)
    datasets = {matrix: matrix.dataset(by_query=True) for matrix in (dtrain, *dict(evals))}
    hooks = Hooks(ray_params.distributed_callbacks or [], count)
    trial, log = _trial(callbacks or ()), _EvalsLog([name for _, name in evals])
    callbacks = trial.other_callbacks if trial else callbacks
    reserved_cpus = trial.reserved_cpus() if trial else None

    def tell_trial(so_far: Result, model: Callable[[], Any]) -> None:
        if trial is not None:
            trial.after_round(so_far.history[-1].round, log.up_to(so_far), model)

    has_callbacks = bool(callbacks or ray_params.distributed_callbacks)
    try:
        result = fit(
            params,
            datasets[dtrain],
            num_boost_round,
            workers=count,
            cpus_per_worker=ray_params.cpus_per_actor or reserved_cpus,
            gpus_per_worker=int(on_gpu)
            if ray_params.gpus_per_actor < 0
            else ray_params.gpus_per_actor,
            resources_per_worker=ray_params.resources_per_actor,
            min_workers=max(1, count - ray_params.max_failed_actors) if elastic else count,
            max_restarts=max(-1, ray_params.max_actor_restarts),
            missing_workers="hand_over" if elastic else "wait",
            evals={name: datasets[matrix] for matrix, name in evals},
            early_stopping_rounds=early_stopping_rounds,
            maximize=maximize,
            objective=obj,
            metric=custom_metric or feval,
            callbacks=[InTraining(list(callbacks or ()), hooks)] * has_callbacks,
            start_from=xgb_model,
            on_progress=_Listener(ray_params, int(verbose_eval or 0)),
            _hook=hooks,
            _worker_options={} if reserved_cpus is None else {"scheduling_strategy": None},
            _after_round=tell_trial,
        )
    except TrainingError as error:
        failure = RayXGBoostTrainingError(f"max_actor_restarts is exhausted. {error}")
        failure.model = error.model
        raise failure from error
    except (RayTaskError, xgboost.core.XGBoostError) as error:
        raise _as_training_error(error) from error
    if trial is not None:
        trial.after_training(result)
    if evals_result is not None:
        evals_result.update(log.up_to(result))
    extra = _additional(result, count, time.monotonic() - began_at)
    if additional_results is not None:
        additional_results.update(extra)
    if result.best_round is not None:
        score = list(result.history[result.best_round].metrics.values())[-1]
        best = result.model.num_boosted_rounds() - 1
        result.model.set_attr(best_iteration=str(best), best_score=str(score))
    return result.model


def _as_training_error(error: Exception) -> Exception:
    """Return it as xgboost_ray's error, which can still be caught by its own class."""
    text = f"Training failed. {error}"
    cause = error.cause if isinstance(error, RayTaskError) else error
    members = {
        "__init__": Exception.__init__,
        "__str__": lambda _: text,
        "__reduce__": lambda _: (RayXGBoostTrainingError, (text,)),
    }
    try:
        both = type(
            RayXGBoostTrainingError.__name__, (RayXGBoostTrainingError, type(error)), members
        )
        failure: Exception = both(*cause.args)
    except TypeError:  # The two classes cannot be joined.
        return RayXGBoostTrainingError(text)
    vars(failure).update(vars(error))
    return failure


class _Listener:
    """Prints the rounds, and gives up when too many workers are dead at once."""

    def __init__(self, ray_params: RayParams, print_every: int) -> None:
        self._params, self._print_every = ray_params, print_every
        self._dead: set[int | None] = set()

    def __call__(self, news: Round | Event) -> None:
        if isinstance(news, Round):
            if self._print_every and news.metrics and not news.round % self._print_every:
                scores = (f"{name}:{value:.5f}" for name, value in news.metrics.items())
                print(f"[{news.round}]", *scores, sep="\t")
        elif news.kind == "return":
            self._dead.discard(news.worker)
        elif news.kind == "death":
            self._dead.add(news.worker)
            most = self._params.max_failed_actors
            if self._params.elastic_training and len(self._dead) > most:
                raise RayXGBoostTrainingError(
                    f"{len(self._dead)} actors are dead at once, which is past "
                    f"max_failed_actors={most}. {news.message}"
                )
        if isinstance(news, Event) and self._params.verbose:
            print(news.message)


class _EvalsLog:
    """The scores by dataset and metric. A trial asks after each round, so each is read once."""

    def __init__(self, names: list[str]) -> None:
        self._scores: dict[str, dict[str, list[float]]] = {name: {} for name in names}
        self._rounds_read = 0

    def up_to(self, result: Result) -> dict[str, dict[str, list[float]]]:
        for finished in result.history[self._rounds_read :]:
            for title, value in finished.metrics.items():
                name = max((each for each in self._scores if title.startswith(f"{each}-")), key=len)
                self._scores[name].setdefault(title[len(name) + 1 :], []).append(value)
        self._rounds_read = len(result.history)
        return self._scores


def _additional(result: Result, count: int, total_s: float) -> dict[str, Any]:
    """A function that a callback put in the queue is called here, and not returned."""
    returns: list[list[Any]] = [[] for _ in range(count)]
    for report in result.reports:
        if callable(report.value):
            report.value()
        else:
            returns[report.worker].append(report.value)
    return {
        "callback_returns": returns,
        "total_n": result.history[-1].rows if result.history else 0,
        "training_time_s": sum(finished.seconds for finished in result.history),
        "total_time_s": total_s,
    }


def predict(
    model: Any,
    data: RayDMatrix,
    ray_params: RayParams | dict[str, Any] | None = None,
    _remote: bool | None = None,
    output_margin: bool = False,
    **kwargs: Any,
) -> Any:
    """Return the predictions in the order of the rows. `kwargs` are `Booster.predict`'s."""
    ray_params = _checked(ray_params, data)
    options = {
        "num_cpus": ray_params.cpus_per_actor or 1,
        "num_gpus": max(0, ray_params.gpus_per_actor),
        "resources": ray_params.resources_per_actor,
        "max_retries": max(-1, ray_params.max_actor_restarts),
    }
    hooks = Hooks(ray_params.distributed_callbacks or [], ray_params.num_actors)
    how = {"margin": output_margin, "contributions": False, **kwargs}
    return predict_with(model, data.dataset(), ray_params.num_actors, options, hooks, **how)
