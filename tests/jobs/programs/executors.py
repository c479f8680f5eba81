"""Prints what an executor does. `standard` or `tidegate` says whose; both must print the same."""

import asyncio
import atexit
import concurrent.futures as futures
import functools
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np

if sys.argv[1] == "standard":
    fork = multiprocessing.get_context("fork")
    Executor = functools.partial(futures.ProcessPoolExecutor, mp_context=fork)
else:
    from tidegate.util import Executor

model = None


def load(name):
    global model
    model = name


def predict(number):
    return model, number


def refuse():
    raise OSError


def change(array):
    array += 1
    return array


def append(items):
    items.append(len(items))
    return items


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def write_slowly(path):
    with open(path, "w") as file:
        wait_for(f"{path}.go")
        file.write("whole")
    return "finished"


def meet(folder, count):
    open(f"{folder}/{os.getpid()}", "w").close()
    while len(os.listdir(folder)) < count:
        time.sleep(0.005)
    return count


def alone(path):
    os.mkdir(path)
    time.sleep(0.02)
    os.rmdir(path)


def save_late(path):
    time.sleep(0.3)
    open(path, "w").close()


def show(label, step, *expected):
    try:
        print(">", label, step())
    except expected as error:
        print(">", label, "raised", next(k.__name__ for k in expected if isinstance(error, k)))


async def in_a_loop(executor):
    return await asyncio.get_running_loop().run_in_executor(executor, abs, -3)


def calls(executor, folder):
    show("map", lambda: sum(executor.map(pow, range(2000), [2] * 1999, chunksize=7)))
    show("keywords", lambda: executor.submit(int, "11", base=2).result())
    show("error", lambda: executor.submit(divmod, 1, 0).result(), ZeroDivisionError)
    show("chunksize", lambda: executor.map(abs, [], chunksize=0), ValueError)
    show("asyncio", lambda: asyncio.run(in_a_loop(executor)))
    with_state = functools.partial(append, [])
    show("copied", lambda: [f.result() for f in [executor.submit(with_state) for _ in range(9)]])
    for size in (3, 100_000):
        show("writable", lambda n=size: change(executor.submit(change, np.zeros(n)).result()).sum())
    slow, told = executor.submit(wait_for, f"{folder}/go"), []
    slow.add_done_callback(lambda done: told.append(done.result()))
    quick = executor.submit(abs, -1)
    first = futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED).done
    show("first", lambda: (first == {quick}, quick.cancel(), quick.running()))
    show("early", lambda: slow.result(0.01), futures.TimeoutError)
    late = executor.map(wait_for, [f"{folder}/go"], timeout=0.01)
    show("early", lambda: next(late), futures.TimeoutError)
    open(f"{folder}/go", "w").close()
    executor.shutdown()
    show("after", lambda: (slow.done(), told))
    show("closed", lambda: executor.submit(abs, 1), RuntimeError)


def cancelling(executor, path):
    running = executor.submit(write_slowly, path)
    queued = [executor.submit(abs, n) for n in range(9)]
    wait_for(path)
    show("states", lambda: (running.running(), queued[-1].running(), queued[-1].cancel()))
    executor.shutdown(wait=False, cancel_futures=True)
    open(f"{path}.go", "w").close()
    futures.wait([running])
    while not queued[-2].done():
        time.sleep(0.005)
    show("kept", lambda: (running.result(), os.path.getsize(path), queued[-2].cancelled()))


def main(folder):
    calls(Executor(2), folder)
    cancelling(Executor(max_workers=1), f"{folder}/file")
    with Executor(1) as executor:
        show("one at a time", lambda: set(executor.map(alone, [f"{folder}/alone"] * 8)))
        show("death", lambda: executor.submit(os._exit, 1).result(), BrokenProcessPool)
    os.mkdir(meeting := f"{folder}/meeting")
    with Executor(3) as executor:
        show("more than the CPUs", lambda: list(executor.map(meet, [meeting] * 3, [3] * 3)))
    executor = Executor(1, initializer=load, initargs=("large",))
    show("initializer", lambda: (list(executor.map(predict, [1, 2])), model))
    cancelling(executor, f"{folder}/another")
    with Executor(1, initializer=refuse) as executor:
        show("broken", lambda: executor.submit(abs, 1).result(), BrokenProcessPool)
        show("stays broken", lambda: executor.submit(abs, 1), BrokenProcessPool)
    show("no workers", lambda: Executor(0), ValueError)


scratch = tempfile.mkdtemp()
main(scratch)
atexit.register(shutil.rmtree, scratch)
atexit.register(lambda: print("> at exit", os.path.exists(f"{scratch}/saved")))
pending = Executor(1)
pending.submit(save_late, f"{scratch}/saved")
