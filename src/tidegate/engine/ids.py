"""Ids as users see them."""

from __future__ import annotations

import builtins
import os
from typing import Self


class BaseID:
    """An opaque id. Two ids are equal if they have the same class and the same bytes."""

    __slots__ = ("_bytes",)

    def __init__(self, id_bytes: bytes) -> None:
        self._bytes = id_bytes

    @classmethod
    def from_hex(cls, text: str) -> Self:
        """Return the id that `hex` gave this text for."""
        return cls(bytes.fromhex(text))

    @classmethod
    def nil(cls) -> Self:
        """Return the id that names nothing."""
        return cls(b"")

    @classmethod
    def from_random(cls) -> Self:
        """Return a new id of random bytes."""
        return cls(os.urandom(12))

    def size(self) -> int:
        """Return the id's length in bytes."""
        return len(self._bytes)

    def is_nil(self) -> bool:
        """Say whether this id names nothing."""
        return not self._bytes

    def binary(self) -> bytes:
        """Return the id's bytes."""
        return self._bytes

    def hex(self) -> str:
        """Return the id as hexadecimal text."""
        return self._bytes.hex()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._bytes == self._bytes

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.hex()})"


class ActorID(BaseID):
    """An actor's id, which it keeps when it restarts."""

    __slots__ = ()


class JobID(BaseID):
    """The id of a job: one driver, and all the work that it starts."""

    __slots__ = ()

    @classmethod
    def from_int(cls, value: builtins.int) -> Self:
        """Undo `int`. Ray's ids have 4 bytes, and the embedded engine's 16."""
        return cls(value.to_bytes(4 if value < 1 << 32 else 16, "little"))

    def int(self) -> builtins.int:
        """Return the id as a number."""
        return builtins.int.from_bytes(self._bytes, "little")


class NodeID(BaseID):
    """A node's id."""

    __slots__ = ()


class PlacementGroupID(BaseID):
    """A placement group's id."""

    __slots__ = ()


class TaskID(BaseID):
    """The id of a task, or of a call to an actor."""

    __slots__ = ()


class WorkerID(BaseID):
    """A worker process's id."""

    __slots__ = ()
