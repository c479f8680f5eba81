"""Maps on the embedded engine: a memory budget, nodes, Ctrl-C, and what is shown."""

import gc
import os
import pty
import random
import re
import signal
import subprocess
import sys
import time
import weakref

import joblib
import pytest

import tidegate as tg
from tests.support import MIB, eventually, run_script, start_script, write_script
from tidegate.exceptions import WorkerCrashedError
from tidegate.util.joblib import register_ray


@pytest.mark.parametrize("declared", [{}, {"memory": "400MiB"}])
def test_joblib_finishes_under_a_budget_that_fits_one_call_at_a_time(flag, declared):
    tg.init(num_cpus=2, memory="500MiB")
    ran = flag()

    def fit(mib):
        ran.set()
        held = b"x" * (mib * MIB)
        time.sleep(0.7)
        return len(held) // MIB

    register_ray()
    with joblib.parallel_config("ray", ray_remote_args=declared):
        assert joblib.Parallel(2)(map(joblib.delayed(fit), [300, 300, 10])) == [300, 300, 10]
    assert not declared or len(ran.lines()) == 3


def test_map_outlasts_random_deaths_and_slow_calls_and_repeats_only_the_killers(embedded, flag):
    rng, ran = random.Random(1), flag()
    deadly, slow = set(rng.sample(range(20_000), 25)), set(rng.sample(range(20_000), 8))
    large = set(rng.sample(range(20_000), 25))

    def work(number):
        ran.set(number)
        if number in deadly:
            os._exit(1)
        if number in slow:
            time.sleep(0.2)
        return (number, bytes(200_000 * (number in large)))

    found = list(tg.imap(work, range(20_000), max_retries=1, return_exceptions=True))
    assert {e.item_index for e in found if isinstance(e, WorkerCrashedError)} == deadly
    assert [e[0] for e in found if isinstance(e, tuple)] == sorted(set(range(20_000)) - deadly)
    assert sorted(map(int, ran.lines())) == sorted([*range(20_000), *deadly])


def test_map_waits_for_nodes_and_goes_on_when_one_is_lost(cluster, flag):
    started = flag()
    results = tg.imap(
        lambda n: (n == 2000 and started.set(), time.sleep(0.0005), n)[2], range(4000)
    )
    first = cluster.add_node(num_cpus=1)
    found = [next(results) for _ in range(2000)]
    started.wait()
    cluster.add_node(num_cpus=2)
    cluster.remove_node(first)
    assert [*found, *results] == list(range(4000))


def test_ctrl_c_ends_a_map_with_its_last_line(tmp_path):
    source = """
        import itertools, time, tidegate
        work = lambda number: time.sleep(number > 9 and 600) or number
        for number in tidegate.imap(work, itertools.count(), progress=True):
            if number == 9:
                print("nine", flush=True)
    """
    process = start_script(tmp_path, source)
    assert process.stdout.readline() == "nine\n"
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT
    assert errors.startswith("<lambda>: 10 done, 0 reused")
    assert errors.endswith("KeyboardInterrupt\n")


def test_progress_is_a_bar_in_a_terminal_and_ends_with_the_peak(tmp_path):
    source = """
        import tidegate
        def measure(mib):
            return len(b"x" * (mib << 20)) / mib
        print(len(list(tidegate.imap(measure, [1, 200, 0], progress=True, return_exceptions=True))))
    """
    ours, theirs = pty.openpty()
    command = [sys.executable, write_script(tmp_path, source)]
    environment = {**os.environ, "TERM": "xterm"}
    assert subprocess.check_output(command, stderr=theirs, env=environment) == b"3\n"
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "3/3" in shown
    last = r"2 done, 0 reused, 0 retried, 0 timed out, 0 killed, 1 failed, peak memory (\d+) MiB"
    assert 200 <= int(re.search(last, shown)[1]) < 260


def test_map_that_is_the_first_use_still_has_the_driver_forked(tmp_path):
    source = """
        import sys, tidegate
        print(sorted({"asyncio", "multiprocessing", "rich", "sqlite3"} & set(sys.modules)))
        list(tidegate.imap(abs, [1], cache="cache", timeout_s=60, progress=True))
        print(tidegate.explain("workers"))
    """
    loaded, explained = run_script(tmp_path, source, cwd=tmp_path).stdout.split("\n", 1)
    assert loaded == "[]"
    assert "forked from a copy of its driver" in explained


def test_finished_map_leaves_no_descriptor_or_object(embedded):
    def open_journals():
        links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
        return [each for each in links if "tidegate-journals" in os.path.realpath(each)]

    table = bytes(MIB)
    assert sum(tg.imap(lambda data: len(data + table), [bytes(MIB)] * 4)) == 8 * MIB
    eventually(lambda: not open_journals())
    eventually(lambda: not any(tg.get([tg.remote(open_journals).remote() for _ in range(4)])))
    eventually(
        lambda: not [row for row in tg.state.snapshot("objects").objects if row.size_bytes > MIB]
    )


def test_error_that_is_kept_does_not_keep_the_results_beside_it(embedded):
    class Row:
        pass

    def work(number):
        return 1 // (number % 100) and Row()

    errors, rows = [], []
    for each in tg.imap(lambda number: work(number) or Row(), range(1000), return_exceptions=True):
        errors.append(each) if isinstance(each, Exception) else rows.append(weakref.ref(each))
    del each
    eventually(lambda: gc.collect() >= 0 and not any(row() for row in rows))
    assert len(errors) == 10


def test_name_is_that_of_the_map_too(embedded, capfd):
    assert list(tg.imap(abs, [-1], name="mine", progress=True)) == [1]
    assert "mine: 1 done" in capfd.readouterr().err


def test_map_that_each_import_starts_is_refused_and_does_not_multiply(tmp_path):
    source = """
        import os, tidegate
        with open("imports", "a") as file:
            file.write("x")
        assert os.path.getsize("imports") < 5

        def same(item):
            return item

        list(tidegate.imap(same, [1]))
    """
    write_script(tmp_path, source, "unguarded.py")
    ended = run_script(tmp_path, "import unguarded", status=1, cwd=tmp_path)
    assert "Move that map into a function" in ended.stderr
