"""Seeded mixes of the whole API from many threads and coroutines, under real interrupts.

For more: THREAD_SEEDS=100 make test ARGS=tests/embedded/client/test_threads.py
"""

import asyncio
import concurrent.futures
import gc
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import tidegate as tg
from tests.embedded.checks import assert_nothing_is_kept
from tests.support import eventually, only_process, run_script
from tidegate.api.lifecycle import engine
from tidegate.cluster_utils import Cluster
from tidegate.embedded import wire

SEEDS = range(int(os.environ.get("THREAD_SEEDS", "3")))
STEPS = 150


@pytest.fixture
def quick_switches():
    before, callbacks = sys.getswitchinterval(), gc.callbacks[:]
    sys.setswitchinterval(1e-5)
    gc.callbacks.clear()  # Hypothesis has one, and Python drops an interrupt that lands in it.
    yield
    gc.callbacks[:] = callbacks
    sys.setswitchinterval(before)


def payload(number):
    """A value of a size that depends on the number, from which `number_in` has that again."""
    return np.full([1, 1000, 30_000][number % 3], number)


def number_in(value):
    assert (value == value[0]).all()
    return int(value[0])


@tg.remote
def same(value):
    return value


@tg.remote
def first(refs):
    return tg.get(refs[0])


@tg.remote
def fail(refs):
    raise ValueError(refs)


@tg.remote(_generator_backpressure_num_objects=2)
def repeat(value):
    yield from [value] * 3


class Echo:
    def same(self, value):
        return value

    def first(self, refs):
        return tg.get(refs[0])

    def wrap(self, value):
        return [tg.put(value)]

    def repeat(self, value):
        yield from [value] * 3


class AsyncEcho(Echo):
    async def first(self, refs):
        return await refs[0]


class Mix:
    """Each step turns a reference into another for the same value. Threads share the references."""

    def __init__(self):
        self.actors = [
            tg.remote(Echo).options(name="plain").remote(),
            tg.remote(Echo).options(max_concurrency=50).remote(),
            tg.remote(AsyncEcho).remote(),
        ]
        self.known = [(number, tg.put(payload(number))) for number in range(8)]

    def step(self, rng):
        number, ref = rng.choice(self.known)
        actor = rng.choice(self.actors)
        action = rng.choice(
            [
                lambda: same.remote(ref),
                lambda: first.remote([ref]),
                lambda: tg.put(payload(number)),
                lambda: actor.same.remote(payload(number)),
                lambda: actor.first.remote([tg.put(payload(number))]),
                lambda: actor.same.remote(self.ready(ref)),
                lambda: actor.same.remote(same.remote(payload(number))),
                lambda: tg.get(actor.wrap.remote(payload(number)))[0],
                lambda: tg.get_actor("plain").same.remote(payload(number)),
                lambda: list(repeat.remote(ref))[-1],
                lambda: next(repeat.remote(ref)),
                lambda: list(actor.repeat.remote(payload(number)))[1],
                lambda: self.through_an_error(ref),
                lambda: self.cancelled(actor, ref),
                lambda: tg.put(ref.future().result(60)),
            ]
        )
        made = action()
        self.known[rng.randrange(len(self.known))] = number, made
        return number, made

    @staticmethod
    def ready(ref):
        assert tg.wait([ref], timeout=60)[0]
        return ref

    @staticmethod
    def through_an_error(ref):
        try:
            tg.get(same.remote(fail.remote([ref])))
        except ValueError as error:
            return error.cause.args[0][0]
        raise AssertionError("no error")

    @staticmethod
    def cancelled(actor, ref):
        for doomed in (first.remote([ref]), actor.same.remote(1)):
            tg.cancel(doomed)
            assert tg.wait([doomed], timeout=60)[0]
        return ref

    def run(self, seed):
        rng = random.Random(seed)
        for _ in range(STEPS):
            self.step_and_check(rng)

    def step_and_check(self, rng):
        number, ref = self.step(rng)
        if rng.random() < 0.5:
            assert number_in(tg.get(ref, timeout=60)) == number

    async def run_coroutines(self, seed):
        async def one(rng):
            for _ in range(STEPS // 4):
                number, ref = rng.choice(self.known)
                if rng.random() < 0.3:
                    found = [await item async for item in repeat.remote(ref)]
                else:
                    found = [await rng.choice(self.actors).first.remote([tg.put(await ref)])] * 3
                assert list(map(number_in, found)) == [number] * 3

        await asyncio.gather(*(one(random.Random(f"{seed} {n}")) for n in range(4)))


class Interrupter:
    """Sends the main thread one SIGINT at a time, at random moments."""

    def __init__(self, seed):
        self.caught, self._rng = 0, random.Random(seed)

    def run(self, step):
        main, delay_s = threading.main_thread().ident, self._rng.uniform(0, 0.01)
        go = threading.Lock()
        go.acquire()

        def send():
            with go:
                time.sleep(delay_s)
                signal.pthread_kill(main, signal.SIGINT)

        sender = threading.Thread(target=send)
        sender.start()
        deadline, failure = time.monotonic() + 60, None
        try:
            go.release()
            while time.monotonic() < deadline:
                try:
                    time.sleep(0.01) if failure else step()
                except Exception as error:  # Raised once the interrupt is out of the way.
                    failure = error
            failure = AssertionError("an interrupt was lost")
        except KeyboardInterrupt:
            self.caught += 1
        sender.join()
        if failure is not None:
            raise failure


@pytest.mark.parametrize("seed", SEEDS)
def test_threads_coroutines_and_interrupts_get_right_answers(embedded, quick_switches, seed):
    mix, interrupter, rng = Mix(), Interrupter(seed), random.Random(seed)
    mix.run(-1)  # Python's imports do not survive Ctrl-C.
    with concurrent.futures.ThreadPoolExecutor(7) as pool:
        running = [pool.submit(mix.run, f"{seed} {n}") for n in range(6)]
        running.append(pool.submit(asyncio.run, mix.run_coroutines(seed)))
        while not all(each.done() for each in running):
            interrupter.run(lambda: mix.step_and_check(rng))
        for each in running:
            each.result()
    assert interrupter.caught > 10
    assert [number_in(tg.get(ref)) for _, ref in mix.known] == [number for number, _ in mix.known]
    vars(mix).clear()
    assert_nothing_is_kept()


def test_reference_reaches_the_head_before_the_actor_asks_for_it(embedded):
    actors = [tg.remote(Echo).remote() for _ in range(6)]
    ignore = tg.remote(lambda _: None)

    def call(actor):
        for number in range(40):
            traffic = [ignore.remote(bytes(20_000)) for _ in range(30)]
            refs = [tg.put(number), bytes(200_000)]
            assert tg.get(actor.first.remote(refs)) == number
            tg.get(traffic)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(call, actors))


