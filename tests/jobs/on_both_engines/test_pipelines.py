import ctypes
import functools
import itertools
import os
import shutil
import subprocess
import threading
import time
import warnings

import numpy as np
import pytest

import tidegate as tg
from tests.support import eventually
from tidegate.exceptions import (
    TaskCancelledError,
    TaskTimeoutError,
    TidegateWarning,
    WorkerCrashedError,
)
from tidegate.util import Executor, placement_group, remove_placement_group
from tidegate.util.multiprocessing import Pool

pytestmark = pytest.mark.one_session


def note(path, line):
    with open(path, "a") as file:
        print(line, file=file)


def test_work_is_given_lists_and_results_come_one_by_one():
    def doubled(items):
        assert type(items) is list
        return [(2 * item, len(items)) for item in items]

    results, sizes = zip(*tg.imap(doubled, range(1000), batch_size=16), strict=True)
    assert list(results) == list(range(0, 2000, 2))
    assert max(sizes) == 16
    assert sizes.count(16) > 800


def test_a_list_holds_any_input_and_an_array_gives_its_rows():
    inputs = [np.full(100_000, 0), tg.put(np.full(100_000, 1)), *[np.full(100_000, 2)] * 6]
    rows = tg.imap(lambda items: np.stack(items) + 1, inputs, batch_size=4)
    assert [int(row.mean()) for row in rows] == [1, 2, *[3] * 6]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: os._exit(1), WorkerCrashedError),
        (lambda: time.sleep(600), TaskTimeoutError),
    ],
    ids=["raises", "crashes", "hangs"],
)
def test_a_list_is_split_until_its_bad_item_fails_alone(fault, expected):
    def negated(items):
        return [fault() if item == 5 else -item for item in items]

    options = {"batch_size": 4, "timeout_s": 1, "max_retries": 0, "return_exceptions": True}
    results = list(tg.imap(negated, range(12), **options))
    assert isinstance(results[5], expected)
    assert results[5].item_index == 5
    assert results[:5] + results[6:] == [-item for item in range(12) if item != 5]


def test_lists_that_run_out_of_memory_stay_halved(tmp_path):
    class OutOfMemoryError(RuntimeError):
        """Named as a GPU library's is."""

    def fitting(items):
        if len(items) > 8:
            note(tmp_path / "failures", len(items))
            raise OutOfMemoryError
        return items

    assert list(tg.imap(fitting, range(2000), batch_size=32, max_workers=1)) == list(range(2000))
    assert 1 <= len((tmp_path / "failures").read_text().split()) <= 4


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in needs a C compiler")
def test_item_that_leaves_cuda_unusable_fails_alone(tmp_path):
    library = tmp_path / "driver.so"
    stand_in = """
        static int error;
        void assert_on_device(void) { error = 710; }
        int cuStreamQuery(void *stream) { return error; }
    """
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(build, input=stand_in, text=True, check=True)

    class Model:
        def __init__(self):
            self.driver = ctypes.CDLL(library)

        def __call__(self, number):
            if number == 2:
                self.driver.assert_on_device()
            if number == 4 or self.driver.cuStreamQuery(None):
                raise RuntimeError
            return number

    found = tg.imap(Model, range(6), max_workers=1, max_retries=0, return_exceptions=True)
    zero, one, crash, three, error, five = found
    assert (zero, one, three, five) == (0, 1, 3, 5)
    assert isinstance(crash, WorkerCrashedError)
    assert isinstance(error, RuntimeError)


@pytest.mark.parametrize(
    ("work", "text"),
    [(lambda items: items * 2, "It was given"), (lambda items: dict.fromkeys(items), "a dict")],
)
def test_anything_but_a_result_for_each_item_ends_the_map(work, text):
    with pytest.raises(ValueError, match=text):
        list(tg.imap(work, range(9), batch_size=4, return_exceptions=True))


def test_lists_are_kept_item_by_item(tmp_path):
    log = tmp_path / "log"

    def twice(items):
        note(log, " ".join(map(str, items)))
        return [2 * item for item in items]

    run = functools.partial(tg.imap, twice, cache=tmp_path / "cache")
    assert list(run(["a", "b", "c"], batch_size=2)) == ["aa", "bb", "cc"]
    log.unlink()
    assert list(run(["new", "a", "b", "c"], batch_size=3)) == ["newnew", "aa", "bb", "cc"]
    assert log.read_text() == "new\n"
    assert list(run(["a"])) == [["aa"]]


