"""Actor classes, their handles and their methods."""

# mypy: disable-error-code="overload-overlap"
from __future__ import annotations

import functools
import inspect
import os
import pickle
import sys
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from types import SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    NoReturn,
    ParamSpec,
    TypeVar,
    Unpack,
    overload,
)

from tidegate import _doubts, _libraries
from tidegate._bounded import cached
from tidegate._names import suggest
from tidegate.api import checks
from tidegate.api import options as opts
from tidegate.api.functions import (
    MAX_BINDINGS,
    before_launch,
    cached_variant,
    decorated,
    note_arguments,
)
from tidegate.api.lifecycle import at_end, engine
from tidegate.api.signature import (
    Parameters,
    Signature,
    callers_parameters,
    invocation_decorator,
    parameters_of,
)
from tidegate.engine import current
from tidegate.engine.ids import ActorID
from tidegate.engine.protocol import ActorClient, Code, Submit
from tidegate.engine.records import BATCH_ACTORS
from tidegate.engine.refs import ActorReference, ObjectRef, ObjectRefGenerator
from tidegate.engine.specs import ActorSpec, MethodSpec, RetryOn
from tidegate.exceptions import AsyncioActorExit, TidegateWarning
from tidegate.serialization.unsendable import UnsendableArguments
from tidegate.usercode import bytecode, instances

if TYPE_CHECKING:
    from tidegate.api import typed
    from tidegate.api.graphs import ClassNode

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS_ATTRIBUTE = "__tidegate_options__"


class ActorClassInheritanceException(TypeError):
    """A class was to inherit from what `@remote` returned."""


class _MethodInfo(NamedTuple):
    parameters: Parameters
    is_generator: bool
    options: dict[str, Any]
    decorator: Callable[[Any], Any] | None = None


class _Interface(NamedTuple):
    """All that a handle knows of its actor's class. It needs none of the class's code."""

    class_name: str
    methods: dict[str, _MethodInfo]
    groups: tuple[str, ...]
    max_task_retries: int
    code_digest: bytes = b""
    """For an actor that has a name, and so may be met by a later version of its program."""
    keeps_state: bool = False


_BUILT_IN = {
    "__ray_ready__": _MethodInfo((), False, {}),
    "__ray_terminate__": _MethodInfo((), False, {"max_task_retries": 0}),
    "__ray_call__": _MethodInfo(
        (("fn", 0, False), ("args", 2, False), ("kw", 4, False)), False, {}
    ),
}


@overload
def method(
    function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /
) -> typed.Method[P, Coroutine[Any, Any, T], ObjectRef[T]]: ...
@overload
def method(
    function: Callable[Concatenate[Any, P], Iterator[T]], /
) -> typed.Method[P, Iterator[T], ObjectRefGenerator[T]]: ...
@overload
def method(
    function: Callable[Concatenate[Any, P], AsyncIterator[T]], /
) -> typed.Method[P, AsyncIterator[T], ObjectRefGenerator[T]]: ...
@overload
def method(function: Callable[Concatenate[Any, P], T], /) -> typed.Method[P, T, ObjectRef[T]]: ...
@overload
def method(
    *, num_returns: int | str, **options: Unpack[typed.MethodOptions]
) -> typed.MethodCountDecorator: ...
@overload
def method(**options: Unpack[typed.MethodOptions]) -> typed.MethodDecorator: ...
def method(function: Any = None, /, **options: Any) -> Any:
    """Set a method's default options: `num_returns`, `concurrency_group`, `max_task_retries`,
    `retry_exceptions` or `_generator_backpressure_num_objects`."""
    opts.check_names(options, opts.METHOD, "an actor's method")

    def mark(function: F) -> F:
        setattr(getattr(function, "__func__", function), _OPTIONS_ATTRIBUTE, options)
        return function

    return mark if function is None else mark(function)


def _options_of(function: Any) -> dict[str, Any]:
    """Some libraries set the attributes that Ray's `@method` would."""
    rays = {name: getattr(function, f"__ray_{name.lstrip('_')}__", None) for name in opts.METHOD}
    return opts.merged(rays, getattr(function, _OPTIONS_ATTRIBUTE, {}))


