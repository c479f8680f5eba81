"""What a caller sends to a worker for a batch, and what comes back."""

from __future__ import annotations

import enum
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tidegate.engine.refs import ObjectRef
from tidegate.jobs.journal import Address, Ticket
from tidegate.serialization.attachments import Packed

ERROR = b"E"
"""Starts the record of a call that raised. Any other record is a flattened parcel."""
UNPACKED = frozenset({type(None), bool, int, float})
"""An input of these types, or a short text, is sent as it is."""


class Style(enum.IntFlag):
    """How a function is loaded, and how it is given its input. With none, as `function(input)`."""

    STAR = enum.auto()
    """The input is the arguments."""
    KEYWORDS = enum.auto()
    """The input is the arguments and the keywords."""
    CHUNKS = enum.auto()
    """The input is a list of inputs, and the result a list."""
    BUILT = enum.auto()
    """The function is called once in each worker, and what it returns is given the inputs."""
    IN_PLACE = enum.auto()
    """The function's large arrays are read from the store, and not copied."""
    OWN_COPY = enum.auto()
    """A function that has state is loaded anew for this map, even if it pickles as the last one."""
    FRESH = enum.auto()
    """Each call gets its own copy of a function that has state, as a closure or an object has."""


def is_stateless(function: Any) -> bool:
    if type(function) is BuiltinFunctionType:
        return isinstance(function.__self__, ModuleType)
    return isinstance(function, type) or (
        type(function) is FunctionType and not function.__closure__
    )


def managers_authkey() -> bytes | None:
    """Return what a worker needs to use the proxies of this process's `multiprocessing.Manager`."""
    if "multiprocessing.managers" not in sys.modules:
        return None
    return bytes(sys.modules["multiprocessing"].current_process().authkey)


class Argument(NamedTuple):
    """Stands for the value of a reference, which the engine passes to the batch's task."""

    ref_id: str


class ValueOf:
    """In the caller: put this in an input, and the worker finds the reference's value there."""

    __slots__ = ("ref",)

    def __init__(self, ref: ObjectRef[Any]) -> None:
        self.ref = ref

    def __reduce__(self) -> tuple[Any, ...]:
        return Argument, (self.ref.hex(),)


class Shipment(NamedTuple):
    """Code that is pickled once for many calls. It loads as itself, and its classes by name."""

    id: bytes
    packed: Packed | ValueOf | Argument


class Order(NamedTuple):
    run: str
    journals: tuple[Address, ...]
    ticket: Ticket
    name: str
    work: Shipment
    style: int
    inputs: list[Any]
    ref_ids: list[str]
    pickled_checks: bytes | None
    """With a cache, what must be so in the worker's modules for its results to be kept."""
    measures_memory: bool
    pickled_argv: bytes
    authkey: bytes | None


class Reply(NamedTuple):
    records: list[bytes]
    """For the first so many inputs. The others were not begun, unless `last` is the next one's."""
    last: Packed | None
    """A result that is large or holds references, and so ends its batch."""
    duration_s: float
    attempts: int
    peak_bytes: int = 0
    difference: str | None = None
    """What the worker has otherwise than the cache's key."""
    node_without_journals: str | None = None
    setup_error: bytes | None = None
