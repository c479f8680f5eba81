"""Corners of the API where a program that was written for Ray would notice a difference."""

import asyncio
import functools
import os
import pickle
import sys
import threading
import time

import pytest

import tidegate as tg
from tests.support import eventually
from tidegate.dag import InputNode, MultiOutputNode
from tidegate.exceptions import (
    ActorDiedError,
    RayTaskError,
    TaskCancelledError,
    TidegateWarning,
    WorkerCrashedError,
)
from tidegate.util import scheduling_strategies as rules
from tidegate.util.queue import Empty, Full, Queue


def twice_over(call):
    return lambda args, kwargs: call([args[0], args[0]], kwargs)


@tg.remote(max_restarts=1)
class Odd:
    def __init__(self):
        self.count = 7
        self.started_in = tg.get_runtime_context().get_task_function_name()

    def __getattr__(self, name):
        raise KeyError(name)

    def attribute(self, name):
        return vars(self)[name]

    constructor = functools.partialmethod(attribute, "started_in")

    def count(self):
        return self.count

    def add(self, left, right):
        return left + right

    add.__ray_invocation_decorator__ = twice_over

    def pair(self):
        return [tg.get_runtime_context().get_task_id()] * 2

    pair.__ray_num_returns__ = 2

    @tg.method
    def wait(self, flag):
        flag.wait()

    def exit_from_a_thread(self):
        thread = threading.Thread(target=tg.actor.exit_actor)
        thread.start()
        thread.join()
        return "answered"


def test_odd_methods_and_an_exit_from_a_thread(engine, flag):
    odd, release = Odd.remote(), flag()
    assert "count" in dir(Odd)
    assert tg.get([odd.count.remote(), odd.add.remote(4)]) == [7, 8]
    assert tg.get(odd.__ray_ready__.remote())
    assert tg.get(odd.constructor.remote()) == f"{__name__}.Odd.__init__"
    _, second = odd.pair.remote()
    (passed_on,) = tg.get(tg.put([second]))
    assert second.task_id().hex() == passed_on.task_id().hex() == tg.get(second)
    if engine == "embedded":  # On Ray, even this group waits for a plain actor's call.
        odd.wait.remote(release)
    assert tg.get(odd.count.options(concurrency_group="_ray_system").remote()) == 7
    release.set()
    last = odd.exit_from_a_thread.remote()
    if engine == "embedded" or sys.modules["ray"].__version__ != "2.52.0":
        assert tg.get(last) == "answered"
    eventually(lambda: tg.util.state.get_actor(odd._actor_id).state == "DEAD")
    with pytest.raises(ActorDiedError) as caught:
        tg.get(odd.count.remote())
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.actor_id, error.actor_init_failed) == (odd._actor_id.hex(), False)


@tg.remote
class Awaiting:
    async def __init__(self, divisor):
        await asyncio.sleep(0)
        self.loop, self.share = asyncio.get_running_loop(), 1 / divisor

    def look(self):
        return self.share, self.loop is asyncio.get_running_loop()

    def exit_when(self, flag):
        threading.Thread(target=lambda: (flag.wait(), tg.actor.exit_actor())).start()


def test_constructor_may_be_async(flag):
    good, bad, idle = Awaiting.remote(2), Awaiting.remote(0), flag()
    assert tg.get(good.look.remote()) == (0.5, True)
    with pytest.raises(ActorDiedError, match="ZeroDivisionError") as caught:
        tg.get(bad.look.remote())
    assert (caught.value.actor_id, caught.value.actor_init_failed) == (bad._actor_id.hex(), True)
    tg.get(good.exit_when.remote(idle))
    idle.set()
    eventually(lambda: tg.util.state.get_actor(good._actor_id).state == "DEAD")


def test_child_can_leave_the_group_that_captures_it():
    group = tg.util.placement_group([{"CPU": 1}])
    where = tg.remote(num_cpus=0)(lambda: tg.util.get_current_placement_group())
    ways = [{}, {"placement_group": None}, {"placement_group_capture_child_tasks": False}]
    parent = tg.remote(lambda: tg.get([where.options(**way).remote() for way in ways]))
    inside = rules.PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    assert tg.get(parent.options(scheduling_strategy=inside).remote()) == [group, None, None]
    tg.util.remove_placement_group(group)


def test_environment_sets_the_default_of_max_retries(flag, monkeypatch):
    tries = flag()
    dies = tg.remote(lambda: (tries.set(), os._exit(1)))
    monkeypatch.setenv("RAY_TASK_MAX_RETRIES", "many")
    with pytest.raises(ValueError, match="RAY_TASK_MAX_RETRIES"):
        dies.remote()
    monkeypatch.setenv("RAY_TASK_MAX_RETRIES", "0")
    with pytest.raises(WorkerCrashedError):
        tg.get(dies.remote())
    assert len(tries.lines()) == 1