def test_what_a_lazy_list_of_results_reads_counts_for_the_cache(tmp_path):
    (folder := tmp_path / "in").mkdir()

    class Counted:  # As a progress bar wraps a generator.
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            yield from self.rows

    def read(numbers):
        return Counted((folder / f"{number}.txt").read_text() for number in numbers)

    for text in ("first", "edited"):
        (folder / "0.txt").write_text(text)
        assert list(tg.imap(read, [0], batch_size=2, cache=tmp_path / "cache")) == [text]


def test_max_workers_bounds_the_calls_that_run_at_once():
    def interval(_):
        began = time.monotonic()
        time.sleep(0.03)
        return began, time.monotonic()

    times = [each for pair in sorted(tg.imap(interval, range(8), max_workers=1)) for each in pair]
    assert times == sorted(times)


def test_another_stages_crashes_cost_no_instance(tmp_path, engine_name):
    if engine_name == "ray":
        pytest.skip("On Ray, maps share their workers.")

    class Model:
        def __init__(self):
            note(tmp_path / "loads", os.getpid())

        def __call__(self, item):
            return item

    def parse(item):
        time.sleep(0.03)
        return os._exit(1) if item % 5 == 4 else item

    parsed = tg.imap(parse, range(15), max_retries=0, return_exceptions=True)
    good = (item for item in parsed if not isinstance(item, Exception))
    assert list(tg.imap(Model, good, max_workers=1)) == [i for i in range(15) if i % 5 != 4]
    assert len((tmp_path / "loads").read_text().split()) == 1


def test_a_seed_gives_the_same_numbers_on_any_workers_and_after_a_crash(tmp_path):
    held = np.random.default_rng()

    def draw(item):
        import random

        numbers = random.random(), np.random.random(), held.random()
        if item == 30 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        return numbers

    first = list(tg.imap(draw, range(200), seed=7))
    assert (tmp_path / "crashed").exists()
    assert len({number for numbers in first for number in numbers}) == 600
    assert list(tg.imap(draw, [tg.put(0), *range(1, 200)], seed=7, max_workers=1)) == first
    assert not set(tg.imap(draw, range(200), seed=8)) & set(first)


def test_a_seed_leaves_no_normal_of_an_earlier_item():
    held = np.random.RandomState(0)
    seconds = [
        list(tg.imap(lambda count: held.randn(count), [first, 1], seed=1, max_workers=1))[1]
        for first in (1, 2)
    ]
    assert seconds[0] == seconds[1]


def test_a_seed_covers_a_module_that_the_call_is_the_first_to_import(tmp_path):
    (tmp_path / "late_dice.py").write_text("import random\ndice = random.Random()\n")

    def draw(_):
        from late_dice import dice

        return dice.random()

    options = {
        "seed": 1,
        "max_workers": 1,
        "runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path)}},
    }
    assert list(tg.imap(draw, range(3), **options)) == list(tg.imap(draw, range(3), **options))


def test_a_seeded_map_resumes_and_leaves_later_calls_random(tmp_path):
    def draw(_):
        return np.random.random()

    run = functools.partial(tg.imap, draw, max_workers=1)
    whole, after = list(run([0] * 6, seed=1)), next(run([0]))
    assert list(run([0] * 3, seed=1, cache=tmp_path)) == whole[:3]
    assert list(run([0] * 6, seed=1, cache=tmp_path)) == whole
    assert list(run([0] * 6, seed=2, cache=tmp_path)) != whole
    assert list(run([0] * 6, seed=1)) == whole
    assert next(run([0])) != after
    with pytest.raises(ValueError, match="cannot go with batch_size"):
        run([0], seed=1, batch_size=2)


def with_census(log):
    class Model:
        def __init__(self):
            note(log, 1)

        def __del__(self):
            note(log, -1)

        def __call__(self, item):
            time.sleep(0.02)
            return item

    return Model


def most_alive(log):
    eventually(lambda: sum(map(int, log.read_text().split())) == 0)
    return max(itertools.accumulate(map(int, log.read_text().split())))


def test_instances_hold_their_share_between_calls(tmp_path):
    model, share = with_census(tmp_path / "log"), int(tg.cluster_resources()["memory"] * 0.4)
    first = tg.imap(model, range(40), memory=share)
    assert list(tg.imap(model, first, memory=share)) == list(range(40))
    assert most_alive(tmp_path / "log") == 2


def test_stages_that_do_not_fit_together_take_turns(tmp_path):
    model, share = with_census(tmp_path / "log"), int(tg.cluster_resources()["memory"] * 0.6)
    first = tg.imap(model, range(3), memory=share)
    with pytest.warns(TidegateWarning, match="take turns"):
        assert list(tg.imap(model, first, memory=share)) == [0, 1, 2]
    assert most_alive(tmp_path / "log") == 1


