"""A local web service that answers after 50 ms, and `imap` beside hand-written asyncio on it."""

import asyncio
import bisect
import contextlib
import functools
import socket
import statistics
import subprocess
import sys
import tempfile
import time

import aiohttp
from aiohttp import web

import tidegate as tg

CALLS, CONCURRENCY, ROUNDS = 10_000, 300, 3


def serve(fd):
    times = []

    async def answer(request):
        times.append(time.monotonic())
        await asyncio.sleep(0.05)
        return web.Response(text=request.match_info["text"])

    async def rates(_):
        most = max(bisect.bisect_left(times, at + 1) - place for place, at in enumerate(times))
        mean = (len(times) - 1) / (times[-1] - times[0])
        times.clear()
        return web.Response(text=f"{mean} {most}")

    app = web.Application()
    app.add_routes([web.get("/rates", rates), web.get("/{text}", answer)])
    web.run_app(app, sock=socket.socket(fileno=fd), backlog=1000, print=None, access_log=None)


@contextlib.contextmanager
def serving():
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as listener:
        fd = listener.fileno()
        server = subprocess.Popen([sys.executable, "-m", __name__, str(fd)], pass_fds=[fd])
        try:
            yield listener.getsockname()[1]
        finally:
            server.kill()
            server.wait()


class Fetch:
    def __init__(self, port):
        connector = aiohttp.TCPConnector(limit=0)
        self.session = aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector)

    async def __call__(self, item):
        async with self.session.get(f"/{item}") as response:
            return await response.text()

    async def aclose(self):
        await self.session.close()


async def by_hand(port, items):
    limit = asyncio.Semaphore(CONCURRENCY)

    async def one(item):
        async with limit:
            return await fetch(item)

    async with contextlib.aclosing(Fetch(port)) as fetch:
        return await asyncio.gather(*map(one, items))


def rows():
    items = [str(number) for number in range(CALLS)]

    def seconds(action, *args, **options):
        began = time.perf_counter()
        assert list(action(*args, **options)) == items
        return time.perf_counter() - began

    with serving() as port, tg.init(num_cpus=2):
        ours = functools.partial(
            tg.imap, functools.partial(Fetch, port), max_concurrency=CONCURRENCY
        )
        assert list(ours(items[:1])) == items[:1]
        turns = []
        for _ in range(ROUNDS):
            theirs_s = seconds(asyncio.run, by_hand(port, items))
            with tempfile.TemporaryDirectory() as folder:
                times = seconds(ours, items), seconds(ours, items, cache=folder)
            turns.append([theirs_s / each for each in times])
        for what, shares in zip(("", ", with a cache"), zip(*turns, strict=True), strict=True):
            share = statistics.median(shares)
            yield (
                f"async calls, of hand-written asyncio's rate{what}",
                f"{share:.0%}",
                "80%",
                share >= 0.8,
            )
        asyncio.run(by_hand(port, ["rates"]))
        assert list(ours(items[:500], rate_limit="100/s")) == items[:500]
        mean, most = map(float, asyncio.run(by_hand(port, ["rates"]))[0].split())
    shown = f"{mean:.1f} a second, and {most:.0f} at most"
    yield 'rate_limit="100/s"', shown, "95 to 105", mean >= 95 and most <= 105


if __name__ == "__main__":
    serve(int(sys.argv[1]))
