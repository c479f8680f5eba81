"""These run on each engine as the conformance tests do."""

from tests.conformance.conftest import engine, engine_name, nothing_is_left

__all__ = ["engine", "engine_name", "nothing_is_left"]
