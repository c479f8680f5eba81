"""What a class's annotations name. Libraries that parse or validate build those from them."""

from __future__ import annotations

import re
import typing
from collections.abc import Iterator
from typing import Any

from tidegate.serialization import lazy_annotations

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")


def named_by(cls: type) -> Iterator[type | str]:
    """Yield each class, and each dotted name in an annotation that is text."""
    waiting: list[Any] = list(lazy_annotations.as_values(cls).values())
    for each in waiting:  # The list grows as we walk it.
        if isinstance(each, typing.ForwardRef):
            each = each.__forward_arg__
        if isinstance(each, str):
            yield from _DOTTED_NAME.findall(each)
        elif (origin := typing.get_origin(each)) is typing.Annotated:
            waiting.append(typing.get_args(each)[0])
        elif origin is not None and origin is not typing.Literal:
            waiting += [origin, *typing.get_args(each)]
        elif isinstance(each, type):
            yield each


def may_be_a_type(value: object) -> bool:
    """Tell classes, aliases and modules from a variable that only has a name like theirs."""
    return isinstance(value, type | type(typing)) or typing.get_origin(value) is not None
