"""What watching costs the work, and how the commands and the page bear a large cluster."""

import contextlib
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time

import psutil

import tidegate as tg
from benchmarks import measure, rows
from benchmarks.core import ROWS

COMMAND = [sys.executable, "-m", "tidegate"]
DRAW = """() => {
    const start = performance.now();
    show(last);
    document.body.offsetHeight;
    return performance.now() - start;
}"""
READER = """
import sys, time, urllib.request
base, token = sys.argv[1].split("?")
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while True:
    for path in ("page.json", "metrics"):
        direct.open(f"{base}{path}?{token}").read()
    time.sleep(1)
"""


def mapping(function, count):
    return lambda: list(tg.imap(function, range(count), return_exceptions=True))


MAPS = [
    ("a map of 200,000 trivial items", mapping(abs, 200_000), 200_000),
    ("a map of 16 short items", mapping(abs, 16), 16),
    ("a map in which 1 item of 100 fails", mapping(lambda n: 1 / (n % 100), 10_000), 10_000),
]


@contextlib.contextmanager
def started(*command, stdout=subprocess.DEVNULL):
    with subprocess.Popen(command, stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def cost_of(watchers, action, operations):
    """Have the watchers frozen and running for a second each in turn, and compare the work done.

    They refresh once a second, and their timers run on while they are frozen. In shorter turns
    they would do two seconds' work in each watched one.
    """
    done = {True: 0.0, False: 0.0}
    for turn in range(32):
        watched = turn % 4 in (1, 2)
        for watcher in watchers:
            watcher.resume() if watched else watcher.suspend()
        done[watched] += measure.one_round(action, operations, 0.5)
    return done[False] / done[True] - 1


def cost_rows(server, url):
    with (
        started(sys.executable, "-c", READER, url) as reader,
        started(*COMMAND, "status", "--watch") as status,
        started(*COMMAND, "logs", "--follow") as logs,
    ):
        watchers = [psutil.Process(process.pid) for process in (server, reader, status, logs)]
        time.sleep(3)
        labels = {key: label for key, label, *_ in ROWS}
        labels |= {key: key for key, *_ in MAPS}
        for key, action, operations in itertools.chain(rows.actions(tg), MAPS):
            measure.one_round(action, operations, 0.3)
            cost = cost_of(watchers, action, operations)
            yield labels[key], f"{cost:+.1%}", "under 5%", cost < 0.05
        watchers[0].resume()


def seconds_of(*arguments):
    start = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def large_rows(url):
    groups = [tg.util.placement_group([{"CPU": 0.004}]) for _ in range(1000)]
    task = tg.remote(abs)
    refs = [task.remote(number) for number in range(100_000)]
    totals = json.loads(subprocess.check_output([*COMMAND, "status", "--json"]))["totals"]
    rows.check((totals["tasks"], totals["groups"]), (len(refs), len(groups)))
    for arguments in (["status"], ["list", "tasks"], ["explain"]):
        seconds = statistics.median(seconds_of(*arguments) for _ in range(5))
        yield f"tidegate {' '.join(arguments)}", f"{seconds:.2f} s", "1 s", seconds < 1
    if measure.offline() and shutil.which("chromium"):
        from playwright.sync_api import expect, sync_playwright

        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(url)
            expect(page.locator("#totals")).to_contain_text("100,000", timeout=30_000)
            drawn_ms = statistics.median(page.evaluate(DRAW) for _ in range(9))
        yield "drawing the page", f"{drawn_ms:.0f} ms", "100 ms", drawn_ms < 100


def run():
    with (
        tg.init(num_cpus=2),
        started(*COMMAND, "dashboard", "--port", "0", stdout=subprocess.PIPE) as server,
    ):
        url = server.stdout.readline().split()[1]
        measure.show_targets("The cost of being watched", list(cost_rows(server, url)))
        measure.show_targets("With 100,000 tasks and 1,000 groups", list(large_rows(url)))
