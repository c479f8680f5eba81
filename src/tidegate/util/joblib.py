"""A back end for joblib, and so for scikit-learn. Its calls run as tasks."""

from __future__ import annotations

import copy
import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from joblib import parallel_config, register_parallel_backend
from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from tidegate.api import options as opts
from tidegate.api.lifecycle import engine
from tidegate.api.objects import put
from tidegate.exceptions import RayTaskError, TidegateWarning
from tidegate.jobs import actor_lanes, backends, submitting
from tidegate.jobs.calls import Call, Work
from tidegate.jobs.counting import count_answer
from tidegate.jobs.messages import Style, ValueOf
from tidegate.jobs.runner import Runner
from tidegate.observe.maps import Tally
from tidegate.usercode.function_names import name_of

__all__ = ["register_ray"]

_Item = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def _call_each(nested: tuple[Any, int | None], items: list[_Item]) -> list[Any]:
    with parallel_config(backend=nested[0], n_jobs=nested[1]):
        return [function(*args, **kwargs) for function, args, kwargs in items]


class _Job:
    """One of joblib's batches, as one or more calls."""

    def __init__(self, count: int, callback: Callable[[_Job], object] | None) -> None:
        self._parts: list[Any] = [None] * count
        self._left, self._callback = count, callback
        self._error: BaseException | None = None

    def take(self, place: int, results: Any, error: BaseException | None) -> None:
        if self._left:
            self._parts[place], self._error = results, error
            self._left = self._left - 1 if error is None else 0
            if not self._left and self._callback is not None:
                self._callback(self)

    def results(self) -> list[Any]:
        if isinstance(self._error, RayTaskError):
            raise self._error.cause from self._error
        if self._error is not None:
            raise self._error
        return [result for part in self._parts for result in part]


def _deliver(calls: list[Call]) -> None:
    for call in calls:
        job, place = call.owner
        job.take(place, call.result, call.error)


