"""The core rows, written once against Ray's API. `api` is the module tidegate, or ray."""

import numpy as np

from benchmarks.measure import MIB, rate

BATCH, CHAIN = 1000, 200


def increment(number):
    return number + 1


def check(found, expected):
    if found != expected:
        raise AssertionError(f"wrong result: {found!r:.80} instead of {expected!r:.80}")


def measure(api):
    """Yield each row's name and rate."""
    for name, action, operations in actions(api):
        yield name, rate(action, operations)


def actions(api):
    """Yield each row's name, what it does, and how many operations that counts for."""
    task, expected = api.remote(lambda number: number + 1), list(range(1, BATCH + 1))

    @api.remote
    class Counter:
        def increment(self, number):
            return number + 1

        def ends(self, array):
            return int(array[0] + array[-1])

    @api.remote
    class AsyncCounter:
        async def increment(self, number):
            return number + 1

    def one(function):
        return lambda: check(api.get(function.remote(1)), 2), 1

    def many(function):
        def batch():
            check(api.get([function.remote(number) for number in range(BATCH)]), expected)

        return batch, BATCH

    def chain():
        ref = 0
        for _ in range(CHAIN):
            ref = task.remote(ref)
        check(api.get(ref), CHAIN)

    def wait_one_by_one():
        pending, done = [task.remote(number) for number in range(BATCH)], []
        while pending:
            ready, pending = api.wait(pending)
            done += ready
        check(sorted(api.get(done)), expected)

    def put_large():
        large[0] += 1
        array = api.get(api.put(large))
        check((array[0], array[-1], array.size), (large[0], 1, large.size))

    def actor_life():
        actor = Counter.remote()
        check(api.get(actor.increment.remote(1)), 2)
        api.kill(actor)

    def group_life():
        # Small, because Ray backs off for half a second if the last one has not yet come back.
        group = api.util.placement_group([{"CPU": 0.001}])
        check(group.wait(30), True)
        api.util.remove_placement_group(group)

    yield "task", *one(task)
    yield "tasks", *many(task)
    yield "chain", chain, CHAIN
    yield "wait", wait_one_by_one, BATCH
    counter, async_counter, medium = Counter.remote(), AsyncCounter.remote(), np.ones(MIB // 8)
    yield "call", *one(counter.increment)
    yield "calls", *many(counter.increment)
    yield "async", *many(async_counter.increment)
    yield "array", lambda: check(api.get(counter.ends.remote(medium)), 2), 1
    api.kill(counter)
    api.kill(async_counter)
    yield "small", lambda: check(api.get(api.put(7)), 7), 1
    large = np.ones(100 * MIB // 8)
    yield "large", put_large, large.nbytes / 1e9
    yield "group", group_life, 1
    yield "actor", actor_life, 1
