"""Whole programs that are one map, or many. Usage: maps.py PROGRAM WAY"""

import sys
import time


def plus_one(number):
    return number + 1


def words(line):
    return line.split()


def priced(order):
    return {"id": order["id"], "total": order["count"] * order["price"], "name": order["name"]}


def spin(duration_s):
    until = time.thread_time() + duration_s
    while time.thread_time() < until:
        pass
    return 1


def total(array):
    return float(array.sum())


def filled(number):
    import numpy as np

    return np.full(375_000, float(number))


def nodes_in(path):
    import ast

    with open(path, "rb") as file:
        return sum(1 for _ in ast.walk(ast.parse(file.read())))


def centred(group):
    return group.assign(x=group["x"] - group["x"].mean())


def looked_up(start):
    return sum(table[key] for key in range(start, 2_000_000, 400))


def take_table(given):
    global table
    table = given


def maps_of(program):
    """Yield each map's function and inputs."""
    global table
    if program in ("arrays in", "arrays out", "groups"):
        import numpy as np
    if program in ("few", "million"):
        yield plus_one, range(8 if program == "few" else 1_000_000)
    elif program == "lines":
        yield words, [f"the tide at gate {n} stood {n % 97} feet high" for n in range(300_000)]
    elif program == "dicts":
        yield (
            priced,
            [{"id": n, "count": n % 7, "price": 1.5, "name": f"n{n}"} for n in range(200_000)],
        )
    elif program == "uneven":
        yield spin, [0.25 / rank for rank in range(1, 401)]
    elif program == "arrays in":
        yield total, [np.full(375_000, float(number)) for number in range(200)]
    elif program == "arrays out":
        yield filled, range(200)
    elif program == "even":
        import glob
        import os

        yield nodes_in, sorted(glob.glob(os.path.dirname(os.__file__) + "/*.py"))
    elif program == "groups":
        import pandas as pd

        frame = pd.DataFrame({"key": np.arange(100_000) % 2000, "x": np.arange(100_000.0)})
        yield centred, [group for _, group in frame.groupby("key")]
    elif program == "global":
        table = {number: number % 13 for number in range(2_000_000)}
        yield looked_up, range(400)
    elif program == "small maps":
        yield from [(spin, [0.00002] * 16)] * 500


def mapper(way):
    if way == "imap":
        import tidegate

        return lambda work, inputs: list(tidegate.imap(work, inputs))
    if way == "Executor":
        from tidegate.util import Executor

        executor = Executor()
        return lambda work, inputs: list(executor.map(work, inputs))
    if way == "Pool":
        from tidegate.util.multiprocessing import Pool

        return Pool().map
    import multiprocessing

    if way == "forkserver" and "table" in globals():  # Its workers inherit nothing.
        return multiprocessing.get_context(way).Pool(None, take_table, (table,)).map
    return multiprocessing.get_context(way).Pool().map


if __name__ == "__main__":
    run, count = None, 0
    for work, inputs in maps_of(sys.argv[1]):
        run = run or mapper(sys.argv[2])
        count += len(results := run(work, inputs))
    print(count, repr(results[-1])[:60].split())