class ActorMethod(ActorReference):
    """A method of one actor, as `handle.method` gives it."""

    def __init__(
        self, port: ActorClient, interface: _Interface, name: str, options: opts.Options
    ) -> None:
        info = interface.methods[name]
        self._client, self._interface, self._name, self._options = port, interface, name, options
        defaults = {"max_task_retries": interface.max_task_retries, **info.options}
        self._spec, self._retry_on = opts.method_spec(
            interface.class_name,
            name,
            info.is_generator,
            interface.groups,
            opts.merged(defaults, options),
        )
        self._signature = Signature(f"{interface.class_name}.{name}", info.parameters)
        self._submit: Submit | None = None
        self._variants: dict[object, ActorMethod] = {}
        self._bindings: dict[object, Submit] = {}

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method. One process's calls to an actor start in the order of their making."""
        if kwargs or len(args) not in self._signature.accepted:
            self._signature.check(args, kwargs)
        submit = self._submit
        if submit is None:
            submit = self._submit = self._binding()
        try:
            result = submit(args, kwargs)
        except UnsendableArguments as problem:
            raise self._signature.explain(problem, args, kwargs) from problem.cause
        if _doubts.on_call:
            _doubts.tell_of_call(result)
        return result

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return this call as a step of a graph, or with several results, a step for each."""
        from tidegate.api.graphs import ClassMethodNode, InputAttributeNode

        self._signature.check(args, kwargs)
        call, count = ClassMethodNode(self, args, kwargs), self._spec.num_returns
        return tuple(InputAttributeNode(call, i) for i in range(count)) if count > 1 else call

    def _binding(self) -> Submit:
        key = self._spec, self._retry_on
        bind = self._bind_counted if self._interface.keeps_state else self._client.bind
        submit = cached(self._bindings, key, lambda: bind(*key), MAX_BINDINGS)
        if self._interface.class_name not in BATCH_ACTORS:  # A map measures its items itself.
            submit = current.profiled(submit, self._spec)
        return decorated(submit, self._interface.methods[self._name].decorator)

    def _bind_counted(self, spec: MethodSpec, retry_on: RetryOn) -> Submit:
        from tidegate.checkpointing import plan

        return plan.bind(self._client, spec, retry_on)

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return self.options(**options).remote(*args or (), **kwargs or {})

    def options(self, **options: Any) -> ActorMethod:
        """Return this method with some options changed."""
        opts.check_names(options, opts.METHOD, "an actor's method")
        return cached_variant(self._variants, options, lambda: self._variant(options))

    def _variant(self, options: opts.Options) -> ActorMethod:
        made = ActorMethod(self._client, self._interface, self._name, {**self._options, **options})
        made._bindings = self._bindings
        return made

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._name
        raise TypeError(f"{name} is a method of an actor. Call handle.{name}.remote(...) instead.")

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (self._client, self._interface, self._name, self._options)

    def __repr__(self) -> str:
        options = f", {self._options}" if self._options else ""
        return f"ActorMethod({self._spec.name}, {self._client.actor_id}{options})"


_load_interface: Callable[[bytes], _Interface] = functools.lru_cache(maxsize=256)(pickle.loads)


class ActorHandle(ActorReference, Generic[T]):
    """Calls an actor's methods: `handle.method.remote(...)`. It can be passed to other processes.

    The actor ends when its last handle is gone and its calls are done.
    """

    def __init__(self, port: ActorClient, interface: bytes) -> None:
        self._tidegate_client, self._tidegate_interface = port, interface

    @property
    def _actor_id(self) -> ActorID:
        return ActorID.from_hex(self._tidegate_client.actor_id)

    _ray_actor_id = _actor_id

    def __getattr__(self, name: str) -> ActorMethod:
        if name.startswith("_tidegate_"):
            raise AttributeError(name)
        interface = _load_interface(self._tidegate_interface)
        if name not in interface.methods:
            public = [other for other in interface.methods if not other.startswith("__")]
            raise AttributeError(
                f"Actor {interface.class_name} has no method {name!r}. {suggest(name, public)}"
            )
        found = vars(self)[name] = ActorMethod(self._tidegate_client, interface, name, {})
        return found

    def __dir__(self) -> list[str]:
        return list(_load_interface(self._tidegate_interface).methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._tidegate_client, self._tidegate_interface)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._actor_id == self._actor_id

    def __hash__(self) -> int:
        return hash(self._actor_id)

    def __repr__(self) -> str:
        name = _load_interface(self._tidegate_interface).class_name
        return f"Actor({name}, {self._tidegate_client.actor_id})"


def _describe(cls: type) -> tuple[dict[str, _MethodInfo], bool]:
    """Return a class's methods, and whether any of them is async."""
    methods, is_async = dict(_BUILT_IN), instances.has_async_constructor(cls)
    for name in dir(cls):
        declared = inspect.getattr_static(cls, name, None)
        is_static = isinstance(declared, staticmethod)
        function = (
            declared.__func__ if isinstance(declared, staticmethod | classmethod) else declared
        )
        if isinstance(declared, functools.partialmethod | functools.singledispatchmethod):
            function = getattr(cls, name)
        binds = hasattr(type(function), "__get__") and callable(function)
        built_in = inspect.ismethoddescriptor(function) and name.startswith("__")
        if name in ("__init__", "__new__", "__init_subclass__", "__class_getitem__", "__del__"):
            continue
        if binds and not built_in and not isinstance(function, type):
            inner = inspect.unwrap(function)
            yields_async = any(map(inspect.isasyncgenfunction, (function, inner)))
            is_async |= yields_async or any(map(inspect.iscoroutinefunction, (function, inner)))
            methods[name] = _MethodInfo(
                callers_parameters(function, skip_first=not is_static),
                yields_async or inspect.isgeneratorfunction(function),
                _options_of(function),
                invocation_decorator(function),
            )
    return methods, is_async


