import asyncio
import os
import signal
import threading

import numpy as np
import pytest

import tidegate as tg
from tests.support import embedded_only, eventually, is_running
from tidegate.exceptions import (
    ActorDiedError,
    PendingCallsLimitExceeded,
    RayActorError,
    TaskCancelledError,
)

pytestmark = pytest.mark.one_session


@tg.remote
class Log:
    def __init__(self, *first):
        self.items = list(first)

    def add(self, item):
        self.items.append(item)
        return len(self.items)

    def read(self):
        return self.items

    def run(self, function):
        return function()

    @tg.method(num_returns=2)
    def pair(self):
        return 1, bytes(200_000)

    @staticmethod
    def double(number):
        return 2 * number


def hold(started, release):
    return lambda: (started.set(os.getpid()), release.wait(), "released")[-1]


def test_calls_run_in_the_callers_order():
    log = Log.remote(tg.put("first"))
    for number in range(1000):
        log.add.remote(number)
    assert tg.get(log.read.remote()) == ["first", *range(1000)]


def test_call_that_waits_for_an_argument_keeps_its_place(flag):
    log, release = Log.remote(), flag()
    log.add.remote(tg.remote(hold(flag(), release)).remote())
    log.add.remote("second")
    other = tg.remote(lambda: tg.get(log.add.remote("other caller"))).remote()
    assert tg.get(other) == 1
    release.set()
    assert tg.get(log.read.remote()) == ["other caller", "released", "second"]


def test_results_of_calls_feed_tasks_and_other_calls():
    log = Log.remote()
    big = log.run.remote(lambda: np.ones(200_000))
    chained = log.add.remote(log.add.remote(tg.remote(lambda array: array.sum()).remote(big)))
    assert tg.get(tg.remote(lambda number: -number).remote(chained)) == -2
    assert tg.get(log.read.remote()) == [200_000, 1]


def test_method_options_and_static_methods():
    log = Log.remote()
    assert tg.get(log.pair.remote()) == [1, bytes(200_000)]
    assert tg.get(log.pair.options(num_returns=1).remote())[0] == 1
    assert tg.get(log.double.remote(4)) == 8
    assert tg.get(log.__ray_ready__.remote()) is True
    assert tg.get(log.__ray_call__.remote(lambda self, extra: [*self.items, extra], 1)) == [1]


def test_wrong_method_or_arguments_fail_at_the_call():
    log = Log.remote()
    with pytest.raises(AttributeError, match="Did you mean 'read'"):
        log.reed.remote()
    with pytest.raises(TypeError, match="Did you mean 'item'"):
        log.add.remote(iten=1)


def test_actor_survives_an_error_in_a_method():
    log = Log.remote("kept")
    failed = log.run.remote(lambda: 1 / 0)
    for ref in (failed, log.add.remote(failed)):
        with pytest.raises(ZeroDivisionError):
            tg.get(ref)
    assert tg.get(log.read.remote()) == ["kept"]


def test_constructor_error_reaches_callers():
    @tg.remote(max_restarts=1)
    class Broken:
        def __init__(self):
            raise OSError("no disk today")

        def use(self):
            return 1

    broken = Broken.remote()
    with pytest.raises(ActorDiedError, match="no disk today"):
        tg.get(broken.use.remote())


def test_named_actor_is_found_until_it_dies():
    log = Log.options(name="log").remote("first")
    assert tg.get(tg.remote(lambda: tg.get(tg.get_actor("log").read.remote())).remote()) == [
        "first"
    ]
    assert Log.options(name="log", get_if_exists=True).remote("second") == log
    with pytest.raises(ValueError, match="taken"):
        Log.options(name="log").remote()
    elsewhere = Log.options(name="log", namespace="elsewhere").remote()
    assert tg.get_actor("log", namespace="elsewhere") == elsewhere != log
    tg.kill(log)
    with pytest.raises(ActorDiedError):
        tg.get(log.read.remote())
    with pytest.raises(ValueError, match="Failed to look up"):
        tg.get_actor("log")


def test_actor_ends_after_its_last_handle_and_call(flag):
    started, release = flag(), flag()
    log = Log.options(num_cpus=2).remote()
    last = log.run.remote(hold(started, release))
    del log
    (pid,) = started.wait()
    release.set()
    assert tg.get(last) == "released"
    eventually(lambda: not is_running(pid))
    eventually(lambda: tg.available_resources().get("CPU") == 2)


def test_handle_inside_an_object_keeps_the_actor():
    boxed = tg.put([Log.remote("alive")])
    assert tg.get(tg.remote(lambda box: tg.get(box[0].read.remote())).remote(boxed)) == ["alive"]


def test_killed_actor_restarts_as_often_as_allowed():
    log = Log.options(max_restarts=1, max_task_retries=-1).remote("fresh")
    tg.get(log.add.remote("lost"))
    os.kill(tg.get(log.run.remote(os.getpid)), signal.SIGKILL)
    restarted = log.run.remote(lambda: tg.get_runtime_context().was_current_actor_reconstructed)
    assert tg.get([log.read.remote(), restarted]) == [["fresh"], True]
    os.kill(tg.get(log.run.remote(os.getpid)), signal.SIGKILL)
    with pytest.raises(ActorDiedError):
        tg.get(log.read.remote())


def test_interrupted_call_fails_without_max_task_retries(flag):
    started = flag()
    log = Log.options(max_restarts=1).remote()
    running = log.run.remote(hold(started, flag()))
    started.wait()
    tg.kill(log, no_restart=False)
    with pytest.raises(RayActorError):
        tg.get(running)
    assert tg.get(log.add.options(max_task_retries=-1).remote("again")) == 1


