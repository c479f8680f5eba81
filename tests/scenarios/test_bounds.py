"""Whatever grows with the load has a bound, and ordinary programs do not end the cluster."""

import os
import signal
import threading

import psutil
import pytest

import tidegate as tg
from tests.embedded.checks import assert_nothing_is_kept
from tests.support import MIB, eventually, marked_processes, printed, run_script, start_script
from tidegate.cluster_utils import Cluster


def stored_bytes():
    return sum(s.used_bytes + s.spilled_bytes for s in tg.memory_summary().stores.values())


class Gate:
    """An actor whose first call holds up all others until the flag is set."""

    def hold(self, flag):
        flag.wait()

    def size(self, data):
        return len(data)

    def make(self, size):
        return bytes(size)

    def total(self, *parts):
        return sum(map(len, parts))

    def open(self, flag):
        flag.set()


@pytest.fixture
def gate(embedded):
    return lambda **options: tg.remote(Gate).options(**options).remote()


@pytest.mark.parametrize("passed", ["by value", "by reference"])
def test_calls_that_wait_do_not_count_against_their_actor(gate, flag, passed):
    actor, go, data = gate(max_memory="100MB"), flag(), bytes(90_000)
    argument = data if passed == "by value" else tg.put(data)
    tg.get(actor.size.remote(b""))
    actor.hold.remote(go)
    refs = [actor.size.remote(argument) for _ in range(2000)]
    go.set()
    assert tg.get(refs) == [90_000] * 2000
    del actor, argument, refs
    assert_nothing_is_kept()


def test_many_tiny_calls_do_not_count_against_their_actor(gate, flag):
    actor, go = gate(max_memory="64MB"), flag()
    tg.get(actor.size.remote(b""))
    actor.hold.remote(go)
    refs = [actor.size.remote(bytes(1500)) for _ in range(50_000)]
    go.set()
    assert tg.get(refs) == [1500] * 50_000


def test_calls_of_many_callers_share_one_bound(gate, flag):
    actor, go, sent = gate(max_memory="64MB"), flag(), flag()
    tg.get(actor.size.remote(b""))
    actor.hold.remote(go)

    @tg.remote(num_cpus=0)
    def call():
        refs = [actor.size.remote(data) for data in [tg.put(bytes(90_000))] * 100]
        sent.set()
        return sum(tg.get(refs))

    totals = [call.remote() for _ in range(20)]
    sent.wait(20)
    go.set()
    assert tg.get(totals) == [9_000_000] * 20


def test_full_lane_holds_up_no_other_concurrency_group(gate, flag):
    actor, go, data = gate(concurrency_groups={"control": 1}), flag(), tg.put(bytes(90_000))
    actor.hold.remote(go)
    refs = [actor.size.remote(data) for _ in range(200)]
    actor.open.options(concurrency_group="control").remote(go)
    assert tg.get(refs, timeout=60) == [90_000] * 200


def test_running_calls_never_hold_back_the_call_that_frees_them(embedded):
    @tg.remote
    class Barrier:
        def __init__(self):
            import asyncio

            self.event = asyncio.Event()

        async def wait(self, data):
            await self.event.wait()

        async def set(self):
            self.event.set()

    barrier, data = Barrier.remote(), tg.put(bytes(90_000))
    refs = [barrier.wait.remote(data) for _ in range(200)]
    assert tg.get([*refs, barrier.set.remote()], timeout=60) == [None] * 201


def test_held_back_calls_reach_a_detached_actor_when_their_driver_leaves(tmp_path, flag):
    with Cluster(True, True, {"num_cpus": 1}) as cluster:
        go = flag()
        methods = {
            "count": 0,
            "add": lambda self, _: setattr(self, "count", self.count + 1),
            "hold": lambda _: go.wait(),
            "read": lambda self: self.count,
        }
        actor = tg.remote(type("Tally", (), methods)).options(name="t", namespace="n").remote()
        actor.hold.remote()
        source = f"""
            import tidegate as tg
            tg.init({cluster.address!r})
            actor = tg.get_actor("t", "n")
            for _ in range(5000):
                actor.add.remote(bytes(1500))
            """
        run_script(tmp_path, source)
        go.set()
        eventually(lambda: tg.get(actor.read.remote()) == 5000)


def test_replies_that_the_caller_does_not_read_go_to_the_store(tmp_path, flag):
    go, made = flag(), flag()
    source = f"""
        import os, signal, time, tidegate as tg
        @tg.remote(max_memory="100MB")
        class Maker:
            def hold(self):
                while not os.path.exists({go.path!r}):
                    time.sleep(0.01)
            def make(self):
                return bytes(90_000)
            def done(self):
                open({made.path!r}, "w").write("set")
        maker = Maker.remote()
        tg.get(maker.make.remote())
        maker.hold.remote()
        refs = [maker.make.remote() for _ in range(1500)]
        maker.done.remote()
        tg.wait([refs[0]], timeout=0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
        print(sum(len(tg.get(ref)) for ref in refs))
        """
    script = start_script(tmp_path, source)
    eventually(lambda: psutil.Process(script.pid).status() == psutil.STATUS_STOPPED)
    go.set()
    try:
        made.wait()
    finally:
        script.send_signal(signal.SIGCONT)
    assert script.communicate(timeout=60) == (f"{1500 * 90_000}\n", "")


