"""One driver's seeded work, with known answers. It prints each outcome, and fails on a wrong one.

Usage: python -m tests.chaos.workloads ADDRESS SEED FOLDER
"""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tidegate as tg
from tidegate import exceptions
from tidegate.util import placement_group, remove_placement_group
from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

TIMEOUT_S = 120
DOCUMENTED = (
    exceptions.ObjectLostError,
    exceptions.ObjectStoreFullError,
    exceptions.OutOfDiskError,
)
"""With no limit on retries, only a full disk may show, or the loss of what no task made."""
WITH_RAY_DATA = os.environ.get("RAY_DATA") == "1"
PARAMS, ROUNDS = {"objective": "binary:logistic", "max_depth": 3}, 30

task = tg.remote(max_retries=-1)
make = task(lambda value, size: np.full(size, value))
add = task(lambda a, b: a + b)
nested = task(lambda refs: tg.get(add.remote(*refs)))
count = task(lambda size: (yield from (np.full(size, value) for value in range(4))))


@tg.remote(max_restarts=-1, max_task_retries=-1)
class Adder:
    def first(self, a, refs):
        return int((a + tg.get(refs[0]))[0])


def say(outcome):
    os.write(1, f"{outcome}\n".encode())  # In one piece, whatever other threads print.


def stacks():
    command = [sys.executable, "-m", "tidegate", "stack", "--address", address]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT_S).stdout


def check(pairs):
    for ref, expected in pairs:
        try:
            found = tg.get(ref, timeout=TIMEOUT_S)
        except DOCUMENTED as error:
            say(type(getattr(error, "cause", error)).__name__)
        except exceptions.GetTimeoutError:
            sys.exit(f"Hang: {tg.explain(ref)}\n{tg.explain()}\n{stacks()}")
        else:
            assert np.all(found == expected), "a wrong answer"
            say("right")


def graph(rng):
    """Tasks, nested tasks, a generator, actors and a group, on small or large values."""
    group = placement_group([{"CPU": 0.5}] * 2, "SPREAD")
    try:
        check(grow_graph(rng, group))
    finally:
        remove_placement_group(group)


def grow_graph(rng, group):
    size, adders = rng.choice([10, 100_000]), [Adder.remote() for _ in range(2)]
    in_group = add.options(num_cpus=0.5, scheduling_strategy=InGroup(group))
    makers = [add.remote, add.remote, in_group.remote, lambda *refs: nested.remote(refs)]
    known = [(make.remote(value, size), value) for value in range(6)]
    known += zip(count.remote(size), range(4), strict=False)
    calls = []
    for _ in range(30):
        (a, x), (b, y) = rng.sample(known, 2)
        known.append((rng.choice(makers)(a, b), x + y))
        calls.append((rng.choice(adders).first.remote(a, [b]), x + y))
        del known[rng.randrange(len(known))]
    return known + calls


def large_objects(rng):
    """More than the stores hold, put here and made there."""
    known = [(make.remote(value, rng.randrange(100_000, 400_000)), value) for value in range(6)]
    for value in range(4):
        try:
            known.append((add.remote(tg.put(np.full(300_000, value)), 1), value + 1))
        except DOCUMENTED as error:
            say(type(error).__name__)
    check(rng.sample(known, len(known)))


def square(number):
    time.sleep(0.001)
    return number * number


def mapped(rng, **options):
    start, ordered = rng.randrange(20_000), rng.random() < 0.5
    numbers = range(start, start + 600)
    with contextlib.closing(
        tg.imap(square, numbers, ordered=ordered, max_retries=-1, **options)
    ) as results:
        found = list(results) if ordered else sorted(results)
    assert found == [number * number for number in numbers], "a wrong answer"
    say("mapped")


def cached(rng):
    """All drivers share the folder, on the disk that fills up, and their inputs overlap."""
    mapped(rng, cache=f"{folder}/disk/cache")


class Doubler:
    def __call__(self, numbers):
        time.sleep(0.01)
        return [2 * number for number in numbers]


async def fetched(number):
    await asyncio.sleep(0.01)
    return number + 1


def draw(number):
    return number, random.random()


