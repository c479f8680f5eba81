"""Most objects need nothing of our picklers, and to find that out costs more than to write them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tidegate.serialization.pickler import GENERATORS

Reducer = TypeVar("Reducer", bound=Callable[[Any, Any], Any])

_DEFINITIONS = {"function", "builtin_function_or_method", "module", "_lru_cache_wrapper"}
_MEMORY = {"ndarray", "memmap", "mmap", "Tensor", "Parameter", "TypedStorage", "UntypedStorage"}
_ONE_BY_ONE = frozenset({*_DEFINITIONS, *GENERATORS, *_MEMORY})
"""One such object may be the script's, a library's own generator or shared, and the next not."""


def skipping_ordinary(reducer: Reducer) -> Reducer:
    """Make a `reducer_override` that does not ask `reducer` again about a class that it let pass.

    The pickler's class must have `ordinary = frozenset()`.
    """

    def reducer_override(pickler: Any, obj: Any) -> Any:
        kind = type(obj)
        if kind in pickler.ordinary:
            return obj.__reduce_ex__(5)  # What pickle would do, after a slow look at a ChainMap.
        reduced = reducer(pickler, obj)
        if reduced is NotImplemented and _are_alike(kind) and kind not in pickler.dispatch_table:
            pickler.ordinary |= {kind}
        return reduced

    return cast(Reducer, reducer_override)


def _are_alike(kind: type) -> bool:
    is_c_value = type(kind).__module__ == "_ctypes"
    return not (kind.__name__ in _ONE_BY_ONE or is_c_value or issubclass(kind, type))
