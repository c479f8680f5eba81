import collections
import ctypes
import dataclasses
import functools
import importlib
import itertools
import multiprocessing
import os
import signal
import sqlite3
import sys
import threading
import time

import numpy as np
import pytest

import tidegate as tg
from tests.support import MIB, eventually, is_running, printed
from tidegate.exceptions import OutOfMemoryError, RayTaskError, WorkerCrashedError
from tidegate.util import state

pytestmark = pytest.mark.one_session

MANY = 3000
"""Enough instant calls that the later ones run in batches."""


def holding_the_gil(path):
    """Block in C, without letting go of the GIL, until the pipe at `path` is opened."""
    ctypes.PyDLL(None).open(os.fsencode(path), os.O_RDONLY)


def test_results_come_in_order_or_as_they_are_made(flag):
    release = flag()

    def square(number):
        if number == 0:
            release.wait()
        return number * number

    unordered = tg.imap(square, range(MANY), ordered=False)
    others = list(itertools.islice(unordered, MANY - 1))
    release.set()
    assert (sorted(others), list(unordered)) == ([n * n for n in range(1, MANY)], [0])
    assert list(tg.imap(square, iter(range(MANY)))) == [n * n for n in range(MANY)]
    assert list(tg.imap(square, [])) == []


def test_short_calls_share_tasks_that_have_the_functions_name():
    def task_of(_):
        context = tg.get_runtime_context()
        return context.get_task_id(), context.get_task_name()

    tasks = collections.Counter(tg.imap(task_of, range(1000)))
    assert max(tasks.values()) > 5
    assert {name for _, name in tasks} == {"task_of"}
    eventually(lambda: state.list_tasks(filters=[("name", "=", "task_of")]))


def test_class_is_built_once_in_each_worker_and_dropped_at_the_end(flag):
    built, dropped = flag(), flag()

    class Scaler:
        def __init__(self, factor, *, offset):
            self.factor, self.offset = factor, offset
            built.set(os.getpid())

        def __call__(self, number):
            return number * self.factor + self.offset

        def __del__(self):
            dropped.set(os.getpid())

    scaler = functools.partial(Scaler, tg.put(3), offset=1)
    assert list(tg.imap(scaler, range(MANY))) == [3 * n + 1 for n in range(MANY)]
    eventually(
        lambda: sorted(dropped.lines()) == sorted(set(built.lines())) == sorted(built.lines())
    )
    assert list(tg.imap(int, "123")) == [1, 2, 3]
    with pytest.raises(TypeError, match="Model, so give it a __call__"):
        tg.imap(tg.remote(type("Model", (), {"predict": lambda _, row: row})), [1])


def test_options_of_other_pools_are_refused_with_what_to_do():
    with pytest.raises(ValueError, match=r"'processes' is not .* Give max_workers"):
        tg.imap(abs, [1], processes=1)


@pytest.mark.not_on_ray
def test_class_on_a_gpu_keeps_its_worker():
    class Device:
        def __call__(self, _):
            time.sleep(0.06)
            return os.getpid(), id(self), len(tg.get_gpu_ids())

    seen = set(tg.imap(Device, range(6), num_gpus=1))
    assert len(seen) <= 2
    assert {gpus for _, _, gpus in seen} == {1}


def test_constructor_that_raises_ends_even_an_endless_map():
    class Broken:
        def __init__(self):
            raise FileNotFoundError("weights.bin")

        def __call__(self, item):
            return item

    with pytest.raises(FileNotFoundError, match=r"weights\.bin"):
        list(tg.imap(Broken, itertools.count(), return_exceptions=True))


def test_error_comes_after_the_results_before_it_and_names_its_item():
    def parse(text):
        return int(text)

    texts = [*map(str, range(MANY)), "twelve", "7"]
    results = tg.imap(parse, texts)
    assert list(itertools.islice(results, MANY)) == list(range(MANY))
    with pytest.raises(ValueError, match=r"(?s)in parse.*item 3,000 of .*'twelve'") as caught:
        next(results)
    assert isinstance(caught.value, RayTaskError)
    assert (caught.value.item_index, list(results)) == (MANY, [])
    *_, error, last = tg.imap(parse, texts, return_exceptions=True)
    assert (isinstance(error, ValueError), last) == (True, 7)


def test_what_cannot_be_sent_costs_only_its_item():
    def lock_for(number):
        return {"guard": threading.Lock()} if number == 2 else number

    found = list(tg.imap(lock_for, [0, [threading.Lock()], 2, 3], return_exceptions=True))
    assert (found[0], found[3]) == (0, 3)
    assert "input[0] is a _thread.lock" in str(found[1])
    assert "result['guard'] is a _thread.lock" in str(found[2])


