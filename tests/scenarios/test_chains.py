"""Chains of short tasks, which a worker runs without a word from the head in between."""

import os
import signal

import numpy as np
import pytest

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.support import eventually
from tidegate.exceptions import TaskCancelledError, WorkerCrashedError

LINKS, MIDDLE = 600, 400


@pytest.fixture(autouse=True)
def one_cpu():
    tg.init(num_cpus=1, object_store_memory="64MiB")
    yield
    eventually(all_is_given_back)


def chain(flag, in_the_middle, **options):
    """Return the results of tasks that each count one up. All wait before the first ends."""

    @tg.remote(**options)
    def link(number):
        if number == 0:
            submitted.wait()
        if number == MIDDLE:
            in_the_middle()
        ran.set(number)
        return number + 1

    submitted, ran, refs = flag(), flag(), [0]
    for _ in range(LINKS):
        refs.append(link.remote(refs[-1]))
    submitted.set()
    return refs[1:], lambda: list(map(int, ran.lines()))


def once(flag, action):
    done = flag()
    return lambda: done.lines() or (done.set(), action())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_each_link_runs_once_and_in_order(flag):
    refs, ran = chain(flag, lambda: None)
    assert tg.get(refs) == list(range(1, LINKS + 1))
    assert ran() == list(range(LINKS))


def test_error_stops_all_later_links(flag):
    refs, ran = chain(flag, lambda: 1 / 0)
    for ref in refs[MIDDLE:]:
        with pytest.raises(ZeroDivisionError):
            tg.get(ref)
    assert ran() == list(range(MIDDLE))


@pytest.mark.parametrize("fault", [die, lambda: 1 / 0], ids=["death", "error"])
def test_chain_goes_on_after_a_retry(flag, fault):
    refs, ran = chain(flag, once(flag, fault), max_retries=1, retry_exceptions=True)
    assert tg.get(refs[-1]) == LINKS
    assert ran() == list(range(LINKS))


def test_death_with_no_retry_fails_only_what_depends_on_it(flag):
    refs, ran = chain(flag, die, max_retries=0)
    with pytest.raises(WorkerCrashedError):
        tg.get(refs[-1])
    assert tg.get(refs[MIDDLE - 1]) == len(ran()) == MIDDLE


def test_cancelled_link_never_starts(flag):
    reached, go_on = flag(), flag()
    refs, ran = chain(flag, lambda: (reached.set(), go_on.wait()))
    reached.wait()
    tg.cancel(refs[MIDDLE + 2])
    with pytest.raises(TaskCancelledError):
        tg.get(refs[-1])
    go_on.set()
    assert tg.get(refs[MIDDLE + 1]) == len(ran()) == MIDDLE + 2


def test_link_may_wait_for_a_task_of_its_own(flag):
    refs, _ = chain(flag, lambda: tg.get(tg.remote(abs).remote(-1)))
    assert tg.get(refs[-1]) == LINKS


def test_several_large_and_nested_results_are_handed_on():
    @tg.remote(num_returns=2)
    def link(array, boxed):
        return array + 1, [boxed[0]]

    array, boxed = np.zeros(20_000), [tg.put("kept")]
    for _ in range(LINKS):
        array, boxed = link.remote(array, boxed=boxed)
    assert set(tg.get(array)) == {LINKS}
    assert tg.get(tg.get(boxed)) == ["kept"]
