"""Each queue at a usual load and at ten times that, in a program under a cap on its memory."""

import collections
import contextlib
import ctypes
import os
import subprocess
import sys
import time

import psutil

import tidegate as tg
from benchmarks import measure
from benchmarks.measure import MIB
from tidegate._os.meminfo import anonymous_bytes

CAP_BYTES = 400 * MIB
"""For the private memory of all of a program's processes. The store's 50 MB come on top."""
TIMEOUT_S = 180
PARTS = {"tidegate-head": "head", "tidegate-node": "node", "tidegate-worker": "workers"}


def start(**options):
    tg.init(num_cpus=2, object_store_memory="50MB", **options)


def stop_reading(seconds):
    ctypes.PyDLL(None).sleep(seconds)  # It keeps the GIL, as a long call of C code may.


class Sink:
    def nap(self, seconds):
        time.sleep(seconds)

    def size(self, data):
        return len(data)

    def make(self, size):
        return bytes(size)


def sink():
    start()
    actor = tg.remote(max_memory="100MB")(Sink).remote()
    tg.get(actor.nap.remote(0))
    return actor


def check_sizes(refs, size):
    assert all(len(tg.get(ref)) == size for ref in refs)


def queued_calls(count, size=90_000):
    actor = sink()
    actor.nap.remote(3)
    assert tg.get([actor.size.remote(bytes(size)) for _ in range(count)]) == [size] * count


def tiny_calls(count):
    queued_calls(count, 10)


def unread_replies(count):
    actor = sink()
    actor.nap.remote(1)
    refs = [actor.make.remote(90_000) for _ in range(count)]
    stop_reading(4)
    check_sizes(refs, 90_000)


def queued_arguments(count):
    start()
    naps = [tg.remote(lambda: time.sleep(3)).remote() for _ in range(2)]
    size = tg.remote(lambda data: len(data))
    assert tg.get([size.remote(bytes(90_000)) for _ in range(count)] + naps)[0] == 90_000


def small_results(count):
    start()
    make = tg.remote(lambda: bytes(100_000))
    refs = [make.remote() for _ in range(count)]
    tg.wait(refs, num_returns=count)
    check_sizes(refs, 100_000)


def small_puts(count):
    start()
    check_sizes([tg.put(bytes(100_000)) for _ in range(count)], 100_000)


def unread_items(count):
    start()
    stream = tg.remote(lambda: (yield from [bytes(100_000)] * count)).remote()
    tg.get(stream.completed())
    check_sizes(stream, 100_000)


class Weighed:
    """Takes room on its way, and arrives as a number."""

    def __init__(self, size):
        self.size = size

    def __reduce__(self):
        return len, (bytes(self.size),)


def many_arguments(count):
    start()
    total = tg.remote(lambda *sizes: sum(sizes))
    assert tg.get(total.remote(*[tg.put(Weighed(100_000))] * count)) == count * 100_000


def output(count):
    start()
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    ref = tg.remote(lambda: any(print("x" * 10_000) for _ in range(count))).remote()
    stop_reading(4)
    assert tg.get(ref) is False


def lineage(count):
    start()
    state = tg.put(bytes(200_000))
    for _ in range(count):
        state = tg.remote(lambda data, _=os.urandom(2_000_000): data).remote(state)  # noqa: B008
        tg.wait([state])
    check_sizes([state], 200_000)


def pipeline(count):
    start()
    produce, consume = tg.remote(lambda: bytes(2 * MIB)), tg.remote(lambda data: len(data))
    assert tg.get([consume.remote(produce.remote()) for _ in range(count)]) == [2 * MIB] * count
    assert not sum(store.ever_spilled_bytes for store in tg.memory_summary().stores.values())


def transfers(count):
    with tg.cluster_utils.Cluster(True, True, {"num_cpus": 0, "object_store_memory": "50MB"}) as up:
        up.add_node(num_cpus=2, object_store_memory="50MB")
        make = tg.remote(lambda: Weighed(110_000))
        refs = [make.remote() for _ in range(count)]
        tg.wait(refs, num_returns=count, fetch_local=False)
        assert tg.get(refs) == [110_000] * count


def memory_values(count):
    start()
    same = tg.remote(lambda number: number)
    refs = [same.options(memory=10**6 + 1000 * number).remote(number) for number in range(count)]
    assert tg.get(refs) == list(range(count))


CASES = [
    (queued_calls, 3500, "calls of 90 kB that wait for an actor"),
    (tiny_calls, 30_000, "tiny calls that wait for an actor"),
    (unread_replies, 1500, "replies of 90 kB that the caller does not read"),
    (queued_arguments, 1500, "queued tasks with 90 kB of arguments"),
    (small_results, 2000, "results of 100 kB"),
    (small_puts, 2000, "puts of 100 kB"),
    (unread_items, 2000, "items of 100 kB that wait for their reader"),
    (many_arguments, 10_800, "arguments of 100 kB for one task"),
    (output, 10_000, "lines of 10 kB that the driver does not read"),
    (lineage, 100, "steps in a chain, each a function of 2 MB"),
    (pipeline, 100, "times consume(produce()) of 2 MiB, with no spill"),
    (transfers, 2500, "objects from another node in one get"),
    (memory_values, 3000, "different values of memory="),
]


def watch_case(case, count):
    """Return the seconds, or None if it failed, and the peak of private memory by part."""
    began, peaks = time.perf_counter(), collections.Counter()
    program = psutil.Popen([sys.executable, "-m", __name__, case.__name__, str(count)])
    while True:
        now = collections.Counter()
        with contextlib.suppress(psutil.Error):
            for process in (program, *program.children(recursive=True)):
                name = "tidegate-worker" if process.name().startswith("tg:") else process.name()
                part = "driver" if process is program else PARTS.get(name, "other")
                now[part] += anonymous_bytes(process.pid)
        now["all"] = now.total()
        peaks |= now
        if now["all"] > CAP_BYTES or time.perf_counter() > began + TIMEOUT_S:
            program.kill()
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            return None if program.wait(0.05) else time.perf_counter() - began, peaks


def run():
    table, parts = [], ["driver", "head", "node", "workers", "all"]
    for case, usual, what in CASES:
        for count in (usual, 10 * usual):
            seconds, peaks = watch_case(case, count)
            sizes = (f"{peaks[part] / MIB:.0f}" for part in parts)
            verdict = measure.verdict(f"{count:,} {what}", seconds is not None)
            table.append([f"{count:,} {what}", f"{seconds or 0:.1f}", *sizes, verdict])
            measure.console.print(*table[-1])  # The whole takes minutes.
    title = f"Bounds: peak private memory in MiB, under a cap of {CAP_BYTES // MIB}"
    measure.show(title, ["load", "seconds", *parts, ""], table)


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
