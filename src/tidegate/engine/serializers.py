"""The classes that this process sends in a way of its own choosing, or its user's."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from types import CodeType
from typing import Any

custom_reducers: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    # cloudpickle drops a function's file name, and with it the source lines of its tracebacks.
    CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
}
