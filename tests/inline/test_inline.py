"""What the inline engine is for. `tests/conformance` checks that it acts like the others."""

import asyncio
import contextlib
import decimal
import logging
import multiprocessing
import os
import random
import sqlite3
import threading
import traceback
import warnings
from unittest import mock

import numpy as np
import pytest

import tidegate as tg
from tests.support import eventually, marked_processes, run_script
from tidegate.exceptions import (
    ActorDiedError,
    AsyncioActorExit,
    RayTaskError,
    TaskCancelledError,
    TidegateWarning,
)
from tidegate.util.executor import Executor
from tidegate.util.multiprocessing import Pool


@pytest.fixture
def inline():
    tg.init(engine="inline", num_cpus=2)


def price(item):
    raise ConnectionError("The real service was called.")


def doubled_price(item):
    logging.getLogger("shop").warning("Asked for %s", item)
    return 2 * price(item)


class Pricer:
    def __call__(self, item):
        return doubled_price(item)


def in_pool(items):
    with Pool(2) as pool:
        return pool.map(doubled_price, items)


def in_executor(items):
    with Executor(2) as executor:
        return list(executor.map(doubled_price, items))


WAYS = {
    "task": lambda items: tg.get([tg.remote(doubled_price).remote(item) for item in items]),
    "actor": lambda items: tg.get([tg.remote(Pricer).remote().__call__.remote(i) for i in items]),
    "map": lambda items: list(tg.imap(lambda item: doubled_price(item), items)),
    "map of a class": lambda items: list(tg.imap(Pricer, items)),
    "map of references": lambda items: list(tg.imap(doubled_price, map(tg.put, items))),
    "pool": in_pool,
    "executor": in_executor,
}


@pytest.mark.parametrize("way", WAYS)
def test_mocks_and_caplog_see_the_calls(inline, caplog, way):
    items, name = list(range(50)), multiprocessing.current_process().name
    with mock.patch.dict(globals(), price=mock.Mock(side_effect=abs)):
        assert WAYS[way](items) == [2 * item for item in items]
        assert sorted(call.args[0] for call in price.call_args_list) == items
    assert sorted(record.args[0] for record in caplog.records) == items
    assert not marked_processes() and multiprocessing.current_process().name == name


def test_arguments_and_results_are_copies(inline):
    given, kept = [1], [2]
    result = tg.remote(lambda values: (values.append(0), kept)[1]).remote(given)
    tg.get(result).append(0)
    assert (given, kept, tg.get(result)) == ([1], [2], [2])
    assert list(tg.imap(lambda values: values.append(0), [given])) == [None] and given == [1]
    with pytest.raises(TypeError, match="Could not serialize the argument 'value'"):
        tg.remote(lambda value: None).remote(threading.Lock())


def test_an_error_comes_from_get_with_the_calls_own_variables(inline):
    def divide(by):
        return 1 / by

    failed = tg.remote(divide).remote(0)
    with pytest.raises(ZeroDivisionError) as raised:
        tg.get(failed)
    assert isinstance(raised.value, RayTaskError)
    *_, (frame, _) = traceback.walk_tb(raised.tb)
    assert (frame.f_code.co_name, frame.f_locals) == ("divide", {"by": 0})


def test_nested_tasks_and_actors_that_wait_for_each_other_finish():
    tg.init(engine="inline", num_cpus=1)

    @tg.remote
    def depth(levels):
        return levels and 1 + tg.get(depth.remote(levels - 1))

    @tg.remote
    class Player:
        async def play(self, other, left):
            await asyncio.sleep(0)
            own = tg.get_runtime_context().current_actor
            return left and 1 + await other.play.remote(own, left - 1)

    assert tg.get([depth.remote(20), Player.remote().play.remote(Player.remote(), 9)]) == [20, 9]


