"""A node with a budget. Every hog here stops by itself, far below any machine's size."""

import time

import pytest

import tidegate as tg
from tests.support import MIB, printed
from tidegate.exceptions import OutOfMemoryError


@tg.remote
def hold(mib, started, release):
    held = b"x" * (mib * MIB)
    started.set()
    release.wait()
    return len(held) // MIB


def test_task_furthest_over_its_declaration_is_the_one_stopped(flag):
    tg.init(num_cpus=3, memory="600MiB")
    greedy_started, grow, started, release = flag(), flag(), flag(), flag()

    @tg.remote(memory=10 * MIB, max_retries=0)
    def greedy():
        greedy_started.set()
        grow.wait()
        held = b"x" * (200 * MIB)
        time.sleep(30)
        return len(held)

    oldest = greedy.remote()
    greedy_started.wait()
    largest = hold.options(memory=330 * MIB).remote(300, started, release)
    newest = hold.options(memory=100 * MIB).remote(80, started, release)
    started.wait(2)
    grow.set()
    with pytest.raises(OutOfMemoryError, match=r"Task greedy .* furthest over the 10 MiB"):
        tg.get(oldest)
    release.set()
    assert tg.get([largest, newest]) == [300, 80]
    assert len(started.lines()) == 2


def test_tasks_that_fit_alone_but_not_together_all_finish(flag):
    tg.init(num_cpus=5, memory="400MiB")
    tries = flag()

    @tg.remote(max_retries=1)
    def heavy(number):
        tries.set()
        held = b"x" * (220 * MIB)
        time.sleep(0.2)
        return number, len(held)

    assert tg.get([heavy.remote(n) for n in range(10)]) == [(n, 220 * MIB) for n in range(10)]
    assert len(tries.lines()) > 10


def test_task_that_does_not_fit_alone_fails(flag):
    tg.init(num_cpus=2, memory="200MiB")
    with pytest.raises(OutOfMemoryError, match=r"of 200 MiB, and it held .* No other task"):
        tg.get(hold.options(max_retries=-1).remote(400, flag(), flag()))


def test_node_that_is_short_starts_no_more_work(flag, capfd):
    tg.init(num_cpus=2, memory="500MiB")
    started, release = flag(), flag()
    heavy = hold.remote(425, started, release)
    started.wait()
    light = tg.remote(lambda: "ran")
    deadline = time.monotonic() + 30
    while tg.wait([held_back := light.remote()], timeout=0.5)[0]:
        assert time.monotonic() < deadline
    printed(capfd, "because memory is short")
    release.set()
    assert tg.get([heavy, held_back]) == [425, "ran"]


def test_need_is_learned_from_a_brief_peak_and_then_no_run_is_lost(flag):
    tg.init(num_cpus=4, memory="500MiB")
    tries = flag()

    @tg.remote(max_retries=0)
    def heavy(seconds):
        tries.set()
        held = b"x" * (180 * MIB)
        time.sleep(seconds)
        return len(held)

    tg.get(heavy.remote(0))
    assert tg.get([heavy.remote(0.2) for _ in range(8)]) == [180 * MIB] * 8
    assert len(tries.lines()) == 9


def test_explain_names_the_learned_need_and_a_declaration_overrides_it(flag):
    tg.init(num_cpus=3, memory="500MiB")
    started, release, passed = flag(), flag(), flag()
    passed.set()
    tg.get(hold.remote(300, flag(), passed))
    first = hold.remote(1, started, release)
    started.wait()
    second = hold.remote(1, started, release)
    assert "tasks like it have taken 30" in str(tg.explain(second))
    assert tg.get(hold.options(memory=MIB).remote(1, flag(), passed)) == 1
    release.set()
    assert tg.get([first, second]) == [1, 1]


def test_task_among_others_gives_way_before_a_larger_actor():
    tg.init(num_cpus=2, memory="700MiB")

    @tg.remote
    class Model:
        def load(self):
            self.weights = b"x" * (330 * MIB)

        def size(self):
            return len(self.weights)

    @tg.remote
    def heavy():
        held = b"x" * (220 * MIB)
        time.sleep(0.3)
        return len(held)

    model = Model.remote()
    tg.get(model.load.remote())
    assert tg.get([heavy.remote() for _ in range(3)]) == [220 * MIB] * 3
    assert tg.get(model.size.remote()) == 330 * MIB
