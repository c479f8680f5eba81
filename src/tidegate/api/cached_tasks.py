"""`cache=` for tasks.

The caller looks a call up, and submits nothing if it is there. The worker keeps the result before
it returns it. If there are references among the arguments, the worker does the looking up too.
"""

from __future__ import annotations

import os
import warnings
from typing import Any, NamedTuple

from tidegate._bounded import cached
from tidegate.api.lifecycle import engine
from tidegate.cache import keys, results
from tidegate.cache.keys import Key, Keyer
from tidegate.cache.store import Entry, store_at
from tidegate.engine.protocol import Code, Engine, Submit
from tidegate.engine.specs import Needs, Placement, RetryOn, TaskSpec
from tidegate.exceptions import RayError, TidegateWarning
from tidegate.limits import timeouts
from tidegate.serialization import attachments
from tidegate.serialization.pickler import Pickler

_MAX_BINDINGS = 64


class _Folder(NamedTuple):
    """A cache's folder, as any worker can use it. SQLite cannot be shared between hosts."""

    path: str
    inode: int
    host: str
    node_id: str

    def use(self, method: str, *args: Any) -> Any:
        now = engine()
        if self._is_here(now):
            return _use(self.path, method, *args)
        spec = TaskSpec("tidegate-cache", Needs(placement=Placement(node_id=self.node_id)))
        submit = cached(_senders, (now, spec), lambda: now.bind(_USE, spec, False), _MAX_BINDINGS)
        try:
            return now.get([submit((self.path, method, *args), {})], None)[0]
        except RayError as error:
            _warn(f"The cache in {self.path} on {self.host} is out of reach: {error}")
            return None

    def _is_here(self, now: Engine) -> bool:
        if now.name == "embedded":
            return True
        try:
            return now.context().host == self.host and os.stat(self.path).st_ino == self.inode
        except OSError:
            return False


def _use(path: str, method: str, *args: Any) -> Any:
    return getattr(store_at(path), method)(*args)


_USE = Code(_use, "tidegate-cache")
_senders: dict[object, Submit] = {}


class _Keeping:
    """What a worker runs in place of the user's function."""

    def __init__(self, code: Code, keyer: Keyer, folder: _Folder, count: int) -> None:
        self._function, self._name, self._keyer = code.target, code.name, keyer
        self._folder, self._count = folder, count

    def __call__(self, key: Key | None, /, *args: Any, **kwargs: Any) -> Any:
        timeouts.pause()
        if key is None:
            key = self._keyer.of_call(args, kwargs, may_wait=True)
            found = results.load(self._folder.use("get", key.digest), key)
            if found is not results.MISSING:
                return found
        difference = keys.first_difference(self._keyer.checks + key.checks)
        result = timeouts.timed(self._function)(*args, **kwargs)
        del args, kwargs
        if difference is not None:
            _warn(keys.difference_warning(self._name, difference))
        elif self._count == 1 or _has_parts(result, self._count):
            self._keep(key, result)
        return result

    def _keep(self, key: Key, result: Any) -> None:
        names = {cls: name for name, cls in (key.classes | self._keyer.classes).items()}
        try:
            packed = attachments.NamingPacker(Pickler, names).pack(result)
        except Exception:  # The engine is about to say why.
            return
        if isinstance(packed, attachments.Parcel) and packed.has_references:
            _warn(results.references_warning(self._name))
        else:
            entry: Entry = key.digest, attachments.flatten(packed)
            self._folder.use("put", self._name, [entry])


def _has_parts(result: Any, count: int) -> bool:
    return hasattr(result, "__len__") and hasattr(result, "__iter__") and len(result) == count


def _warn(text: str) -> None:
    warnings.warn(text, TidegateWarning, stacklevel=2)


def bind(now: Engine, code: Code, spec: TaskSpec, retry_on: RetryOn, path: str) -> Submit:
    store, context, count = store_at(path), now.context(), spec.num_returns
    folder = _Folder(path, os.stat(path).st_ino, context.host, context.node_id)

    def prepare() -> tuple[Keyer, Submit]:
        """The key and the pickle are made together, so that they are of the same code."""
        keyer = Keyer(code.target, code.name, spec.needs.runtime_env, context.runtime_env)
        keeping = Code(_Keeping(code, keyer, folder, count), code.name)
        return keyer, now.bind(keeping, spec, retry_on)

    prepared = prepare()

    def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal prepared
        if not prepared[0].is_current():
            prepared = prepare()
        keyer, start = prepared
        try:
            key = keyer.of_call(args, kwargs, may_wait=False)
        except keys.HasReferences:
            return start((None, *args), kwargs)
        found = results.load(store.get(key.digest), key)
        if found is not results.MISSING and count == 1:
            return now.put(found)
        if found is not results.MISSING and _has_parts(found, count):
            return list(map(now.put, found))
        own = {name: cls for name, cls in key.classes.items() if name not in keyer.classes}
        return start((key._replace(classes=own), *args), kwargs)

    return submit
