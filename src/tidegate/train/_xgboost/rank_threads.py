"""The ranks of XGBoost's collective that one process runs: a thread for each matrix.

XGBoost trains on one matrix a rank, and cannot join two. So a worker that takes over a dead one's
rows bins only those, and runs another rank for them. A collective belongs to the thread that
entered it, which leaves the main thread free for one of just the workers, for the user's code.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import io
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import xgboost

from tidegate._os.listeners import address_toward
from tidegate.train._elastic.attempt import Attempt, Holding, Meet
from tidegate.train._elastic.peers import listen_only_on

T = TypeVar("T")

_kept_for_ever: list[RankThreads] = []
"""A thread that ends shuts its collective down, which can hang. This process is killed instead."""


def route_log() -> None:
    """Have this thread's messages come as Python's warnings, as only the importing thread's do."""
    library = xgboost.core._LIB
    library.XGBRegisterLogCallback(library.callback)


def _thread() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(1, initializer=route_log)


@dataclass(eq=False)
class RankThread:
    holding: Holding
    threads: int
    booster: Any = None
    thread: concurrent.futures.ThreadPoolExecutor = field(default_factory=_thread)

    @property
    def matrix(self) -> Any:
        return self.holding.data


class RankThreads:
    """Whatever may make a booster talk to the others must run in `each`, or else in `apart`."""

    def __init__(
        self,
        attempt: Attempt,
        holdings: list[Holding],
        world_size: int,
        threads: int,
        meet: Meet,
        has_user_code: bool,
    ) -> None:
        rows = sum(holding.targets.rows for holding in holdings)
        self.all = [RankThread(h, max(1, round(threads * h.targets.rows / rows))) for h in holdings]
        self.is_alone = world_size == 1
        _kept_for_ever.append(self)
        route_log()
        self._apart = _thread()
        sizes = {"trees": world_size, "user": attempt.world_size if has_user_code else 1}
        self._trackers = {
            name: xgboost.RabitTracker(size, attempt.host, sortby="task")
            for name, size in sizes.items()
            if size > 1 and attempt.rank == 0
        }
        for tracker in self._trackers.values():
            tracker.start()
        if self._trackers:
            time.sleep(0.003)  # Or `worker_args` sleeps for 0.1 s, as the tracker has not run yet.
        (points, *_), self.peers = meet({n: t.worker_args() for n, t in self._trackers.items()})
        for point in points.values():
            # The tracker tells the others the address from which this worker has called it.
            listen_only_on(address_toward(point["dmlc_tracker_uri"]), xgboost.core._LIB)

        def enter(name: str, index: int) -> None:
            if name in points:
                task = f"{attempt.rank:08d}-{index:04d}"
                xgboost.collective.init(dmlc_task_id=task, **points[name])

        with contextlib.redirect_stdout(io.StringIO()):  # It prints its rank.
            entering = [rank.thread.submit(enter, "trees", i) for i, rank in enumerate(self.all)]
            enter("user", 0)
            _results(entering)

    def each(self, work: Callable[[RankThread], T]) -> list[T]:
        if self.is_alone:
            return [work(self.all[0])]
        return _results([rank.thread.submit(work, rank) for rank in self.all])

    def apart(self, work: Callable[[], T]) -> T:
        """Run it outside any collective."""
        return work() if self.is_alone else self._apart.submit(work).result()


def _results(futures: list[concurrent.futures.Future[T]]) -> list[T]:
    """Raise the first error at once, since the other ranks may wait for the one that failed."""
    for future in concurrent.futures.as_completed(futures):
        future.result()
    return [future.result() for future in futures]