def test_interrupted_calls_are_sent_again_in_order(engine, flag):
    started, release = flag(), flag()
    retries = 1 if engine == "embedded" else -1  # Ray uses them up while the actor restarts.
    log = Log.options(max_restarts=1, max_task_retries=retries).remote()
    log.run.remote(hold(started, release))
    for number in range(20):
        log.add.remote(number)
    os.kill(int(started.wait()[0]), signal.SIGKILL)
    started.wait(2)
    release.set()
    eventually(lambda: sorted(tg.get(log.read.remote())) == list(range(20)))
    embedded_only(engine, "calls that are sent again lose their order")
    assert tg.get(log.read.remote()) == list(range(20))


def test_method_is_retried_on_chosen_exceptions(flag):
    tries, log = flag(), Log.remote()
    flaky = log.run.options(max_task_retries=2, retry_exceptions=[ZeroDivisionError])
    assert tg.get(flaky.remote(lambda: (tries.set(), 6 // (len(tries.lines()) // 3))[1])) == 6


def test_exit_actor_ends_it_for_good(flag):
    log, goodbye = Log.options(max_restarts=3).remote(), flag()

    def leave():
        import atexit

        atexit.register(goodbye.set)
        tg.actor.exit_actor()

    before, leaving, after = log.add.remote(1), log.run.remote(leave), log.add.remote(2)
    assert tg.get(before) == 1
    for ref in (leaving, after):
        with pytest.raises(ActorDiedError):
            tg.get(ref)
    goodbye.wait()


def test_max_pending_calls_refuses_more(flag):
    log, release = Log.options(max_pending_calls=2).remote(), flag()
    refs = [log.run.remote(hold(flag(), release)), log.add.remote(1)]
    with pytest.raises(PendingCallsLimitExceeded):
        log.add.remote(2)
    release.set()
    tg.get(refs)
    assert tg.get(log.add.remote(3)) == 2


def test_threaded_actor_runs_calls_side_by_side():
    @tg.remote(max_concurrency=3)
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            return self.barrier.wait(30)

    meeting = Meeting.remote()
    assert sorted(tg.get([meeting.meet.remote() for _ in range(6)])) == [0, 0, 1, 1, 2, 2]


@tg.remote
class Gate:
    def __init__(self):
        self.open, self.inside, self.most = asyncio.Event(), 0, 0

    async def enter(self, started=None):
        self.inside += 1
        self.most = max(self.most, self.inside)
        if started:
            started.set()
        await self.open.wait()
        self.inside -= 1
        return self.most

    async def brief(self):
        asyncio.get_running_loop().call_later(0.01, self.open.set)
        self.open.clear()
        return await self.enter()

    async def relay(self, refs):
        return await refs[0]

    def release(self):
        self.open.set()


def test_async_actor_interleaves_calls(flag):
    gate, started = Gate.remote(), flag()
    entered = [gate.enter.remote(started) for _ in range(10)]
    started.wait(10)
    assert tg.get(gate.relay.remote([gate.release.remote()])) is None
    assert tg.get(entered) == [10] * 10


def test_max_concurrency_bounds_an_async_actor():
    gate = Gate.options(max_concurrency=2).remote()
    assert max(tg.get([gate.brief.remote() for _ in range(10)])) <= 2


def test_running_async_call_is_cancelled(flag):
    gate, started = Gate.remote(), flag()
    ref = gate.enter.remote(started)
    started.wait()
    with pytest.raises(ValueError, match="force"):
        tg.cancel(ref, force=True)
    tg.cancel(ref)
    with pytest.raises(TaskCancelledError):
        tg.get(ref)


def test_queued_call_is_cancelled_without_running(engine, flag):
    embedded_only(engine, "a call that is cancelled while queued may still run")
    log, started, release = Log.remote(), flag(), flag()
    log.run.remote(hold(started, release))
    started.wait()
    queued = log.add.remote("never")
    tg.cancel(queued)
    tg.wait([queued], timeout=2)
    release.set()
    with pytest.raises(TaskCancelledError):
        tg.get(queued)
    assert tg.get(log.read.remote()) == []


@pytest.mark.parametrize("kind", ["threads", "async"])
def test_concurrency_group_is_served_while_the_default_is_busy(flag, kind):
    class Busy:
        def work(self, started, release):
            return hold(started, release)()

        @tg.method(concurrency_group="health")
        def ping(self):
            return "pong"

    class AsyncBusy(Busy):
        async def other(self):
            return None

    cls = tg.remote(concurrency_groups={"health": 1})(Busy if kind == "threads" else AsyncBusy)
    busy, started, release = cls.remote(), flag(), flag()
    working = busy.work.remote(started, release)
    started.wait()
    assert tg.get(busy.ping.remote(), timeout=30) == "pong"
    release.set()
    assert tg.get(working) == "released"


def test_actor_can_call_itself_through_its_context():
    log = Log.options(name="me").remote()

    def introspect():
        context = tg.get_runtime_context()
        context.current_actor.add.remote("from myself")
        return context.get_actor_name(), context.get_actor_id()

    assert tg.get(log.run.remote(introspect)) == ("me", log._actor_id.hex())
    eventually(lambda: tg.get(log.read.remote()) == ["from myself"])


def test_get_if_exists_says_when_the_actor_runs_other_code(recwarn):
    def version(answer):
        return tg.remote(name="versioned", get_if_exists=True)(type("A", (), {"answer": answer}))

    first = version(lambda _: 1).remote()
    assert version(lambda _: 1).remote() == first
    assert not [each for each in recwarn if "other code" in str(each.message)]
    with pytest.warns(UserWarning, match="'versioned' that runs other code"):
        assert tg.get(version(lambda _: 2).remote().answer.remote()) == 1
    tg.kill(first)
