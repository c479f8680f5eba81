"""What a worker has in place of a value that could not reach it."""

from __future__ import annotations

from typing import Any, NoReturn

_OPERATORS = (
    "call bool len iter next contains getitem setitem delitem enter exit aenter aexit await eq lt "
    "le gt ge str format index int float fspath add radd mul rmul setattr"
)


class Unavailable:
    """Any use raises. So a call fails if it needs the value, and not if it only might have."""

    __slots__ = ("why",)

    def __init__(self, why: str) -> None:
        object.__setattr__(self, "why", why)

    def __getattribute__(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(reason_for(self))

    def __repr__(self) -> str:
        return f"<{reason_for(self)}>"


def reason_for(value: Unavailable) -> str:
    return object.__getattribute__(value, "why")  # type: ignore[no-any-return]


for _name in _OPERATORS.split():
    setattr(Unavailable, f"__{_name}__", Unavailable.__getattribute__)
