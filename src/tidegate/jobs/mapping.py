"""`imap`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from tidegate.api import checks
from tidegate.api.actors import ActorClass
from tidegate.api.functions import RemoteFunction
from tidegate.api.lifecycle import engine
from tidegate.engine import current
from tidegate.engine.refs import ObjectRef
from tidegate.usercode.function_names import name_of, without_partials

if TYPE_CHECKING:
    from tidegate.engine.protocol import Engine
    from tidegate.jobs.backends import Lanes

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
    work: type[_Instance[X, Awaitable[T]]] | Callable[[X], Awaitable[T]],
    inputs: Iterable[X | ObjectRef[X]],
    *,
    return_exceptions: Literal[False] = False,
    **options: Any,
) -> Generator[T, None, None]: ...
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
    max_concurrency: int | None = None,
    rate_limit: str | None = None,
    retry_backoff_s: float | None = None,
    seed: int | None = None,
    **options: Any,
) -> Generator[Any, None, None]:
    """Yield `work(item)` for each of `inputs`, computed in parallel.

    Inputs are read only as far ahead as the workers need, and short calls are sent in batches.
    Closing the generator, or dropping it, cancels the rest.

    Args:
        work: A function, plain or async; or a class, which is built once in each worker and
            whose instance is then called. `functools.partial(Class, ...)` gives it arguments.
        inputs: Any iterable, endless ones too. A reference arrives as its value.
        ordered: Whether results come in the order of the inputs, or as they are made.
        progress: Whether to show a bar, or with no terminal a line every 30 s, and a last line
            with the counts and the peak memory.
        return_exceptions: Whether an item's error is yielded in its place, or raised. Either way
            its `item_index` says which item it was.
        batch_size: With this, `work` is given lists of at most so many items, and returns a result
            for each. Items are still yielded, kept and failed one by one.
        max_workers: At most so many processes run calls at once.
        max_concurrency: For async work, how many calls run at once over all processes.
        rate_limit: How often a call may start, retries included: "100/s", "500/min" or "1000/h".
        retry_backoff_s: The pause before an item's first retry. It doubles with each.
        seed: With this, an item's random numbers depend on the seed and its index alone.
        options: Those of `@remote`, for each item: `timeout_s`, `cache` and the rest.
    """
    # Before `init`, so that workers which are forked from this process have these modules.
    from tidegate.jobs import calls, messages, pacing, resting, runner, stream, submitting

    for name, value in (
        ("ordered", ordered),
        ("progress", progress),
        ("return_exceptions", return_exceptions),
    ):
        checks.flag(value, name)
    for name, count in (
        ("batch_size", batch_size),
        ("max_workers", max_workers),
        ("max_concurrency", max_concurrency),
    ):
        if count is not None:
            checks.count(count, name, 1)
    if isinstance(work, RemoteFunction | ActorClass):
        is_actor = isinstance(work, ActorClass)
        work, options = work._code.target, {**work._options, **options}
        if is_actor and not _is_built(work):
            raise TypeError(f"imap calls an instance of {work.__name__}, so give it a __call__.")
        own_backoff_s = options.pop("retry_backoff_s", None)
        retry_backoff_s = own_backoff_s if retry_backoff_s is None else retry_backoff_s
    submitting.check_function(work, "imap", may_be_async=True)
    is_async = _is_async(work)
    _check_kind(is_async, batch_size, seed, max_concurrency)
    pace = None
    if is_async or rate_limit is not None or retry_backoff_s is not None:
        pace = pacing.Pacing(
            0.0 if rate_limit is None else pacing.interval_s(rate_limit),
            checks.amount(retry_backoff_s or 0, "retry_backoff_s"),
        )
    options, style = submitting.task_options(options, "imap"), messages.Style(0)
    if _is_built(work):
        style |= messages.Style.BUILT
        options.setdefault("max_calls", 0)  # Or on a GPU, it would be built for each batch.
    total = submitting.count_of(inputs)
    if not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
        raise TypeError(f"imap takes an iterable of inputs, not {inputs!r}.")
    now = engine()
    if seed is not None:
        inputs, style = _seeded(inputs, seed), style | messages.Style.SEEDED
    submitter = submitting.Submitter(now, "imap", options)
    lanes = functools.cache(
        lambda: _lanes(now, work, options, max_workers, max_concurrency, is_async, rate_limit)
    )
    is_plain = pace is None and messages.Style.BUILT not in style
    key = resting.key_for(now, options, max_workers, progress) if is_plain else None
    if not resting.has(key):
        lanes()  # So that the engine refuses bad options here.
    style |= messages.Style.LISTS if batch_size else 0
    tally = submitter.watch.tally(options["name"]) if options.get("name") else None
    sent = submitter.work(work, style, tally=tally)
    sent.lists = calls.Lists(batch_size) if batch_size else None
    sent.is_paced = pace is not None
    if is_async or rate_limit is not None:
        sent.send_one_by_one()
    store, watch = submitter.store, submitter.watch

    def start(deliver: Callable[[list[calls.Call]], None]) -> runner.Runner:
        if (rested := resting.take(key)) is None:
            return runner.Runner(now, lanes(), deliver, watch, store, progress, False, pace)
        rested.resume(deliver, watch)
        return rested

    release = functools.partial(resting.keep_or_end, key)
    items = stream.Stream(submitter, sent, inputs, ordered)
    return items.results(start, release, return_exceptions, total, progress)


def _lanes(
    now: Engine,
    work: Any,
    options: dict[str, Any],
    max_workers: int | None,
    max_concurrency: int | None,
    is_async: bool,
    rate_limit: str | None,
) -> Lanes:
    from tidegate.jobs import backends

    if is_async:
        from tidegate.jobs.loop_lanes import DEFAULT_CONCURRENCY, LoopLanes

        closes = hasattr(without_partials(work), "aclose")
        return LoopLanes(now, options, max_concurrency or DEFAULT_CONCURRENCY, max_workers, closes)
    stage = name_of(work) if _is_built(work) else None
    if stage and (options.get("num_gpus") or options.get("memory")) and now.name != "inline":
        from tidegate.jobs.actor_lanes import InstanceLanes

        return InstanceLanes(now, options, stage, max_workers)
    return backends.TaskLanes(now, options, max_workers, stage=stage, queues=not rate_limit)


def _is_async(work: Any) -> bool:
    called = without_partials(work)
    kind = called if isinstance(called, type) else type(called)
    return inspect.iscoroutinefunction(called) or inspect.iscoroutinefunction(kind.__call__)


def _check_kind(
    is_async: bool, batch_size: int | None, seed: int | None, max_concurrency: int | None
) -> None:
    if seed is not None and (is_async or batch_size):
        raise ValueError(
            "seed= cannot go with batch_size= or async work, whose items draw from one generator. "
            "Put a seed into each item, and make its generator from that."
        )
    if is_async and batch_size:
        raise ValueError(
            "batch_size= cannot go with async work. Give it lists as its items, or call "
            "asyncio.run() from a plain function."
        )
    if max_concurrency and not is_async:
        raise ValueError(
            "max_concurrency= is for an `async def`. A plain function runs once at a time in each "
            "worker: give max_workers=, and for more of them than CPUs, a num_cpus= below 1."
        )


def _seeded(inputs: Iterable[Any], seed: int) -> Iterable[Any]:
    from tidegate.jobs.seeding import Seeded
    from tidegate.jobs.submitting import by_value

    if current.is_inline():
        raise ValueError(
            "seed= needs worker processes, since on the inline engine all calls share one "
            "generator. Use the embedded engine."
        )
    seed = checks.count(seed, "seed")
    return (Seeded(seed, place, by_value(item)) for place, item in enumerate(inputs))


def _is_built(work: Any) -> bool:
    """A class whose instances cannot be called, such as `int`, is a function like any other."""
    cls = without_partials(work)
    return isinstance(cls, type) and any("__call__" in vars(base) for base in cls.__mro__)
