"""The engine that Ray's libraries run on."""

from __future__ import annotations

from tidegate.api.lifecycle import engine
from tidegate.embedded.client.engine import EmbeddedEngine


def embedded() -> EmbeddedEngine:
    now = engine()
    if not isinstance(now, EmbeddedEngine):
        raise RuntimeError(
            f"Ray's libraries need the embedded engine, and this is the {now.name} one. Leave out "
            "local_mode and TIDEGATE_ENGINE."
        )
    return now
