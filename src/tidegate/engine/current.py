"""The engine that this process is connected to: set by `init`, or by a worker as it starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidegate.engine.protocol import Engine

engine: Engine | None = None
