"""`fit` without its actors, for tests that train hundreds of times.

Reading, the bins and each rank's training are the real ones. The ranks are forked from the test,
which takes milliseconds where starting workers takes a second.
"""

import concurrent.futures
import multiprocessing.connection
import os
import signal
import warnings

import pytest

from tidegate import train
from tidegate.serialization.errors import unpack_error
from tidegate.train import _fit
from tidegate.train._data.discovery import spread
from tidegate.train._elastic import trainer
from tidegate.train._elastic.attempt import TRAIN, Attempt, Holding, library
from tidegate.train._schema import join


def fit(*arguments, dies_after=None, **options):
    """With `dies_after`, rank 0 is lost after that many rounds, and the last takes its rows."""

    class WorkerPool:
        def __init__(self, size, name, *_):
            self.members, self.library = range(size), library(name)

        def prepare(self, recipe):
            self.recipe = recipe

        def share_out(self, layouts):
            self.layouts, size = layouts, len(self.members)
            self.homes = [{} for _ in self.members]
            for name, layout in layouts.items():
                for home, run in zip(
                    self.homes, spread(layout.shards(size * 2), size), strict=False
                ):
                    is_whole = self.recipe.replicates_rows
                    home[name] = list(layout.load([(0, layout.rows)] if is_whole else run))

        def stop_workers(self):
            pass

    class Coordinator:
        def __init__(self, pool, progress, _):
            self.pool, self.progress = pool, progress

        def train(self):
            plan = [[home] for home in self.pool.homes]
            _attempt(self.pool, self.progress, plan, dies_after)
            if not self.progress.finished:
                orphans = plan.pop(0)
                plan[-1] += [] if self.pool.recipe.replicates_rows else orphans
                _attempt(self.pool, self.progress, plan, None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fit, "WorkerPool", WorkerPool)
        patch.setattr(_fit, "Coordinator", Coordinator)
        return train.fit(*arguments, **{"cpus_per_worker": 1, **options})


def _rank(pool, attempt, homes, line):
    data = {name: [] for name in (TRAIN, *pool.recipe.evals.values())}
    for name, loaded in (item for home in homes for item in home.items()):
        use = "evaluated" if name != TRAIN else "taken over" if data[TRAIN] else "own"
        shards, blocks = map(list, zip(*loaded, strict=True))
        targets = join([block.targets() for block in blocks])
        held = pool.library.hold(pool.recipe, blocks, use, 1)
        data[name].append(Holding(shards, targets, held))
    trainer.train(pool.library, pool.recipe, attempt, data, line, lambda: False)


def _attempt(pool, progress, plan, rounds):
    def fork(rank):
        ours, theirs = multiprocessing.connection.Pipe()
        if pid := os.fork():
            return ours, pid
        try:
            place = (
                rank,
                rank,
                "127.0.0.1",
                [],
                [sum(TRAIN in home for home in homes) for homes in plan],
            )
            _rank(
                pool, Attempt(1, *place, progress.done, progress.model_so_far()), plan[rank], theirs
            )
            signal.pause()
        finally:
            os._exit(1)

    # From a new thread, in which OpenMP has never run.
    with concurrent.futures.ThreadPoolExecutor(1) as thread, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ranks = dict(thread.map(fork, range(len(plan))))
    try:
        points, lines = {}, list(ranks)
        while not progress.finished and progress.done != rounds:
            for line in multiprocessing.connection.wait(lines):
                kind, _, *details = line.recv()
                if kind == "met":
                    points[line] = details[0]
                    for each in lines if len(points) == len(lines) else ():
                        each.send([points[other] for other in lines])
                elif kind == "raised":
                    raise unpack_error(details[0])
                elif kind == "round" and line is lines[0]:
                    progress.add(details[1], len(plan), pool.layouts[TRAIN].rows)
                else:
                    assert kind != "broken", details
    finally:
        for pid in ranks.values():
            os.kill(pid, signal.SIGSTOP)  # So that none sees another die.
        for line, pid in ranks.items():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            line.close()
