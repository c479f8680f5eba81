"""The core rows on the runtimes with another API, where they can do them."""

import asyncio
from concurrent.futures import ProcessPoolExecutor, as_completed

import numpy as np

from benchmarks.measure import MIB, rate
from benchmarks.rows import BATCH, CHAIN, check, increment

EXPECTED = list(range(1, BATCH + 1))


def futures_rows(submit, gather, each_done):
    def batch():
        return [submit(increment, number) for number in range(BATCH)]

    yield "task", rate(lambda: check(submit(increment, 1).result(), 2), 1)
    yield "tasks", rate(lambda: check(gather(batch()), EXPECTED), BATCH)
    yield "wait", rate(lambda: check(sorted(gather(list(each_done(batch())))), EXPECTED), BATCH)


def pool():
    with ProcessPoolExecutor(2) as executor:
        yield from futures_rows(executor.submit, lambda fs: [f.result() for f in fs], as_completed)


class Counter:
    def increment(self, number):
        return number + 1

    def ends(self, array):
        return int(array[0] + array[-1])


def dask():
    import distributed

    options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}
    with distributed.Client(n_workers=2, **options) as client:

        def submit(function, number):
            return client.submit(function, number, pure=False)

        def chain():
            future = 0
            for _ in range(CHAIN):
                future = submit(increment, future)
            check(future.result(), CHAIN)

        def calls():
            check([f.result() for f in [actor.increment(n) for n in range(BATCH)]], EXPECTED)

        yield from futures_rows(submit, client.gather, distributed.as_completed)
        yield "chain", rate(chain, CHAIN)
        actor, medium = client.submit(Counter, actor=True).result(), np.ones(MIB // 8)
        yield "call", rate(lambda: check(actor.increment(1).result(), 2), 1)
        yield "calls", rate(calls, BATCH)
        yield "array", rate(lambda: check(actor.ends(medium).result(), 2), 1)


def xoscar():
    import xoscar as xo
    from xoscar.backends.allocate_strategy import ProcessIndex

    from benchmarks.xoscar_actor import XoscarCounter

    async def start():
        started = await xo.create_actor_pool("127.0.0.1", n_process=2)
        await started.start()
        where = {"address": started.external_address, "allocate_strategy": ProcessIndex(1)}
        return started, await xo.create_actor(XoscarCounter, **where)

    async def repeat(method, argument):
        for _ in range(100):
            check(await method(argument), 2)

    async def batch():
        check(await asyncio.gather(*map(actor.increment, range(BATCH))), EXPECTED)

    with asyncio.Runner() as runner:
        run, medium = runner.get_loop().run_until_complete, np.ones(MIB // 8)
        actors, actor = run(start())
        yield "call", rate(lambda: run(repeat(actor.increment, 1)), 100)
        yield "calls", rate(lambda: run(batch()), BATCH)
        yield "array", rate(lambda: run(repeat(actor.ends, medium)), 100)
        run(actors.stop())
