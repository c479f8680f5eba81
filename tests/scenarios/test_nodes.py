import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.support import eventually, is_running, run_script, start_script
from tidegate.cluster_utils import Cluster
from tidegate.exceptions import ObjectLostError, TaskUnschedulableError
from tidegate.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode


def here(*_):
    return tg.get_runtime_context().get_node_id()


where = tg.remote(here)


def on(node, soft=False):
    return {"scheduling_strategy": OnNode(node.node_id, soft)}


@tg.remote(num_cpus=1)
class Runner:
    def run(self, function=here):
        return function()


def test_status_is_right_at_once_after_a_change(cluster):
    node = cluster.add_node(num_cpus=3, resources={"widget": 2}, labels={"zone": "a"})
    assert tg.cluster_resources()["CPU"] == tg.available_resources()["CPU"] == 3
    assert tg.nodes()[1]["Labels"]["zone"] == "a"
    cluster.wait_for_nodes()
    cluster.remove_node(node)
    assert not is_running(node.pid)
    assert [row["Alive"] for row in tg.nodes()] == [True, False]
    assert "CPU" not in tg.cluster_resources()


def test_task_goes_to_its_large_argument(cluster):
    for node in [cluster.add_node() for _ in range(3)]:
        large = tg.remote(lambda: np.ones(10**6)).options(**on(node)).remote()
        assert tg.get(where.remote(large)) == node.node_id


def test_spread_affinity_and_labels_choose_nodes(cluster):
    a, b, c = (cluster.add_node(num_cpus=4, labels={"zone": zone}) for zone in "abc")
    spread = [Runner.options(scheduling_strategy="SPREAD").remote() for _ in range(3)]
    assert set(tg.get([r.run.remote() for r in spread])) == {a.node_id, b.node_id, c.node_id}
    for condition, node in (("b", b), ("!in(a, b)", c), ("in(x,c)", c), ("!a", b)):
        assert tg.get(where.options(label_selector={"zone": condition}).remote()) == node.node_id
    assert tg.get(where.options(**on(c)).remote()) == c.node_id
    cluster.remove_node(c)
    assert tg.get(where.options(**on(c, soft=True)).remote()) == a.node_id
    with pytest.raises(TaskUnschedulableError):
        tg.get(where.options(**on(c)).remote())


@pytest.mark.parametrize("large", ["task", "group"])
def test_large_request_is_not_starved_by_small_ones(embedded, large):
    nap, finished = tg.remote(lambda n: time.sleep(0.01 + n % 3 / 100)), threading.Event()

    def flood():
        refs, count = [], 0
        while not finished.is_set():
            refs += [nap.remote(count := count + 1) for _ in range(2 - len(refs))]
            refs = tg.wait(refs)[1]

    floods = [threading.Thread(target=flood) for _ in range(3)]
    for thread in floods:
        thread.start()
    try:
        eventually(lambda: "CPU" not in tg.available_resources())
        if large == "task":
            assert tg.get(where.options(num_cpus=2).remote(), timeout=30)
        else:
            group = tg.util.placement_group([{"CPU": 2}])
            assert group.wait(30)
            tg.util.remove_placement_group(group)
    finally:
        finished.set()
        for thread in floods:
            thread.join()


def test_room_set_aside_does_not_deadlock_work_that_needs_later_work(embedded, flag):
    started, release = flag(), flag()
    first = tg.remote(lambda: (started.set(), release.wait())).remote()
    started.wait()
    large = where.options(num_cpus=2).remote()
    assert tg.wait([large], timeout=0.45)[0] == []
    assert tg.get([tg.remote(release.set).remote(), first, large], timeout=30)