def test_instance_that_holds_memory_loses_only_the_item_that_hangs_or_crashes(tmp_path):
    class Model:
        def __call__(self, item):
            if item == 20:
                threading.Event().wait()
            if item == 40 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(1)
            note(tmp_path / "ran", item)
            return item

    options = {"memory": "10MB", "timeout_s": 1, "max_workers": 1, "return_exceptions": True}
    results = list(tg.imap(Model, range(60), **options))
    late = results.pop(20)
    assert isinstance(late, TaskTimeoutError)
    assert "in __call__" in str(late)
    assert results == [item for item in range(60) if item != 20]
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == results


def test_an_instance_with_a_gpu_is_interrupted_when_its_map_is_closed(flag):
    started, interrupted = flag(), flag()

    class Model:
        def __call__(self, seconds):
            try:
                started.set()
                time.sleep(seconds)
            except KeyboardInterrupt:
                interrupted.set()
                raise

    results = tg.imap(Model, [0, 600], num_gpus=1, max_workers=1)
    next(results)
    started.wait(2)
    results.close()
    interrupted.wait()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_process_gives_its_share_to_the_task_that_makes_its_input(is_async, flag):
    class Plain:
        def __call__(self, item):
            return item

    class Async:
        async def __call__(self, item):
            return item

    taken = flag()
    made = tg.remote(num_gpus=2)(lambda lines: len(lines)).remote(
        tg.remote(lambda: taken.wait()).remote()
    )
    results = tg.imap(Async if is_async else Plain, [0, made], num_gpus=1)
    assert next(results) == 0
    with warnings.catch_warnings(action="ignore", category=TidegateWarning):
        taken.set()
        assert list(results) == [1]


def test_an_async_stage_gives_its_cpus_to_the_stage_before_it():
    async def same(item):
        return item

    inputs = itertools.chain.from_iterable(tg.imap(abs, [n], max_workers=1) for n in range(2))
    assert list(tg.imap(same, inputs, num_cpus=2)) == [0, 1]


def test_instances_fill_their_group_and_take_turns_in_it(flag):
    class Model:
        def __call__(self, met):
            if met is not None:
                met.set()
                met.wait(2)

    group = placement_group([{"CPU": 1, "GPU": 1}] * 2)
    run = functools.partial(tg.imap, Model, num_gpus=1, placement_group=group)
    assert list(run([flag()] * 2)) == [None, None]
    in_one = functools.partial(run, placement_group_bundle_index=0)
    with warnings.catch_warnings(action="ignore", category=TidegateWarning):
        assert list(in_one(in_one([None]))) == [None]
    remove_placement_group(group)


@pytest.mark.parametrize("kind", ["function", "instance", "lists", "executor", "pool"])
def test_cancel_all_ends_a_map_and_none_of_its_waiting_calls_starts(kind, flag):
    started, released = flag(), flag()

    def held(item):
        if item is not None:
            started.set()
            released.wait()

    class Model:
        def __call__(self, item):
            held(item)

    def in_a_pool(pool):
        with pool:
            try:
                return list(pool.map(held, range(50)))
            finally:
                released.set()
                assert list(pool.map(held, [None])) == [None]

    each = functools.partial(tg.imap, inputs=range(50), max_workers=1, return_exceptions=True)
    run = {
        "function": lambda: list(each(held)),
        "instance": lambda: list(each(Model, num_gpus=1)),
        "lists": lambda: list(each(held, batch_size=4)),
        "executor": lambda: in_a_pool(Executor(1)),
        "pool": lambda: in_a_pool(Pool(1)),
    }[kind]
    canceller = threading.Thread(target=lambda: (started.wait(), tg.cancel_all()))
    canceller.start()
    with pytest.raises(TaskCancelledError):
        run()
    canceller.join()
    assert len(started.lines()) == 1


def test_cancel_all_ends_a_pools_endless_imap(flag):
    started, released = flag(), flag()
    with Pool(1) as pool:
        results = pool.imap(lambda _: (started.set(), released.wait()), itertools.count())
        started.wait()
        tg.cancel_all()
        released.set()
        with pytest.raises(TaskCancelledError):
            next(results)
        assert next(results, None) is None


def test_a_cancelled_input_fails_only_its_item(flag):
    go = flag()
    tg.cancel(ref := tg.remote(lambda _: 0).remote(tg.remote(lambda: go.wait()).remote()))
    error, one = tg.imap(abs, [ref, -1], return_exceptions=True)
    go.set()
    assert (isinstance(error, TaskCancelledError), one) == (True, 1)


def test_a_range_may_be_too_long_to_count():
    assert list(itertools.islice(tg.imap(abs, range(0, -(10**30), -5)), 3)) == [0, 5, 10]
