"""A recursive task runs its children in its own process, where that changes nothing."""

import contextlib
import os
import random
import time

import pytest

import tidegate as tg
from tests.support import eventually, marked_processes, run_script
from tidegate.exceptions import TaskCancelledError, WorkerCrashedError


@pytest.fixture
def one_cpu():
    tg.init(num_cpus=1)


def test_tree_on_several_cpus_gives_the_right_sum(embedded):
    @tg.remote
    def tree(start, stop):
        if stop - start == 1:
            return start
        middle = (start + stop) // 2
        return sum(tg.get([tree.remote(start, middle), tree.remote(middle, stop)]))

    assert tg.get(tree.remote(0, 300)) == sum(range(300))


def test_chain_on_one_cpu_takes_few_processes_however_deep(one_cpu):
    @tg.remote
    def chain(depth):
        return {os.getpid()} | (tg.get(chain.remote(depth - 1)) if depth else set())

    assert len(tg.get(chain.remote(20))) == 1
    assert 1 < len(tg.get(chain.remote(150))) < 20


@pytest.mark.parametrize("case", ["with", "try", "timeout", "no retries", "limit"])
def test_child_gets_its_own_process_where_sharing_could_show(one_cpu, case):
    options = {"no retries": {"max_retries": 0}, "limit": {"max_memory": "500MB"}}.get(case, {})

    @tg.remote(**options)
    def task(is_parent):
        if not is_parent:
            return os.getpid()
        child = task.remote(False)
        if case == "with":
            with contextlib.nullcontext():
                return os.getpid(), tg.get(child)
        if case == "try":
            try:
                return os.getpid(), tg.get(child)
            except WorkerCrashedError:
                return None
        return os.getpid(), tg.get(child, timeout=60 if case == "timeout" else None)

    parent, child = tg.get(task.remote(True))
    assert parent != child


def test_children_in_its_process_cannot_change_their_parent(tmp_path):
    source = """
        import decimal, os, sys, tidegate
        depth_now, trail = None, []
        class Level:
            name = None
        def state():
            own = depth_now, list(trail), Level.name, os.getcwd(), os.getenv("DEPTH"), sys.argv[1:]
            return *own, decimal.getcontext().prec
        def descend(depth):
            global depth_now
            depth_now = Level.name = depth
            trail.append(depth)
            os.mkdir(name := f"{depth}-{len(os.listdir())}"), os.chdir(name)
            os.environ["DEPTH"], sys.argv[1:] = str(depth), [name]
            decimal.getcontext().prec = 5 + depth
        @tidegate.remote
        def walk(depth, parents):
            assert depth != 1 or state()[3] == parents[3]
            descend(depth)
            before, pids = state(), {os.getpid()}
            for below in tidegate.get([walk.remote(depth + 1, before) for _ in range(2 * (depth < 3))]):
                pids |= below
            assert state() == before, (state(), before)
            return pids
        tidegate.init(num_cpus=1)
        print(len(tidegate.get(walk.remote(0, None))))
    """
    assert run_script(tmp_path, source, cwd=tmp_path).stdout == "1\n"


def test_parent_keeps_its_random_numbers_and_children_see_its_settings(one_cpu):
    @tg.remote
    def draw(depth):
        import numpy as np

        if not depth:
            return os.getpid(), random.random(), np.random.rand(), np.geterr()["over"]
        random.seed(1), np.random.seed(1), np.seterr(over="raise")
        me = tg.get_runtime_context().get_task_id()
        children = [tg.get(draw.remote(0)) for _ in range(3)]
        assert tg.get_runtime_context().get_task_id() == me
        assert random.random() == random.Random(1).random()
        assert np.random.rand() == np.random.RandomState(1).rand()
        return os.getpid(), children

    pid, children = tg.get(draw.remote(1))
    pids, *numbers, settings = map(set, zip(*children, strict=True))
    assert (pids, settings) == ({pid}, {"raise"})
    assert list(map(len, numbers)) == [3, 3]


def test_error_and_large_result_of_a_child_reach_its_parent(one_cpu):
    @tg.remote
    def down(depth, fails):
        if depth:
            return tg.get([down.remote(depth - 1, fails) for _ in range(2)])[0]
        if fails:
            raise KeyError("leaf")
        return bytes(500_000)

    assert tg.get(down.remote(3, False)) == bytes(500_000)
    with pytest.raises(KeyError, match="leaf"):
        tg.get(down.remote(3, True))


def test_death_of_a_child_costs_its_parents_no_retry(one_cpu, flag):
    died = flag()

    @tg.remote(max_retries=1)
    def down(depth):
        if depth:
            return tg.get(down.remote(depth - 1))
        if len(died.lines()) < 2:
            died.set()
            os._exit(1)
        return "done"

    assert tg.get(down.remote(3), timeout=60) == "done"


@pytest.mark.parametrize("force", [False, True])
def test_cancel_reaches_every_task_in_the_process(one_cpu, flag, force):
    started = flag()

    @tg.remote
    def down(depth):
        if depth:
            return tg.get(down.remote(depth - 1))
        started.set()
        return time.sleep(600)

    root = down.remote(3)
    started.wait()
    assert "runs a child of it meanwhile" in tg.explain(root)
    tg.cancel(root, force=force)
    with pytest.raises(TaskCancelledError):
        tg.get(root, timeout=30)
    assert tg.get(tg.remote(abs).remote(-1), timeout=30) == 1
    assert started.lines() == ["set"]


def test_spare_workers_outlast_a_pause_that_has_been_seen(one_cpu):
    inner = tg.remote(lambda: os.getpid())
    outer = tg.remote(lambda: {os.getpid(), tg.get(inner.remote())})
    tg.get(outer.remote())
    eventually(lambda: len(marked_processes("tidegate-worker")) == 1)
    second = tg.get(outer.remote())
    time.sleep(3)  # Longer than the first spare one was kept.
    assert tg.get(outer.remote()) == second
