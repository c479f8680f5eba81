import os
import signal
import sys
import threading
import time

import pytest

import tidegate as tg
from tests.support import eventually, is_running
from tidegate.engine import current
from tidegate.exceptions import GetTimeoutError, TaskCancelledError, WorkerCrashedError
from tidegate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

pytestmark = pytest.mark.one_session


@tg.remote
def add(a, b=0):
    return a + b


@tg.remote
def hold_until(started, release):
    started.set(os.getpid())
    release.wait()
    return "released"


def test_task_takes_positional_and_keyword_arguments():
    assert tg.get([add.remote(1), add.remote(1, 2), add.remote(b=[2], a=[1])]) == [1, 3, [1, 2]]


def test_references_among_the_arguments_arrive_as_values():
    assert tg.get(add.remote(add.remote(1, 2), b=tg.put(4))) == 7


def test_long_chain_finishes():
    ref = tg.put(0)
    for _ in range(300):
        ref = add.remote(ref, 1)
    assert tg.get(ref) == 300


def test_many_tasks_each_give_their_own_result():
    assert tg.get([add.remote(i, i) for i in range(2000)]) == list(range(0, 4000, 2))


def test_num_returns_splits_the_result():
    @tg.remote(num_returns=3)
    def three():
        return 1, "two", bytes(500_000)

    assert tg.get(three.remote()) == [1, "two", bytes(500_000)]
    with pytest.raises(ValueError, match="num_returns=2"):
        tg.get(three.options(num_returns=2).remote()[0])


def test_task_with_no_returns_still_runs(flag):
    ran = flag()
    assert tg.remote(lambda: ran.set()).options(num_returns=0).remote() is None
    ran.wait()


def test_nested_tasks_deeper_than_the_cpus_finish():
    @tg.remote(num_cpus=2)
    def descend(depth):
        return 0 if not depth else 1 + tg.get(descend.remote(depth - 1))

    assert tg.get(descend.remote(6)) == 6


def test_task_starts_while_its_caller_spins(flag):
    ran = flag()
    ref = tg.remote(lambda: ran.set()).remote()
    deadline = time.monotonic() + 60
    while not os.path.exists(ran.path):
        assert time.monotonic() < deadline
    assert tg.get(ref) is None


def test_short_tasks_pass_a_long_one(flag):
    tg.get([add.remote(1) for _ in range(500)])
    started, release = flag(), flag()
    slow = hold_until.remote(started, release)
    assert tg.get([add.remote(i) for i in range(200)], timeout=50) == list(range(200))
    release.set()
    assert tg.get(slow) == "released"


@pytest.mark.parametrize(
    ("options", "at_once"),
    [
        ({"num_cpus": 0.5}, 4),
        ({"num_cpus": 2}, 1),
        ({"num_cpus": 0, "resources": {"widget": 0.3}}, 3),
        ({"num_cpus": 0, "num_gpus": 0.6}, 2),
    ],
)
def test_resources_bound_how_many_run_at_once(flag, options, at_once):
    started, release = flag(), flag()
    refs = [hold_until.options(**options).remote(started, release) for _ in range(at_once + 1)]
    started.wait(at_once)
    assert tg.wait(refs, timeout=0.3)[0] == []
    assert len(started.lines()) == at_once
    release.set()
    assert tg.get(refs) == ["released"] * (at_once + 1)


def test_memory_is_reserved_while_a_task_runs(flag):
    started, release = flag(), flag()
    total = tg.cluster_resources()["memory"]
    ref = hold_until.options(memory=10**8).remote(started, release)
    eventually(lambda: tg.available_resources()["memory"] == total - 10**8)
    release.set()
    tg.get(ref)


def test_each_gpu_task_sees_its_own_device(flag):
    started = flag()

    @tg.remote(num_gpus=1)
    def devices():
        started.set()
        started.wait(2)
        return os.environ["CUDA_VISIBLE_DEVICES"], [int(gpu) for gpu in tg.get_gpu_ids()]

    assert sorted(tg.get([devices.remote(), devices.remote()])) == [("0", [0]), ("1", [1])]


def test_thread_pools_follow_num_cpus():
    threads = tg.remote(lambda: os.environ["OMP_NUM_THREADS"])
    assert tg.get([threads.options(num_cpus=n).remote() for n in (0.5, 2)]) == ["1", "2"]


def test_max_calls_replaces_the_worker():
    pid = tg.remote(max_calls=1)(lambda: os.getpid())
    pids = [tg.get(pid.remote()) for _ in range(3)]
    assert len(set(pids)) == 3
    eventually(lambda: not any(map(is_running, pids)))


def test_killed_task_is_retried(flag):
    started, release = flag(), flag()
    ref = hold_until.remote(started, release)
    os.kill(int(started.wait()[0]), signal.SIGKILL)
    started.wait(2)
    release.set()
    assert tg.get(ref) == "released"


@pytest.mark.parametrize("die", [lambda: os._exit(3), lambda: sys.exit(3)], ids=["hard", "soft"])
def test_crashes_use_up_max_retries(flag, die):
    tries = flag()

    @tg.remote(max_retries=2)
    def crash():
        tries.set()
        die()

    with pytest.raises(WorkerCrashedError):
        tg.get(crash.remote())
    assert len(tries.lines()) == 3


@pytest.mark.parametrize(
    ("retry_on", "runs"), [(False, 1), (True, 3), ([KeyError], 3), ([OSError], 1)]
)
def test_retry_exceptions_chooses_what_is_retried(flag, retry_on, runs):
    tries = flag()

    @tg.remote(max_retries=2, retry_exceptions=retry_on)
    def fail():
        tries.set()
        raise KeyError("gone")

    with pytest.raises(KeyError):
        tg.get(fail.remote())
    assert len(tries.lines()) == runs


