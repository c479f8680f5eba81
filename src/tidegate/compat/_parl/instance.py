"""The actor that holds one instance of a remote class.

Arguments and results are pickled whole, because xparl's programs may write to what they receive.
"""

from __future__ import annotations

import inspect
import os
import pickle
import traceback
from collections.abc import Callable
from typing import Any, Literal

import cloudpickle

from tidegate.compat._deferred import Deferred

Outcome = tuple[Literal["value", "error", "attribute", "serialize", "deserialize"], Any]
"""A pickled value, or the kind of failure and its traceback."""

_MARK = "XPARL"


def is_inside() -> bool:
    """Say whether this is a remote instance's process, where remote classes are plain ones."""
    return os.environ.get(_MARK) == "True"


class Instance:
    def __init__(self) -> None:
        os.environ[_MARK] = "True"
        self._object: Any = None
        self._failure: Outcome | None = None

    def construct(self, cls: Deferred, arguments: bytes) -> Outcome:
        def make(*args: Any, **kwargs: Any) -> None:
            self._object = cls.load()(*args, **kwargs)

        outcome = self._attempt(make, arguments)
        if outcome[0] != "value":
            outcome = self._failure = "error", outcome[1]
        return outcome

    def call(self, method: str, arguments: bytes) -> Outcome:
        return self._attempt(lambda *a, **k: getattr(self._object, method)(*a, **k), arguments)

    def _attempt(self, action: Callable[..., Any], arguments: bytes) -> Outcome:
        if self._failure is not None:
            return self._failure
        stage: Any = "deserialize"
        try:
            args, kwargs = pickle.loads(arguments)
            stage = "error"
            result = action(*args, **kwargs)
            stage = "serialize"
            return "value", cloudpickle.dumps(result)
        except Exception as error:
            missing = stage == "error" and isinstance(error, AttributeError)
            return "attribute" if missing else stage, traceback.format_exc()

    def read(self, name: str) -> Outcome:
        """A method is no value, and nor is a function that the instance has put in its place."""

        def value() -> Any:
            found = getattr(self._object, name)
            if callable(found) and inspect.isroutine(getattr(type(self._object), name, None)):
                raise AttributeError(name)
            return found

        return self._attempt(value, pickle.dumps(((), {})))
