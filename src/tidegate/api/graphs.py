"""Graphs of calls. `.bind()` describes a call without making it, and `execute` makes them all."""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Awaitable, Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn, Self

from tidegate.engine.refs import ActorReference, ObjectRef

_numbers = itertools.count()


class DAGInputData:
    """The arguments of an `execute` that was given several, by position and by name."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def __getitem__(self, key: int | str) -> Any:
        return self._kwargs[key] if isinstance(key, str) else self._args[key]


class DAGNode:
    """One step of a graph. As an argument of `.bind()`, it stands for what that step gives."""

    def __init__(self, *inputs: Any) -> None:
        self._number = next(_numbers)
        self._inputs = [_with_nodes_found(each) for each in inputs]

    def _run(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def _needs(self) -> Iterator[DAGNode]:
        for each in self._inputs:
            parts = each.kept if isinstance(each, _Holder) else [each]
            yield from (part for part in parts if isinstance(part, DAGNode))

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start each step that this one needs, once, and return what this one's call gives.

        The arguments are the value of the graph's `InputNode`.
        """
        steps, unseen = {self}, [self]
        while unseen:
            fresh = set(unseen.pop()._needs()) - steps
            steps |= fresh
            unseen += fresh
        if sum(isinstance(step, InputNode) for step in steps) > 1:
            raise ValueError("A graph has one InputNode. For several inputs, index that one.")
        given = args[0] if len(args) == 1 and not kwargs else DAGInputData(*args, **kwargs)
        made: dict[DAGNode, Any] = {}

        def resolve(each: Any) -> Any:
            if isinstance(each, _Holder):
                return each.filled(resolve)
            return made[each] if isinstance(each, DAGNode) else each

        for step in sorted(steps, key=lambda step: step._number):  # Its inputs were bound first.
            is_input = isinstance(step, InputNode)
            made[step] = given if is_input else step._run(*map(resolve, step._inputs))
        result = made[self]
        made.clear()
        return result

    def experimental_compile(self, enable_asyncio: bool = False, **tuning: Any) -> CompiledDAG:
        """Return the graph in the form of Ray's compiled ones. Its steps stay ordinary calls."""
        for name in tuning:
            if not name.startswith("_"):
                raise TypeError(f"experimental_compile() does not take {name!r}.")
        return CompiledDAG(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A step of a graph cannot be sent. Give it to .bind(), or execute() it.")


class CompiledDAG:
    def __init__(self, output: DAGNode) -> None:
        self._output: DAGNode | None = output

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._output is None:
            raise RuntimeError("This graph was torn down. Compile it again.")
        return self._output.execute(*args, **kwargs)

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        return self.execute(*args, **kwargs)  # type: ignore[no-any-return]

    def teardown(self) -> None:
        self._output = None


class _Call(DAGNode):
    def __init__(self, target: Any, args: Any, kwargs: dict[str, Any], after: Any = None) -> None:
        super().__init__(after, *args, *kwargs.values())
        self._inputs.insert(0, target)
        self._keywords = list(kwargs)

    def _run(self, *inputs: Any) -> Any:
        target, _, *values = inputs
        count = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[count:], strict=True))
        return self._callee(target).remote(*values[:count], **kwargs)

    def _callee(self, target: Any) -> Any:
        return target


class FunctionNode(_Call):
    """A task."""


class ClassNode(_Call):
    """An actor, which each `execute` starts anew. `node.method.bind(...)` is a call to it."""

    def __init__(self, actor_class: Any, args: Any, kwargs: dict[str, Any]) -> None:
        super().__init__(actor_class, args, kwargs)
        self._cls = actor_class.__ray_actor_class__
        self._last_call: DAGNode | None = None

    def __getattr__(self, name: str) -> _FutureMethod:
        getattr(self._cls, name)
        return _FutureMethod(self, name, {})


class ClassMethodNode(_Call):
    """A call to an actor."""

    _method: tuple[str, dict[str, Any]] | None = None
    """Its name and options, if the actor is a `ClassNode` and so has no handle yet."""

    def _callee(self, target: Any) -> Any:
        if self._method is None:
            return target
        return getattr(target, self._method[0]).options(**self._method[1])


class _FutureMethod(NamedTuple):
    actor: ClassNode
    name: str
    chosen: dict[str, Any]

    def options(self, **options: Any) -> _FutureMethod:
        return self._replace(chosen=self.chosen | options)

    def bind(self, /, *args: Any, **kwargs: Any) -> ClassMethodNode:
        """The calls that were bound to the actor before this one are made before it."""
        call = ClassMethodNode(self.actor, args, kwargs, after=self.actor._last_call)
        call._method, self.actor._last_call = (self.name, self.chosen), call
        return call


class InputAttributeNode(DAGNode):
    """A part of what another step gives."""

    def __init__(self, whole: DAGNode, key: int | str, is_attribute: bool = False) -> None:
        super().__init__(whole)
        self.key, self._is_attribute = key, is_attribute

    def _run(self, *inputs: Any) -> Any:
        (whole,) = inputs
        if self._is_attribute and not isinstance(whole, DAGInputData):
            return getattr(whole, str(self.key))
        return whole[self.key]


class InputNode(DAGNode):
    """What `execute` is given. `node[0]`, `node["key"]` and `node.name` are its parts."""

    def __init__(self, input_type: object = None) -> None:
        super().__init__()

    def __getitem__(self, key: int | str) -> InputAttributeNode:
        return InputAttributeNode(self, key)

    def __getattr__(self, name: str) -> InputAttributeNode:
        if name.startswith("__"):
            raise AttributeError(name)
        return InputAttributeNode(self, name, is_attribute=True)

    def __iter__(self) -> NoReturn:
        raise TypeError("An InputNode has no length yet, and cannot be unpacked. Index it.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class MultiOutputNode(DAGNode):
    """Its `execute` gives a list, with what each of several steps gives."""

    def __init__(self, args: list[Any] | tuple[Any, ...]) -> None:
        if not isinstance(args, list | tuple):
            raise ValueError(f"MultiOutputNode takes a list of steps, not {args!r}.")
        super().__init__(*args)

    def _run(self, *inputs: Any) -> list[Any]:
        return list(inputs)


class _Holder(NamedTuple):
    """An argument with steps inside it: a pickle of it, without the parts in `kept`."""

    data: bytes
    buffers: list[pickle.PickleBuffer]
    kept: list[Any]

    def filled(self, resolve: Callable[[Any], Any]) -> Any:
        class Filler(pickle.Unpickler):
            def persistent_load(_, index: int) -> Any:
                return resolve(self.kept[index])

        return Filler(io.BytesIO(self.data), buffers=self.buffers).load()


_KEPT = DAGNode, ObjectRef, ActorReference, type, FunctionType, ModuleType
_HOLD_NO_NODE = *_KEPT, str, bytes, int, float, type(None)


class _Finder(pickle.Pickler):
    kept: list[Any]

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, _KEPT):
            return None
        self.kept.append(obj)
        return len(self.kept) - 1


def _with_nodes_found(value: Any) -> Any:
    """Pickling is the one way to reach the inside of any object."""
    if isinstance(value, _HOLD_NO_NODE):
        return value
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    finder = _Finder(file, 5, buffer_callback=buffers.append)
    finder.kept = []
    try:
        finder.dump(value)
    except Exception:  # It may have a serializer. If not, its call says what is wrong.
        return value
    has_nodes = any(isinstance(each, DAGNode) for each in finder.kept)
    return _Holder(file.getvalue(), buffers, finder.kept) if has_nodes else value
