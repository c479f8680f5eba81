"""The classes for which the user has said how they are to be sent, in this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

custom_reducers: dict[type, Callable[[Any], tuple[Any, ...]]] = {}