def test_an_actor_keeps_to_one_thread_and_restarts_afresh(inline):
    @tg.remote(max_restarts=1)
    class Table:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")
            self.db.execute("create table rows (x)")

        def add(self):
            return self.db.execute("insert into rows values (1)").lastrowid

    table = Table.remote()
    assert tg.get([table.add.remote() for _ in range(3)]) == [1, 2, 3]
    tg.kill(table, no_restart=False)
    assert tg.get(table.add.remote()) == 1
    tg.kill(table, no_restart=False)
    with pytest.raises(ActorDiedError):
        tg.get(table.add.remote())


@pytest.mark.parametrize("is_a_map", [False, True])
def test_a_mock_and_a_cache_do_not_reach_each_other(tmp_path, is_a_map):
    def host(_):
        return os.uname().nodename

    def ask(engine, item):
        with tg.init(engine=engine, num_cpus=1):
            if is_a_map:
                return list(tg.imap(host, [item], cache=tmp_path))[0]  # noqa: RUF015
            return tg.get(tg.remote(cache=tmp_path)(host).remote(item))

    real = ask("embedded", "kept")
    with mock.patch("os.uname") as uname, pytest.warns(TidegateWarning, match="cache has no"):
        uname.return_value.nodename = "fake"
        assert [ask("inline", "kept"), ask("inline", "new")] == ["fake", "fake"]
    assert ask("embedded", "new") == real


def arithmetic(divisor):
    return str(decimal.Decimal(1) / divisor), np.geterr()["divide"], str(np.array([1 / divisor]))


async def async_arithmetic(divisor):
    return arithmetic(divisor)


class Arithmetic:
    def of(self, divisor):
        return arithmetic(divisor)


def test_calls_have_the_settings_of_their_callers_thread(inline):
    def each_way():
        actors = [tg.remote(Arithmetic).options(max_concurrency=n).remote() for n in (1, 2)]
        refs = [tg.remote(arithmetic).remote(3), *(actor.of.remote(3) for actor in actors)]
        return {*tg.get(refs), *tg.imap(arithmetic, [3]), *tg.imap(async_arithmetic, [3])}

    with decimal.localcontext(prec=3), np.errstate(divide="raise"), np.printoptions(precision=2):
        assert each_way() == {arithmetic(3)} == {("0.333", "raise", "[0.33]")}
    assert each_way() == {arithmetic(3)}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_map_builds_its_class_once_for_each_worker(inline, workers):
    class Counting:
        count = 0

        def __call__(self, _):
            threading.Event().wait(0.003)  # So that there are many batches.
            self.count += 1
            return self.count

    assert 1 <= list(tg.imap(Counting, range(150), max_workers=workers)).count(1) <= workers


def test_async_work_that_holds_every_cpu_gives_way_to_the_next_stage(inline):
    async def fetch(item):
        return item

    assert list(tg.imap(abs, tg.imap(fetch, range(300), num_cpus=2))) == list(range(300))


def test_a_restored_actor_leaves_the_drivers_generator_alone(inline, tmp_path):
    class Dice:
        def roll(self):
            return random.random()

        def ping(self):
            pass

    dice = tg.remote(checkpoint_dir=tmp_path)(Dice).remote()
    tg.get(dice.roll.remote())
    random.random()
    before = random.getstate()
    tg.kill(dice, no_restart=False)
    tg.get(dice.ping.remote())
    assert random.getstate() == before


def test_each_limit_that_is_not_enforced_is_warned_about_once(inline):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in ("100MiB", "200MiB"):
            limited = tg.remote(max_memory=size, timeout_s=1)(os.getpid)
            assert tg.get(limited.remote()) == os.getpid()
    assert [each.category for each in caught] == [TidegateWarning] * 2
    assert "max_memory" in str(caught[0].message) and "timeout_s" in str(caught[1].message)
    assert {each.filename for each in caught} == {__file__}


def test_a_failure_passes_down_a_long_chain(inline):
    go = threading.Event()
    ref, step = tg.remote(lambda: go.wait() / 0).remote(), tg.remote(abs)
    for _ in range(2000):
        ref = step.remote(ref)
    go.set()
    with pytest.raises(ZeroDivisionError):
        tg.get(ref, timeout=30)


