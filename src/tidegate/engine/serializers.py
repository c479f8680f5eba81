"""The classes that this process sends in a way of its user's choosing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

custom: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}
"""By class, the function that takes an instance apart, and the one that makes it again."""


def dumps(value: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
    """Pickle as the engines do, apart from how they keep track of references."""
    import io

    from tidegate.engine.pickler import Pickler

    file = io.BytesIO()
    Pickler(file, protocol, buffer_callback).dump(value)
    return file.getvalue()
