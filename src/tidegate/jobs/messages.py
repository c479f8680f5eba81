"""What a caller sends to a worker for a batch, and what comes back."""

from __future__ import annotations

import enum
import functools
import io
import pickle
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tidegate.engine.records import Costs
from tidegate.engine.refs import ObjectRef
from tidegate.jobs.journal import Address, Ticket
from tidegate.serialization.attachments import Packed, Parcel
from tidegate.usercode.states import Sent

ERROR = b"E"
"""Starts the record of a call that raised. Any other is a pickle or a flattened parcel, which
with a cache may follow what the call has read."""
UNPACKED = frozenset({type(None), bool, int, float})
SHORT_TEXT = 1000
"""An input of these types, or a shorter text, is sent as it is."""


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
    OWN_COPY = enum.auto()
    """A function that has state is loaded anew for this map, even if it pickles as the last one."""
    FRESH = enum.auto()
    """Each call gets its own copy of a function that has state, as a closure or an object has."""
    SEEDED = enum.auto()
    """The input is a `Seeded`."""
    LISTS = enum.auto()
    """The function is given all of a batch's inputs as a list, and returns a result for each."""
    MANY = enum.auto()
    """The input is a list of items, for each of which the function itself returns a result."""


def is_stateless(function: Any) -> bool:
    if type(function) is functools.partial:
        given = *function.args, *function.keywords.values(), *vars(function).values()
        return all(map(_is_unpacked, given)) and is_stateless(function.func)
    if type(function) is BuiltinFunctionType:
        return isinstance(function.__self__, ModuleType)
    return isinstance(function, type) or (
        type(function) is FunctionType and not function.__closure__
    )


def _is_unpacked(value: Any) -> bool:
    return type(value) in UNPACKED or (type(value) is str and len(value) < SHORT_TEXT)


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

    __slots__ = ("_held", "ref")

    def __init__(self, ref: ObjectRef[Any], held: object = None) -> None:
        self.ref, self._held = ref, held

    def __reduce__(self) -> tuple[Any, ...]:
        return Argument, (self.ref.hex(),)


class WithState(NamedTuple):
    """Stands for a function or a class of the user's."""

    sent: Sent
    is_renewed: bool
    """Each load is to give a new copy."""


class Shipment(NamedTuple):
    """A function that is pickled once for many calls."""

    id: bytes
    packed: Packed | ValueOf | Argument


class Order(NamedTuple):
    run: str
    journals: tuple[Address, ...]
    ticket: Ticket
    name: str
    work: Shipment
    work_number: int
    style: int
    inputs: list[Any]
    series_id: bytes
    definitions: list[Packed]
    """For the inputs that are bytes, as `series.reader` takes them."""
    ref_ids: list[str]
    pickled_outside: bytes | None
    """With a cache, what a worker needs to note what each call reads."""
    measures_memory: bool
    prints_bare: bool
    caller: bytes
    """Its folder, environment and settings."""
    authkey: bytes | None
    logging: tuple[int, bytes] | None
    sent_at: float | None
    """Only in a profiled program. The reply then has `costs`."""
    interval_s: float
    """Between calls, under a `rate_limit`."""


def for_the_engine(order: Order) -> Order | bytes:
    """An engine's pickler asks about each part, which takes longer than a short batch does."""
    file = io.BytesIO()
    try:
        _OrderPickler(file, 5).dump(order)
    except TypeError:  # It holds a reference, which the engine must see.
        return order
    return file.getvalue()


class _OrderPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        kind = obj if type(obj) is type else type(obj)
        if kind.__module__ in _OUR_MODULES or kind is range:
            return NotImplemented
        raise TypeError


_OUR_MODULES = frozenset(
    {*(each.__module__ for each in (Order, Ticket, Sent, Parcel)), "tidegate.jobs.packing"}
)


class Reply(NamedTuple):
    records: list[Any]
    """For the first so many inputs; the others were not begun. A number, a short text or None
    stands for itself. A large result, or one with references, is a `Parcel`, and ends its batch."""
    are_plain: bool
    """All records are pickles, bare or labelled, or stand for themselves."""
    duration_s: float
    attempts: int
    peak_bytes: int = 0
    reads_of_last: bytes = b""
    node_without_journals: str | None = None
    setup_error: bytes | None = None
    retry_after_s: float = 0.0
    """What the last error's header asks for."""
    is_late: bool = False
    """Its one call, an async one, has passed its timeout."""
    costs: Costs | None = None