def test_cancel_during_an_import_leaves_the_module_whole(embedded, flag, tmp_path):
    importing, cancelled = flag(), flag()
    (tmp_path / "slow.py").write_text(
        "import builtins; builtins.began(); builtins.until_cancelled(); builtins.finished = True"
    )

    @tg.remote(max_retries=0)
    def load():
        import builtins

        builtins.began = importing.set
        builtins.until_cancelled = lambda: eventually(tg.get_runtime_context().is_canceled)
        sys.path.append(str(tmp_path))
        try:
            __import__("slow")
            time.sleep(60)
        except KeyboardInterrupt:
            cancelled.set(hasattr(builtins, "finished"))
            raise

    ref = load.remote()
    importing.wait()
    tg.cancel(ref)
    assert cancelled.wait() == ["True"]


def test_many_threads_find_one_actor(embedded, quick_switches):
    actor = tg.remote(Echo).options(name="one").remote()

    def call(number):
        return [tg.get(tg.get_actor("one").same.remote(number)) for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert list(pool.map(call, range(32))) == [[number] * 20 for number in range(32)]
    del actor
    assert_nothing_is_kept()


def test_finalizer_may_use_the_cluster_wherever_it_runs(tmp_path):
    run_script(
        tmp_path,
        """
        import gc, tidegate as tg
        tg.init(num_cpus=2)
        actor = tg.remote(type("Echo", (), {"same": lambda _, value: value})).remote()
        same, answers = tg.remote(lambda value: value), []
        tg.get([same.remote(0), actor.same.remote(0)])

        class Garbage:
            def __init__(self):
                self.circle = self
            def __del__(self):
                answers.append(tg.get([actor.same.remote(1), same.remote(1)]))

        for number in range(600):
            gc.set_threshold(1 + number % 23)
            Garbage()
            assert tg.get([actor.same.remote([number]), same.remote([number])]) == [[number]] * 2
        gc.collect()
        assert answers == [[1, 1]] * 600
        """,
    )


def test_lost_object_holds_up_no_other_future():
    with Cluster(True, True, {"num_cpus": 1}) as cluster:
        far = cluster.add_node(num_cpus=1, resources={"far": 1})
        lost = tg.remote(resources={"far": 1})(lambda: bytes(200_000)).remote()
        tg.wait([lost], fetch_local=False)
        cluster.remove_node(far)
        waiting = lost.future()
        assert same.remote(bytes(200_000)).future().result(30) == bytes(200_000)
        assert not waiting.done()
        cluster.add_node(num_cpus=1, resources={"far": 1})
        assert waiting.result(30) == bytes(200_000)


def test_async_for_ends_though_its_end_has_a_future(embedded, flag):
    seen = flag()

    @tg.remote
    def one_item():
        yield 1
        seen.wait()

    async def read():
        stream = one_item.remote()
        stream.completed().future()
        await anext(stream)
        last = asyncio.ensure_future(anext(stream, "end"))
        await asyncio.sleep(0)
        seen.set()
        return await asyncio.wait_for(last, 30)

    assert asyncio.run(read()) == "end"


@pytest.mark.parametrize("frozen", ["tidegate-head", "tidegate-node"])
def test_get_keeps_its_timeout_while_the_engine_is_frozen(embedded, frozen):
    process = only_process(frozen)
    stored, (foreign,) = tg.put(bytes(200_000)), tg.get(same.remote([same.remote(1)]))
    process.suspend()
    try:
        with pytest.raises(tg.exceptions.GetTimeoutError):
            tg.get([stored, foreign], timeout=0.1)
    finally:
        process.resume()
    assert tg.get([stored, foreign]) == [bytes(200_000), 1]


def test_fault_in_a_handler_fails_every_waiter(embedded, flag, capfd):
    never = flag()
    waiting = tg.remote(lambda: never.wait()).remote().future()
    engine().head.handlers[wire.Result] = lambda _: 1 / 0
    same.remote(1)
    with pytest.raises(tg.exceptions.RaySystemError, match="ZeroDivisionError"):
        waiting.result(30)
    assert "Traceback" in capfd.readouterr().err