@pytest.mark.not_on_ray
def test_finished_results_do_not_wait_behind_inputs_that_block():
    given = []

    def camera():
        yield from range(MANY)
        for read in range(MANY, MANY + 200):
            if read > MANY and len(given) == read:
                return
            time.sleep(0.15)
            yield 0
        raise AssertionError("each read began with a result left over")

    given.extend(tg.imap(abs, camera()))
    assert given[:MANY] == list(range(MANY))


def test_calls_have_the_callers_command_line_and_key_to_its_managers():
    assert next(tg.imap(lambda _: sys.argv, [0])) == sys.argv
    importlib.import_module("multiprocessing.managers")
    found = tg.imap(lambda _: bytes(multiprocessing.current_process().authkey), [0])
    assert next(found) == multiprocessing.current_process().authkey


def test_error_of_the_inputs_comes_after_their_results():
    def inputs():
        yield from range(5)
        raise OSError("the disk is gone")

    results = tg.imap(abs, inputs(), return_exceptions=True)
    assert list(itertools.islice(results, 5)) == list(range(5))
    with pytest.raises(OSError, match="disk is gone"):
        next(results)


@pytest.mark.parametrize("retries", [pytest.param(0, marks=pytest.mark.not_on_ray), 1])
def test_crash_costs_only_its_item(flag, retries):
    ran = flag()

    def fragile(number):
        ran.set(number)
        if number == 2500:
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    found = list(tg.imap(fragile, range(MANY), return_exceptions=True, max_retries=retries))
    error = found.pop(2500)
    assert isinstance(error, WorkerCrashedError)
    assert (error.item_index, "item 2,500" in str(error)) == (2500, True)
    assert found == [n for n in range(MANY) if n != 2500]
    assert sorted(map(int, ran.lines())) == sorted([*range(MANY), *[2500] * retries])


@pytest.mark.not_on_ray
def test_each_item_has_its_own_retries(flag, capfd):
    tries = {number: flag() for number in (2000, 2001, 2002)}

    def flaky(number):
        if number in tries:
            tries[number].set()
            if len(tries[number].lines()) == 1:
                os._exit(1) if number == 2001 else {}["missing"]
        return number

    options = {"max_retries": 1, "retry_exceptions": [KeyError], "progress": True}
    assert list(tg.imap(flaky, range(MANY), **options)) == list(range(MANY))
    printed(capfd, "flaky: 3,000 done, 0 reused, 3 retried, 0 timed out, 0 killed, peak memory")


def test_memory_kill_costs_only_its_item(flag, capfd):
    ran, never = flag(), flag()

    def greedy(number):
        ran.set(number)
        if number == 2500:
            held = b"x" * (400 * MIB)
            never.wait(timeout_s=30)
            return len(held)
        return number

    options = {"max_memory": "250MiB", "max_retries": 0, "progress": True}
    found = list(tg.imap(greedy, range(MANY), return_exceptions=True, **options))
    assert isinstance(found.pop(2500), OutOfMemoryError)
    assert found == [n for n in range(MANY) if n != 2500]
    assert sorted(map(int, ran.lines())) == list(range(MANY))
    printed(capfd, "greedy: 2,999 done, 0 reused, 0 retried, 0 timed out, 1 killed")


def test_item_that_holds_the_gil_holds_up_no_other(flag, tmp_path):
    ran, pipe = flag(), tmp_path / "pipe"
    os.mkfifo(pipe)

    def uneven(number):
        ran.set(number)
        if number == 2500:
            holding_the_gil(pipe)
        return number

    results = tg.imap(uneven, range(MANY), ordered=False)
    assert sorted(itertools.islice(results, MANY - 1)) == [n for n in range(MANY) if n != 2500]
    os.close(os.open(pipe, os.O_WRONLY))
    assert list(results) == [2500]
    assert sorted(map(int, ran.lines())) == list(range(MANY))


@pytest.mark.not_on_ray
def test_neighbours_that_turn_out_slow_run_side_by_side(flag):
    arrived = flag()

    def meet(number):
        if number in (2500, 2501):
            arrived.set()
            arrived.wait(2)
        return number

    assert list(tg.imap(meet, range(MANY))) == list(range(MANY))


@pytest.mark.not_on_ray
def test_inputs_are_read_lazily_on_the_readers_thread():
    rows = sqlite3.connect(":memory:").execute(
        "WITH RECURSIVE c(x) AS (SELECT 0 UNION ALL SELECT x + 1 FROM c) SELECT x FROM c"
    )
    results = tg.imap(sum, rows)
    assert list(itertools.islice(results, 20_000)) == list(range(20_000))
    assert next(rows)[0] <= 20_000 + 50_000
    results.close()
    rows.connection.close()