class _Arrays:
    """Treats arrays as joblib's own back end does, for the length of one `Parallel` call."""

    def __init__(self, shared_from_bytes: int | None) -> None:
        self._shared_from_bytes = shared_from_bytes
        self._stored: dict[int, tuple[object, ValueOf]] = {}

    def attachment_for(self, obj: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or type(obj) not in (numpy.ndarray, numpy.memmap):
            return None
        least = self._shared_from_bytes
        if least is None or obj.nbytes <= least or obj.dtype.hasobject:
            return None
        key, stored = id(obj), self._stored
        if key not in stored:
            alive = weakref.ref(obj, lambda _: stored.pop(key, None))
            stored[key] = alive, ValueOf(put(numpy.asarray(obj)))
        return stored[key][1]


class _Session:
    """What one `Parallel` uses, from `configure` to `terminate`."""

    def __init__(
        self,
        count: int,
        options: dict[str, Any],
        shared_from_bytes: int | None,
        initializer: Any = None,
    ) -> None:
        now = engine()
        lanes: backends.Lanes
        if initializer is not None:
            opts.check_names(options, actor_lanes.POOL_OPTIONS, "joblib with an initializer")
            lanes = actor_lanes.ActorLanes(now, options, count, initializer, None)
        else:
            options = {"num_cpus": backends.cpu_share(now, count)} | options
            lanes = backends.TaskLanes(now, options, count)
        self._submitter = submitting.Submitter(now, "joblib", options, initializer is not None)
        self._is_per_call = "timeout_s" in options or "cache" in options
        self._shared_from_bytes = shared_from_bytes
        self.forget_code_and_arrays()
        self.runner = Runner(now, lanes, _deliver, self._submitter.watch, self._submitter.store)

    def forget_code_and_arrays(self) -> None:
        self._works: dict[str, Work] = {}
        self._tally: Tally | None = None
        self._count = 0
        self._packer = self._submitter.packer(
            special=_Arrays(self._shared_from_bytes).attachment_for
        )

    def submit(
        self, batch: Any, callback: Callable[[_Job], object] | None, total: int | None
    ) -> _Job:
        """The callback submits the next batch, so it is never called from here."""
        if self._tally is None:  # A call is shown under the name of its first function.
            self._tally = self._submitter.watch.tally(name_of(batch.items[0][0]))
            self._tally.expect(total)
        parts = [[item] for item in batch.items] if self._is_per_call else [batch.items]
        job = _Job(len(parts), callback)
        for place, items in enumerate(parts):
            name = name_of(items[0][0])
            if name not in self._works:
                run = functools.partial(_call_each, (batch._backend, batch._n_jobs))
                self._works[name] = self._submitter.work(run, Style.MANY, name, tally=self._tally)
            try:
                call, is_answered = self._submitter.item(self._works[name], items, self._packer)
            except Exception as error:
                call, is_answered = self._submitter.failed(self._works[name], error), True
            call.owner, call.index = (job, place), self._count
            self._count += len(items)
            if is_answered:
                count_answer(call)
            self.runner.pass_on(call) if is_answered else self.runner.add(call)
        return job


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """joblib gives one instance to every `Parallel` in a `with` block, also to overlapping ones."""

    supports_retrieve_callback = supports_inner_max_num_threads = True

    def __init__(self, ray_remote_args: dict[str, Any] | None = None, **joblibs: Any) -> None:
        super().__init__(**joblibs)
        self._options = _task_options(ray_remote_args or {})
        self._settings: tuple[int, dict[str, Any], int | None, Any] = 1, {}, None, None
        self._session: _Session | None = None
        self._is_copy = False

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning. Give -1 for all of the cluster's CPUs.")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        return max(1, backends.default_processes(engine()) + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **settings: Any) -> int:
        count = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        if not self._is_copy:  # Each `Parallel` gets its own, so that one's end is not another's.
            own = copy.copy(self)
            own._is_copy = True
            raise FallbackToBackend(own)
        options = self._options | _task_options(settings.get("ray_remote_args") or {})
        is_shared = settings.get("mmap_mode", "r") == "r"
        self.parallel = parallel
        if threads := self.inner_max_num_threads:
            env = dict(options.get("runtime_env") or {})
            counts = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads))
            options["runtime_env"] = env | {"env_vars": counts | env.get("env_vars", {})}
        given = getattr(self, "backend_kwargs", {}) | settings
        initializer = given.get("initializer")
        initializer = initializer and functools.partial(initializer, *given.get("initargs", ()))
        shared_from_bytes = settings.get("max_nbytes") if is_shared else None
        self._settings = count, options, shared_from_bytes, initializer
        self._session = _Session(*self._settings)
        return count

    def submit(self, func: Any, callback: Callable[[_Job], object] | None = None) -> _Job:
        assert self._session is not None
        return self._session.submit(func, callback, getattr(self.parallel, "n_tasks", None))

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, job: _Job) -> list[Any]:
        return job.results()

    def stop_call(self) -> None:
        if self._session is not None:
            self._session.forget_code_and_arrays()

    def terminate(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.runner.abort()
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.terminate()
        if ensure_ready:
            self._session = _Session(*self._settings)


def _task_options(given: dict[str, Any]) -> dict[str, Any]:
    for_actors = [name for name in given if name in opts.ACTOR and name not in opts.TASK]
    if for_actors:
        text = f"joblib's calls run as tasks, so {', '.join(for_actors)} in ray_remote_args"
        warnings.warn(f"{text} has no effect. See max_retries.", TidegateWarning, stacklevel=2)
    kept = {name: value for name, value in given.items() if name not in for_actors}
    return submitting.task_options(kept, "ray_remote_args")


def register_ray() -> None:
    """Make `joblib.parallel_config("ray")` run on tidegate. "tidegate" names the same back end."""
    for name in ("ray", "tidegate"):
        register_parallel_backend(name, _Backend)
