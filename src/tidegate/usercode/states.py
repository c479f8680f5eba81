"""What a caller sends of its state. `sending.py` makes these, and `applying.py` takes them up."""

from __future__ import annotations

from typing import Any, NamedTuple

from tidegate.engine.refs import ObjectRef
from tidegate.serialization.attachments import Packed

# An address names a space. It starts with one of these, and says how a worker comes by the space.
MODULE, NAMED_CLASS = "m", "c"
"""It imports the module, or the class's module."""
STAND_IN, MADE_CLASS = "s", "t"
"""It makes an empty one. A script's globals are such a module."""
CALL = "r"
"""Its one place is what is called."""


class Item(NamedTuple):
    """One place, as the caller has it."""

    address: str
    name: str
    version: bytes
    digest: bytes | None
    """If a worker's own import makes a value for it: what that must read as, to be kept."""
    tokens: tuple[str, ...]
    """Of the classes in it that cannot be imported, in the order of reading."""
    can_change: bool


class Original(NamedTuple):
    """A large global in its caller, of which a forked worker may have a copy."""

    module: str
    name: str
    value_id: int
    digest: bytes


class Group(NamedTuple):
    """Places that share an object, and so are pickled together."""

    items: list[Item]
    values: Packed | ObjectRef[Any] | str | None
    """Text says why they cannot be sent. None stands for a name that is not bound."""
    rank: int
    """Loading a value may run the user's code. So what has the lower rank is loaded first."""
    original: Original | None = None


class State(NamedTuple):
    tracker: str
    spaces: dict[str, Any]
    """By address: what finds the space, or makes it."""
    groups: list[Group]
    root: str
    libraries: Packed
    """Loading it imports the submodules that the code reaches through their packages."""
    memos: list[tuple[str, str, bytes]]
    """Each place that has an `lru_cache`, and the digest of all that its function reaches."""


class Sent(NamedTuple):
    """A pickled `State`."""

    id: bytes
    packed: Packed | ObjectRef[Any]