@pytest.mark.parametrize("maker", ["put", "actor", "task"])
def test_small_values_past_a_budget_go_to_the_store(gate, maker):
    make = {
        "put": lambda size: tg.put(bytes(size)),
        "actor": gate().make.remote,
        "task": tg.remote(lambda size: bytes(size)).remote,
    }[maker]
    refs = []
    for _ in range(10):
        refs += [make(100_000) for _ in range(100)]
        tg.wait(refs, num_returns=len(refs))
    assert stored_bytes() > 50 * MIB
    assert all(len(tg.get(ref)) == 100_000 for ref in refs)
    refs.clear()
    assert_nothing_is_kept(actors=1)

    def is_inline_again():
        ref = make(100_000)
        return tg.wait([ref]) and not stored_bytes()

    eventually(is_inline_again)


def test_actor_call_with_many_small_arguments(gate):
    actor = gate()
    parts = [tg.put(bytes(100_000)), actor.make.remote(100_000)] * 100
    assert tg.get(actor.total.remote(*parts)) == 200 * 100_000


def test_one_get_of_many_far_objects_takes_few_threads():
    with Cluster(True, True, {"num_cpus": 0}) as cluster:
        cluster.add_node(num_cpus=2)
        make = tg.remote(lambda: bytes(110_000))
        refs = [make.remote() for _ in range(500)]
        tg.wait(refs, num_returns=500, fetch_local=False)
        assert set(map(len, tg.get(refs))) == {110_000}
        # Threads are kept, so their number now is the most that there were.
        assert max(node.num_threads() for node in marked_processes("tidegate-node")) < 25


def test_workers_wait_while_the_driver_does_not_read_their_output(tmp_path):
    source = """
        import os, psutil, signal, tidegate as tg
        @tg.remote
        def chatter():
            os.kill(driver, signal.SIGSTOP)
            # An unbuffered Python that is stopped in the middle of a write drops the rest of it.
            while psutil.Process(driver).status() != psutil.STATUS_STOPPED:
                pass
            for number in range(4000):
                print(number, "x" * 10_000)
        driver = os.getpid()
        tg.get(chatter.remote())
        """
    script = start_script(tmp_path, source)
    eventually(lambda: psutil.Process(script.pid).status() == psutil.STATUS_STOPPED)

    def is_held_up():
        busy = [w for w in marked_processes("tidegate-worker") if "chatter" in str(w.cmdline())]
        before = [w.io_counters().write_chars for w in busy]
        threading.Event().wait(0.5)
        return before == [w.io_counters().write_chars for w in busy] and sum(before)

    try:
        written = eventually(is_held_up)
    finally:
        script.send_signal(signal.SIGCONT)
    out, _ = script.communicate(timeout=60)
    assert written < 20 * MIB
    assert [int(line.split()[2]) for line in out.splitlines()] == list(range(4000))


@pytest.mark.parametrize("hard", [False, True], ids=["soft", "hard"])
def test_driver_at_its_limit_on_open_files_still_reaches_every_actor(tmp_path, hard):
    run_script(
        tmp_path,
        f"""
        import resource, tidegate as tg
        tg.init(num_cpus=1)
        most = 30 if {hard} else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (30, most))
        Actor = tg.remote(type("Actor", (), {{"ping": lambda _: 1}}))
        actors = [Actor.remote() for _ in range(35)]
        assert [tg.get(actor.ping.remote()) for actor in actors * 2] == [1] * 70
        """,
    )


def test_actor_with_no_descriptor_for_a_caller_says_so(embedded):
    @tg.remote
    class Hoarder:
        def hoard(self):
            import resource

            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            self.files = []
            while True:
                try:
                    self.files.append(os.dup(0))
                except OSError:
                    return

        def free(self):
            os.close(self.files.pop())
            os.close(self.files.pop())

        def ping(self):
            return 1

    hoarder = Hoarder.remote()
    tg.get(hoarder.hoard.remote())
    ping = tg.remote(lambda: tg.get(hoarder.ping.remote()))
    with pytest.raises(tg.exceptions.ActorUnavailableError, match="used up its 64 open files"):
        tg.get(ping.remote(), timeout=30)
    tg.get(hoarder.free.remote())
    assert tg.get(ping.remote(), timeout=30) == 1


@pytest.mark.parametrize("where", ["task", "actor", "async actor"])
def test_dropped_generator_with_backpressure_is_closed(embedded, flag, where):
    closed = flag()

    def endless(*_):
        try:
            while True:
                yield 1
        finally:
            closed.set()

    async def endless_async(_):
        for item in endless():
            yield item

    if where == "task":
        function = tg.remote(endless)
    else:
        method = endless if where == "actor" else endless_async
        function = tg.remote(type("Source", (), {"endless": method})).remote().endless
    next(function.options(_generator_backpressure_num_objects=2).remote())
    closed.wait()


def test_dropped_generator_without_backpressure_is_reported(embedded, flag, capfd):
    stop = flag()

    @tg.remote
    def chatter():
        while not stop.lines():
            threading.Event().wait(0.01)
            yield 1

    next(chatter.remote())
    printed(capfd, "chatter() goes on yielding, though its generator was dropped")
    stop.set()


def test_reference_inside_an_error_is_freed_with_it(gate):
    def fail(*_):
        raise ValueError(tg.put(bytes(200_000)))

    actor, other = tg.remote(type("Fails", (), {"fail": fail})).remote(), gate()
    same = tg.remote(lambda value: value)
    for make in (tg.remote(fail).remote, actor.fail.remote):
        for pass_on in (lambda ref: ref, same.remote, other.size.remote):
            ref = same.remote(pass_on(make()))
            tg.wait([ref])
            with pytest.raises(ValueError) as caught:
                tg.get(ref)
            assert len(tg.get(caught.value.cause.args[0])) == 200_000
    del ref, caught
    assert_nothing_is_kept(actors=2)
