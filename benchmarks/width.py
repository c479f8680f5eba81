"""Each interface on small and large inputs, beside what a user would pick in its place.

`python -m benchmarks.width [WORD ...]` runs the rows that have one of these words.
"""

import asyncio
import concurrent.futures as futures
import contextlib
import dataclasses
import datetime
import functools
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.managers import SyncManager
from pathlib import Path

import joblib
import numpy as np

import tidegate
from benchmarks import measure
from benchmarks.measure import MIB
from benchmarks.rows import check
from tidegate.util.joblib import register_ray
from tidegate.util.queue import Queue

FLOOR, ROUNDS = 1.5, 3
SIZES = "small", "large", "objects"
FORK = multiprocessing.get_context("fork")


def echo(value):
    return value


class Echo:
    def echo(self, value):
        return value


def each_of(values):
    for value in values:  # noqa: UP028 - Ray sends to its generators.
        yield value


def send_each(values, queue):
    for value in values:
        queue.put(value)


class Manager(SyncManager):
    pass


Manager.register("Echo", Echo)


@dataclasses.dataclass
class Reading:
    id: int
    day: datetime.date
    score: float


def inputs(size, count):
    if size == "objects":
        return [Reading(n, datetime.date.fromordinal(n + 1), n / 3) for n in range(count)]
    if size == "small":
        return [{"id": n, "tags": ["a", "b"], "score": n / 3} for n in range(count)]
    return [np.full(4 * MIB // 8, float(n)) for n in range(8)]


def on_api(api, queue_class):
    """By name, what gives a list of values back after a trip through an interface."""
    task, generator, actor_class = api.remote(echo), api.remote(each_of), api.remote(Echo)
    actors, queue = [actor_class.options(num_cpus=0).remote() for _ in range(2)], queue_class()
    sender, pool = api.remote(send_each), api.util.ActorPool(actors)

    def waiting(values):
        pending, found = [task.remote(value) for value in values], []
        while pending:
            ready, pending = api.wait(pending)
            found += api.get(ready)
        return found

    async def awaiting(values):
        return await asyncio.gather(*(task.remote(value) for value in values))

    def through_queue(values):
        sent = sender.remote(values, queue)
        return [[queue.get() for _ in values], api.get(sent)][0]

    return {
        "tasks": lambda values: api.get([task.remote(value) for value in values]),
        "actors": lambda values: [api.get(actors[0].echo.remote(value)) for value in values],
        "generators": lambda values: [api.get(ref) for ref in generator.remote(values)],
        "wait": waiting,
        "await": lambda values: asyncio.run(awaiting(values)),
        "Queue": through_queue,
        "ActorPool": lambda values: list(pool.map(lambda a, v: a.echo.remote(v), values)),
        "graphs": lambda values: api.get([task.bind(task.bind(v)).execute() for v in values]),
    }


def on_the_standard_library(executor, pool, manager):
    proxy, queue = manager.Echo(), manager.Queue()

    def streaming(values):
        pipe = FORK.Queue()
        (process := FORK.Process(target=send_each, args=(values, pipe))).start()
        return [[pipe.get() for _ in values], process.join()][0]

    def waiting(values):
        pending = [executor.submit(echo, value) for value in values]
        return [future.result() for future in futures.as_completed(pending)]

    async def awaiting(values):
        run = asyncio.get_running_loop().run_in_executor
        return await asyncio.gather(*(run(executor, echo, value) for value in values))

    def through_queue(values):
        sent = executor.submit(send_each, values, queue)
        return [[queue.get() for _ in values], sent.result()][0]

    def tasks(values):
        return list(executor.map(echo, values))

    return {
        "tasks": ("an executor", tasks),
        "actors": ("a manager's proxy", lambda values: list(map(proxy.echo, values))),
        "generators": ("a process and a queue", streaming),
        "wait": ("as_completed", waiting),
        "await": ("run_in_executor", lambda values: asyncio.run(awaiting(values))),
        "Queue": ("a manager's queue", through_queue),
        "ActorPool": ("Pool.imap", lambda values: list(pool.imap(echo, values))),
        "graphs": ("an executor, twice", lambda values: tasks(tasks(values))),
    }


def through_joblib(backend, values):
    return joblib.Parallel(2, backend=backend)(map(joblib.delayed(echo), values))


def pairs_on_one_machine(stack, folder):
    """Yield each row's name, its peer's, a function for each, and the count of small inputs."""
    executor = stack.enter_context(futures.ProcessPoolExecutor(2, FORK))
    executor.submit(int).result()
    pool, manager = stack.enter_context(FORK.Pool(2)), stack.enter_context(Manager(ctx=FORK))
    theirs = on_the_standard_library(executor, pool, manager)
    for name, ours in on_api(tidegate, Queue).items():
        yield name, theirs[name][0], ours, [theirs[name][1]], 1000
    yield (
        "imap of a generator",
        "Pool.imap at its best chunksize",
        lambda values: list(tidegate.imap(echo, each_of(values))),
        [lambda v, n=n: list(pool.imap(echo, each_of(v), n)) for n in (2, 100, 2000)],
        20_000,
    )
    register_ray()
    backends = [functools.partial(through_joblib, name) for name in ("ray", "loky")]
    yield "joblib", "loky", backends[0], backends[1:], 10_000
    cached, memory = tidegate.remote(cache=folder / "ours")(echo), joblib.Memory(folder, verbose=0)
    yield (
        "hits of cache=",
        "joblib.Memory",
        lambda values: tidegate.get([cached.remote(value) for value in values]),
        [functools.partial(lambda kept, values: list(map(kept, values)), memory.cache(echo))],
        500,
    )


def seconds(action, *args):
    began = time.perf_counter()
    action(*args)
    return time.perf_counter() - began


def race(ours, peers, *args):
    """Return our median time, and the median over turns of ours over the best peer's."""
    turns = [[seconds(each, *args) for each in (ours, *peers)] for _ in range(ROUNDS)]
    ratio = statistics.median(turn[0] / min(turn[1:]) for turn in turns)
    return statistics.median(turn[0] for turn in turns), ratio


def judged(name, peer, races):
    cells = [f"{ratio:.2f} ({ours_s * 1000:,.0f} ms)" for ours_s, ratio in races]
    cells += [""] * (len(SIZES) - len(cells))
    return name, peer, *cells, measure.verdict(name, all(ratio <= FLOOR for _, ratio in races))


def trips(pairs, words):
    for name, peer, ours, peers, count in pairs:
        if not words or any(word in name for word in words):
            races = []
            for size in SIZES:
                values = inputs(size, count)
                for each in (ours, *peers):
                    check(*map(summary, (each(values), values)))
                races.append(race(ours, peers, values))
            yield judged(name, peer, races)


def summary(values):
    if type(values[0]) is Reading:
        return sorted(map(dataclasses.astuple, values))
    return sorted(each["id"] if type(each) is dict else float(each.sum()) for each in values)


def predicting():
    import xgboost

    from tidegate import train

    rows = np.random.default_rng(0).random((500_000, 20), np.float32)
    model = xgboost.train({}, xgboost.DMatrix(rows[:5000], rows[:5000].sum(axis=1)), 100)
    ours, races = functools.partial(train.predict, model, workers=2), []

    def plain(part):
        return model.predict(xgboost.DMatrix(part))

    for part in (rows[:100], rows):
        check(np.allclose(ours(part), plain(part)), True)
        races.append(race(ours, [plain], part))
    return judged("train.predict", "XGBoost's predict", races)


def commands(folder):
    races = []
    for count in (8, 1_000_000):
        script = folder / "program.py"
        script.write_text(f"import tidegate\nprint(sum(tidegate.imap(abs, range({count}))))\n")
        ours, plain = (
            functools.partial(subprocess.run, each, check=True, stdout=subprocess.DEVNULL)
            for each in (
                [sys.executable, "-m", "tidegate", "run", script],
                [sys.executable, script],
            )
        )
        races.append(race(ours, [plain]))
    return judged("tidegate run", "python", races)


def pairs_on_ray():
    import ray
    import ray.util.queue

    theirs = on_api(ray, ray.util.queue.Queue)
    for name, ours in on_api(tidegate, Queue).items():
        yield f"{name}, on Ray", "bare Ray", ours, [theirs[name]], 100


def run(words=()):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        table = [commands(folder)] if not words or "run" in words else []
        stack.enter_context(tidegate.init(num_cpus=2))
        table += trips(pairs_on_one_machine(stack, folder), words)
        table += [predicting()] if not words or "predict" in words else []
    if measure.offline():
        with tidegate.init(num_cpus=2, engine="ray", log_to_driver=False):
            table += trips(pairs_on_ray(), words)
    measure.show("Our time over the peer's", ["interface", "peer", *SIZES, ""], table)


if __name__ == "__main__":
    run(sys.argv[1:])
