"""What earlier tasks left in a worker. No task here takes over 400 MiB, whatever the guard does."""

import builtins
import gc
import os
import subprocess
import sys
import time

import pytest

import tidegate as tg
from tests.support import MIB, printed
from tidegate.exceptions import OutOfMemoryError

pytestmark = pytest.mark.usefixtures("ray")

limited = tg.remote(max_memory="300MiB", max_retries=0)


def hold(mib):
    held = b"x" * (mib * MIB)
    time.sleep(0.3)  # Some looks of the guard.
    return held


def test_garbage_is_collected_and_the_worker_stays():
    @limited
    def crunch():
        table = {"cells": hold(130)}
        table["self"] = table
        return os.getpid()

    assert len({tg.get(crunch.remote()) for _ in range(4)}) == 1


def test_garbage_of_a_task_that_raised_is_collected():
    @limited
    def crunch():
        table = {"cells": hold(130)}
        table["self"] = table
        raise KeyError("no luck")

    for _ in range(3):
        with pytest.raises(KeyError):
            tg.get(crunch.remote())


def test_worker_that_leaks_is_replaced_and_its_objects_stay(capfd):
    @limited
    def leak(number):
        vars(builtins).setdefault("leaked", []).append(hold(130))
        return tg.put(number)

    refs = tg.get([leak.remote(number) for number in range(3)])
    assert tg.get(refs) == [0, 1, 2]
    printed(capfd, "After leak(), its worker holds 1", "MiB more than a fresh one")


def test_process_that_a_task_left_running_does_not_count_against_the_next():
    @limited
    def leave():
        code = "import sys; held = b'x' * (130 << 20); print(flush=True); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        builtins.left = subprocess.Popen([sys.executable, "-c", code], **pipes)
        builtins.left.stdout.readline()

    tg.get(leave.remote())
    assert tg.get(limited(lambda: len(hold(150))).remote()) == 150 * MIB


def test_imports_arguments_and_results_are_no_reason_to_replace_a_worker():
    @tg.remote(max_memory="500MiB")
    def work(data):
        import pandas  # noqa: F401

        return os.getpid(), data + b"!"

    assert len({tg.get(work.remote(b"x" * 60 * MIB))[0] for _ in range(3)}) == 1


def test_imports_are_no_reason_to_collect_after_every_task():
    @tg.remote(max_memory="303MiB")
    def collections():
        import pandas  # noqa: F401

        gc.disable()
        return gc.get_stats()[2]["collections"]

    _, *later = (tg.get(collections.remote()) for _ in range(6))
    assert len(set(later)) == 1


def test_hog_runs_once_in_a_worker_that_others_left_clean(flag):
    tries, option = flag(), {"max_memory": "200MiB"}
    tg.get(tg.remote(**option)(lambda: None).remote())
    with pytest.raises(OutOfMemoryError):
        tg.get(
            tg.remote(**option)(lambda: (tries.set(), b"x" * (400 * MIB), time.sleep(20))).remote()
        )
    assert len(tries.lines()) == 1


def test_task_stopped_among_the_imports_of_another_runs_again(flag):
    @tg.remote(max_memory="301MiB")
    def load():
        import sklearn.ensemble  # noqa: F401

    tries = flag()
    big = tg.remote(max_memory="301MiB")(lambda: (tries.set(), len(hold(190)))[1])
    tg.get(load.remote())
    with pytest.raises(OutOfMemoryError, match=r"Other tasks had left .* MiB in its worker"):
        tg.get(big.options(max_retries=0).remote())
    tg.get(load.remote())
    assert tg.get(big.remote()) == 190 * MIB
    assert len(tries.lines()) == 3


def test_max_calls_still_holds_under_a_limit():
    pid = tg.remote(max_memory="302MiB", max_calls=2)(lambda: os.getpid())
    first, second, third = (tg.get(pid.remote()) for _ in range(3))
    assert first == second != third
