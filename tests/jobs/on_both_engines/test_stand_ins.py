"""Pool, Executor and the joblib back end, beside what they replace."""

import concurrent.futures
import functools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import joblib
import pytest
from packaging.version import Version

import tidegate as tg
from tests.support import eventually, is_running, printed
from tidegate.exceptions import RayActorError, RaySystemError, TaskTimeoutError, TidegateWarning
from tidegate.util import Executor
from tidegate.util.joblib import register_ray
from tidegate.util.multiprocessing import Pool, TimeoutError

pytestmark = pytest.mark.one_session

PROGRAMS = Path(__file__).parents[1] / "programs"


def lines_of(program, whose, **environment):
    command = [sys.executable, PROGRAMS / f"{program}.py", whose]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=150
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith(">")]  # Not Ray's own.


standard_lines = functools.cache(functools.partial(lines_of, whose="standard"))


@pytest.mark.parametrize(
    "program",
    [
        *(pytest.param(name, marks=pytest.mark.not_on_ray) for name in ("pools", "executors")),
        "parallel",
    ],
)
def test_program_prints_the_same_as_with_the_original(engine, program):
    address = tg.get_runtime_context().gcs_address
    ours = lines_of(program, "tidegate", TIDEGATE_ENGINE=engine, TIDEGATE_ADDRESS=address)
    assert ours == standard_lines(program)
    assert len(ours) > 15


