"""What only the embedded engine can tell: lines, arguments, scaling and deadlocks."""

import inspect
import os

import numpy as np
import psutil
import pytest

import tidegate as tg
from tests.support import eventually, printed
from tidegate.cluster_utils import AutoscalingCluster


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


@tg.remote
class Peer:
    def ask(self, other, *rest):
        return tg.get(other.ask.remote(*rest)) if other else "answered"

    def run(self, function, *args):
        return function(*args)

    def keep(self, refs):
        self.refs = refs


def test_each_object_names_the_line_that_made_it(embedded):
    peer, ones = Peer.remote(), tg.remote(lambda: np.ones(100_000))
    made = [
        (tg.put(1), here()),
        (tg.put(np.ones(100_000)), here()),
        (ones.remote(), here()),
        (peer.run.remote(int), here()),
        (peer.run.remote(np.ones, 100_000), here()),
    ]
    for ref, line in made:
        tg.wait([ref])
        assert f"It was made at {line}." in tg.explain(ref.hex())
        assert f"It was made at {line}." in tg.explain(ref)


def test_object_that_its_maker_dropped_names_all_that_keep_it(embedded):
    peer, (ref, line) = Peer.remote(), (tg.put(np.ones(100_000)), here())
    tg.get(peer.keep.remote([ref]))
    outer, object_id = tg.put([ref, bytes(200_000)]), ref.hex()
    del ref
    text = tg.explain(object_id)
    assert f"made at {line}" in text
    assert "a reference in actor Peer" in text
    assert f"its place in object {outer.hex()}" in text
    assert "driver" not in text


def test_chain_of_arguments_is_followed_to_what_holds_it_up(embedded):
    ref = tg.remote(name="first", num_gpus=64)(lambda: 1).remote()
    step = tg.remote(name="step")(lambda _, value: value)
    for _ in range(50):
        ref = step.remote(tg.put(0), ref)
    lines = tg.explain(ref).splitlines()
    assert "waits for reference 2 of 2 among its arguments" in lines[0]
    assert [line.split(" (")[0] for line in lines[2:4]] == [
        "That chain of arguments goes on, and ends at this:",
        "Task first",
    ]
    assert lines[-1] == "No node is coming: this cluster has no autoscaler."


def test_node_says_why_it_stays_and_work_why_no_node_comes():
    types = {"small": {"resources": {"CPU": 1}, "max_workers": 1}}
    with AutoscalingCluster({"CPU": 0}, types, idle_timeout_minutes=0) as cluster:
        cluster.start()
        tg.init(cluster.address)
        kept, line = tg.remote(lambda: np.ones(100_000)).remote(), here()
        tg.wait([kept], fetch_local=False)
        node = tg.nodes()[1]["NodeID"]
        eventually(lambda: "has not been removed: it holds the only" in tg.explain(node))
        assert f"object {kept.hex()} from {line}" in tg.explain(node)
        first, second = (Peer.options(num_cpus=1).remote() for _ in range(2))
        tg.get(first.run.remote(int))
        assert "each is at its max_workers" in tg.explain(second.run.remote(int))


def test_actors_that_wait_on_each_other_are_warned_of_with_the_cycle(embedded, capfd):
    first, second = Peer.remote(), Peer.remote()
    call = first.ask.remote(second, first, None)
    text = printed(capfd, "can never finish")
    assert text.count(first._actor_id.hex()) + text.count(second._actor_id.hex()) == 3
    assert "can never finish" in tg.explain(call)
    tg.kill(first)


@pytest.mark.parametrize("cause", ["a call back", "a resource"])
def test_deadlock_through_a_task_is_warned_of(embedded, capfd, cause):
    peer = Peer.options(num_cpus=2 if cause == "a resource" else 0).remote()
    task = tg.remote(name="middle")(lambda: tg.get(peer.run.remote(int)))
    call = peer.run.remote(lambda: tg.get(task.remote()))
    text = printed(capfd, "can never finish")
    assert "task middle" in text
    assert ("{CPU: 1}, held by actor Peer" in text) == (cause == "a resource")
    assert not tg.wait([call], timeout=0)[0]


def test_long_wait_that_can_end_is_no_deadlock(embedded, flag):
    release, threaded, plain = flag(), Peer.options(max_concurrency=2).remote(), Peer.remote()

    def call_back():
        return tg.get(threaded.run.remote(release.wait))

    call = threaded.run.remote(lambda: tg.get(plain.run.remote(call_back)))
    eventually(lambda: "held up in a get() of a call to actor Peer" in tg.explain(plain))
    release.set()
    assert tg.get(call) == ["set"]
    assert tg.state.snapshot("events").events == []


def test_processes_have_readable_titles(embedded):
    def title():
        return " ".join(psutil.Process().cmdline()).strip()

    assert tg.get(tg.remote(name="crunch")(title).remote()) == "tidegate: worker, crunch"
    assert (
        tg.get(Peer.options(name="a\nb").remote().run.remote(title)) == r"tidegate: actor Peer a\nb"
    )
    node = psutil.Process(tg.state.snapshot("nodes").nodes[0].pid)
    assert (node.cmdline()[0], node.environ()["TMPDIR"]) == ("tidegate: node", os.environ["TMPDIR"])


def test_explaining_an_error_is_not_fetching_it(embedded, capfd):
    ref = tg.remote(lambda: 1 / 0).remote()
    tg.wait([ref])
    tg.explain(ref)
    del ref
    assert "ZeroDivisionError" in printed(capfd, "never fetched").partition("never fetched")[2]
