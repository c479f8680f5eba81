"""References. Each instance is one hold, and carries the value once that is known."""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tidegate.embedded import wire
from tidegate.embedded.client.head import HeadClient
from tidegate.embedded.client.reactor import Action, IdQueue
from tidegate.embedded.client.sites import Site, Sites, describe
from tidegate.engine import current
from tidegate.engine.ids import TaskID
from tidegate.engine.records import ReferenceRecord
from tidegate.engine.refs import ObjectRef

if TYPE_CHECKING:
    from concurrent.futures import Future

PRIVATE, HELD, WEAK = range(3)
"""The head does not know the object; counts this instance; knows it, but does not count this."""

INLINE_BUDGET_BYTES = 32 << 20
"""For the small values that this process alone keeps. Past it, new ones go to the store."""


class ActorCall(Protocol):
    """What a reference knows of the unfinished actor call that it is a result of."""

    id: int

    def blocking_actor(self) -> int:
        """Return the actor, if any call of its default lane holds this one up, or else 0."""


class Ref(ObjectRef[Any]):
    __slots__ = (
        "call",
        "callbacks",
        "charged_bytes",
        "contained",
        "expected",
        "key",
        "ownership",
        "site",
        "table",
        "task_key",
        "unreported",
        "value",
    )
    task_key: int
    """Unset or 0, except for an item or one of several results: elsewhere it is `key`."""

    def __init__(
        self,
        table: References,
        key: int,
        ownership: int,
        value: wire.Value | None,
        expected: bool,
        site: Site | None = None,
    ) -> None:
        self.table = table
        self.key = key
        self.ownership = ownership
        self.value = value
        self.expected = expected
        """The value will come without our asking."""
        self.unreported = expected
        """An error in it is ours to report, should nobody fetch it."""
        self.site = site
        self.charged_bytes = 0
        self.call: ActorCall | None = None
        self.callbacks: list[Action] | None = None
        self.contained: list[Ref] | None = None

    def hex(self) -> str:
        return wire.to_hex(self.table.cluster, self.key)

    def task_id(self) -> TaskID:
        return TaskID.from_hex(wire.to_hex(self.table.cluster, self.known_task() or self.key))

    def call_site(self) -> str:
        return describe(self.site)

    def future(self) -> Future[Any]:
        return self.table.future_of(self)

    def __await__(self) -> Generator[Any, None, Any]:
        with self.table.head.context.blocked():
            return (yield from super().__await__())

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is Ref
            and other.key == self.key
            and other.table.cluster == self.table.cluster
        )

    def __hash__(self) -> int:
        return self.key

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled by hand, so we cannot follow it: keep the object as long as this process lives.
        reduced = self.reduce_unpinned()
        self.table.kept_for_good.add(self)
        return reduced

    def reduce_unpinned(self) -> tuple[Any, ...]:
        self.table.pass_nested([self])
        return restore, (self.table.cluster, self.key, self.table.way_in, self.known_task())

    def known_task(self) -> int:
        return getattr(self, "task_key", 0)

    def __del__(self) -> None:
        try:
            if self.charged_bytes:
                self.table.inline_bytes -= self.charged_bytes
                self.charged_bytes = 0
            if self.ownership == HELD:
                self.ownership = WEAK
                self.table.releases.append(self.key)
                self.table.ring_once()
            if type(self.value) is bytes:
                return
            if self.ownership == PRIVATE and type(self.value) is wire.Stored:
                self.ownership = WEAK
                self.table.discarded.append(self.value.blob)
                self.table.ring_once()
            elif self.unreported and type(self.value) is wire.Failure:
                self.table.report_unfetched(self.key)
        except (AttributeError, TypeError):  # Half made, or the interpreter is half gone.
            pass


Ref.__name__ = "ObjectRef"  # For Python's own errors, as when a `get` is forgotten.


def _is_child_of_multiprocessing() -> bool:
    """While it loads what its parent has sent, such a child does not know its parent yet."""
    module = sys.modules.get("multiprocessing.process")
    return module is not None and bool(
        module.parent_process() or getattr(module.current_process(), "_inheriting", False)
    )