def test_only_cpu_passes_from_actor_to_actor():
    tg.init(num_cpus=1)
    sole = tg.remote(num_cpus=1)(type("Sole", (), {}))
    pids = {tg.get(sole.remote().__ray_call__.remote(lambda _: os.getpid())) for _ in range(200)}
    assert len(pids) == 200


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_work_and_objects_come_back_from_a_lost_node(monkeypatch, flag, fault):
    monkeypatch.setenv("TIDEGATE_NODE_TIMEOUT_S", "2")
    with Cluster(True, True, {"num_cpus": 0}) as cluster:
        doomed, started, release = cluster.add_node(num_cpus=4), flag(), flag()
        double = tg.remote(lambda array: array * 2)
        computed = double.remote(double.remote(tg.remote(np.ones).remote(10**5)))
        group = tg.util.placement_group([{"CPU": 1}])
        runner = Runner.options(max_restarts=1, max_task_retries=1).remote()
        (stored,) = tg.get(runner.run.remote(lambda: [tg.put(np.ones(10**5))]))
        copied = runner.run.remote(lambda: np.ones(10**5))
        assert tg.get(copied).sum() == 10**5
        tg.wait([computed], fetch_local=False)
        running = tg.remote(lambda: (started.set(os.getpid()), release.wait(), here())[-1]).remote()
        (worker,) = started.wait()
        heir = cluster.add_node(num_cpus=4)

        os.kill(doomed.pid, fault)
        started.wait(2)
        release.set()
        assert tg.get([running, runner.run.remote()]) == [heir.node_id] * 2
        assert (tg.get(computed).sum(), tg.get(copied).sum()) == (4 * 10**5, 10**5)
        with pytest.raises(ObjectLostError, match=r"its node is gone.* came from put"):
            tg.get(stored)
        assert group.wait(30)
        assert tg.util.placement_group_table(group)["bundles_to_node_id"] == {0: heir.node_id}
        # Nothing of it is left to thaw.
        eventually(lambda: not is_running(doomed.pid) and not is_running(worker))


def test_generator_items_are_recomputed(cluster):
    node = cluster.add_node()

    @tg.remote
    def arrays():
        yield from (np.full(10**5, value) for value in range(3))

    items = list(arrays.remote())
    cluster.remove_node(node)
    cluster.add_node()
    assert [array[0] for array in tg.get(items)] == [0, 1, 2]


def test_drained_node_finishes_its_work_and_hands_over_its_objects(cluster, flag):
    node, started, release = cluster.add_node(num_cpus=2), flag(), flag()
    (stored,) = tg.get(tg.remote(lambda: [tg.put(np.ones(10**6))]).remote())
    slow = tg.remote(max_retries=0)(lambda: (started.set(), release.wait(), np.ones(10**6))[-1])
    running = slow.remote()
    started.wait()
    draining = threading.Thread(target=tg.drain_node, args=(node.node_id,))
    draining.start()
    eventually(lambda: "CPU" not in tg.available_resources())
    release.set()
    draining.join()
    assert not is_running(node.pid)
    assert [array.sum() for array in tg.get([stored, running])] == [10**6] * 2


def test_drain_deadline_moves_work_without_using_a_retry(cluster, flag):
    node, started = cluster.add_node(), flag()
    ref = tg.remote(max_retries=1)(lambda: (started.set(), started.wait(3), here())[-1]).remote()
    for tries in (1, 2):
        started.wait(tries)
        heir = cluster.add_node()
        tg.drain_node(node.node_id, deadline_s=0.05)
        node = heir
    assert tg.get(ref) == node.node_id


def test_drivers_have_their_own_code_and_only_detached_things_outlive_them(cluster, tmp_path):
    cluster.add_node(num_cpus=4)
    (tmp_path / "private.py").write_text("WORD = 'theirs'")
    other = start_script(
        tmp_path,
        """
        import time, tidegate as tg
        tg.init("auto", namespace="shared")

        @tg.remote(num_cpus=1)
        class Speaker:
            def word(self):
                return tg.get(tg.remote(num_cpus=0)(lambda: __import__("private").WORD).remote())

        kept = Speaker.options(name="kept", lifetime="detached").remote()
        plain, big = Speaker.options(name="plain").remote(), tg.put(bytes(10**6))
        for lifetime in (None, "detached"):
            tg.util.placement_group([{"CPU": 0.5}], name=str(lifetime), lifetime=lifetime)
        tasks = [tg.remote(time.sleep).remote(300) for _ in range(5)]
        print(tg.get([kept.word.remote(), plain.word.remote()]), flush=True)
        input()
        """,
    )
    assert other.stdout.readline() == "['theirs', 'theirs']\n"
    with pytest.raises(ModuleNotFoundError):
        tg.get(tg.remote(num_cpus=0)(lambda: __import__("private")).remote())
    other.kill()
    other.communicate()
    eventually(lambda: tg.available_resources().get("CPU") == 2.5)
    with pytest.raises(ValueError, match="Failed to look up"):
        tg.get_actor("plain", "shared")
    assert [row["name"] for row in tg.util.placement_group_table().values()] == ["detached"]
    eventually(lambda: not any(store.used_bytes for store in tg.memory_summary().stores.values()))
    kept = tg.get_actor("kept", "shared")
    assert tg.get(kept.word.remote()) == "theirs"
    tg.kill(kept)
    assert tg.available_resources()["CPU"] == 3.5


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        ("elsewhere.invalid:6379", ConnectionError, "engine='ray'"),
        ("localhost:1", ConnectionError, "tidegate start --head"),
        ("auto", ConnectionError, "No cluster"),
        ("localhost", ValueError, "not an address"),
    ],
)
def test_bad_address_says_what_to_do(address, error, message):
    with pytest.raises(error, match=message):
        tg.init(address)