def pipeline(rng):
    """Async calls, an instance that holds memory and takes lists, and seeded items, in a chain."""
    options = {"max_retries": -1, "priority": rng.randrange(3)}
    paced = {"rate_limit": "1000/s", "retry_backoff_s": 0.01, "max_concurrency": 20}
    with contextlib.ExitStack() as stack:
        stage = range(200)
        for work, own in (
            (fetched, paced),
            (Doubler, {"batch_size": 16, "memory": "1MB", "max_workers": 2}),
            (draw, {"seed": 7}),
        ):
            stage = stack.enter_context(contextlib.closing(tg.imap(work, stage, **options, **own)))
        numbers, draws = zip(*stage, strict=True)
    assert numbers == tuple(range(2, 402, 2)), "a wrong answer"
    assert first_draws.setdefault(7, draws) == draws, "other random numbers"
    say("mapped")


first_draws = {}


class Ledger:
    def __init__(self, _):
        self.entries = []

    def enter(self, number):
        time.sleep(0.002)
        self.entries.append(number)
        return sum(self.entries)


def checkpointed(rng):
    """On the disk that fills up. A call that this fails is undone, and all others count once."""
    kept = tg.remote(checkpoint_dir=f"{folder}/disk/actors", max_task_retries=-1)(Ledger)
    try:
        ledger, total = kept.remote(rng.random()), 0
        for number, ref in enumerate([ledger.enter.remote(number) for number in range(200)]):
            if not isinstance(ref.future().exception(TIMEOUT_S), OSError):
                total += number
                assert tg.get(ref) == total, "a wrong answer"
    except (OSError, exceptions.ActorDiedError) as error:
        assert "No space left" in str(error), error
        say("ActorDiedError")
    else:
        say("counted")


def timeouts(rng):
    """A task that hangs is stopped. One that a fault makes late runs again."""
    hanging = tg.remote(timeout_s=0.3, max_retries=-1)(lambda: time.sleep(3600)).remote()
    in_time = add.options(timeout_s=0.5, retry_exceptions=[exceptions.TaskTimeoutError])
    check([(in_time.remote(value, 1), value + 1) for value in rng.sample(range(99), 5)])
    error = hanging.future().exception(TIMEOUT_S)
    assert isinstance(error, exceptions.TaskTimeoutError), repr(error)
    say("stopped")


def threads(rng):
    with ThreadPoolExecutor(3) as pool:
        seeds = (random.Random(rng.random()) for _ in range(3))
        for future in list(map(pool.submit, (graph, large_objects, mapped), seeds)):
            future.result()


def ray_data():
    import ray.data

    rows = ray.data.range(2000, override_num_blocks=8)
    squares = rows.map_batches(lambda batch: {"id": batch["id"] ** 2})
    try:
        found = sorted(row["id"] for row in squares.take_all())
    except (*DOCUMENTED, exceptions.RayActorError) as error:  # Data's own actors do not retry.
        say(type(error).__name__)
    else:
        assert found == [number**2 for number in range(2000)], "a wrong answer"
        say("piped")


def interrupt(*_):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def run_interruptibly(work, rng):
    """Ctrl-C ends the piece of work that it lands in, and the driver goes on with the next."""
    try:
        signal.signal(signal.SIGINT, interrupt)
        work(rng)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:
        say("interrupted")


def trained_model(folder, **options):
    from tidegate import train

    data = train.Dataset(f"{folder}/data/*.parquet", "y")
    return train.fit(PARAMS, data, ROUNDS, **options).model.get_dump()


def training(folder):
    options = {"workers": 2, "cpus_per_worker": 0.5, "max_restarts": -1, "freeze_timeout_s": 2}
    try:
        found = trained_model(folder, **options)
    except (*DOCUMENTED, exceptions.WorkerCrashedError) as error:  # Its tasks have three retries.
        say(type(error).__name__)
    else:
        with open(f"{folder}/model.txt") as file:
            assert str(found) == file.read(), "another model"
        say("trained")


if __name__ == "__main__":
    address, seed, folder = sys.argv[1:]
    uses_ray_data = WITH_RAY_DATA and int(seed) % 4 == 3
    if uses_ray_data:
        tg.compat.install()
    tg.init(address)
    rng = random.Random(seed)
    if int(seed) % 4 == 1:
        training(folder)
    if uses_ray_data:
        ray_data()
    for _ in range(6):
        kinds = [graph, graph, large_objects, mapped, cached, checkpointed, timeouts, threads]
        kinds.append(pipeline)
        run_interruptibly(rng.choice(kinds), rng)