def test_executor_gives_results_and_errors_and_cancels(flag):
    started, never = flag(), flag()
    with tg.util.Executor(num_cpus=0.5) as executor:
        assert list(executor.map(pow, [2, 3], [3, 2])) == [8, 9]
        assert isinstance(executor.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
        stuck = executor.submit(lambda: (started.set(), never.wait()))
        started.wait()
        assert stuck.cancel()
        assert concurrent.futures.wait([stuck], timeout=30).done == {stuck}
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(abs, 1)


def test_pool_replaces_actors_that_die_or_are_used_up(flag):
    prepared, never = flag(), flag()
    with Pool(1, prepared.set, ["ready"], maxtasksperchild=2) as pool:
        first, second, third = (pool.apply(os.getpid) for _ in range(3))
        assert first == second != third
        with pytest.raises(tg.exceptions.RayActorError):
            pool.apply(os._exit, [1])
        with pytest.raises(ZeroDivisionError):
            pool.map(lambda number: 1 / number, [1, 0])
        assert prepared.wait(4) == ["ready"] * 4  # The map's two calls have used up the third.
        with pytest.raises(TimeoutError):
            pool.apply_async(never.wait).get(0.05)


def test_executor_passes_references_as_values_and_refuses_the_unsendable():
    with Executor() as executor:
        assert executor.submit(pow, tg.put(2), exp=tg.put(3)).result() == 8
        with pytest.raises(TypeError, match=r"args\[0\] is a _thread\.lock"):
            executor.submit(abs, threading.Lock())


def test_cancelling_one_call_of_a_batch_spares_the_others(flag):
    ran, stuck, never = flag(), flag(), flag()

    def work(number):
        ran.set(number)
        if number == 900:
            stuck.set()
            never.wait()
        return number

    with Executor(1) as executor:
        futures = [executor.submit(work, number) for number in range(1000)]
        stuck.wait()
        assert futures.pop(901).cancel() and futures.pop(900).cancel()
        assert [each.result() for each in futures] == [*range(900), *range(902, 1000)]
    assert sorted(map(int, ran.lines())) == [*range(901), *range(902, 1000)]


@pytest.mark.not_on_ray
def test_executor_runs_more_calls_while_its_calls_wait(flag):
    arrived = flag()
    all_here = tg.remote(num_cpus=0)(lambda: arrived.wait(5, 120)).remote()
    with Executor() as executor:
        calls = [executor.submit(lambda: (arrived.set(), tg.get(all_here))) for _ in range(5)]
        assert not concurrent.futures.wait(calls, 120).not_done


def test_task_lends_its_cpus_however_it_waits_for_futures():
    @tg.remote(num_cpus=2)
    def parent():
        child = tg.remote(abs)
        with Executor() as executor:
            found = [executor.submit(abs, -1).result(60), *executor.map(abs, [-2], timeout=60)]
            completed = concurrent.futures.as_completed([executor.submit(abs, -3)], 60)
            found += [each.result() for each in completed]
            last = executor.submit(abs, -6)
            last.add_done_callback(bool)
        found.append(child.remote(-4).future().result(60))
        (done,), _ = concurrent.futures.wait([child.remote(-5).future()], 60)
        return [*found, done.result(), last.result()]

    assert tg.get(parent.remote()) == [1, 2, 3, 4, 5, 6]


@pytest.mark.not_on_ray
def test_timeouts_and_the_cache_are_for_each_call(flag, tmp_path):
    ran, never = flag(), flag()

    def work(number):
        ran.set(number)
        return never.wait() if number < 0 else number

    options = {"timeout_s": 1, "cache": tmp_path / "cache", "max_retries": 0}
    with Executor(**options) as executor:
        assert [executor.submit(work, n).result() for n in (1, 2, 1)] == [1, 2, 1]
        assert isinstance(executor.submit(work, -1).exception(), TaskTimeoutError)
    register_ray()
    with joblib.parallel_config("tidegate", ray_remote_args=options):
        for numbers in ([3, 4], [5, 4, 3]):
            assert joblib.Parallel(2, batch_size=5)(map(joblib.delayed(work), numbers)) == numbers
    assert sorted(ran.lines()) == ["-1", "1", "2", "3", "4", "5"]
    with pytest.warns(TidegateWarning, match="max_restarts"):
        joblib.parallel_config("tidegate", ray_remote_args={"max_restarts": 1}).unregister()


@pytest.mark.not_on_ray
def test_initializer_has_run_when_the_pool_is_made_or_its_error_is_raised(flag):
    prepared = flag()
    with Pool(2, prepared.set):
        assert len(prepared.lines()) == 2
    with pytest.raises(ZeroDivisionError):
        Pool(1, divmod, (1, 0))
    with pytest.raises(TypeError, match=r"print\.args\[1\] is a _thread\.lock"):
        Pool(1, print, (1, threading.Lock()))


def test_terminate_kills_the_processes_and_ends_pending_results(flag):
    started, never, errors = flag(), flag(), []

    def hang(_):
        started.set(os.getpid())
        never.wait()

    pool = Pool(1)
    single = pool.apply_async(hang, [0], error_callback=errors.append)
    many, lazy = pool.map_async(hang, range(3)), pool.imap(hang, iter(int, 1))
    (pid,) = started.wait()
    pool.terminate()
    for step in (single.get, many.get, lazy.next):
        with pytest.raises(RayActorError, match="terminated"):
            step(30)
    assert (len(errors), list(lazy)) == (1, [])
    eventually(lambda: not is_running(pid))


@pytest.mark.not_on_ray
def test_death_in_a_pool_costs_one_call_or_none_if_it_was_idle(flag):
    ran = flag()

    def fragile(number):
        ran.set(number)
        return os._exit(1) if number == 900 else number

    with Pool(1) as pool:
        results = pool.imap(fragile, range(1000))
        assert [next(results) for _ in range(900)] == list(range(900))
        with pytest.raises(RayActorError):
            next(results)
        assert list(results) == list(range(901, 1000))
        os.kill(pid := pool.apply(os.getpid), signal.SIGKILL)
        eventually(lambda: not is_running(pid))
        assert pool.apply(os.getpid) != pid
    assert sorted(map(int, ran.lines())) == list(range(1000))


@pytest.mark.not_on_ray
def test_pool_follows_the_callers_globals_but_for_those_that_its_initializer_set():
    script = {"__name__": "__main__", "scale": 1, "offset": 0}
    exec(
        "def prepare(): global offset; offset = 100\ndef use(x): return x * scale + offset", script
    )
    with Pool(1, script["prepare"]) as pool:
        found = []
        for script["scale"], script["offset"] in ((1, 0), (2, 5), (1, 0)):
            found += pool.map(script["use"], [3])
    assert found == [103, 106, 103]


def test_shutdown_fails_pending_calls_and_an_executor_goes_on_in_the_next_session(engine, flag):
    executor, never = Executor(), flag()
    pending, results = executor.submit(never.wait), tg.imap(abs, iter(int, 1))
    next(results)
    tg.shutdown()
    assert isinstance(pending.exception(30), RaySystemError)
    with pytest.raises(RaySystemError):
        list(results)
    never.set()
    tg.init(engine=engine)
    with executor:
        assert executor.submit(abs, -1).result() == 1
    tg.shutdown()


@pytest.mark.not_on_ray
def test_what_calls_print_has_no_prefix_but_that_of_a_map_has(capfd):
    with Executor(1) as executor, Pool(1) as pool:
        executor.submit(print, "a,b").result()
        pool.apply(os.system, ["echo c,d"])

    def shout(text):
        print(text)

    list(tg.imap(shout, ["e,f"]))
    lines = printed(capfd, "e,f").splitlines()
    assert {"a,b", "c,d"} <= set(lines)
    assert [line[:11] for line in lines if line.endswith("e,f")] == ["(shout pid="]


def test_exit_in_a_call_runs_once_and_comes_back(flag):
    ran = flag()
    with Executor(1) as executor:
        error = executor.submit(lambda: (ran.set(), sys.exit(2))).exception()
    assert (type(error), error.code, len(ran.lines())) == (SystemExit, 2, 1)


def test_killing_an_executors_workers_ends_their_calls(flag):
    started, never = flag(), flag()
    executor = Executor(1)
    futures = [executor.submit(lambda: (started.set(os.getpid()), never.wait())) for _ in range(3)]
    (pid,) = started.wait()
    executor.kill_workers()
    assert [type(each.exception(30)) for each in futures] == [BrokenProcessPool] * 3
    eventually(lambda: not is_running(pid))


@pytest.mark.not_on_ray
@pytest.mark.skipif(Version(joblib.__version__) < Version("1.5"), reason="joblib takes it from 1.5")
def test_joblib_has_its_initializer_and_its_count_of_threads():
    register_ray()
    read = [joblib.delayed(os.getenv)(name) for name in ("MARKED", "OMP_NUM_THREADS")]
    options = {"initializer": lambda text: os.environ.update(MARKED=text), "initargs": ["yes"]}
    with joblib.parallel_config("ray", inner_max_num_threads=3):
        assert joblib.Parallel(2, **options)(read) == ["yes", "3"]
