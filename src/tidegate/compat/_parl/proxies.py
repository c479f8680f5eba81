"""`@parl.remote_class`: instances that live in actors, and look local."""

from __future__ import annotations

import dis
import functools
import inspect
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle

import tidegate
from tidegate._sizes import MIB
from tidegate.api import checks
from tidegate.compat._deferred import Deferred
from tidegate.compat._parl import exceptions, utils
from tidegate.compat._parl.client import get_global_client
from tidegate.compat._parl.instance import Instance, is_inside
from tidegate.exceptions import OutOfMemoryError, RayActorError, RayError
from tidegate.util import state

_FIRST_NOTICE_S, _NOTICE_EVERY_S = 2.0, 30.0
_FAILURES = {
    "error": exceptions.RemoteError,
    "attribute": exceptions.RemoteAttributeError,
    "serialize": exceptions.RemoteSerializeError,
    "deserialize": exceptions.RemoteDeserializeError,
}
_Instance = tidegate.remote(num_cpus=1)(Instance)


def remote_class(
    cls: Any = None, /, *, max_memory: float | None = None, wait: bool = True, n_gpu: int = 0
) -> Any:
    """Make each instance of a class live in a process of its own, with one CPU.

    Args:
        max_memory: In MiB. An instance that uses more is stopped.
        wait: With False, calls return a `FutureObject` at once.
        n_gpu: GPUs for each instance.
    """
    if cls is None:
        return functools.partial(remote_class, max_memory=max_memory, wait=wait, n_gpu=n_gpu)
    if not inspect.isclass(cls):
        raise TypeError(f"remote_class goes on a class, not on {cls!r}. Give options by keyword.")
    limit_bytes = None if max_memory is None else int(checks.amount(max_memory, "max_memory") * MIB)
    return _remote_unless_inside(cls, {"max_memory": limit_bytes, "num_gpus": n_gpu}, wait)


def _remote_unless_inside(cls: type, options: dict[str, Any], waits: bool) -> Any:
    return cls if is_inside() else RemoteClass(cls, options, waits)