def restore(
    cluster: str, key: int, way_in: tuple[str, str] | None = None, task_key: int = 0
) -> Ref:
    if way_in is not None and current.connected() is None and _is_child_of_multiprocessing():
        current.join_for_parent(*way_in)
    table: References | None = getattr(current.connected(), "refs", None)
    if table is None or table.cluster != cluster:
        raise ValueError(
            f"ObjectRef({wire.to_hex(cluster, key)}) belongs to a cluster that this process is "
            "not connected to. Connect with init(address=...) before you load it."
        )
    ref = table.hold(key)
    ref.task_key = task_key
    return ref


class References:
    """What this process has told the head of its references, and which values it waits for."""

    future_of: Callable[[Ref], Future[Any]]
    way_in: tuple[str, str] | None = None
    """The cluster's address and our namespace, for a spawned child that is handed a reference."""

    def __init__(self, head: HeadClient, sites: Sites) -> None:
        self.head, self.reactor, self._sites = head, head.reactor, sites
        self.cluster = head.identity.cluster
        self.releases, self.ring_once = head.releases, head.reactor.ring_once
        self.discarded = IdQueue(wire.Free)
        """Blobs in our node's store of which the head never heard."""
        self.awaited: dict[int, Ref] = {}
        self.values_seen = 0
        """Counts values that have come, so that a waiter knows when to look again."""
        self.failures_seen = 0
        self.inline_bytes = 0
        """Of `put` values, and of actor calls' arguments and results, but for tiny ones."""
        self.kept_for_good: set[Ref] = set()
        self._unfetched: dict[int, wire.Failure] = {}
        head.handlers |= {wire.Result: self._on_result, wire.Probe: self._on_probe}

    # Holds

    def hold(self, key: int) -> Ref:
        """Return a new reference to an object that something else keeps alive just now."""
        head, ref = self.head, Ref(self, key, WEAK, None, False)
        head.send(wire.Hold(key), setattr, ref, "ownership", HELD)
        head.relied_on += 1
        return ref

    def share(self, ref: Ref, is_code: bool = False) -> None:
        """Have the head account for an object, and so know of it."""
        if ref.table is not self or self.reactor.ended is not None:
            raise ref.table.reactor.error()
        if ref.ownership == PRIVATE:
            with self.reactor.lock:
                contained = [inner.key for inner in ref.contained or ()]
                site = self._sites.number(*ref.site) if ref.site else 0
                actor = ref.call.blocking_actor() if ref.call else 0
                if ref.ownership == PRIVATE:
                    share = wire.Share(ref.key, ref.value, contained, is_code, site, actor)
                    self.head.post(share, setattr, ref, "ownership", HELD)
                    ref.contained = None

    def pass_on(self, ref: Ref) -> None:
        """Prepare a reference that is about to leave us. Whoever gets it gets its error too."""
        self.share(ref)
        if ref.unreported:
            self.mark_fetched(ref)

    def pass_nested(self, refs: list[Ref]) -> None:
        for ref in refs:
            self.pass_on(ref)
        self.head.relied_on += 1

    def charge(self, ref: Ref, size_bytes: int) -> None:
        """Count a value in our heap against the budget, for as long as `ref` lives."""
        self.inline_bytes += size_bytes - ref.charged_bytes
        ref.charged_bytes = size_bytes

    # Values

    def expect(self, refs: Sequence[Ref]) -> bool:
        """See that each reference's value will come. Return whether we had to ask for any."""
        with self.reactor.lock:
            asking: dict[int, Ref] = {}
            unexpected = []
            for ref in refs:
                if ref.table is not self:
                    raise ref.table.reactor.error()
                if ref.value is None and not ref.expected:
                    unexpected.append(ref)
                    twin = self.awaited.get(ref.key) or asking.setdefault(ref.key, ref)
                    if twin.value is not None:  # Its handler was cut short.
                        self.resolve(ref, twin.value)
                    elif twin is not ref:
                        _add_callback(twin, functools.partial(self._copy_value, twin, ref))
            if asking:
                self.head.post(wire.Fetch(list(asking)), self.awaited.update, asking)
            for ref in unexpected:
                ref.expected = True
        return bool(asking)

    def when_ready(self, ref: Ref, callback: Action) -> None:
        """Run `callback`, with the lock and at least once, when `ref` has its value."""
        with self.reactor.lock:
            self.expect([ref])
            if ref.value is not None:
                callback()
                return
            _add_callback(ref, callback)
            self.reactor.urgent.add(id(ref))
        self.reactor.hurry()

    def resolve(self, ref: Ref, value: wire.Value) -> None:
        """Give a reference its value. Call this with the lock."""
        is_failure = type(value) is wire.Failure
        ref.value, ref.call = value, None
        self.values_seen += 1
        if is_failure:
            self.failures_seen += 1
            if ref.unreported:
                self._unfetched[ref.key] = value  # type: ignore[assignment]
        callbacks = ref.callbacks
        if callbacks is not None:
            while callbacks:
                callback = callbacks[0]
                callback()
                if callbacks and callbacks[0] is callback:
                    del callbacks[0]
            self.reactor.urgent.discard(id(ref))

    def _copy_value(self, source: Ref, target: Ref) -> None:
        assert source.value is not None
        self.resolve(target, source.value)

    def _on_result(self, result: wire.Result) -> None:
        key, awaited = result.id, self.awaited
        if key in awaited:
            self.resolve(awaited[key], result.value)
            if key in awaited:
                del awaited[key]

    # Errors that nobody fetched

    def mark_fetched(self, ref: Ref) -> None:
        ref.unreported = False
        self._unfetched.pop(ref.key, None)

    def report_unfetched(self, key: int) -> None:
        failure = self._unfetched.pop(key, None)
        if failure is not None:
            self.head.console.show_unfetched(failure)

    def _on_probe(self, probe: wire.Probe) -> None:
        # Only a walk of the heap finds them, but it keeps every `put` and call free of a table.
        refs = [found for found in gc.get_objects() if type(found) is Ref]
        rows = [
            ReferenceRecord(
                ref.hex(),
                "LOCAL_REFERENCE",
                self.head.context.title,
                len(ref.value) if isinstance(ref.value, bytes) else None,
                "pending" if ref.value is None else "inline",
                pid=os.getpid(),
                made_at=describe(ref.site),
            )
            for ref in refs
            if getattr(ref, "table", None) is self and ref.ownership == PRIVATE
        ]
        self.head.post(wire.ClientReport(probe.number, rows))

    # After a fork

    def adopt(self, inherited: References) -> None:
        """Take over the references that this process had from its parent, in the same cluster."""
        is_frozen = gc.get_freeze_count()
        gc.unfreeze()
        holders = gc.get_referrers(inherited)  # This writes to no page, and so copies none.
        if is_frozen:
            gc.freeze()
        with self.reactor.lock:
            for ref in [holder for holder in holders if type(holder) is Ref]:
                if ref.ownership != PRIVATE:
                    self.head.post(wire.Hold(ref.key), setattr, ref, "ownership", HELD)
                elif isinstance(ref.value, bytes | wire.Failure):
                    ref.key = next(self.head.ids)  # The parent may yet give the head the old one.
                else:  # The answer to this actor call goes to the parent alone.
                    continue
                ref.table, ref.call, ref.callbacks, ref.charged_bytes = self, None, None, 0
                ref.expected = ref.unreported = False
            self.head.relied_on += 1

    # The end

    def close(self) -> None:
        for key in list(self._unfetched):
            self.report_unfetched(key)
        self.disown()

    def disown(self) -> None:
        self._unfetched.clear()
        self.awaited.clear()
        self.kept_for_good.clear()


def _add_callback(ref: Ref, callback: Action) -> None:
    if ref.callbacks is None:
        ref.callbacks = []
    ref.callbacks.append(callback)
