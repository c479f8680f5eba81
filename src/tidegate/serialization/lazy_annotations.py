"""From Python 3.14, an annotation runs when it is read, and may name what is not defined."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

_Reducer = Callable[[Any, Any], Any]

if sys.version_info < (3, 14):
    signature = inspect.signature
    as_values = inspect.get_annotations

    def as_text(owner: Any) -> str:
        return repr(inspect.get_annotations(owner))

    def sendable(function: FunctionType) -> dict[str, Any]:
        return function.__annotations__

    def tolerating_annotations(default: _Reducer) -> _Reducer:
        return default

else:
    from annotationlib import Format, ForwardRef, get_annotations

    signature = functools.partial(inspect.signature, annotation_format=Format.STRING)
    as_values = functools.partial(get_annotations, format=Format.FORWARDREF)

    def as_text(owner: Any) -> str:
        return repr(get_annotations(owner, format=Format.STRING))

    def sendable(function: FunctionType) -> dict[str, Any]:
        try:
            return function.__annotations__
        except Exception:
            return get_annotations(function, format=Format.STRING)

    def tolerating_annotations(default: _Reducer) -> _Reducer:
        """Have cloudpickle's `reducer_override` send as text the annotations that cannot run."""

        def reducer_override(pickler: Any, obj: Any) -> Any:
            if type(obj) is ForwardRef:  # It may hold all the globals of its module.
                remake = functools.partial(ForwardRef, module=obj.__forward_module__)
                return remake, (obj.__forward_arg__,)
            try:
                return default(pickler, obj)
            except Exception:
                if type(obj) is not FunctionType or obj.__annotate__ is None:
                    raise
            return default(pickler, _with_text_annotations(obj))

        return reducer_override

    def _with_text_annotations(function: FunctionType) -> FunctionType:
        copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
            setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
        copy.__annotations__ = sendable(function)
        return copy
