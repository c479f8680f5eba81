"""Prints what a Pool does. `standard` or `tidegate` says whose; the two must print the same."""

import dataclasses
import itertools
import multiprocessing
import os
import queue
import sys
import tempfile
import time

import numpy as np

if sys.argv[1] == "standard":
    Pool = multiprocessing.get_context("fork").Pool
else:
    from tidegate.util.multiprocessing import Pool

offset, table, seen = 0, {}, []


@dataclasses.dataclass
class Point:
    x: int

    def shifted(self):
        return Point(self.x + offset)


class Counter:
    def __init__(self):
        self.count = 0

    def __call__(self, _=None):
        self.count += 1
        return self.count


def prepare(value, folder):
    global offset, loaded
    offset, loaded, table["key"] = value, "a model", value
    open(f"{folder}/{os.getpid()}", "w").close()


def use(number):
    return number + offset + table["key"], loaded


def whereabouts():
    return sys.argv, multiprocessing.current_process()._identity in [(1,), (2,)]


def remember(number):
    seen.append(number)


def recall():
    return seen


def invert(number):
    return 1 / number


def change(array):
    array += 1
    return array


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)
    return "released"


def meet(folder, count):
    open(f"{folder}/{os.getpid()}", "w").close()
    while len(os.listdir(folder)) < count:
        time.sleep(0.005)
    return count


def pid(_):
    return os.getpid()


def show(label, step):
    try:
        print(">", label, step())
    except Exception as error:
        print(">", label, "raised", type(error).__name__)


def failing_inputs():
    yield 1
    raise KeyError


def maps(pool):
    show("map", lambda: sum(pool.map(abs, range(-2000, 0))))
    show("empty", lambda: (pool.map(abs, []), list(pool.imap(abs, []))))
    show("chunks", lambda: pool.map(abs, iter(range(-7, 0)), 3))
    show("a chunk has one process", lambda: len(set(pool.map(pid, range(50), 50))))
    show("starmap", lambda: pool.starmap(pow, [(2, 3), [3, 2]]))
    show("apply", lambda: pool.apply(int, ("11",), {"base": 2}))
    show("error", lambda: pool.map(invert, [1, 0, 2]))
    show("unordered", lambda: sorted(pool.imap_unordered(abs, range(-5, 0), 2)))
    show("chunksize", lambda: pool.imap(abs, [], 0))
    for label, results in [
        ("imap", pool.imap(invert, [1, 0, 2])),
        ("inputs", pool.imap(invert, failing_inputs())),
    ]:
        for _ in range(4):
            show(label, results.next)
    fed = queue.Queue()
    results = pool.imap(abs, iter(fed.get, None))
    for number in (-1, -2):
        fed.put(number)
        show("fed by its own reader", lambda: results.next(60))
    fed.put(None)
    show("an object is copied", lambda: [pool.apply(Counter()) for _ in range(3)])
    show("for each map too", lambda: [pool.map(Counter(), [0]) for _ in range(3)])
    for size in (3, 100_000):
        show("writable", lambda n=size: change(pool.apply(change, [np.zeros(n)])).sum())


def waiting(pool, folder):
    told = []
    slow = pool.apply_async(wait_for, [f"{folder}/go"], callback=told.append)
    lazy = pool.imap(wait_for, [f"{folder}/go"])
    show("early", lambda: slow.get(0.01))
    show("early", lambda: lazy.next(0.01))
    show("early", lambda: (slow.ready(), slow.successful()))
    open(f"{folder}/go", "w").close()
    show("late", lambda: (slow.get(), slow.ready(), slow.successful(), lazy.next(60), told))
    failed = pool.map_async(invert, [0], error_callback=lambda e: told.append(type(e).__name__))
    show("failed", lambda: (failed.wait(), failed.successful(), told))
    show("join while running", pool.join)
    last, unread = pool.map_async(abs, [-1]), pool.imap(abs, range(-3000, 0))
    pool.close()
    show("closed", lambda: pool.apply(abs, [1]))
    pool.join()
    show("after join", lambda: (last.ready(), sum(unread)))


def main(folder):
    os.mkdir(prepared := f"{folder}/prepared")
    with Pool(2, prepare, (100, prepared)) as pool:
        show("globals", lambda: pool.map(use, [1, 2]))
        show("in methods", lambda: pool.map(Point.shifted, [Point(1)]) == [Point(101)])
        show("command line", lambda: pool.apply(whereabouts) == (sys.argv, True))
        show("the caller's own", lambda: (offset, table, Point(1).shifted()))
        maps(pool)
        waiting(pool, folder)
    with Pool(1) as pool:
        show("state stays", lambda: (pool.map(remember, [1, 2]), pool.apply(recall)))
    show("after the block", lambda: pool.map(abs, [1]))
    with Pool(1, maxtasksperchild=2) as pool:
        pids = [pool.apply(os.getpid) for _ in range(3)]
        show("replaced", lambda: [len(list(same)) for _, same in itertools.groupby(pids)])
    os.mkdir(meeting := f"{folder}/meeting")
    with Pool(3) as pool:
        show("more than the CPUs", lambda: pool.starmap(meet, [(meeting, 3)] * 3))
    with multiprocessing.get_context("fork").Manager() as manager:
        told = manager.list()
        with Pool(1, told.append, ["prepared"]) as pool:
            show("a manager's list", lambda: (pool.apply(told.append, ["called"]), list(told)))
    show("no processes", lambda: Pool(0))


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
