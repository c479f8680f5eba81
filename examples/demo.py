"""Count the calls in Python's standard library in parallel, and kill a worker on the way.

To count those of another folder, give its path.
"""

import ast
import os
import signal
import socket
import sys
import sysconfig
import time
import warnings
from collections import Counter
from pathlib import Path

from rich.progress import Progress

import tidegate


def count_calls(path):
    """Return how often a source file calls each plain name."""
    with warnings.catch_warnings(action="ignore"):
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):
            return Counter()
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return Counter(callee.id for callee in calls if isinstance(callee, ast.Name))


@tidegate.remote
def parse(path):
    return count_calls(path), (socket.gethostname(), os.getpid())


@tidegate.remote
class Tally:
    def __init__(self):
        self.counts = Counter()

    def add(self, parsed):
        counts, worker = parsed
        self.counts.update(counts)
        return worker

    def total(self):
        return self.counts


def in_parallel(paths):
    tally = Tally.remote()
    pending = [tally.add.remote(parse.remote(path)) for path in paths]
    killed = False
    with Progress() as progress:
        bar = progress.add_task(f"Parsing {len(paths)} files", total=len(paths))
        while pending:
            (done,), pending = tidegate.wait(pending)
            progress.advance(bar)
            host, worker = tidegate.get(done)
            if not killed and len(pending) <= len(paths) // 2 and host == socket.gethostname():
                os.kill(worker, signal.SIGKILL)
                killed = True
                progress.console.print(f"Halfway: killed worker {worker} with SIGKILL.")
    return tidegate.get(tally.total.remote())


def serially(paths):
    counts = Counter()
    for path in paths:
        counts.update(count_calls(path))
    return counts


def timed(function, paths):
    start = time.perf_counter()
    return function(paths), time.perf_counter() - start


def main():
    library = Path(sys.argv[1] if sys.argv[1:] else sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "tests"}
    paths = [p for p in library.rglob("*.py") if skipped.isdisjoint(p.relative_to(library).parts)]
    counts, parallel_s = timed(in_parallel, paths)
    print("Most called:", ", ".join(f"{name} {n:,}" for name, n in counts.most_common(5)))
    expected, serial_s = timed(serially, paths)
    if counts != expected:
        sys.exit("The parallel and the serial run disagree.")
    cpus = tidegate.cluster_resources()["CPU"]
    print(
        f"Equal to a serial run: {parallel_s:.1f} s on {cpus:.0f} CPUs, against {serial_s:.1f} s."
    )


if __name__ == "__main__":
    main()
