"""References to values. Each engine makes its own subclasses."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T_co = TypeVar("T_co", covariant=True)


class ObjectRef(Generic[T_co]):
    """A value that exists, or will. It is freed when its last reference anywhere is gone."""

    __slots__ = ()

    def hex(self) -> str:
        """Return the object's id, which is the same in every process."""
        raise NotImplementedError

    def binary(self) -> bytes:
        return bytes.fromhex(self.hex())

    def future(self) -> Future[T_co]:
        """Return a `concurrent.futures.Future` for the value."""
        raise NotImplementedError

    def as_future(self) -> asyncio.Future[T_co]:
        """Return a future of the running event loop."""
        import asyncio

        return asyncio.wrap_future(self.future())

    def is_nil(self) -> bool:
        return False

    def __await__(self) -> Generator[Any, None, T_co]:
        return self.as_future().__await__()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"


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

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An ObjectRefGenerator cannot be sent to another process. Send its references instead."
        )
