"""The classes that this process sends in a way of its user's choosing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

custom: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}
"""By class, the function that takes an instance apart, and the one that makes it again."""


def dumps(value: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
    """Pickle as the engines do, apart from how they keep track of references."""
    import io

    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) in custom:
                take_apart, make_again = custom[type(obj)]
                return make_again, (take_apart(obj),)
            return super().reducer_override(obj)

    file = io.BytesIO()
    Pickler(file, protocol, buffer_callback).dump(value)
    return file.getvalue()
