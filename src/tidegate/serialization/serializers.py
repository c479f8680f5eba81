"""The classes that this process sends in a way of its user's choosing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

custom: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}
"""By class, the function that takes an instance apart, and the one that makes it again."""
