"""A tour of Ray Core, written for Ray. It must print the same on Ray and on tidegate."""

import asyncio
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import ray
from ray.util.placement_group import PlacementGroup, placement_group_table


def show(*values):
    print("=>", *values, flush=True)


def raised(action):
    try:
        action()
    except BaseException as error:
        return type(getattr(error, "cause", error)).__name__


def in_a_child():
    import ray

    return callable(ray.remote) and ray.__name__


@ray.remote(enable_task_events=False)
def square(number):
    return number * number


@ray.remote(num_returns="dynamic")
def pieces(count):
    yield from range(count)


@ray.remote
class Account:
    def __init__(self, balance=0):
        self.balance = balance

    def add(self, amount):
        self.balance += amount
        return self.balance

    @ray.method(num_returns=2)
    def split(self):
        return divmod(self.balance, 10)

    def history(self):
        yield 0
        yield self.balance

    def whoami(self):
        context = ray.get_runtime_context()
        return context.get_actor_name(), context.namespace, sorted(context.get_assigned_resources())

    def leave(self):
        ray.actor.exit_actor()


class Guarded:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()


def tasks_and_objects():
    show(ray.get([square.remote(n) for n in range(4)]), ray.get(square._remote(args=[5])))
    array = ray.get(ray.put(np.arange(200_000)))
    show(array.sum(), array.flags.writeable, isinstance(square.remote(1), ray.ObjectRef))
    dynamic = ray.get(pieces.remote(3))
    show(isinstance(dynamic, ray.DynamicObjectRefGenerator), len(dynamic), ray.get(list(dynamic)))
    show(raised(lambda: ray.get(square.remote("text"))), raised(lambda: square(1)))
    show(ray.get(square.options(resources={"node:__internal_head__": 0.01}).remote(3)))
    show(sorted(ray.util.as_completed([square.remote(n) for n in range(5)], chunk_size=2)))
    show(sorted(ray.util.map_unordered(square, range(7), backpressure_size=3)))
    show(ray.cloudpickle.loads(ray.cloudpickle.dumps(lambda: 7))())

    async def awaited():
        return await asyncio.gather(
            square.remote(2), asyncio.wrap_future(square.remote(3).future())
        )

    show(asyncio.run(awaited()))


def serializers():
    show(raised(lambda: ray.put(Guarded(1))))
    fine, faults = ray.util.inspect_serializability(Guarded(1), print_file=sys.stderr)
    show(fine, [type(fault.obj).__name__ for fault in faults])
    ray.util.register_serializer(Guarded, serializer=lambda g: g.value, deserializer=Guarded)
    show(ray.get(ray.remote(lambda guarded: guarded.value).remote(Guarded(4))))
    ray.util.deregister_serializer(Guarded)
    show(raised(lambda: ray.put(Guarded(1))))


def actors():
    account = Account.options(name="mine", memory=1000).remote(40)
    show(ray.get(account.add.remote(2)), ray.get(account.split.remote()))
    show(ray.get(account.whoami.remote()), isinstance(account, ray.actor.ActorHandle))
    show([ray.get(ref) for ref in account.history.remote()])
    show(ray.get(list(ray.get(account.history.options(num_returns="dynamic").remote()))))
    show(ray.util.list_named_actors(), ray.util.list_named_actors(all_namespaces=True))
    show(raised(lambda: ray.get(account.leave.remote())), raised(lambda: ray.get_actor("other")))

    pool = ray.util.ActorPool([Account.remote(100), Account.remote(100)])
    show(list(pool.map(lambda actor, n: actor.__ray_call__.remote(lambda _: -n), range(5))))
    pool.submit(lambda actor, n: actor.add.remote(n), 1)
    show(pool.has_next(), pool.has_free(), pool.get_next_unordered(), raised(pool.get_next))
    show(raised(lambda: [pool.push(idle := pool.pop_idle()), pool.push(idle)]))


