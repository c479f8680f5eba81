"""cloudpickle with users' serializers. It stands apart so that `import tidegate` loads neither."""

from __future__ import annotations

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle

from tidegate.engine.lazy_annotations import tolerating_annotations
from tidegate.engine.serializers import custom

_default_reducer = tolerating_annotations(cloudpickle.Pickler.reducer_override)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CodeType:  # cloudpickle drops the file name, and so the lines of tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        if kind in custom:
            take_apart, make_again = custom[kind]
            return make_again, (take_apart(obj),)
        return _default_reducer(self, obj)


def dumps(value: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
    """Pickle as the engines do, apart from how they keep track of references."""
    file = io.BytesIO()
    Pickler(file, protocol, buffer_callback).dump(value)
    return file.getvalue()