def test_tasks_can_be_cancelled_while_they_use_the_engine(inline):
    leaf, began = tg.remote(os.getpid), threading.Semaphore(0)

    @tg.remote(num_cpus=0)
    def busy():
        began.release()
        while True:
            tg.get([leaf.remote() for _ in range(3)])

    for _ in range(100):
        refs = [busy.remote() for _ in range(3)]
        for _ in refs:
            began.acquire()
        for ref in refs:
            tg.cancel(ref)
        for ref in refs:
            with pytest.raises(TaskCancelledError):
                tg.get(ref, timeout=30)
    eventually(lambda: tg.available_resources().get("CPU") == 2)


def test_a_call_that_a_restart_cuts_short_runs_again(inline, flag):
    began, go = flag(), flag()

    @tg.remote(max_restarts=1, max_task_retries=1)
    class Slow:
        def run(self):
            began.set()
            go.wait()
            return tg.get_runtime_context().was_current_actor_reconstructed

    slow = Slow.remote()
    ref = slow.run.remote()
    began.wait()
    tg.kill(slow, no_restart=False)
    go.set()
    assert tg.get(ref) is True


def test_an_actor_can_exit_from_a_background_task(inline):
    @tg.remote
    class Idle:
        async def leave_soon(self):
            async def leave():
                with contextlib.suppress(AsyncioActorExit):
                    tg.actor.exit_actor()

            self.leaving = asyncio.create_task(leave())

        async def stay(self):
            await asyncio.Event().wait()

    idle = Idle.remote()
    idle.leave_soon.remote()
    with pytest.raises(ActorDiedError, match="exit_actor"):
        tg.get(idle.stay.remote(), timeout=30)


def test_ids_stay_unique_while_randomness_is_patched(inline):
    with mock.patch("os.urandom", bytes):
        assert len({tg.put(None).hex() for _ in range(2)}) == 2


def test_shutdown_ends_the_threads_of_unfinished_calls(inline, flag):
    began, never = flag(), flag()
    tg.remote(lambda: (began.set(), never.wait())).remote()
    began.wait()
    tg.shutdown()
    eventually(lambda: "tidegate-inline" not in [each.name for each in threading.enumerate()])


def test_rays_local_mode_and_the_variable_choose_it(tmp_path):
    run_script(
        tmp_path,
        """
        import os, tidegate.compat

        tidegate.compat.install()
        import ray

        ray.init(local_mode=True)
        assert ray.get(ray.remote(os.getpid).remote()) == os.getpid()
        ray.shutdown()
        os.environ["TIDEGATE_ENGINE"] = "inline"
        assert ray.get(ray.remote(os.getpid).remote()) == os.getpid()
        """,
    )


@pytest.mark.parametrize("engine", ["inline", "embedded"])
def test_patch_of_an_actor_class_reaches_its_actors_and_is_undone(engine):
    class Base:
        def inherited(self):
            return "inherited"

        def overridden(self):
            return "base"

    @tg.remote
    class Shop(Base):
        def overridden(self):
            return "own"

        @staticmethod
        def static():
            return "static"

        @classmethod
        def _private(cls):
            return "private"

        def ask(self):
            return [self.inherited(), self.overridden(), self.static(), self._private()]

    tg.init(engine=engine, num_cpus=2)
    names = ["inherited", "overridden", "static", "_private"]
    declared = dict(vars(Shop.__ray_actor_class__))
    with contextlib.ExitStack() as stack:
        for name in names * 2:
            stack.enter_context(mock.patch.object(Shop, name, lambda self: "patched"))
        assert tg.get(Shop.remote().ask.remote()) == ["patched"] * 4
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(Shop, name, lambda self: "again")
        assert tg.get(Shop.remote().ask.remote()) == ["again"] * 4
    assert tg.get(Shop.remote().ask.remote()) == ["inherited", "own", "static", "private"]
    assert dict(vars(Shop.__ray_actor_class__)) == declared
