"""`tidegate run --profile`: its figures, and the cause that it names for each planted fault."""

import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support import command, needs_ray, write_script

START = """
import asyncio, concurrent.futures, time
import tidegate as tg

def spin(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass

tg.init(num_cpus=2, memory="1GiB")
"""

BY_COMPUTING = {
    "put() a large argument once": """
        table = {number: str(number) for number in range(200_000)}
        look_up = tg.remote(lambda table, key: table[key])
        tg.get([look_up.remote(table, key) for key in range(20)])
    """,
    "Return less": """
        task = tg.remote(lambda: ["a word"] * 1_000_000)
        for _ in range(30):
            tg.get(task.remote())
    """,
    "Calls of abs are too short": """
        task = tg.remote(abs)
        for number in range(2500):
            tg.get(task.remote(number))
    """,
}
BY_WAITING = {
    "One call of sleep was a straggler": "list(tg.imap(time.sleep, [0.001] * 50 + [3]))",
    "The driver was busy: it spent": """
        task = tg.remote(abs)
        for number in range(4):
            time.sleep(0.5)
            tg.get(task.remote(number))
    """,
    "Work waited for memory": """
        task = tg.remote(memory=600 << 20)(time.sleep)
        tg.get([task.remote(0.2) for _ in range(10)])
    """,
    "Too few calls ran at once": """
        child = tg.remote(time.sleep)
        tg.get(tg.remote(lambda: [tg.get(child.remote(0.1)) for _ in range(10)]).remote())
    """,
    "Too few calls": """
        # A driver that waits in a library is not busy.
        async def one_by_one(task):
            for _ in range(4):
                await task.remote(0.2)
        asyncio.run(one_by_one(tg.remote(time.sleep)))
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            threads.submit(lambda: list(tg.imap(time.sleep, [0.2] * 4, max_workers=1))).result()
    """,
    "The workers were busy": """
        task = tg.remote(num_cpus=0.5)(time.sleep)
        tg.get([task.remote(0.3) for _ in range(40)])
    """,
}


