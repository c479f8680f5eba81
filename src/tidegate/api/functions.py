"""A function that runs as tasks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import msgspec

from tidegate import _doubts
from tidegate._bounded import cached
from tidegate.api import options as opts
from tidegate.api.lifecycle import engine
from tidegate.api.signature import Signature, callers_parameters, invocation_decorator
from tidegate.engine import current
from tidegate.engine.protocol import Binding, Code, Engine, Submit
from tidegate.engine.refs import ObjectRef
from tidegate.serialization.unsendable import UnsendableArguments

if TYPE_CHECKING:
    from tidegate.api.graphs import FunctionNode
    from tidegate.engine.specs import Needs

Returned = TypeVar("Returned", covariant=True)
Variant = TypeVar("Variant")

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_MAX_VARIANTS = 64
MAX_BINDINGS = 1024
"""Options that come to the same spec share a binding, however they are spelt. There may be one
spec for each node or bundle."""

before_launch: list[Callable[[str, Needs, bool], object]] = []
"""Each gets the name and needs of a function at its first call, or of an actor, and whether it is
an actor. It may raise."""


def cached_variant(
    cache: dict[object, Variant], options: dict[str, Any], make: Callable[[], Variant]
) -> Variant:
    """Reuse what `.options()` gave before for the same values."""
    key = opts.key_of(options)
    return make() if key is None else cached(cache, key, make, _MAX_VARIANTS)


def note_arguments(code: Code, args: tuple[Any, ...]) -> None:
    """Objects can bring a library's settings into play, and references any class."""
    for arg in args if code.is_given < Code.REFERENCES else ():
        if (kind := type(arg)) in (list, tuple, dict) and arg:
            kind = type(next(iter(arg.values() if kind is dict else arg)))
            code.is_given = max(code.is_given, Code.OBJECTS)
        if kind not in _PLAIN:
            given = Code.REFERENCES if issubclass(kind, ObjectRef) else Code.OBJECTS
            code.is_given = max(code.is_given, given)


def decorated(submit: Submit, decorator: Callable[[Any], Submit] | None) -> Submit:
    if decorator is None:
        return submit
    return lambda args, kwargs: decorator(lambda a, k: submit(tuple(a), dict(k)))(args, kwargs)


class RemoteFunction(Generic[Returned]):
    """What `@remote` makes of a function. `Returned` is what `.remote()` gives."""

    def __init__(
        self, code: Code, options: opts.Options, signature: Signature | None = None
    ) -> None:
        function = code.target
        opts.check_names(options, opts.TASK, "a task")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError(
                f"{code.name} is an `async def`, which a task cannot be. Call it with "
                "asyncio.run() from a plain function, or make it a method of an actor."
            )
        self._code, self._options = code, opts.merged({}, options)
        is_generator = inspect.isgeneratorfunction(function)
        self._spec, self._retry_on = opts.task_spec(code.name, is_generator, self._options)
        self._cache = opts.cache_folder(code.name, is_generator, self._options)
        if self._cache is not None:  # So that variants mean the same folder after a `chdir`.
            self._options["cache"] = self._cache
        self._signature = signature or Signature(code.name, callers_parameters(function))
        self._decorator = invocation_decorator(function)
        self._bound: Binding | None = None
        self._given = 0
        self._variants: dict[object, RemoteFunction[Any]] = {}
        if signature is None:
            functools.update_wrapper(self, function, updated=())

    def remote(self, /, *args: Any, **kwargs: Any) -> Returned:
        """Start the function as a task. An argument that is a reference arrives as its value."""
        if kwargs or len(args) not in self._signature.accepted:
            self._signature.check(args, kwargs)
        if self._given != Code.REFERENCES:
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if type(arg) not in _PLAIN:
                    note_arguments(self._code, (arg,))
                    if self._given != self._code.is_given:
                        self._given, self._bound = self._code.is_given, None
        bound = self._bound
        if bound is None or bound[0] is not current.engine or bound[2]():
            now, submit, is_stale = self._binding(engine())
            bound = self._bound = now, decorated(submit, self._decorator), is_stale
        try:
            result = bound[1](args, kwargs)
        except UnsendableArguments as problem:
            raise self._signature.explain(problem, args, kwargs) from problem.cause
        if _doubts.on_call:
            _doubts.tell_of_call(result)
        return result  # type: ignore[no-any-return]

    def _binding(self, now: Engine) -> Binding:
        code, spec, retry_on = self._code, self._spec, self._retry_on
        for hook in before_launch:
            hook(code.name, spec.needs, False)
        if "max_retries" not in self._options:
            retries = opts.max_retries_from_environment()
            spec = spec if retries is None else msgspec.structs.replace(spec, max_retries=retries)

        def bind() -> Binding:
            if self._cache is not None and current.can_cache(now):
                from tidegate.api import cached_tasks

                return cached_tasks.bind(now, code, spec, retry_on, self._cache)
            return now, current.profiled(now.bind(code, spec, retry_on), spec), code.export.is_stale

        if spec.needs.runtime_env.working_dir or spec.needs.runtime_env.py_modules:
            return bind()  # It may copy their files, which can have changed since the last.
        key = spec, retry_on, self._cache, code.is_given
        known = code.bindings.get(key)
        if known is not None and (known[0] is not now or known[2]()):
            code.bindings = {}
        return cached(code.bindings, key, bind, MAX_BINDINGS)

    def options(self, **options: Any) -> RemoteFunction[Returned]:
        """Return this function with some options changed."""
        return cached_variant(
            self._variants,
            options,
            lambda: RemoteFunction(self._code, {**self._options, **options}, self._signature),
        )

    def bind(self, /, *args: Any, **kwargs: Any) -> FunctionNode:
        """Return this call as a step of a graph, without making it."""
        from tidegate.api.graphs import FunctionNode

        self._signature.check(args, kwargs)
        return FunctionNode(self, args, kwargs)

    @property
    def _function(self) -> Any:
        """Where Ray keeps the plain function."""
        return self._code.target

    def _remote(self, args: Any = None, kwargs: Any = None, **options: Any) -> Returned:
        """Ray's older spelling of `.options(...).remote(...)`, which libraries still use."""
        return self.options(**options).remote(*args or (), **kwargs or {})

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._code.name
        raise TypeError(f"{name} is a remote function. Call {name}.remote(...) instead.")

    def _tidegate_key(self) -> tuple[Any, ...]:
        """What of this counts in a cache's key."""
        spec = self._spec
        return "task", self._code.target, spec.num_returns, spec.needs.runtime_env.as_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bound": None, "_given": 0, "_variants": {}}

    def __repr__(self) -> str:
        return f"RemoteFunction({self._code.name})"
