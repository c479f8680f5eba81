"""Prints what joblib does on loky (`standard`) or on `tidegate`; the two must print the same."""

import os
import sys
import tempfile
import time

import joblib
import numpy as np
from joblib import Parallel, delayed

backend = "loky"
if sys.argv[1] == "tidegate":
    from tidegate.util.joblib import register_ray

    backend = "tidegate"
    register_ray()


def helper(number):
    return number + 1


def body(number):
    return helper(number)


def change(array):
    array += 1
    return array


def write(array, place):
    array[place] = place


def wait_for(path, value):
    while path and not os.path.exists(path):
        time.sleep(0.005)
    return value


def meet(folder, count):
    open(f"{folder}/{os.getpid()}", "w").close()
    while len(os.listdir(folder)) < count:
        time.sleep(0.005)
    return count


def nested():
    return type(joblib.parallel.get_active_backend()[0]).__name__


def show(label, step):
    try:
        print(">", label, step())
    except Exception as error:
        print(">", label, "raised", type(error).__name__)


def two(function, *args, **options):
    return Parallel(2, **options)(delayed(function)(*args) for _ in range(2))


def generators(folder):
    go = f"{folder}/go"
    calls = [delayed(wait_for)(go, "slow"), delayed(wait_for)(None, "quick")]
    unordered = Parallel(2, return_as="generator_unordered")(calls)
    show("unordered", lambda: next(unordered))
    open(go, "w").close()
    show("unordered", lambda: list(unordered))
    show("timeout", lambda: two(wait_for, f"{folder}/never", 1, timeout=0.2))
    lazily = Parallel(2, return_as="generator")(delayed(abs)(-n) for n in range(3000))
    show("ordered", lambda: list(lazily) == list(range(3000)))


def main(folder):
    global helper
    show("jobs", lambda: [joblib.effective_n_jobs(n) for n in (None, 1, 3)])
    show("no jobs", lambda: Parallel(0)([]))
    show("one is here", lambda: Parallel(1)([delayed(os.getpid)()]) == [os.getpid()])
    show("first", lambda: two(body, 1))
    helper = lambda number: number + 100  # noqa: E731
    show("redefined", lambda: two(body, 1))
    show("nested", lambda: two(nested))
    with Parallel(2) as parallel:
        show("error", lambda: parallel(delayed(divmod)(1, n) for n in (1, 0)))
        show("used again", lambda: parallel(delayed(abs)(n) for n in (-1, -2)))
    show("small", lambda: change(two(change, np.zeros(3))[0]))
    show("large is shared", lambda: two(change, np.zeros(500_000)))
    show("or copied", lambda: two(change, np.zeros(500_000), max_nbytes=None)[0].sum())
    show("large result", lambda: change(two(np.zeros, 500_000)[0]).sum())
    output = np.memmap(f"{folder}/output", float, "w+", shape=4)
    show("memmap", lambda: (Parallel(2)(delayed(write)(output[1:], n) for n in range(3)), output))
    os.mkdir(meeting := f"{folder}/meeting")
    show("more than the CPUs", lambda: Parallel(3)([delayed(meet)(meeting, 3)] * 3))
    generators(folder)


with tempfile.TemporaryDirectory() as scratch, joblib.parallel_config(backend):
    main(scratch)