@pytest.mark.not_on_ray
def test_tasks_that_read_ready_objects_need_no_more_workers():
    refs = [tg.put(bytes(size)) for size in (10, 1 << 20)]
    readers = [
        tg.remote(lambda refs: tg.get(refs) and os.getpid()),
        tg.remote(lambda refs: tg.wait(refs, num_returns=2) and os.getpid()),
    ]
    assert len(set(tg.get([reader.remote(refs) for reader in readers * 100]))) <= 2


@pytest.mark.not_on_ray
def test_placeholder_is_never_taken_for_an_object():
    nil = tg.ObjectRef.nil()
    assert nil.is_nil()
    assert nil == pickle.loads(pickle.dumps(nil)) != tg.ObjectRef.from_random()
    for use in (lambda: tg.get(nil), lambda: tg.wait([nil])):
        with pytest.raises(ValueError, match="never has a value"):
            use()


def test_context_names_the_function_whatever_the_call_is_named():
    def whose():
        return tg.get_runtime_context().get_task_function_name()

    named = tg.remote(whose).options(name="other").remote()
    actor = tg.remote(type("Asker", (), {"ask": lambda _: whose(), "__module__": "app"})).remote()
    assert tg.get([named, actor.ask.remote()]) == [f"{__name__}.whose", "app.Asker.ask"]
    assert whose() is None
    assert os.path.isdir(tg.get_runtime_context().get_temp_dir())


def test_label_rules_and_fallbacks_reach_the_scheduler():
    here = {"ray.io/node-id": tg.get_runtime_context().get_node_id()}
    by_rule = rules.NodeLabelSchedulingStrategy(
        {"ray.io/node-id": rules.Exists(), "zone": rules.DoesNotExist()}, soft={"a": rules.In("b")}
    )
    fallback = {"label_selector": {"zone": "a"}, "fallback_strategy": [{"label_selector": here}]}
    run = tg.remote(abs)
    refs = [run.options(**way).remote(-1) for way in ({"scheduling_strategy": by_rule}, fallback)]
    assert tg.get(refs) == [1, 1]
    nowhere, placed = (
        tg.util.placement_group([{"CPU": 1}], bundle_label_selector=[labels])
        for labels in ({"zone": "a"}, here)
    )
    assert placed.wait(60)
    assert not nowhere.wait(0.1)
    for group in (nowhere, placed):
        tg.util.remove_placement_group(group)


@pytest.mark.not_on_ray
def test_state_is_summarized_and_output_can_be_fetched():
    state, odd, kept = tg.util.state, Odd.remote(), tg.put(bytes(1 << 20))
    tg.get([tg.remote(abs).remote(-1), odd.__ray_call__.remote(lambda _: print("one\ntwo"))])
    assert state.summarize_tasks()["cluster"]["summary"]["abs"]["state_counts"] == {"FINISHED": 1}
    assert state.summarize_actors()["cluster"]["summary"]["Odd"]["state_counts"] == {"ALIVE": 1}
    by_line = state.summarize_objects()["cluster"]["summary"]
    assert round(by_line[kept.call_site()]["total_size_mb"]) == 1
    eventually(lambda: list(state.get_log(actor_id=odd._actor_id.hex())) == ["one\ntwo\n"])
    (name,) = state.list_logs()["worker_out"]
    assert list(state.get_log(filename=name, tail=1)) == ["two\n"]


@pytest.mark.not_on_ray
def test_long_graph_runs_and_a_step_cannot_be_sent():
    step, add_one = InputNode(), tg.remote(lambda number: number + 1)
    for _ in range(1500):
        step = add_one.bind(step)
    assert tg.get(step.execute(0)) == 1500
    with pytest.raises(TypeError, match="step of a graph"):
        add_one.remote(step)
    with pytest.raises(ValueError, match="one InputNode"):
        MultiOutputNode([step, InputNode()]).execute(0)


def test_a_dead_actors_result_as_an_argument_gives_a_task_error_too():
    @tg.remote
    class Echo:
        def echo(self, value):
            return value

    dead, other = Echo.remote(), Echo.remote()
    tg.get(dead.echo.remote(1))
    tg.kill(dead)
    eventually(lambda: dead.echo.remote(1).future().exception())
    lost = dead.echo.remote(1)
    with pytest.raises(ActorDiedError) as direct:
        tg.get(lost)
    assert not isinstance(direct.value, RayTaskError)
    for user in (tg.remote(lambda value: value), other.echo):
        with pytest.raises(RayTaskError) as passed_on:
            tg.get(user.remote(lost))
        assert isinstance(passed_on.value, ActorDiedError)


