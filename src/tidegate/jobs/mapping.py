"""`imap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Sized
from typing import Any, Literal, Protocol, TypeVar, overload

from tidegate.api import checks
from tidegate.api.actors import ActorClass
from tidegate.api.functions import RemoteFunction
from tidegate.api.lifecycle import engine
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef

T = TypeVar("T")
X = TypeVar("X")
T_co = TypeVar("T_co", covariant=True)
X_contra = TypeVar("X_contra", contravariant=True)


class _Instance(Protocol[X_contra, T_co]):
    def __call__(self, item: X_contra, /) -> T_co: ...


@overload
def imap(
    work: Any, inputs: Iterable[Any], *, batch_size: int, **options: Any
) -> Generator[Any, None, None]: ...
@overload
def imap(
    work: type[_Instance[X, T]],
    inputs: Iterable[X | ObjectRef[X]],
    *,
    ordered: bool = True,
    progress: bool = False,
    return_exceptions: Literal[False] = False,
    **options: Any,
) -> Generator[T, None, None]: ...
@overload
def imap(
    work: RemoteFunction[ObjectRef[T]],
    inputs: Iterable[Any],
    *,
    ordered: bool = True,
    progress: bool = False,
    return_exceptions: Literal[False] = False,
    **options: Any,
) -> Generator[T, None, None]: ...
@overload
def imap(
    work: functools.partial[Any] | RemoteFunction[Any] | ActorClass[Any],
    inputs: Iterable[Any],
    *,
    ordered: bool = True,
    progress: bool = False,
    return_exceptions: bool = False,
    **options: Any,
) -> Generator[Any, None, None]: ...
@overload
def imap(
    work: Callable[[X], T],
    inputs: Iterable[X | ObjectRef[X]],
    *,
    ordered: bool = True,
    progress: bool = False,
    return_exceptions: Literal[False] = False,
    **options: Any,
) -> Generator[T, None, None]: ...
@overload
def imap(
    work: type[Any],
    inputs: Iterable[Any],
    *,
    ordered: bool = True,
    progress: bool = False,
    return_exceptions: Literal[True],
    **options: Any,
) -> Generator[Any, None, None]: ...
@overload
def imap(
    work: Callable[[X], T],
    inputs: Iterable[X | ObjectRef[X]],
    *,
    ordered: bool = True,
    progress: bool = False,
    return_exceptions: bool,
    **options: Any,
) -> Generator[T | Exception, None, None]: ...
def imap(
    work: Any,
    inputs: Iterable[Any],
    *,
    ordered: bool = True,
    progress: bool = False,
    return_exceptions: bool = False,
    batch_size: int | None = None,
    max_workers: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> Generator[Any, None, None]:
    """Yield `work(item)` for each of `inputs`, computed in parallel.

    Inputs are read only as far ahead as the workers need, and short calls are sent in batches.
    Closing the generator, or dropping it, cancels the rest.

    Args:
        work: A function; or a class, which is built once in each worker and whose instance is
            then called. `functools.partial(Class, ...)` gives its constructor arguments.
        inputs: Any iterable, endless ones too. A reference arrives as its value.
        ordered: Whether results come in the order of the inputs, or as they are made.
        progress: Whether to show a bar, and a last line with the counts and the peak memory.
        return_exceptions: Whether an item's error is yielded in its place, or raised. Either way
            its `item_index` says which item it was.
        batch_size: With this, `work` is given lists of at most so many items, and returns a result
            for each. Items are still yielded, kept and failed one by one.
        max_workers: At most so many calls run at once.
        seed: With this, an item's random numbers depend on the seed and its index alone.
        options: Those of `@remote`, for each item: `timeout_s`, `cache` and the rest.
    """
    # Before `init`, so that workers which are forked from this process have these modules.
    from tidegate.jobs import backends, lists, messages, runner, stream, submitting

    for name, value in (
        ("ordered", ordered),
        ("progress", progress),
        ("return_exceptions", return_exceptions),
    ):
        checks.flag(value, name)
    for name, count in (("batch_size", batch_size), ("max_workers", max_workers)):
        if count is not None:
            checks.count(count, name, 1)
    if isinstance(work, RemoteFunction | ActorClass):
        is_actor = isinstance(work, ActorClass)
        work, options = work._code.target, {**work._options, **options}
        if is_actor and not _is_built(work):
            raise TypeError(f"imap calls an instance of {work.__name__}, so give it a __call__.")
    submitting.check_function(work, "imap")
    options, style = submitting.task_options(options, "imap"), messages.Style(0)
    if _is_built(work):
        style |= messages.Style.BUILT
        options.setdefault("max_calls", 0)  # Or on a GPU, it would be built for each batch.
    total = len(inputs) if isinstance(inputs, Sized) else None
    if not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise TypeError(f"imap takes an iterable of inputs, not {inputs!r}.")
    now = engine()
    if seed is not None:
        inputs, style = _seeded(inputs, seed, batch_size), style | messages.Style.SEEDED
    submitter = submitting.Submitter(now, options)
    stage = submitting.name_of(work) if _is_built(work) else None
    places = backends.TaskLanes(now, options, max_workers, stage=stage)
    sent = submitter.work(work, style | messages.Style.LISTS if batch_size else style)
    sent.lists = lists.Lists(batch_size) if batch_size else None
    items = stream.Stream(submitter, places, sent, inputs, ordered)
    start = functools.partial(
        runner.Runner,
        now,
        places,
        store=submitter.store,
        measures_memory=progress,
        prints_bare=False,
    )
    return items.results(start, return_exceptions, total, progress)


def _seeded(inputs: Iterable[Any], seed: int, batch_size: int | None) -> Iterable[Any]:
    from tidegate.jobs.seeding import Seeded
    from tidegate.jobs.submitting import by_value

    if batch_size is not None:
        raise ValueError(
            "seed= cannot go with batch_size=, since the items of a list draw from one generator. "
            "Put a seed into each item, and make its generator from that."
        )
    if current.is_inline():
        raise ValueError(
            "seed= needs worker processes, since on the inline engine all calls share one "
            "generator. Use the embedded engine."
        )
    seed = checks.count(seed, "seed")
    return (Seeded(seed, place, by_value(item)) for place, item in enumerate(inputs))


def _is_built(work: Any) -> bool:
    """A class whose instances cannot be called, such as `int`, is a function like any other."""
    cls = work.func if isinstance(work, functools.partial) else work
    return isinstance(cls, type) and any("__call__" in vars(base) for base in cls.__mro__)
