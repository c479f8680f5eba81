"""The values of `scheduling_strategy` that choose nodes."""

from __future__ import annotations

from collections.abc import Mapping

from tidegate.api import checks


class NodeAffinitySchedulingStrategy:
    """Run on one node. If that is gone or too small: with `soft` elsewhere, otherwise fail.

    With `_spill_on_unavailable`, soft work also goes elsewhere while that node is busy.
    """

    def __init__(
        self,
        node_id: str,
        soft: bool,
        _spill_on_unavailable: bool = False,
        _fail_on_unavailable: bool = False,
    ) -> None:
        if _fail_on_unavailable:
            raise ValueError("Work waits for a busy node here. Leave _fail_on_unavailable out.")
        if _spill_on_unavailable and not soft:
            raise ValueError("_spill_on_unavailable needs soft=True.")
        self._spill_on_unavailable = _spill_on_unavailable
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


class Exists:
    """A label must be there, with any value."""

    def __str__(self) -> str:
        return "exists()"


class DoesNotExist:
    """A label must not be there."""

    def __str__(self) -> str:
        return "!exists()"


Rules = Mapping[str, In | Exists | DoesNotExist]


class NodeLabelSchedulingStrategy:
    """Run on a node that meets `hard`, and if one of those with room meets `soft`, on that."""

    def __init__(self, hard: Rules | None, *, soft: Rules | None = None) -> None:
        self.hard, self.soft = checks.mapping(hard or {}, "hard"), soft
        for key, rule in (*self.hard.items(), *checks.mapping(soft or {}, "soft").items()):
            if not isinstance(rule, In | Exists | DoesNotExist):
                raise ValueError(
                    f"The rule for {key!r} must be an In, NotIn, Exists or DoesNotExist: {rule!r}."
                )
