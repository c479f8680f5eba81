"""`num_returns="dynamic"`: one result, which holds a reference to each item of a generator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tidegate.api.objects import put
from tidegate.engine.refs import ObjectRef


class DynamicObjectRefGenerator:
    """The references to a finished generator's items. It can be passed on, and read again."""

    def __init__(self, refs: list[ObjectRef[Any]]) -> None:
        self._refs = refs

    def __iter__(self) -> Iterator[ObjectRef[Any]]:
        return iter(self._refs)

    def __len__(self) -> int:
        return len(self._refs)


def collect(
    function: Callable[..., Iterable[Any]], /, *args: Any, **kwargs: Any
) -> DynamicObjectRefGenerator:
    return DynamicObjectRefGenerator([put(item) for item in function(*args, **kwargs)])


def collect_method(
    instance: Any, method: str, /, *args: Any, **kwargs: Any
) -> DynamicObjectRefGenerator:
    return collect(getattr(instance, method), *args, **kwargs)