def test_get_times_out_and_the_work_goes_on(flag):
    started, release = flag(), flag()
    ref = hold_until.remote(started, release)
    for timeout in (0, 0.05):
        with pytest.raises(GetTimeoutError):
            tg.get(ref, timeout=timeout)
    release.set()
    assert tg.get(ref) == "released"


def test_wait_splits_in_the_order_given(flag):
    started, release = flag(), flag()
    refs = [hold_until.remote(started, release), add.remote(1), add.remote(2), tg.put(3)]
    assert tg.wait(refs, num_returns=3) == (refs[1:], refs[:1])
    assert tg.wait(refs, num_returns=4, timeout=0.05) == (refs[1:], refs[:1])
    ready, rest = tg.wait(refs)
    assert len(ready) == 1
    assert rest == [ref for ref in refs if ref not in ready]
    release.set()
    assert tg.wait(refs, num_returns=4) == (refs, [])


@pytest.mark.parametrize("force", [False, True])
def test_running_task_is_cancelled_and_not_retried(flag, force):
    started = flag()
    ref = hold_until.options(retry_exceptions=True).remote(started, flag())
    started.wait()
    tg.cancel(ref, force=force)
    with pytest.raises((TaskCancelledError, WorkerCrashedError) if force else TaskCancelledError):
        tg.get(ref)
    assert len(started.lines()) == 1


def test_waiting_task_is_cancelled_without_running(flag):
    started, release = flag(), flag()
    first = hold_until.remote(started, release)
    second = add.remote(first, "!")
    tg.cancel(second)
    with pytest.raises(TaskCancelledError):
        tg.get(second)
    release.set()
    assert tg.get(first) == "released"
    tg.cancel(first)
    assert tg.get(first) == "released"


@pytest.mark.parametrize("recursive", [True, False])
def test_cancel_reaches_children_only_if_recursive(flag, recursive):
    started, ended, release = flag(), flag(), flag()

    @tg.remote
    def child():
        try:
            started.set()
            release.wait()
            ended.set("finished")
        except KeyboardInterrupt:
            ended.set("interrupted")

    parent = tg.remote(lambda: tg.get(child.remote())).remote()
    started.wait()
    tg.cancel(parent, recursive=recursive)
    with pytest.raises(TaskCancelledError):
        tg.get(parent)
    if not recursive:
        release.set()
    assert ended.wait() == ["interrupted" if recursive else "finished"]


def test_redefined_function_runs_its_new_body():
    results = []
    for body in ("1", "2"):
        scope = {"__name__": "__main__"}
        exec(f"def cell(): return {body}", scope)
        results.append(tg.get(tg.remote(scope["cell"]).remote()))
    assert results == [1, 2]


def test_threads_submit_and_get_side_by_side():
    sums = {}

    def work(n):
        sums[n] = sum(tg.get(add.remote(n, i)) for i in range(100))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {n: 100 * n + 4950 for n in range(6)}


def test_env_vars_reach_a_task_and_its_children_only():
    read = tg.remote(lambda: (os.environ.get("OUTER"), os.environ.get("INNER")))

    @tg.remote(runtime_env={"env_vars": {"OUTER": "a"}})
    def parent():
        return tg.get(read.options(runtime_env={"env_vars": {"INNER": "b"}}).remote())

    assert tg.get(parent.remote()) == ("a", "b")
    assert tg.get(read.remote()) == (None, None)


def test_working_dir_and_py_modules_can_be_imported_from(tmp_path):
    for folder, name in (("work", "beside.py"), ("lib/extra", "__init__.py")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / name).write_text(f"NAME = {name!r}")
    env = {"working_dir": str(tmp_path / "work"), "py_modules": [str(tmp_path / "lib/extra")]}

    @tg.remote(runtime_env=env)
    def look():
        import beside
        import extra

        return beside.NAME, extra.NAME, os.path.exists("beside.py")

    assert tg.get(look.remote()) == ("beside.py", "__init__.py", True)


def test_context_describes_the_running_task():
    @tg.remote(num_cpus=0.5, resources={"widget": 1}, name="probe")
    def look():
        context = tg.get_runtime_context()
        assert context.get_task_id()
        assert context.get_actor_id() is None
        return context.get_job_id(), context.get_task_name(), context.get_assigned_resources()

    driver = tg.get_runtime_context()
    assert tg.get(look.remote()) == (driver.get_job_id(), "probe", {"CPU": 0.5, "widget": 1})
    assert driver.get_task_id() is None
    assert [(n["NodeID"], n["Alive"]) for n in tg.nodes()] == [(driver.get_node_id(), True)]


def test_equal_options_define_a_function_or_method_once(monkeypatch):
    def count_binds(owner):
        calls, bind = [], owner.bind
        monkeypatch.setattr(owner, "bind", lambda *args: (calls.append(1), bind(*args))[1])
        return calls

    held = tg.remote(lambda: tg.get_runtime_context().get_assigned_resources()["widget"])
    actor = tg.remote(type("Echo", (), {"echo": lambda self, value: value})).remote()
    tasks, methods = count_binds(type(current.engine)), count_binds(type(actor._tidegate_client))
    here = NodeAffinitySchedulingStrategy(tg.get_runtime_context().get_node_id(), soft=False)
    resources = {}
    for amount in (0.5, 0.25, 0.5, 0.25, 0.5):
        resources["widget"] = amount  # The same dict each time, with other contents.
        options = {"resources": resources, "scheduling_strategy": here}
        assert tg.get(held.options(**options).remote()) == amount
        assert tg.get(actor.echo.options(retry_exceptions=[OSError]).remote(amount)) == amount
    assert (len(tasks), len(methods)) == (2, 1)
