"""Users' code on its way to a process that may not know of our answers to imports yet."""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle

from tidegate.compat import _finder


class Deferred:
    """Holds a value as bytes. A worker on another host has not the driver's path."""

    def __init__(self, value: Any) -> None:
        self._pickled = cloudpickle.dumps(value)

    def load(self) -> Any:
        _finder.answer_for("parl", "xgboost_ray")
        return pickle.loads(self._pickled)