def test_joining_cannot_set_resources(cluster):
    tg.shutdown()
    with pytest.raises(ValueError, match="cannot set its resources"):
        tg.init(cluster.address, num_cpus=4)


def test_another_user_is_kept_out_by_the_folder_and_by_the_head(cluster, tmp_path):
    if os.geteuid() or subprocess.run(["chown", "65534", tmp_path]).returncode:
        pytest.skip("only root can act as another user")
    base = os.path.join(os.environ["TMPDIR"], "tidegate-clusters-0")
    folder = os.path.join(base, cluster.address.partition(":")[2])
    os.chmod(os.environ["TMPDIR"], 0o755)
    program = f"""
        import os, socket
        os.setuid(65534)
        try:
            (link := socket.socket(socket.AF_UNIX)).connect({folder + "/head"!r})
            print("hung up" if link.recv(1) == b"" else "let in")
        except PermissionError:
            print("denied")
    """
    assert run_script(tmp_path, program).stdout == "denied\n"
    for path in (base, folder, folder + "/head"):
        os.chmod(path, 0o777)
    try:
        assert run_script(tmp_path, program).stdout == "hung up\n"
        joiner = "import tidegate; tidegate.init('auto')"
        refused = subprocess.run([sys.executable, "-c", joiner], capture_output=True, text=True)
        assert "closed to others" in refused.stderr
    finally:
        for path in (base, folder):
            os.chmod(path, 0o700)
    assert all_is_given_back()


def test_task_whose_argument_is_lost_frees_the_gpu_that_makes_it_again(cluster, flag):
    on_gpu, release = tg.remote(num_gpus=1), flag()
    doomed = cluster.add_node(num_gpus=1, labels={"kind": "doomed"})
    made = on_gpu(lambda: np.ones(100_000)).remote()
    tg.wait([made], fetch_local=False)
    cluster.add_node(num_gpus=1)
    busy = on_gpu(release.wait).options(label_selector={"kind": "!doomed"}).remote()
    total = on_gpu(lambda array: array.sum()).options(
        label_selector={"kind": "!doomed"}, max_retries=0
    )
    queued = total.remote(made)
    cluster.remove_node(doomed)
    release.set()
    assert tg.get([busy, queued], timeout=60) == [["set"], 100_000]


def test_restarting_actor_leaves_its_cpu_to_the_task_that_makes_its_argument_again(cluster):
    @tg.remote(num_cpus=1, max_restarts=1, max_task_retries=1)
    class Holder:
        def __init__(self, array):
            self.array = array

        def total(self):
            return self.array.sum()

    doomed = cluster.add_node(num_cpus=1)
    holder = Holder.remote(tg.remote(lambda: np.ones(100_000)).remote())
    assert tg.get(holder.total.remote()) == 100_000
    cluster.add_node(num_cpus=1)
    cluster.remove_node(doomed)
    assert tg.get(holder.total.remote(), timeout=60) == 100_000


def test_lost_items_of_a_dynamic_generator_are_made_again(cluster):
    doomed = cluster.add_node(num_cpus=1)

    @tg.remote(num_returns="dynamic")
    def blocks():
        yield from (np.full(100_000, 1), "small", np.full(100_000, 3), np.full(100_000, 4))

    first, small, _, last = tg.get(blocks.remote())
    del _
    cluster.remove_node(doomed)
    cluster.add_node(num_cpus=1)
    assert (tg.get(last)[0], tg.get(small), tg.get(first)[0]) == (4, "small", 1)