def profiled(tmp_path, body, *options):
    script = write_script(tmp_path, START + textwrap.dedent(body))
    words = [sys.executable, "-m", "tidegate", "run", "--profile", *map(str, options), script]
    done = subprocess.run(words, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return done


def check_verdict(folder, cause, body):
    folder.mkdir()
    said = profiled(folder, body).stderr
    assert cause in said.splitlines()[-1], said
    assert ("(time.sleep(0.5))" in said) == ("driver" in cause)


@pytest.mark.parametrize("planted", [BY_COMPUTING, BY_WAITING], ids=["computing", "waiting"])
def test_planted_cause_is_the_one_named(tmp_path, planted):
    folders = (tmp_path / str(number) for number in range(len(planted)))
    with ThreadPoolExecutor(len(planted) if planted is BY_WAITING else 1) as threads:
        list(threads.map(check_verdict, folders, planted, planted.values()))


def test_program_that_makes_no_call_is_given_no_cause(tmp_path):
    assert profiled(tmp_path, "").stderr.endswith("No call was measured.\n")


def test_killed_calls_are_named_and_each_of_their_runs_is_counted(tmp_path):
    body = """
        def item(number):
            if number == 200:
                with open(__file__ + ".runs", "a") as runs:
                    runs.write("x")
                held = b"x" * 200_000_000
                time.sleep(60)

        def waits():
            list(tg.imap(item, range(400), max_memory="100MB"))

        tg.wait([tg.remote(waits).remote()])
        while not (found := [f for f in tg.state.snapshot("failures").failures if f.item]):
            time.sleep(0.05)
        assert found[0].attempts == len(open(__file__ + ".runs").read())
    """
    page = tmp_path / "run.html"
    said = profiled(tmp_path, body, "--report", page).stderr
    sentence = "Calls of item (OutOfMemoryError) timed out or were killed"
    assert sentence in said and sentence in page.read_text()


EVERY_KIND = """
    from tidegate.util.multiprocessing import Pool

    class Slow:
        def __init__(self, size):
            self.data = bytes(size)
        def __getstate__(self):
            return time.sleep(0.02) or vars(self)
        def __setstate__(self, state):
            time.sleep(0.04)
            vars(self).update(state)

    def work(given, factor=2):
        held = b"x" * (100 << 20)
        spin(0.05), time.sleep(0.1)
        return Slow(factor * len(given.data))

    @tg.remote
    class Actor:
        def method(self, given):
            return work(given)
        async def later(self, number):
            await asyncio.sleep(0.1)
            return number
        async def count(self):
            yield 1
            yield 2

    def mapped(given):
        return work(given)

    def pooled(given):
        return work(given)

    task, actor, given = tg.remote(work), Actor.remote(), Slow(1_000_000)
    saved = Actor.options(checkpoint_dir=__file__ + ".state").remote()
    with Pool(1) as pool:
        refs = [task.remote(given, factor=2) for _ in range(2)]
        refs += [actor.method.remote(given) for _ in range(2)]
        pooling = pool.map_async(pooled, [given] * 2)
        results = [*tg.get(refs), *tg.imap(mapped, [given] * 2), *pooling.get()]
    assert [len(each.data) for each in results] == [2_000_000] * 8

    pair = tg.remote(name="pair", num_returns=2)(divmod).remote(7, 2)
    stream = tg.remote(lambda: (yield "a")).options(name="stream").remote()
    refs = [*pair, *stream, *actor.count.remote(), actor.later.remote(pair[0])]
    assert tg.get(refs) == [3, 1, "a", 1, 2, 3]
    kept = tg.remote(name="kept", cache=__file__ + ".cache")(abs)
    assert [tg.get(kept.remote(-1)) for _ in range(2)] == [1, 1]
    assert tg.get(saved.later.options(name="saved").remote(5)) == 5
    tg.wait([tg.remote(name="fails")(divmod).remote(1, 0)])
    heavy = tg.remote(name="heavy", memory=tg.cluster_resources()["memory"] * 0.6)(time.sleep)
    refs = [heavy.remote(0.5) for _ in range(2)]
    while not tg.state.snapshot("profiles").profiles[0].memory_wait_s:
        refs.append(heavy.remote(0.5))
        tg.get(refs.pop(0))
    tg.get(refs)
"""


@pytest.mark.parametrize("engine", ["embedded", "ray"])
def test_figures_of_tasks_methods_and_maps(tab, tmp_path, engine):
    if engine == "ray":
        needs_ray()
    page = tmp_path / "run.html"
    said = profiled(tmp_path, EVERY_KIND, "--engine", engine, "--report", page).stderr
    tab.goto(page.as_uri())
    costs = json.loads(tab.evaluate("JSON.stringify(last.snapshot.profiles[0].costs)"))
    for name in ("work", "Actor.method", "mapped", "pooled"):
        own = costs[name]
        assert own["calls"] == 2, name
        assert 0.1 <= own["cpu_s"] < own["run_s"] - 0.15 and own["slowest_s"] >= 0.15, name
        assert own["argument_bytes"] == pytest.approx(2e6, rel=0.05), name
        assert own["result_bytes"] == pytest.approx(4e6, rel=0.05), name
        for what in ("arguments", "results"):
            assert own[f"pickle_{what}_s"] >= 0.04 and own[f"unpickle_{what}_s"] >= 0.08, name
        assert own["peak_memory_bytes"] >= 100 << 20, name
        expect(tab.locator("#profiles tr", has_text=name).last).to_contain_text("MiB")
        assert f"\n{name} " in said
    assert costs["heavy"]["queued_s"] >= 0.5 and costs["Actor.later"]["run_s"] >= 0.1
    for name in ("pair", "stream", "Actor.count", "kept", "saved", "fails"):
        assert costs[name]["calls"] == 1, name
    expect(tab.locator("#profiles")).to_contain_text("workers ran your code")


def test_flame_graph_has_the_workers_functions(tmp_path):
    graph = tmp_path / "flames.svg"
    profiled(tmp_path, "tg.get(tg.remote(spin).remote(1))", "--flame-graph", graph)
    assert "spin (" in graph.read_text()


def test_error_of_an_unsendable_result_is_as_without_a_profile(tmp_path):
    body = """
        try:
            tg.get(tg.remote(lambda: {"lock": __import__("threading").Lock()}).remote())
        except TypeError as error:
            print(error)
    """
    assert "result['lock'] is a _thread.lock" in profiled(tmp_path, body).stdout


def test_inline_engine_is_refused():
    assert "has none" in command("run", "--profile", "--engine", "inline", "-c", "1", status=2)