class RemoteClass:
    """Stands for a class. In an instance's process it is that class, as `super(Name)` needs."""

    def __init__(self, cls: type, options: dict[str, Any], waits: bool) -> None:
        self._original, self._options, self._waits = cls, options, waits
        self._actor = _Instance.options(**options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        get_global_client()
        arguments = _packed("__init__", args, kwargs)
        actor = self._actor.remote()
        constructed = actor.construct.remote(Deferred(self._original), arguments)
        if not self._waits:
            return _EagerProxy(self._original, actor)
        _await_a_place(constructed, actor._actor_id, self._original.__name__)
        _unpacked("__init__", constructed)
        return _Proxy(self._original, actor)

    def __getattr__(self, name: str) -> Any:
        if name in ("_original", "__setstate__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._original,)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, _Proxy) and instance._xparl_class is self._original

    def __reduce__(self) -> tuple[Any, ...]:
        return _remote_unless_inside, (self._original, self._options, self._waits)


def _await_a_place(call: tidegate.ObjectRef[Any], actor_id: tidegate.ActorID, name: str) -> None:
    """Return when the call is done or its actor has a node, and say so while neither holds."""
    patience_s = _FIRST_NOTICE_S
    while not tidegate.wait([call], timeout=patience_s)[0]:
        row = state.get_actor(actor_id)
        if row is None or row.node_id is not None:
            return
        advice = "Delete an instance, or add a worker."
        utils.warning(f"No vacant CPU or GPU for {name}, which waits. {advice}")
        patience_s = _NOTICE_EVERY_S


def _packed(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    try:
        return cloudpickle.dumps((args, kwargs))  # type: ignore[no-any-return]
    except Exception as error:
        raise exceptions.RemoteSerializeError(
            name, f"An argument cannot be sent: {error}"
        ) from error


def _unpacked(name: str, ref: tidegate.ObjectRef[Any]) -> Any:
    try:
        kind, body = tidegate.get(ref)
    except RayError as error:
        raise exceptions.RemoteError(name, str(error)) from error
    if kind != "value":
        raise _FAILURES[kind](name, body)
    return pickle.loads(body)


@functools.lru_cache(maxsize=256)
def _assigned_names(cls: type, counts_setattr: bool) -> frozenset[str]:
    """Return the attributes that a class's code may set. Only those can hide one of its methods.

    To ask the instance about every name would have each call wait for the one before it.
    """
    members = (member for base in cls.__mro__ for member in vars(base).values())
    codes = [each.__code__ for each in _functions(members)]
    steps = [step for code in codes for step in dis.get_instructions(code)]
    if counts_setattr and any(step.argval in ("setattr", "__dict__", "vars") for step in steps):
        return frozenset(dir(cls))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def _functions(members: Iterable[Any]) -> Iterator[Any]:
    """Yield the plain functions, and those that decorators have wrapped."""
    for member in filter(inspect.isfunction, members):
        yield from filter(inspect.isfunction, {member, inspect.unwrap(member)})


class _Proxy:
    """The instance ends with it."""

    _xparl_class: type
    _xparl_actor: Any
    _xparl_assigned: set[str]

    def __init__(self, cls: type, actor: Any) -> None:
        assigned = set(_assigned_names(cls, type(self) is _Proxy))
        vars(self).update(_xparl_class=cls, _xparl_actor=actor, _xparl_assigned=assigned)

    def _xparl_start(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._xparl_live(name).call.remote(name, _packed(name, args, kwargs))

    def _xparl_live(self, name: str) -> Any:
        if self._xparl_actor is None:
            raise exceptions.RemoteError(name, "The instance was destroyed.")
        return self._xparl_actor

    def _xparl_finish(self, name: str, ref: tidegate.ObjectRef[Any]) -> Any:
        return _unpacked(name, ref)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_xparl", "__")):
            raise AttributeError(name)
        is_method = inspect.isroutine(getattr(self._xparl_class, name, None))
        if not is_method or name in self._xparl_assigned:
            try:
                return _unpacked(name, self._xparl_live(name).read.remote(name))
            except exceptions.RemoteAttributeError:  # As in xparl, it fails when it is called.
                pass
        return self._xparl_method(name)

    def _xparl_method(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._xparl_finish(
            name, self._xparl_start(name, args, kwargs)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        self._xparl_assigned.add(name)
        _unpacked(name, self._xparl_start("__setattr__", (name, value), {}))


class _EagerProxy(_Proxy):
    _xparl_death: list[str]
    """What a future has learned of the instance's end, if anything."""

    def __init__(self, cls: type, actor: Any) -> None:
        super().__init__(cls, actor)
        vars(self)["_xparl_death"] = []

    def _xparl_live(self, name: str) -> Any:
        if self._xparl_death:
            raise exceptions.FutureFunctionError(name, self._xparl_death[0])
        return super()._xparl_live(name)

    def _xparl_finish(self, name: str, ref: tidegate.ObjectRef[Any]) -> FutureObject:
        class_name = self._xparl_class.__name__
        return FutureObject(name, ref, self._xparl_actor, class_name, self._xparl_death)

    def destroy(self) -> None:
        """End the instance, once the calls made so far are done."""
        vars(self)["_xparl_actor"] = None


class FutureObject:
    """The result of a call with `wait=False`. It can be taken once."""

    def __init__(
        self, name: str, ref: tidegate.ObjectRef[Any], actor: Any, class_name: str, death: list[str]
    ) -> None:
        self._name, self._class_name, self._actor_id = name, class_name, actor._actor_id
        self._refs, self._death = [ref], death

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._refs:
            raise exceptions.FutureGetRepeatedlyError
        if block and timeout is None:
            _await_a_place(self._refs[0], self._actor_id, self._class_name)
        elif not tidegate.wait(self._refs, timeout=timeout if block else 0)[0]:
            raise exceptions.FutureObjectEmpty
        try:
            result = _unpacked(self._name, self._refs[0])
        except exceptions.RemoteError as error:
            if isinstance(error.__cause__, RayActorError | OutOfMemoryError):
                self._death[:] = [str(error)]
            raise exceptions.FutureFunctionError(self._name, str(error)) from error
        self._refs.clear()
        return result

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def empty(self) -> bool:
        return not tidegate.wait(self._refs, timeout=0)[0]
