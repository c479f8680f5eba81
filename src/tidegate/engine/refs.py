"""References to values. Each engine makes its own subclasses."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar
from weakref import WeakValueDictionary

from tidegate import _doubts
from tidegate.engine.ids import TaskID

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T_co = TypeVar("T_co", covariant=True)

_SHORTEST_ID_BYTES = 8

_by_id: WeakValueDictionary[bytes, ObjectRef[Any]] = WeakValueDictionary()


class _FindsById(type):
    """Makes `ObjectRef(id)` return a reference that exists."""

    def __init__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> None:
        if any(isinstance(base, _FindsById) for base in bases):
            cls.__class__ = _MakesAsUsual

    def __call__(cls, id_bytes: bytes = b"") -> Any:
        if not isinstance(id_bytes, bytes):
            raise TypeError(
                f"ObjectRef() takes what a reference's binary() gave, not {id_bytes!r}."
            )
        if id_bytes not in _by_id:  # It may be from `hex`. A table of all would slow every call.
            for each in gc.get_objects():
                if issubclass(type(each), ObjectRef):
                    with contextlib.suppress(AttributeError):  # Another thread is making it.
                        each.binary()
        if (found := _by_id.get(id_bytes)) is not None:
            return found
        if 0 < len(id_bytes) < _SHORTEST_ID_BYTES:
            raise ValueError(f"{id_bytes!r} is too short for what a reference's binary() gives.")
        return _Placeholder(TaskID(id_bytes))


class _MakesAsUsual(_FindsById):
    __call__ = type.__call__


class ObjectRef(Generic[T_co], metaclass=_FindsById):
    """A value that exists, or will. It is freed when its last reference anywhere is gone.

    As on Ray, `ObjectRef(ref.binary())` has the value only in a process that holds `ref`.
    """

    __slots__ = ("__weakref__",)

    def __init__(self, id_bytes: bytes = b"") -> None:
        raise NotImplementedError

    def hex(self) -> str:
        """Return the object's id, which is the same in every process."""
        raise NotImplementedError

    def binary(self) -> bytes:
        """Return the object's id as bytes."""
        id_bytes = bytes.fromhex(self.hex())
        _by_id[id_bytes] = self
        return id_bytes

    def future(self) -> Future[T_co]:
        """Return a `concurrent.futures.Future` for the value."""
        raise NotImplementedError

    def as_future(self) -> asyncio.Future[T_co]:
        """Return a future of the running event loop."""
        import asyncio

        if _doubts.is_pacing:
            _doubts.before_wait((self,))
        return asyncio.wrap_future(self.future())

    def _on_completed(self, py_callback: Callable[[Any], object]) -> Self:
        """Ray's way, which libraries use, to be called with the value or with the error."""

        def call(done: Future[T_co]) -> None:
            error = done.exception()
            py_callback(done.result() if error is None else error)

        self.future().add_done_callback(call)
        return self

    def task_id(self) -> TaskID:
        """Return the id of the task or actor call that makes the value."""
        raise NotImplementedError

    def is_nil(self) -> bool:
        """Say whether this reference names no object."""
        return False

    def size(self) -> int:
        """Return the length of the id in bytes, not that of the value."""
        return len(self.binary())

    def call_site(self) -> str:
        """Return the file and line that made this reference, or "" if they are not known here."""
        return ""

    def tensor_transport(self) -> None:
        """Values always go through the store, and never from one GPU to another."""

    @staticmethod
    def nil() -> ObjectRef[Any]:
        """Return a placeholder that stands for no object."""
        return _Placeholder(TaskID.nil())

    @staticmethod
    def from_random() -> ObjectRef[Any]:
        """Return a placeholder that is unlike any other."""
        return _Placeholder(TaskID.from_random())

    def __await__(self) -> Generator[Any, None, T_co]:
        return self.as_future().__await__()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"


class _Placeholder(ObjectRef[Any]):
    def __init__(self, an_id: TaskID) -> None:
        self._id = an_id

    def hex(self) -> str:
        return self._id.hex()

    def binary(self) -> bytes:
        return self._id.binary()

    def task_id(self) -> TaskID:
        return self._id

    def is_nil(self) -> bool:
        return self._id.is_nil()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Placeholder) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("table", "key", "ray_session"):  # What an engine asks of its own references.
            raise ValueError(
                f"{self!r} never has a value: it is from nil() or from_random(), or from an id "
                "that no reference in this process has. Pass the reference itself, not its id."
            )
        raise AttributeError(name)


class ActorReference:
    """The base of what keeps an actor alive: its handle, and the handle's methods."""


class ObjectRefGenerator(Generic[T_co]):
    """The results of a remote generator: one reference an item, each as soon as it is made.

    If the generator raises, the last reference holds the error.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ObjectRef[T_co]:
        raise NotImplementedError

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObjectRef[T_co]:
        raise NotImplementedError

    def completed(self) -> ObjectRef[None]:
        """Return a reference that is ready once the generator has ended."""
        raise NotImplementedError

    def next_ready(self) -> bool:
        """Say whether `next` would return or stop without waiting."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        """Say whether the generator has ended and every item has been taken."""
        raise NotImplementedError

    def send(self, value: object) -> NoReturn:
        """As in Ray, this and the five methods after it only say that they cannot be done."""
        raise NotImplementedError(
            "Nothing can be sent or thrown into a remote generator. Give it a Queue to read from."
        )

    throw = send

    def close(self) -> NoReturn:
        """Raise `NotImplementedError`. Use `tidegate.cancel` to stop a remote generator."""
        raise NotImplementedError("A remote generator cannot be closed. Stop it with cancel().")

    async def asend(self, value: object) -> NoReturn:
        """Raise `NotImplementedError`, as a remote generator takes nothing in."""
        self.send(value)

    athrow = asend

    async def aclose(self) -> NoReturn:
        """Raise `NotImplementedError`, as `close` does."""
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An ObjectRefGenerator cannot be sent to another process. Send its references instead."
        )


class DynamicObjectRefGenerator:
    """The references to a finished generator's items. It can be passed on, and read again.

    If the generator raised, the last reference holds the error.
    """

    def __init__(self, refs: list[ObjectRef[Any]]) -> None:
        self._refs = refs

    def __iter__(self) -> Iterator[ObjectRef[Any]]:
        return iter(self._refs)

    def __len__(self) -> int:
        return len(self._refs)
