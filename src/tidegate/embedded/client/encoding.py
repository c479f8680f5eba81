"""Python objects into values that can be sent: those of `put`, results, code and arguments."""

from __future__ import annotations

import pickle
from sys import _getframe
from typing import Any

from tidegate.debugging import log_settings
from tidegate.embedded import wire
from tidegate.embedded.client import codec
from tidegate.embedded.client.codec import NO_REFS, Parts
from tidegate.embedded.client.failures import to_failure
from tidegate.embedded.client.refs import INLINE_BUDGET_BYTES, PRIVATE, Ref, References
from tidegate.embedded.client.store import StoreClient
from tidegate.embedded.wire import TIGHT_INLINE_BYTES
from tidegate.exceptions import RayError
from tidegate.serialization.unsendable import UnsendableArguments, value_error
from tidegate.usercode.calls import Call

Arguments = tuple[bytes | None, list[Ref], list[Ref]]
"""The pickle, unless the last dependency holds it; the dependencies; the nested references."""

_NO_ARGUMENTS: Arguments = b"", NO_REFS, NO_REFS


class Packer:
    def __init__(self, refs: References, store: StoreClient) -> None:
        self._refs, self._store, self._ids = refs, store, refs.head.ids
        self.needs = codec.needs
        self.needs.forget()

    def put(self, obj: Any) -> Ref:
        try:
            caller = _getframe(2)
        except ValueError:  # Called straight from C, as by `atexit`.
            caller = _getframe(0)
        site = caller.f_code, caller.f_lasti
        if type(obj) in codec.PLAIN:  # What follows comes to the same, in four more calls.
            return Ref(self._refs, next(self._ids), PRIVATE, pickle.dumps(obj, 5), False, site)
        packed = self.pack(obj, "put", "value")
        ref = self.keep(packed, NO_REFS) if isinstance(packed, bytes) else packed
        ref.site = site
        if self.needs.unreported:
            self._report_needs()
        if not isinstance(ref.value, bytes):
            self._refs.share(ref)  # The head must know what keeps a store, and a node, in use.
        elif len(ref.value) > TIGHT_INLINE_BYTES:
            self._refs.charge(ref, len(ref.value))
        return ref

    def pack(self, obj: Any, function: str, label: str, tight: bool = False) -> bytes | Ref:
        """Return bytes, or a private reference to a value that is stored or holds references.

        With `tight`, all but a tiny value goes to the store.
        """
        try:
            data, inner = codec.dump(obj)
        except (RayError, MemoryError):
            raise
        except Exception as error:
            what = f"the {label} of {function}()"
            raise value_error(what, label, obj, error, codec.dump) from error
        if inner:
            self._refs.pass_nested(inner)
        if type(data) is not bytes or (
            len(data) > TIGHT_INLINE_BYTES and (tight or self._is_over_budget(data))
        ):
            return self._write(data, inner, False)
        return self.keep(data, inner) if inner else data

    def pack_error(self, error: BaseException, name: str) -> Ref:
        """Return a private reference to what the user's function `name` raised."""
        inner: list[Ref] = []

        def dumps(value: Any) -> bytes:
            data, found = codec.dump_inline(value)
            self._refs.pass_nested(found)
            inner.extend(found)
            return data

        return self.keep(to_failure(error, name, dumps), inner)

    def export(self, call: Call) -> Ref:
        """Send a function or class to the head, which keeps it whatever becomes of any node."""
        call.after_imports = log_settings.as_of_now()
        data, inner = codec.dump(call)
        self._refs.pass_nested(inner)
        self._report_needs()
        ref = self.keep(data if isinstance(data, bytes) else data.join(), inner)
        self._refs.share(ref, is_code=True)
        ref.value = b""  # Nothing here reads it again.
        return ref

    def pack_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not kwargs:
            if not args:
                return _NO_ARGUMENTS
            if len(args) < 200 and codec.PLAIN.issuperset(map(type, args)):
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
        if not named and len(args) < 200 and codec.PLAIN.issuperset(map(type, positional)):
            return pickle.dumps([positional, named, slots], 5), deps, NO_REFS
        try:
            data, nested = codec.dump([positional, named, slots], codec.ArgumentPickler)
        except (RayError, MemoryError):
            raise
        except Exception as error:
            raise UnsendableArguments(error, codec.dump) from error
        if self.needs.unreported:
            self._report_needs()
        if nested:
            self._refs.pass_nested(nested)
        if type(data) is bytes and (
            len(data) <= TIGHT_INLINE_BYTES or not self._is_over_budget(data)
        ):
            return data, deps, nested
        return None, [*deps, self._write(data, nested, True)], nested

    def _report_needs(self) -> None:
        """A worker tells of what it has imported by itself, as it knows what that depended on."""
        modules, self.needs.unreported = self.needs.unreported, []
        if modules and not self._refs.head.context.is_worker:
            self._refs.head.post(wire.Imported(modules))

    def _is_over_budget(self, data: bytes) -> bool:
        refs = self._refs
        return len(data) > refs.head.inline_bytes or refs.inline_bytes > INLINE_BUDGET_BYTES

    def _write(self, data: bytes | Parts, inner: list[Ref], for_call: bool) -> Ref:
        parts = Parts([(0, data)], len(data)) if isinstance(data, bytes) else data
        ref = self._store.write(parts, for_call)
        ref.contained = inner or None
        return ref

    def keep(self, value: wire.Value, inner: list[Ref]) -> Ref:
        """Return a private reference to a value."""
        ref = Ref(self._refs, next(self._ids), PRIVATE, value, False)
        ref.contained = inner or None
        return ref