def queues_and_pools():
    from ray._common.test_utils import SignalActor, wait_for_condition
    from ray.util.multiprocessing import Pool
    from ray.util.queue import Queue

    queue = Queue(maxsize=3)
    ray.get(ray.remote(lambda q: q.put_nowait_batch([1, 2, 3])).remote(queue))
    show(queue.full(), len(queue), raised(lambda: queue.put(4, timeout=0.01)), queue.get())
    show(raised(lambda: queue.get_nowait_batch(3)), queue.get_nowait_batch(2), queue.empty())
    show(raised(queue.get_nowait), raised(lambda: queue.get(timeout=-1)))
    queue.shutdown()

    with Pool(2) as pool:
        show(
            pool.map(abs, range(-3, 3)),
            pool.starmap(pow, [(2, 3), (3, 2)]),
            pool.apply(max, (1, 2)),
        )
        show(list(pool.imap(lambda n: n + 1, range(3))), sorted(pool.imap_unordered(str, [2, 1])))
        show(pool.apply_async(len, ("abc",)).get(30))

    signal = SignalActor.remote()
    waiting = ray.remote(lambda: ray.get(signal.wait.remote()) or "went on").remote()
    wait_for_condition(lambda: ray.get(signal.cur_num_waiters.remote()) == 1, timeout=60)
    show(raised(lambda: ray.get(waiting, timeout=0)), ray.get([signal.send.remote(), waiting]))
    show(raised(lambda: wait_for_condition(lambda: False, timeout=0.01, retry_interval_ms=1)))


def groups():
    group = ray.util.placement_group([{"CPU": 1}], name="one")
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0)
    inside = ray.remote(lambda: ray.util.get_current_placement_group().id)
    show(ray.get(inside.options(scheduling_strategy=strategy).remote()) == group.id)
    row = placement_group_table(group)
    show(row["state"], row["bundles"], row["strategy"], PlacementGroup.empty().is_empty)
    ray.util.remove_placement_group(group)
    rule = ray.util.scheduling_strategies
    labelled = rule.NodeLabelSchedulingStrategy({"zone": rule.In("a", "b")})
    show(ray.get(square.options(scheduling_strategy=labelled).remote(6)))


def graphs():
    from ray.dag import InputNode, MultiOutputNode

    total = ray.remote(lambda parts: sum(ray.get(parts["refs"])))
    with InputNode() as given:
        account = Account.bind(square.bind(2))
        account.add.bind(100)
        both = [account.add.bind(given[0]), square.bind(given.side)]
        graph = MultiOutputNode([*both, total.bind({"refs": both})])
    show(ray.get(graph.execute(1, side=3)))
    live = Account.remote(42)
    show(ray.get(square.bind(live.split.bind()[1]).execute()))


def corners():
    @ray.remote
    def half():
        yield 1
        raise KeyError

    for refs in (half.options(num_returns=3), half.options(num_returns="dynamic")):
        refs = refs.remote()
        refs = refs if isinstance(refs, list) else ray.get(refs)
        show([raised(lambda ref=ref: ray.get(ref)) for ref in refs])
    show(ray.get(half.options(num_returns=1).remote()), raised(half.remote().close))
    show(ray.JobID.from_int(258).hex(), ray.ObjectRef.nil().is_nil(), ray.get([], timeout=-1))
    show(ray.util.log_once(1), ray.util.log_once(1), ray.LoggingConfig.from_dict({}).to_dict())


def children():
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            show(method, pool.apply(in_a_child))
    program = "import ray; print(ray.is_initialized())"
    show(subprocess.check_output([sys.executable, "-c", program], text=True).strip())


if __name__ == "__main__":
    children()
    environment = ray.runtime_env.RuntimeEnv(env_vars={"GREETING": "hello"})
    context = ray.init(
        num_cpus=2,
        namespace="tour",
        labels={"zone": "a"},
        runtime_env=environment,
        include_dashboard=False,
        logging_level="ERROR",
        _system_config={"task_retry_delay_ms": 0},
    )
    show(ray.is_initialized(), "address" in context.address_info, ray.cluster_resources()["CPU"])
    show(
        ray.get_runtime_context().runtime_env["env_vars"], ray.get(ray.remote(in_a_child).remote())
    )
    for part in (tasks_and_objects, serializers, actors, queues_and_pools, groups, graphs, corners):
        part()
    ray.shutdown()
    show(ray.is_initialized())
