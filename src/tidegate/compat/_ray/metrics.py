"""`ray.util.metrics`. The dashboard's `/metrics` has what they record."""

from __future__ import annotations

import numbers
import re
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from tidegate.debugging import recording
from tidegate.engine.metrics import MAX_BOUNDARIES, MAX_TAGS, Kind
from tidegate.exceptions import TidegateWarning

_NAME = re.compile(r"[A-Za-z_:][\w:]*", re.ASCII)


class Metric:
    """A name, and the tags that each of its values must have."""

    _kind: ClassVar[Kind] = "gauge"
    boundaries: Sequence[float] = ()

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        if not name:
            raise ValueError("A metric needs a name.")
        tag_keys = tag_keys or ()
        if not isinstance(tag_keys, tuple) or not all(isinstance(key, str) for key in tag_keys):
            raise TypeError(f"tag_keys takes a tuple of strings, such as ('a',), not {tag_keys!r}.")
        if len(tag_keys) > MAX_TAGS:
            raise ValueError(f"A metric has at most {MAX_TAGS} tags, and {name} has more.")
        self._name, self._description, self._tag_keys = name, description, tag_keys
        self._default_tags: dict[str, str] = {}
        self._definition = recording.define(name, self._kind, description or "", self.boundaries)
        self._is_valid = bool(_NAME.fullmatch(name))
        if not self._is_valid:
            advice = "Name it with letters, digits and _, and no digit first."
            warnings.warn(
                f"The metric {name!r} is not recorded. {advice}", TidegateWarning, stacklevel=2
            )

    def set_default_tags(self, default_tags: dict[str, str]) -> Self:
        """These hold wherever a call does not give its own."""
        self._check(default_tags)
        if unknown := default_tags.keys() - self._tag_keys:
            raise ValueError(f"{self._name} has no tag {min(unknown)!r}. Add it to its tag_keys.")
        self._default_tags = dict(default_tags)
        return self

    @property
    def info(self) -> dict[str, Any]:
        """What it was made with, and its default tags."""
        names = "name", "description", "tag_keys", "default_tags"
        return {name: getattr(self, f"_{name}") for name in names}

    def _check(self, tags: dict[str, str]) -> None:
        for key, text in tags.items():
            if not isinstance(text, str):
                raise TypeError(f"The tag {key!r} of {self._name} must be a str, not {text!r}.")

    def _record(self, value: float, tags: dict[str, str] | None = None) -> None:
        if not isinstance(value, int | float | numbers.Real):
            raise TypeError(f"{self._name} takes a number, not {value!r}.")
        if self._kind == "counter" and not value > 0:
            raise ValueError(f"A counter grows by more than 0, and {self._name} was given {value}.")
        self._check(tags or {})
        tags = self._default_tags | (tags or {})
        if missing := [key for key in self._tag_keys if key not in tags]:
            raise ValueError(
                f"{self._name} needs a value for the tag {missing[0]!r}. Give it in tags=, or with "
                "set_default_tags()."
            )
        if self._is_valid:
            recording.record(self._definition, tags, value)


class Counter(Metric):
    """A sum over all processes, which only grows."""

    _kind = "counter"

    def inc(self, value: float = 1.0, tags: dict[str, str] | None = None) -> None:
        self._record(value, tags)


class Gauge(Metric):
    """The value that any process has set last."""

    def set(self, value: float | None, tags: dict[str, str] | None = None) -> None:
        if value is not None:
            self._record(value, tags)


class Histogram(Metric):
    """Counts the values of all processes by the `boundaries` that they lie between."""

    _kind = "histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        if (
            boundaries is None
            or not 0 < len(boundaries) <= MAX_BOUNDARIES
            or not all(each > 0 for each in boundaries)
        ):
            raise ValueError(
                f"The boundaries of {name} must be 1 to {MAX_BOUNDARIES} numbers above 0, such as "
                f"[0.1, 1, 10], not {boundaries!r}."
            )
        self.boundaries = boundaries
        super().__init__(name, description, tag_keys)

    def observe(self, value: float, tags: dict[str, str] | None = None) -> None:
        self._record(value, tags)

    @property
    def info(self) -> dict[str, Any]:
        return super().info | {"boundaries": self.boundaries}
