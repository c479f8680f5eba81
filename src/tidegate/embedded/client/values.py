"""Python objects into values that can be sent, and back: results, arguments, `get` and `wait`."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from operator import attrgetter
from sys import _getframe
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec

from tidegate.embedded import wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.codec import NO_REFS
from tidegate.embedded.client.failures import to_exception
from tidegate.embedded.client.ref import PRIVATE, Ref
from tidegate.embedded.client.store import StoreClient
from tidegate.engine.unsendable import UnsendableArguments, value_error
from tidegate.exceptions import GetTimeoutError, RayError

if TYPE_CHECKING:
    from tidegate.embedded.client.session import Session

Arguments = tuple[bytes | None, list[Ref], list[Ref]]
"""The pickle, unless the last dependency holds it; the dependencies; the nested references."""

_NO_ARGUMENTS: Arguments = b"", NO_REFS, NO_REFS
_ACTOR_TIMEOUT_S = 0.002
"""An actor mostly answers sooner than another task could make use of the waiter's CPU."""
_COPY_TIMEOUT_S = 0.5

_decode_value = msgspec.msgpack.Decoder(wire.Value).decode
_key, _value = attrgetter("key"), attrgetter("value")


class ArgumentLost(Exception):
    """The task that is being loaded must go back to the head, and wait there."""