def _code_digest(cls: type) -> bytes:
    """Of its methods alone: globals may differ between processes of one program."""
    import xxhash

    declared = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    functions = {name: getattr(each, "__func__", each) for name, each in declared.items()}
    codes = {
        name: bytecode.as_text(getattr(inspect.unwrap(each), "__code__", None))
        for name, each in functions.items()
        if inspect.isfunction(each)
    }
    return xxhash.xxh3_64_digest(ascii(codes).encode())


class ActorClass(Generic[T]):
    """What `@remote` makes of a class."""

    def __init__(
        self, code: Code, options: opts.Options, like: ActorClass[T] | None = None
    ) -> None:
        opts.check_names(options, opts.ACTOR, "an actor")
        cls = code.target
        self._code, self._options = code, opts.merged({}, options)
        self._described: tuple[dict[str, _MethodInfo], bool]
        self._signature: Signature
        if like is None:
            own_init = cls.__init__ is not object.__init__ or cls.__new__ is not object.__new__
            parameters = parameters_of(cls.__init__, skip_first=True) if own_init else ()
            self._described, self._signature = _describe(cls), Signature(code.name, parameters)
            code.methods = {name: info.is_generator for name, info in self._described[0].items()}
            self.__name__, self.__doc__ = cls.__name__, cls.__doc__
            self.__qualname__ = cls.__qualname__
        else:
            self._described, self._signature = like._described, like._signature
        self._spec = opts.actor_spec(code.name, self._described[1], self._options)
        if self._spec.keeps_state:  # So that variants mean the same folder after a `chdir`.
            self._options["checkpoint_dir"] = opts.checkpoint(self._options)[0]
        self._interface: bytes | None = None
        self._replaced: dict[str, tuple[Any, Any]] = {}
        """What an assignment took from the plain class: as it was declared, and as it was read."""

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[T]:
        """Start an actor in a process of its own. The handle can be used at once."""
        if "lifetime" not in self._options and (lifetime := os.environ.get(opts.DEFAULT_LIFETIME)):
            return self.options(lifetime=lifetime).remote(*args, **kwargs)
        self._signature.check(args, kwargs)
        if self._interface is None:
            self._interface = self._checked_interface()
        for hook in before_launch:
            hook(self._code.name, self._spec.needs, True)
        note_arguments(self._code, (*args, *kwargs.values()))
        try:
            create = (
                self._create_with_checkpoint if self._spec.keeps_state else engine().create_actor
            )
            made = create(self._code, self._spec, self._interface, args, kwargs)
        except UnsendableArguments as problem:
            raise self._signature.explain(problem, args, kwargs) from problem.cause
        _doubts.tell_of_call(None)
        if self._spec.name or self._options.get("lifetime") == "detached":
            self._warn_of_surprises(_load_interface(self._interface), _load_interface(made[1]))
        return ActorHandle(*made)

    def _create_with_checkpoint(
        self, code: Code, spec: ActorSpec, interface: bytes, args: Any, kwargs: Any
    ) -> tuple[ActorClient, bytes]:
        from tidegate.checkpointing import plan
        from tidegate.checkpointing.stand_in import stand_in

        now = engine()
        given = plan.make(now, code, spec, *opts.checkpoint(self._options), args, kwargs)
        kwargs = {**kwargs, instances.STAND_IN_KEYWORD: functools.partial(stand_in, given)}
        made = now.create_actor(code, spec, interface, args, kwargs)
        if given.every_s:
            plan.saved_by_time[made[0]] = now
            if plan.save_all not in at_end:
                at_end.append(plan.save_all)
        return made

    def _warn_of_surprises(self, wanted: _Interface, found: _Interface) -> None:
        if found.code_digest != wanted.code_digest:
            text = (
                f"get_if_exists found an actor named {self._spec.name!r} that runs other code than "
                f"this {wanted.class_name}. To replace it, kill() it and start it again."
            )
        elif self._options.get("lifetime") == "detached" and engine().owns_cluster:
            if _libraries.is_library_file(sys._getframe(2).f_code.co_filename):
                return  # Nothing that the user could change.
            text = (
                f"{wanted.class_name} is detached, but ends with this program, as its cluster "
                'does. To keep it, start a cluster first, and join that with init("auto").'
            )
        else:
            return
        warnings.warn(text, TidegateWarning, stacklevel=3)

    def bind(self, /, *args: Any, **kwargs: Any) -> ClassNode:
        """Return an actor of this class as a step of a graph, without starting it."""
        from tidegate.api.graphs import ClassNode

        self._signature.check(args, kwargs)
        return ClassNode(self, args, kwargs)

    def options(self, **options: Any) -> ActorClass[T]:
        """Return this class with some options changed."""
        return ActorClass(self._code, {**self._options, **options}, self)

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> ActorHandle[T]:
        return self.options(**options).remote(*args or (), **kwargs or {})

    def _tidegate_key(self) -> tuple[Any, ...]:
        """What of this counts in a cache's key."""
        return "actor", self._code.target, self._spec.needs.runtime_env.as_dict()

    def _checked_interface(self) -> bytes:
        name, methods = self._code.name, self._described[0]
        groups = tuple(group for group, _ in self._spec.concurrency_groups)
        for method_name, info in methods.items():
            if info.options:
                given = opts.merged({}, info.options)
                opts.method_spec(name, method_name, info.is_generator, groups, given)
        import cloudpickle

        keeps_state = self._spec.keeps_state
        retries = self._options.get("max_task_retries", 3 if keeps_state else 0)
        digest = _code_digest(self._code.target) if self._spec.name else b""
        return cloudpickle.dumps(_Interface(name, methods, groups, retries, digest, keeps_state))  # type: ignore[no-any-return]

    @property
    def __ray_actor_class__(self) -> type[T]:
        """The plain class, for inheriting from or for use in this process."""
        return self._code.target  # type: ignore[no-any-return]

    @property
    def __ray_metadata__(self) -> SimpleNamespace:
        """Where older programs look for the plain class."""
        return SimpleNamespace(class_name=self._code.name, modified_class=self._code.target)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_code":
            raise AttributeError(name)
        return getattr(self._code.target, name)  # Its constants and static methods.

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute of the plain class is replaced there too, so that actors see it."""
        own = vars(self)
        if "_replaced" in own and not name.startswith("__") and not hasattr(type(self), name):
            cls = self._code.target
            if name not in own and hasattr(cls, name):
                self._replaced[name] = vars(cls).get(name, NotImplemented), getattr(cls, name)
            if name in self._replaced:
                read = self._replaced[name][1]
                if value is read or (inspect.ismethod(value) and value == read):
                    self._restore(name)  # As read, a static method is a plain function.
                    return
                setattr(cls, name, value)
        own[name] = value

    def __delattr__(self, name: str) -> None:
        if name in self._replaced:
            self._restore(name)
        else:
            super().__delattr__(name)

    def _restore(self, name: str) -> None:
        declared, cls = self._replaced.pop(name)[0], self._code.target
        vars(self).pop(name, None)
        setattr(cls, name, declared)
        if declared is NotImplemented:  # It was inherited.
            delattr(cls, name)

    def __dir__(self) -> list[str]:
        public = (name for name in dir(self._code.target) if not name.startswith("_"))
        return sorted({*super().__dir__(), *public})

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise ActorClassInheritanceException(
            f"{self._code.name} is an actor class, and cannot be inherited from. Inherit from the "
            "plain class, and put @remote on the subclass."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._code.name
        raise TypeError(f"{name} is an actor class. Call {name}.remote(...) instead.")

    def __repr__(self) -> str:
        return f"ActorClass({self._code.name})"


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """Return a handle to the live actor of that name, or raise ValueError."""
    namespace = None if namespace is None else checks.text(namespace, "namespace")
    found = engine().get_actor(checks.text(name, "name"), namespace)
    if found is None:
        raise ValueError(
            f"Failed to look up actor {name!r}: no live actor has that name in namespace "
            f"{namespace or engine().context().namespace!r}. An actor ends with its last handle "
            "or its job, unless it has lifetime='detached'."
        )
    return ActorHandle(*found)


def methods_of(actor: ActorHandle[T]) -> T:
    """Return the handle itself, so typed that a checker follows the methods with `@method`."""
    return actor  # type: ignore[return-value]


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """Kill an actor at once. With `no_restart=False` it restarts if `max_restarts` allows."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(f"kill() takes an actor handle, not {actor!r}. For a task, use cancel().")
    actor._tidegate_client.kill(checks.flag(no_restart, "no_restart"))


def exit_actor() -> NoReturn:
    """End the calling actor in good order. It does not restart, and its other calls fail."""
    try:
        engine().exit_actor()
    except (SystemExit, AsyncioActorExit) as signal:
        instances.mark_as_exit(signal)
        raise
