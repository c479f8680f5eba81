"""`xgboost_ray.tune`. Tune's callbacks run in the trial, once for each round that is finished."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from ray.tune import PlacementGroupFactory
from ray.tune.integration.xgboost import TuneReportCheckpointCallback

import tidegate
from tidegate.train import Result

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]


class TuneReportCallback(TuneReportCheckpointCallback):  # type: ignore[misc]
    """Reports each round's metrics to Tune, and keeps no checkpoint."""

    def __init__(self, metrics: Any = None, **options: Any) -> None:
        super().__init__(metrics, **{"frequency": 0, "checkpoint_at_end": False, **options})


def resources(bundle: dict[str, float], count: int, options: dict[str, Any]) -> Any:
    """The first bundle is the trial's own, which only waits."""
    return PlacementGroupFactory([{}, *[bundle] * count], **{"strategy": "PACK", **options})


class Trial:
    """Reports a training to the Tune trial that it runs in."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        own = [each for each in callbacks if isinstance(each, TuneReportCheckpointCallback)]
        self._callbacks = own or [TuneReportCallback()]
        self.other_callbacks = [each for each in callbacks if each not in own]

    def reserved_cpus(self) -> float | None:
        """Return what the trial has reserved for each worker, or None if it has not."""
        group = tidegate.util.get_current_placement_group()
        if group is None or (len(group.bundle_specs) == 1 and _assigned_cpus()):
            return None
        return group.bundle_specs[-1].get("CPU", 0)

    def after_round(self, number: int, log: dict[str, Any], model: Callable[[], Any]) -> None:
        for callback in self._callbacks:
            callback.after_iteration(_OnDemand(model), number, OrderedDict(log))

    def after_training(self, result: Result) -> None:
        for callback in self._callbacks:
            callback.after_training(result.model)


def _assigned_cpus() -> float:
    return tidegate.get_runtime_context().get_assigned_resources().get("CPU", 0)


class _OnDemand:
    """Most rounds keep no checkpoint, and need no model put together."""

    def __init__(self, model: Callable[[], Any]) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model(), name)
