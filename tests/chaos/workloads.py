"""One driver's seeded work, with known answers. It prints each outcome, and fails on a wrong one.

Usage: python -m tests.chaos.workloads ADDRESS SEED FOLDER
"""

import random
import sys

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


def check(pairs):
    for ref, expected in pairs:
        try:
            found = tg.get(ref, timeout=TIMEOUT_S)
        except DOCUMENTED as error:
            print(type(getattr(error, "cause", error)).__name__, flush=True)
        except exceptions.GetTimeoutError:
            sys.exit(f"Hang: {tg.explain(ref)}\n{tg.explain()}")
        else:
            assert np.all(found == expected), "a wrong answer"
            print("right", flush=True)


def graph(rng):
    """Tasks, nested tasks, a generator, actors and a group, on small or large values."""
    adders = [Adder.remote() for _ in range(2)]
    size, group = rng.choice([10, 100_000]), placement_group([{"CPU": 0.5}] * 2, "SPREAD")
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
    check(known + calls)
    remove_placement_group(group)


def large_objects(rng):
    """More than the stores hold, put here and made there."""
    known = [(make.remote(value, rng.randrange(100_000, 400_000)), value) for value in range(6)]
    for value in range(4):
        try:
            known.append((add.remote(tg.put(np.full(300_000, value)), 1), value + 1))
        except DOCUMENTED as error:
            print(type(error).__name__, flush=True)
    check(rng.sample(known, len(known)))


def trained_model(folder, **options):
    from tidegate import train

    data = train.Dataset(f"{folder}/data/*.parquet", "y")
    return train.fit(PARAMS, data, ROUNDS, **options).model.get_dump()


def training(folder):
    options = {"workers": 2, "cpus_per_worker": 0.5, "max_restarts": -1, "freeze_timeout_s": 2}
    try:
        found = trained_model(folder, **options)
    except (*DOCUMENTED, exceptions.WorkerCrashedError) as error:  # Its tasks have three retries.
        print(type(error).__name__, flush=True)
    else:
        with open(f"{folder}/model.txt") as file:
            assert str(found) == file.read(), "another model"
        print("trained", flush=True)


if __name__ == "__main__":
    address, seed, folder = sys.argv[1:]
    tg.init(address)
    rng = random.Random(seed)
    if int(seed) % 4 == 1:
        training(folder)
    for _ in range(4):
        rng.choice([graph, graph, large_objects])(rng)
