"""The embedded engine's references. Each instance is one hold, and carries the value once known."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from tidegate.embedded import wire
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tidegate.embedded.client.channel import Call
    from tidegate.embedded.client.session import Session
    from tidegate.embedded.client.sites import Site

PRIVATE, HELD, WEAK = range(3)
"""The head does not know the object; counts this instance; knows it, but does not count this."""


class Ref(ObjectRef[Any]):
    __slots__ = (
        "call",
        "callbacks",
        "contained",
        "expected",
        "key",
        "ownership",
        "session",
        "site",
        "unreported",
        "value",
    )

    def __init__(
        self,
        session: Session,
        key: int,
        ownership: int,
        value: wire.Value | None,
        expected: bool,
        site: Site | None = None,
    ) -> None:
        self.session = session
        self.key = key
        self.ownership = ownership
        self.value = value
        self.expected = expected
        """The value will come without our asking. Also, an error in it is ours to report."""
        self.site = site
        self.unreported = expected
        self.call: Call | None = None
        self.callbacks: list[Callable[[], object]] | None = None
        self.contained: list[Ref] | None = None

    def hex(self) -> str:
        return wire.to_hex(self.session.identity.cluster, self.key)

    def owed_by(self) -> int:
        """Return the actor whose default lane must answer before this has a value, or 0."""
        call = self.call
        return call.channel.actor if call and call.method.spec.concurrency_group is None else 0

    def future(self) -> Future[Any]:
        return self.session.futures.create(self)

    def __await__(self) -> Generator[Any, None, Any]:
        with self.session.role.blocked():
            return (yield from super().__await__())

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is Ref
            and other.key == self.key
            and other.session.identity.cluster == self.session.identity.cluster
        )

    def __hash__(self) -> int:
        return self.key

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by hand, so we cannot follow it: keep the object as long as this process lives.
        self.session.pass_on(self)
        self.session.kept_for_good.add(self)
        return restore, (self.session.identity.cluster, self.key)

    def __del__(self) -> None:
        # This runs anywhere, also inside our own locks, so it only leaves word for the reactor.
        try:
            if self.ownership == HELD:
                self.session.dropped.append(self.key)
                self.session.ring_once()
            elif self.ownership == PRIVATE and type(self.value) is wire.Stored:
                self.session.values.store.discard(self.value.blob)
            if self.unreported and type(self.value) is wire.Failure:
                self.session.report_unfetched(self)
        except (AttributeError, TypeError):  # Half made, or the interpreter is half gone.
            pass


def take_all(keys: list[int]) -> list[int]:
    """Empty a list to which a finalizer may add at any moment, and lose nothing of that."""
    taken = keys[:]
    del keys[: len(taken)]
    return taken


def restore(cluster: str, key: int) -> Ref:
    session = getattr(current.connected(), "session", None)
    if session is None or session.identity.cluster != cluster:
        raise ValueError(
            f"ObjectRef({wire.to_hex(cluster, key)}) belongs to a cluster that this process is "
            "not connected to. Connect with init(address=...) before you load it."
        )
    ref: Ref = session.hold(key)
    return ref