@pytest.mark.not_on_ray
def test_slow_item_lets_the_others_run_only_so_far_ahead(flag):
    release, read = flag(), []

    def inputs():
        for number in itertools.count():
            read.append(number)
            yield number

    def make(number):
        if number == 0:
            release.wait()
        return bytes(8 * MIB)

    def release_at_the_bound():
        eventually(lambda: len(read) > 8)
        while (count := len(read)) < 100 and not time.sleep(0.5) and count != len(read):
            pass
        release.set(count)

    threading.Thread(target=release_at_the_bound).start()
    assert len(next(tg.imap(make, inputs()))) == 8 * MIB
    assert int(release.lines()[0]) < 100


@pytest.mark.not_on_ray
def test_large_inputs_are_read_only_as_far_as_fits():
    read = []

    def inputs():
        for number in itertools.count():
            read.append(number)
            yield bytes(30 * MIB)

    for given, size in enumerate(itertools.islice(tg.imap(len, inputs()), 4), 1):
        assert (size, len(read) - given < 16) == (30 * MIB, True)


def test_stopping_early_cancels_the_rest(flag, tmp_path):
    stuck, interrupted, never, pipe = flag(), flag(), flag(), tmp_path / "pipe"
    os.mkfifo(pipe)

    def work(number):
        if number == 1:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stuck.set(os.getpid())
            holding_the_gil(pipe)
        if number == 2:
            try:
                stuck.set(os.getpid())
                never.wait()
            finally:
                interrupted.set()
        return number

    for _ in tg.imap(work, itertools.count()):
        pids = stuck.wait(2)
        break
    interrupted.wait()
    eventually(lambda: not all(map(is_running, pids)))


def test_values_are_copies_as_of_their_reading_and_can_be_written_to():
    def frames(size):
        frame = np.zeros(size)
        for number in range(20):
            frame[:] = number
            yield frame

    def brighten(frame):
        frame += 1
        return frame

    for size in (3, 100_000):
        found = list(tg.imap(brighten, frames(size)))
        found[0] += 1
        assert [frame[-1] for frame in found] == [2, *range(2, 21)]
    frozen = tg.get(tg.put(np.zeros(100_000)))
    assert next(tg.imap(brighten, [frozen]))[0] == 1


def test_results_are_of_the_callers_own_classes():
    @dataclasses.dataclass
    class Point:
        x: int

    class Refused(Exception):
        pass

    def move(point):
        if point.x == 7:
            raise Refused(point)
        return Point(point.x + 1)

    method = Point.__eq__
    found = list(tg.imap(move, map(Point, range(500)), return_exceptions=True))
    assert (isinstance(error := found.pop(7), Refused), error.args) == (True, (Point(7),))
    assert found == [Point(n + 1) for n in range(500) if n != 7]
    assert Point.__eq__ is method


def test_references_go_in_and_out():
    double = tg.remote(lambda number: 2 * number)
    assert list(tg.imap(double, [double.remote(1), tg.put(5), 6])) == [4, 10, 12]
    nested = tg.imap(lambda box: [tg.put(tg.get(box[0]) + 1)], ([tg.put(n)] for n in range(20)))
    assert [tg.get(box[0]) for box in nested] == list(range(1, 21))


def test_maps_can_be_chained_and_used_in_a_task_that_has_every_cpu():
    @tg.remote(num_cpus=2)
    def total():
        return sum(tg.imap(abs, tg.imap(lambda number: -number, range(500))))

    assert tg.get(total.remote()) == sum(range(500))


def test_mistakes_are_refused_at_the_call():
    def yields(item):
        yield item

    lock = threading.Lock()
    for error, text, work, inputs, options in [
        (ValueError, "Did you mean 'timeout_s'", abs, [], {"timeout": 1}),
        (ValueError, "takes no num_returns", abs, [], {"num_returns": 2}),
        (TypeError, "ordered must be True or False", abs, [], {"ordered": "no"}),
        (TypeError, "a function or a class, not", [1], abs, {}),
        (TypeError, "iterable of inputs, not 3", abs, 3, {}),
        (ValueError, "yields yields", yields, [], {}),
        (TypeError, "lock is a _thread.lock", lambda _: lock, [], {}),
    ]:
        with pytest.raises(error, match=text):
            tg.imap(work, inputs, **options)


def test_small_maps_in_a_row_each_have_their_own_function_and_state():
    table = {}

    def look_up(key):
        return table[key]

    for turn in range(8):
        table["n"] = turn
        assert list(tg.imap(look_up, ["n"] * 3)) == [turn] * 3
        assert list(tg.imap(abs, [-turn])) == [turn]
        assert list(tg.imap(str, [turn])) == [str(turn)]
        with pytest.raises(KeyError):
            list(tg.imap(look_up, ["n", "missing"]))
