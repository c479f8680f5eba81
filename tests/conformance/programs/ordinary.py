import enum
import functools
import multiprocessing
import os
import pathlib
import pickle
from concurrent.futures import ProcessPoolExecutor
from random import randint
from secrets import choice

import cloudpickle
from numpy.random import rand

import tidegate as tg

tg.init()
rate, offset = 1, 0


class Colour(enum.Enum):
    RED = 1


class Price:
    made = 0

    class Unit:
        pass

    def converted(self):
        return 10 * rate


class Refusal(Exception):
    def converted(self):
        return 10 * rate


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def set_offset(value):
    global offset
    offset = value


def main(number):  # A worker's own `__main__` has such a name.
    return number + offset, Price()


@tg.remote
class Worker:
    def throw(self, given):
        return randint(0, 10**12), rand(), given(0, 10**12), choice(range(10**12))

    def apply(self, function, *args):
        return function(*args)


one, two = Worker.remote(), Worker.remote()
for first, second in zip(*tg.get([each.throw.remote(randint) for each in (one, two)]), strict=True):
    assert first != second
assert tg.get(one.apply.remote(fibonacci, 80)) == 23416728348467685


# Whatever brings a copy of a class back, the driver's stays as it is.
def make():
    Price.made += 1
    return Price()


def refuse():
    raise Refusal


method = Price.converted
assert type(tg.get(one.apply.remote(make))) is type(tg.get(tg.put(Price()))) is Price
cloudpickle.loads(tg.get(one.apply.remote(lambda: cloudpickle.dumps(make()))))
try:
    tg.get(one.apply.remote(refuse))
except Refusal:
    rate = 2
assert (Price.converted, Price.made) == (method, 0)
assert Price().converted() == Refusal().converted() == 20

values = Price(), Price.Unit(), Colour.RED, main
loaded = pickle.loads(tg.get(one.apply.remote(pickle.dumps, values)))
assert [*map(type, loaded[:2]), *loaded[2:]] == [Price, Price.Unit, Colour.RED, main]


def pools(method):
    context = multiprocessing.get_context(method)
    with context.Pool(1, set_offset, (100,)) as pool:
        ((number, price),) = pool.map(main, [1])
    with ProcessPoolExecutor(1, context) as executor:
        return number, type(price) is Price, executor.submit(main, 2).result()[0]


# Each task has its own copy of `main`, and the first runs again after the second was loaded.
whole = tg.remote(num_cpus=tg.cluster_resources()["CPU"])
first, second = whole(pools), whole(lambda method: pools(method))
for task, method in ((first, "fork"), (second, "spawn"), (first, "fork"), (first, "forkserver")):
    assert tg.get(task.remote(method)) == (101, True, 2), method


def leave_open(path):
    os.kept = open(path, "w")  # noqa: SIM115
    os.kept.write("kept")


paths = [pathlib.Path(name).absolute() for name in ("actor.txt", "task.txt")]
tg.get([one.apply.remote(leave_open, paths[0]), whole(leave_open).remote(paths[1])])
tg.shutdown()
assert [path.read_text() for path in paths] == ["kept", "kept"]
print("done")
