import os
import re
import signal
import subprocess
import time

import pytest

import tidegate as tg
from tests.support import eventually, is_running, printed
from tidegate.exceptions import TaskTimeoutError

pytestmark = pytest.mark.one_session


def test_c_call_that_holds_the_gil_is_stopped_with_its_children(flag):
    started = flag()

    def backtrack():
        return re.match("(a+)+$", "a" * 64 + "b")

    @tg.remote
    def stuck():
        sleeper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        started.set(f"{os.getpid()} {sleeper.pid}")
        backtrack()

    with pytest.raises(TaskTimeoutError, match=r"Task stuck .* timeout_s of 1 s") as caught:
        tg.get(stuck.options(timeout_s=1).remote())
    frames = re.findall(r"line \d+, in (\w+)\n +(.*)", str(caught.value))
    assert frames[:2] == [
        ("stuck", "backtrack()"),
        ("backtrack", 'return re.match("(a+)+$", "a" * 64 + "b")'),
    ]
    assert "tidegate/" not in str(caught.value).replace(__file__, "")
    (pids,) = started.lines()  # It was not run again.
    eventually(lambda: not any(map(is_running, pids.split())))


def test_a_command_that_runs_out_of_time_shows_its_last_output():
    command = ["sh", "-c", "seq 5000; echo stuck >&2; exec sleep 600"]

    @tg.remote(timeout_s=1)
    def run(**options):
        subprocess.run(command, **options)

    one_pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for options in {"capture_output": True}, one_pipe, {"timeout": 0.5, **one_pipe}:
        with pytest.raises((TaskTimeoutError, subprocess.TimeoutExpired)) as caught:
            tg.get(run.remote(**options))
        assert "  | 4999\n  | 5000\n  | stuck" in str(caught.value)
        assert "| 4000" not in str(caught.value)


def test_waiting_in_get_counts_and_the_tasks_that_it_started_end(flag):
    running, never = flag(), flag()

    @tg.remote(num_cpus=0)
    def child():
        running.set(os.getpid())
        try:
            never.wait(timeout_s=150)
        finally:
            running.set("ended")

    @tg.remote(timeout_s=0.5, max_retries=0)
    def parent():
        # Its own time starts once the child runs, however long a worker takes to start.
        from tidegate.limits import timeouts

        timeouts.pause()
        ref = child.remote()
        running.wait()
        timeouts.timed(tg.get)(ref)

    with pytest.raises(TaskTimeoutError):
        tg.get(parent.remote())
    eventually(lambda: "ended" in running.lines() or not is_running(running.lines()[0]))


def test_time_in_the_queue_or_waiting_for_arguments_does_not_count():
    slow = tg.remote(num_cpus=2)(lambda: time.sleep(1.5))
    quick = tg.remote(timeout_s=1)(lambda *_: os.getpid())
    holding = slow.remote()
    assert all(tg.get([quick.remote(), quick.remote(holding)]))
    pid = tg.get(quick.remote())
    assert not tg.wait([tg.remote(num_cpus=0)(lambda: time.sleep(1.2)).remote()])[1]
    assert is_running(pid)  # Nor does the time for which its worker is then idle.


@pytest.mark.not_on_ray
def test_task_that_blocks_signals_or_is_frozen_is_stopped_too():
    @tg.remote(timeout_s=0.2, max_retries=0)
    def deaf():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.kill(os.getpid(), signal.SIGSTOP)

    with pytest.raises(TaskTimeoutError, match="gave no stack"):
        tg.get(deaf.remote())


@pytest.mark.parametrize(
    ("covered", "runs"),
    [([TaskTimeoutError], 2), pytest.param([KeyError], 1, marks=pytest.mark.not_on_ray)],
)
def test_it_is_retried_if_retry_exceptions_covers_it(flag, covered, runs):
    tries = flag()

    @tg.remote(timeout_s=0.6, max_retries=1, retry_exceptions=covered)
    def hang():
        tries.set()
        time.sleep(600)

    with pytest.raises(TimeoutError):
        tg.get(hang.remote())
    assert len(tries.lines()) == runs


def test_generator_has_its_time_for_all_steps_but_not_for_waits_on_its_reader():
    @tg.remote(timeout_s=1, max_retries=0, _generator_backpressure_num_objects=1)
    def steps():
        yield from range(3)
        while True:
            time.sleep(0.3)
            yield "slow"

    items = steps.remote()
    assert tg.get(next(items)) == 0
    time.sleep(1.3)
    assert [tg.get(next(items)) for _ in range(2)] == [1, 2]
    with pytest.raises(TaskTimeoutError, match="in steps"):
        for ref in items:
            tg.get(ref)


def test_each_item_of_a_map_has_its_own_time(flag, capfd):
    ran = flag()

    class Model:
        def __init__(self):
            time.sleep(1.2)  # Building it is not an item's time.

        def __call__(self, number):
            ran.set(number)
            while number == 2500:
                pass
            return number

    found = list(tg.imap(Model, range(3000), timeout_s=1, return_exceptions=True, progress=True))
    error = found.pop(2500)
    assert isinstance(error, TaskTimeoutError)
    assert re.search(r"(?s)in __call__.*item 2,500 of", str(error))
    assert found == [n for n in range(3000) if n != 2500]
    assert sorted(map(int, ran.lines())) == list(range(3000))
    printed(capfd, "Model: 2,999 done, 0 reused, 0 retried, 1 timed out, 0 killed")


@pytest.mark.not_on_ray
def test_item_that_timed_out_is_retried_if_that_is_covered(flag):
    tries = flag()

    def once_stuck(number):
        if number == 2500 and not tries.lines():
            tries.set()
            time.sleep(600)
        return number

    found = tg.imap(once_stuck, range(3000), timeout_s=0.5, retry_exceptions=True)
    assert list(found) == list(range(3000))


@pytest.mark.not_on_ray
def test_timeout_spares_the_tasks_in_line_and_a_recursive_parent(flag):
    nap = tg.remote(timeout_s=1, max_retries=0)(lambda number: time.sleep(600 * (number == 900)))
    refs = [nap.remote(number) for number in range(1000)]
    with pytest.raises(TaskTimeoutError):
        tg.get(refs.pop(900))
    assert tg.get(refs) == [None] * 999
    began = flag()

    @tg.remote(num_cpus=2)
    def descend(depth):
        began.set(depth)
        return tg.get(descend.options(timeout_s=0.5).remote(0)) if depth else time.sleep(600)

    with pytest.raises(TaskTimeoutError):
        tg.get(descend.remote(1))
    assert began.lines().count("1") == 1


def test_bad_values_and_actors_are_refused():
    for value, error in [(0, ValueError), (-1, ValueError), ("5s", TypeError), (True, TypeError)]:
        with pytest.raises(error, match="timeout_s"):
            tg.remote(timeout_s=value)(abs)
    Actor = type("Actor", (), {"step": lambda self: None})
    with pytest.raises(ValueError, match="would end its actor"):
        tg.remote(timeout_s=1)(Actor)
    with pytest.raises(ValueError, match="would end its actor"):
        tg.method(timeout_s=1)
