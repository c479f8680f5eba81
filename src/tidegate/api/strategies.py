"""The values of `scheduling_strategy` that choose nodes."""

from __future__ import annotations

from collections.abc import Mapping

from tidegate.api import checks


class NodeAffinitySchedulingStrategy:
    """Run on one node. If that is gone or too small: with `soft` elsewhere, otherwise fail."""

    def __init__(self, node_id: str, soft: bool) -> None:
        self.node_id = node_id if isinstance(node_id, str) else node_id.hex()
        self.soft = soft


class In:
    """A label must have one of these values."""

    _prefix = ""

    def __init__(self, *values: str) -> None:
        if not values:
            raise ValueError(f"{type(self).__name__}() needs at least one value.")
        self.values = [checks.text(value, "A label's value") for value in values]

    def __str__(self) -> str:
        return f"{self._prefix}in({','.join(self.values)})"


class NotIn(In):
    """A label must have none of these values."""

    _prefix = "!"


class NodeLabelSchedulingStrategy:
    """The older spelling of `label_selector`."""

    def __init__(self, hard: Mapping[str, In], *, soft: Mapping[str, In] | None = None) -> None:
        if soft or not all(isinstance(rule, In) for rule in checks.mapping(hard, "hard").values()):
            raise ValueError("tidegate takes only hard rules here, each an In() or a NotIn().")
        self.hard, self.soft = hard, soft
