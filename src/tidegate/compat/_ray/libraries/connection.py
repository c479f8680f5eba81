"""The engine that Ray's libraries run on."""

from __future__ import annotations

from tidegate.api.lifecycle import engine
from tidegate.embedded.client.engine import EmbeddedEngine


def embedded() -> EmbeddedEngine:
    now = engine()
    assert isinstance(now, EmbeddedEngine), "Only this engine answers for `ray`."
    return now