class Values:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.store = StoreClient(session)

    # Outward

    def pack(self, obj: Any, function: str, label: str) -> tuple[wire.Value, list[Ref]]:
        """Return `obj` as a value, and the references in it, which the head now knows of."""
        try:
            data, refs = codec.dump(obj)
        except (RayError, MemoryError):
            raise
        except Exception as error:
            what = f"the {label} of {function}()"
            raise value_error(what, label, obj, error, codec.dump) from error
        if refs:
            self._session.pass_nested(refs)
        return data if isinstance(data, bytes) else self.store.write(data), refs

    def put(self, obj: Any) -> Ref:
        try:
            caller = _getframe(2)
        except ValueError:  # Called straight from C, as by `atexit`.
            caller = _getframe(0)
        site = caller.f_code, caller.f_lasti
        if type(obj) in codec.PLAIN:  # What follows comes to the same, in four more calls.
            session = self._session
            return Ref(session, next(session.ids), PRIVATE, pickle.dumps(obj, 5), False, site)
        value, refs = self.pack(obj, "put", "value")
        ref = self.keep(value, refs)
        ref.site = site
        if type(value) is wire.Stored:  # The head must know what keeps a store, and a node, in use.
            self._session.share(ref)
        return ref

    def export(self, target: Any, name: str) -> Ref:
        """Send a function or class to the head, which keeps it whatever becomes of any node."""
        try:
            data, refs = codec.dump(target)
        except Exception as error:
            raise value_error(name, name, target, error, codec.dump) from error
        self._session.pass_nested(refs)
        ref = self.keep(data if isinstance(data, bytes) else data.join(), refs)
        self._session.share(ref, is_code=True)
        return ref

    def keep(self, value: wire.Value, refs: list[Ref]) -> Ref:
        """Return a private reference to a value."""
        session = self._session
        ref = Ref(session, next(session.ids), PRIVATE, value, False)
        if refs:
            ref.contained = refs
        return ref

    def pack_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not kwargs:
            if not args:
                return _NO_ARGUMENTS
            if len(args) < 1000 and codec.PLAIN.issuperset(map(type, args)):
                return pickle.dumps(args, 5), NO_REFS, NO_REFS
        # A reference among the arguments is replaced by its value, at the slot that it had.
        positional, named = list(args), dict(kwargs)
        slots: list[int | str] = [i for i, arg in enumerate(args) if type(arg) is Ref]
        deps = [arg for arg in args if type(arg) is Ref]
        for slot in slots:
            positional[int(slot)] = None
        for name, arg in kwargs.items():
            if type(arg) is Ref:
                slots.append(name)
                deps.append(arg)
                named[name] = None
        try:
            data, nested = codec.dump([positional, named, slots])
        except (RayError, MemoryError):
            raise
        except Exception as error:
            raise UnsendableArguments(error, codec.dump) from error
        if nested:
            self._session.pass_nested(nested)
        if isinstance(data, bytes):
            return data, deps, nested
        return None, [*deps, self.keep(self.store.write(data, for_call=True), nested)], nested

    # Inward

    def unpack_arguments(
        self, data: bytes | None, deps: list[int], values: list[wire.Value | None]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        if data == b"":
            return (), {}
        packed = self.load(deps[-1], values[-1]) if data is None else codec.load(data)
        if type(packed) is tuple:
            return packed, {}
        args, kwargs, slots = packed
        for slot, key, value in zip(slots, deps, values, strict=False):
            (kwargs if type(slot) is str else args)[slot] = self.load(key, value)
        return args, kwargs

    def load(self, key: int, value: wire.Value | None, deadline: float = math.inf) -> Any:
        """Return the object that a value stands for, or raise the error that it is."""
        session = self._session
        while type(value) is not bytes:
            if type(value) is wire.Failure:
                raise ArgumentLost if value == wire.ARGUMENT_LOST else to_exception(value)
            if type(value) is wire.Stored:
                view = self.store.read(value)
                if view is not None:
                    return codec.load(view)
            value = self._localized(session.ask(wire.Localize(0, key)), deadline)
            if value is None:
                raise GetTimeoutError(
                    "get() timed out while a value was being copied or made again."
                )
        return codec.load(value)

    def _localized(self, request: int, deadline: float) -> wire.Value | None:
        reply = self._session.answer(request, deadline, _COPY_TIMEOUT_S)
        return _decode_value(reply.body) if reply else None

    def _bring_here(self, refs: Sequence[Ref], deadline: float) -> list[Ref]:
        """Have values on other nodes copied, all at once. Return those that did not make it."""
        session = self._session
        far = [
            r
            for r in refs
            if type(r.value) is wire.Stored and r.value.node != session.identity.node
        ]
        requests = [session.ask(wire.Localize(0, ref.key)) for ref in far]
        late = []
        for ref, request in zip(far, requests, strict=True):
            value = self._localized(request, deadline)
            if value is None:
                late.append(ref)
            elif type(value) is not wire.Failure:  # That may be our store's passing lack of room.
                ref.value = value
        return late

    def get(self, refs: Sequence[Ref], timeout_s: float | None) -> list[Any]:
        session = self._session
        deadline = math.inf if timeout_s is None else monotonic() + timeout_s
        if session.ended is not None:
            raise session.error()
        for ref in refs:
            if ref.session is not session or type(ref.value) is not bytes:
                self._await_all(refs, deadline, timeout_s)
                break
        loaded = []
        for ref in refs:
            value = ref.value
            if type(value) is bytes:
                loaded.append(codec.load(value))
            else:
                loaded.append(self.load(ref.key, value, max(deadline, monotonic() + 0.01)))
        return loaded

    def _await_all(self, refs: Sequence[Ref], deadline: float, timeout_s: float | None) -> None:
        """Wait for each value in turn, and raise the first error without waiting for the rest."""
        session = self._session
        for ref in refs:
            if not ref.expected or ref.session is not session:
                if session.expect(refs) and timeout_s is not None:
                    session.sync()  # So that even a timeout of 0 finds what is ready.
                break
        any_stored = False
        failures = 0  # So one look at the start, if this session has seen any.

        def ready() -> bool:
            return ref.value is not None or session.failures_seen != failures

        for ref in refs:
            while ref.value is None:
                lend_after_s = _ACTOR_TIMEOUT_S if ref.call else 0.0
                if timeout_s is None and session.role.is_worker:
                    session.wait_reporting_deadlock(ref, ready, lend_after_s)
                elif not session.wait(ready, deadline, lend_after_s):
                    missing = sum(other.value is None for other in refs)
                    raise GetTimeoutError(
                        f"get() timed out after {timeout_s:g} s, with {missing} of {len(refs)} "
                        "values not ready. The work goes on."
                    )
                if session.failures_seen != failures:
                    failures = session.failures_seen
                    self._raise_first_failure(refs)
            if type(ref.value) is not bytes:
                any_stored = True
                if type(ref.value) is wire.Failure:
                    self._raise_first_failure(refs)
        if any_stored and len(refs) > 1:
            self._bring_here(refs, deadline)

    def _raise_first_failure(self, refs: Sequence[Ref]) -> None:
        failure = next((r.value for r in refs if type(r.value) is wire.Failure), None)
        if failure is not None:
            for ref in refs:  # One error stands for the whole list.
                self._session.mark_fetched(ref)
            raise to_exception(failure)

    def wait(
        self, items: list[Any], count: int, timeout_s: float | None, fetch_local: bool
    ) -> tuple[list[Any], list[Any]]:
        """Generators have a `key` and a `value` too, and so pass for references here."""
        session = self._session
        try:
            distinct = len(set(map(_key, items)))  # All in C: callers pass long lists, and often.
        except AttributeError:
            raise TypeError("wait() takes a list of ObjectRefs or ObjectRefGenerators.") from None
        if distinct < len(items):
            raise ValueError("wait() takes a list of unique references, and one is in it twice.")
        deadline = math.inf if timeout_s is None else monotonic() + timeout_s
        ready = _first_ready(items, count)
        if len(ready) < count:
            if session.expect(items) and timeout_s is not None:
                session.sync()
            self._await_some(items, count, deadline)
            ready = _first_ready(items, count)
        chosen = [items[index] for index in ready]
        for item in chosen:
            if item.session is not session:
                raise item.session.error()
            if fetch_local and type(item.value) is wire.Stored:
                late = set(self._bring_here(chosen, max(deadline, monotonic() + 0.01)))
                ready = [index for index in ready if items[index] not in late]
                chosen = [items[index] for index in ready]
                break
        rest, start = [], 0
        for index in ready:
            rest += items[start:index]
            start = index + 1
        return chosen, rest + items[start:] if rest else items[start:]

    def _await_some(self, items: list[Any], count: int, deadline: float) -> None:
        session, look_at = self._session, 0

        def enough() -> bool:
            nonlocal look_at
            settled = session.settled
            if settled < look_at:
                return False
            lacking = count - len(items) + list(map(_value, items)).count(None)
            look_at = settled + lacking
            return lacking <= 0

        session.wait(enough, deadline)


def _first_ready(items: list[Any], count: int) -> list[int]:
    ready = []
    for index, item in enumerate(items):
        if item.value is not None:
            ready.append(index)
            if len(ready) == count:
                break
    return ready
