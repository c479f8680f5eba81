"""`DistributedCallback`, and the stand-ins through which users' callbacks reach the workers."""

from __future__ import annotations

import functools
import os
from types import SimpleNamespace
from typing import Any

from tidegate.compat._deferred import Deferred
from tidegate.train import _context


class DistributedCallback:
    """Hooks into each worker's stages. `actor` has its `rank`, and `num_actors`.

    `before_train` and `after_train` run in the process that trains, on copies of their own.
    """

    def on_init(self, actor: Any, *args: Any, **kwargs: Any) -> None: ...

    def before_data_loading(self, actor: Any, data: Any, *args: Any, **kwargs: Any) -> None: ...

    def after_data_loading(self, actor: Any, data: Any, *args: Any, **kwargs: Any) -> None: ...

    def before_train(self, actor: Any, *args: Any, **kwargs: Any) -> None: ...

    def after_train(self, actor: Any, result_dict: Any, *args: Any, **kwargs: Any) -> None: ...

    def before_predict(self, actor: Any, *args: Any, **kwargs: Any) -> None: ...

    def after_predict(self, actor: Any, predictions: Any, *args: Any, **kwargs: Any) -> None: ...


class EnvironmentCallback(DistributedCallback):
    def __init__(self, env_dict: dict[str, Any]) -> None:
        self.env_dict = env_dict

    def on_init(self, actor: Any, *args: Any, **kwargs: Any) -> None:
        os.environ.update({name: str(value) for name, value in self.env_dict.items()})


class Hooks:
    """Passes a worker's stages on to distributed callbacks."""

    def __init__(self, callbacks: list[Any], num_actors: int) -> None:
        self._deferred, self._num_actors = Deferred(callbacks), num_actors
        self._loaded = False

    @functools.cached_property
    def _callbacks(self) -> list[Any]:
        return self._deferred.load()  # type: ignore[no-any-return]

    @functools.cached_property
    def _actor(self) -> SimpleNamespace:
        return SimpleNamespace(num_actors=self._num_actors)

    def tell(self, method: str, rank: int, *details: Any) -> None:
        self._actor.rank = rank
        for callback in self._callbacks:
            getattr(callback, method)(self._actor, *details)

    def __call__(self, stage: str, rank: int, found: Any) -> None:
        if stage in ("start", "before predict"):
            self.tell("on_init", rank)
        if stage == "before predict":
            self.tell("before_predict", rank)
        elif stage == "after predict":
            self.tell("after_predict", rank, found)
        elif stage != "start" and not self._loaded:  # Not again for shards that it takes over.
            self._loaded = stage == "after load"
            self.tell(f"{stage.split()[0]}_data_loading", rank, None)


class InTraining:
    """Stands for all of the user's callbacks in the process that trains."""

    def __init__(self, callbacks: list[Any], hooks: Hooks) -> None:
        self._deferred, self._hooks = Deferred(callbacks), hooks
        self._callbacks: list[Any] = []
        self._log: Any = {}

    def before_training(self, model: Any) -> Any:
        self._hooks.tell("before_train", _context.worker_index())
        self._callbacks = self._deferred.load()
        return functools.reduce(lambda m, each: each.before_training(m), self._callbacks, model)

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        return any([each.before_iteration(model, epoch, evals_log) for each in self._callbacks])  # noqa: C419

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._log = evals_log
        return any([each.after_iteration(model, epoch, evals_log) for each in self._callbacks])  # noqa: C419

    def after_training(self, model: Any) -> Any:
        model = functools.reduce(lambda m, each: each.after_training(m), self._callbacks, model)
        result = {"bst": model, "evals_result": self._log}
        self._hooks.tell("after_train", _context.worker_index(), result)
        return model