def test_a_cancelled_generator_raises_a_task_error_too():
    @tg.remote
    def count():
        for number in range(3000):
            yield number
            time.sleep(0.01)

    items = count.remote()
    assert tg.get(next(items)) == 0
    tg.cancel(items)
    with pytest.raises(RayTaskError) as raised:
        for item in items:
            tg.get(item)
    assert isinstance(raised.value, TaskCancelledError)


def test_a_running_task_of_a_removed_group_counts_as_crashed(flag):
    began, never = flag(), flag()
    group = tg.util.placement_group([{"CPU": 1}])
    inside = rules.PlacementGroupSchedulingStrategy(group)
    stay = tg.remote(lambda: (began.set(), never.wait()))
    running = stay.options(scheduling_strategy=inside, max_retries=0).remote()
    began.wait()
    tg.util.remove_placement_group(group)
    with pytest.raises(WorkerCrashedError):
        tg.get(running)


def test_a_strategy_takes_default_as_its_group():
    anywhere = rules.PlacementGroupSchedulingStrategy("default")
    assert tg.get(tg.remote(abs).options(scheduling_strategy=anywhere).remote(-1)) == 1


def test_a_task_may_use_another_librarys_class_with_the_name_of_ours():
    other = type("RemoteFunction", (), {"value": 7})()
    assert tg.get(tg.remote(lambda: other.value).remote()) == 7


def test_a_references_private_callback_gets_the_value_or_the_error():
    heard, invert = [], tg.remote(lambda x: 1 / x)
    for count, given in enumerate((2, 0), 1):
        invert.remote(given)._on_completed(heard.append)
        eventually(lambda count=count: len(heard) == count)
    assert heard[0] == 0.5 and isinstance(heard[1], ZeroDivisionError)


def test_an_async_method_that_cancels_itself_counts_as_cancelled():
    @tg.remote
    class Quitter:
        async def quit(self):
            inner = asyncio.ensure_future(asyncio.sleep(60))
            inner.cancel()
            await inner

        async def items(self):
            yield 1
            raise asyncio.CancelledError

    quitter = Quitter.remote()
    first, last = quitter.items.remote()
    assert tg.get(first) == 1
    for ref in (quitter.quit.remote(), last):
        with pytest.raises(TaskCancelledError) as caught:
            tg.get(ref)
        assert isinstance(caught.value, RayTaskError)


def test_a_queues_timeouts_and_batches_raise_task_errors_too():
    queue = Queue(1)

    def classes(call, *args, **kwargs):
        with pytest.raises((Empty, Full)) as caught:
            call(*args, **kwargs)
        return [kind for kind in (Empty, Full, RayTaskError) if isinstance(caught.value, kind)]

    assert classes(queue.get_nowait) == [Empty]
    assert classes(queue.get, timeout=0.01) == [Empty, RayTaskError]
    assert classes(queue.get_nowait_batch, 1) == [Empty, RayTaskError]
    queue.put(1)
    assert classes(queue.put_nowait, 2) == [Full]
    assert classes(queue.put, 2, timeout=0.01) == [Full, RayTaskError]
    assert classes(queue.put_nowait_batch, [2]) == [Full, RayTaskError]


def test_a_reference_is_made_from_the_id_of_one_that_this_process_holds():
    same, odd = tg.remote(lambda value: value), Odd.remote()
    for id_of in (lambda ref: bytes.fromhex(ref.hex()), tg.ObjectRef.binary):
        for ref in (tg.put(7), same.remote(7), odd.attribute.remote("count")):
            made = tg.ObjectRef(id_of(ref))
            assert made == ref and hash(made) == hash(ref)
            assert tg.get([made, same.remote(made)]) == [7, 7]
    unknown = tg.ObjectRef(b"a" * 28)
    assert unknown == tg.ObjectRef(unknown.binary())
    with pytest.raises(ValueError, match="no reference in this process"):
        tg.get(unknown)
    with pytest.raises(ValueError, match="too short"):
        tg.ObjectRef(b"abc")


def test_an_unknown_entry_of_a_runtime_env_is_only_warned_about():
    with pytest.warns(TidegateWarning, match="'MY_MODE' has no effect"):
        assert tg.get(tg.remote(runtime_env={"MY_MODE": "1"})(lambda: 1).remote()) == 1
