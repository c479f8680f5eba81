"""`cache=` for tasks.

The caller looks a call up, and submits nothing if it is there. The worker keeps the result before
it returns it. If there are references among the arguments, the worker does the looking up too.
"""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any, NamedTuple

from tidegate._bounded import cached
from tidegate.api.lifecycle import engine
from tidegate.cache import keys, results
from tidegate.cache.keys import Key, Keyer
from tidegate.cache.reasons import Reasons
from tidegate.cache.store import Entry, store_at
from tidegate.cache.watching import Watcher
from tidegate.engine import current
from tidegate.engine.protocol import Binding, Code, Engine, Submit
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
        if now.name != "ray":
            return True
        try:
            return now.context().host == self.host and os.stat(self.path).st_ino == self.inode
        except OSError:
            return False


def _use(path: str, method: str, *args: Any) -> Any:
    return getattr(store_at(path), method)(*args)


_USE = Code(_use, "tidegate-cache")
_repeats: dict[Engine, results.Repeats] = {}
_senders: dict[object, Submit] = {}


class _Keeping:
    """What a worker runs in place of the user's function."""

    def __init__(self, code: Code, keyer: Keyer, folder: _Folder, count: int) -> None:
        self._function, self._name, self._keyer = code.target, code.name, keyer
        self._folder, self._count = folder, count
        self._watcher: Watcher | None = None

    def _tidegate_key(self) -> tuple[Any, ...]:
        return "kept", self._function, self._keyer.identity, self._folder, self._count

    def __call__(self, key: Key | None, repeat: int, /, *args: Any, **kwargs: Any) -> Any:
        timeouts.pause()
        if key is None:
            key = self._keyer.of_call(args, kwargs, may_wait=True)
            get = functools.partial(self._folder.use, "get")
            found = results.look_up(get, self._keyer, key, repeat, (args, kwargs), {})
            if found.value is not results.MISSING:
                return found.value
        if self._watcher is None:
            self._watcher = Watcher(self._keyer.outside)
            self._watcher.follow(self._function)
        result = self._watcher.run(timeouts.timed(self._function), args, kwargs)
        del args, kwargs
        if self._count == 1 or _has_parts(result, self._count):
            self._keep(key, repeat, self._watcher.encoded, result)
        return result

    def _keep(self, key: Key, repeat: int, read: bytes, result: Any) -> None:
        names = {cls: name for name, cls in (key.classes | self._keyer.classes).items()}
        try:
            packed = attachments.NamingPacker(Pickler, names).pack(result)
        except Exception:  # The engine is about to say why.
            return
        if isinstance(packed, attachments.Parcel) and packed.has_references:
            _warn(results.references_warning(self._name))
        else:
            pieces = read, *attachments.flatten(packed)
            entry: Entry = results.key_for(key.digest, repeat, read), pieces
            self._folder.use("put", self._name, [entry])


def _has_parts(result: Any, count: int) -> bool:
    return hasattr(result, "__len__") and hasattr(result, "__iter__") and len(result) == count


def _warn(text: str) -> None:
    warnings.warn(text, TidegateWarning, stacklevel=2)


def _repeats_in(session: Engine) -> results.Repeats:
    return cached(_repeats, session, results.Repeats, 1)


def bind(now: Engine, code: Code, spec: TaskSpec, retry_on: RetryOn, path: str) -> Binding:
    """The key and the pickle are made together, so that they are of the same code."""
    store, context, count = store_at(path), now.context(), spec.num_returns
    folder = _Folder(path, os.stat(path).st_ino, context.host, context.node_id)
    keyer = Keyer(code.target, code.name, spec.needs.runtime_env, context.runtime_env)
    keeping = Code(_Keeping(code, keyer, folder, count), code.name)
    keeping.is_given = code.is_given
    start, reasons, repeats = (
        current.profiled(now.bind(keeping, spec, retry_on), spec),
        Reasons(path, keyer),
        _repeats_in(now),
    )
    export = keeping.export

    def repeat_of(digest: bytes) -> int:
        """Workers cannot count together, so their random calls each get a result of their own."""
        return repeats.next(digest) if now.is_driver else int.from_bytes(os.urandom(8))

    def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            key = keyer.of_call(args, kwargs, may_wait=False)
        except keys.HasReferences:
            return start((None, repeat_of(keyer.name.encode()), *args), kwargs)
        repeat = repeat_of(key.digest)
        found = results.look_up(store.get, keyer, key, repeat, (args, kwargs), {})
        if found.value is not results.MISSING and (count == 1 or _has_parts(found.value, count)):
            if not found.is_random:
                repeats.forget(key.digest)
            return now.put(found.value) if count == 1 else list(map(now.put, found.value))
        reasons.note(found.change)
        own = {name: cls for name, cls in key.classes.items() if name not in keyer.classes}
        return start((Key(key.digest, own, None), repeat, *args), kwargs)

    if export.followed.has_shared_memory:  # Its content is in the key, and nobody watches that.
        return now, submit, lambda: True
    return now, submit, export.is_stale
