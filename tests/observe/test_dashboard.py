"""The dashboard, against a live cluster, and in a real browser."""

import contextlib
import http.client
import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import tidegate as tg
from tests.support import command, eventually, needs_ray, start_script
from tests.train.helpers import BINARY, make_table
from tidegate import train
from tidegate.cluster_utils import Cluster
from tidegate.compat._ray.metrics import Gauge

NASTY = '<img src=x onerror="window.owned=1">\x1b[31m"\\\n'


@tg.remote(max_memory="300MiB")
class Grower:
    def __init__(self):
        self.held = []

    def grow(self, mib, text=None):
        self.held.append(b"x" * (mib << 20))
        if text:
            print(text)


@contextlib.contextmanager
def serving(*options):
    full = [sys.executable, "-m", "tidegate", "dashboard", "--port", "0", *options]
    with subprocess.Popen(full, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().split()[1]
            yield process
        finally:
            process.terminate()


@pytest.fixture
def server(nothing_is_left):
    with serving() as process:
        yield process


@pytest.fixture
def page(tab, server):
    tab.goto(server.url)
    return tab


def fetch(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    connection.request(method, path, headers=headers)
    answer = connection.getresponse()
    return answer.status, answer.read().decode()


def test_server_is_read_only_local_and_needs_its_token(server):
    query = urlsplit(server.url).query
    for path in ("/", "/page.json", "/find.json", "/metrics"):
        assert [fetch(server, f"{path}?{q}")[0] for q in ("", "token=%C3%A9", query)] == [
            401,
            401,
            200,
        ]
        assert fetch(server, f"{path}?{query}", Host="evil.example")[0] == 400
        assert fetch(server, f"{path}?{query}", "POST")[0] == 405
    listening = [c for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"]
    assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]


def test_metrics_follow_the_cluster_and_keep_names_as_text(server):
    def samples():
        token = urlsplit(server.url).query.removeprefix("token=")
        text = fetch(server, "/metrics", Authorization=f"Bearer {token}")[1]
        return {
            s.name: s for family in text_string_to_metric_families(text) for s in family.samples
        }

    assert samples()["tidegate_up"].value == 0
    tg.init(num_cpus=1)
    grower = Grower.options(name=NASTY).remote()
    tg.get([grower.grow.remote(50), tg.remote(abs).remote(1)])
    eventually(lambda: getattr(samples().get("tidegate_actor_memory_bytes"), "value", 0) > 50 << 20)
    assert samples()["tidegate_actor_max_memory_bytes"].labels["name"] == NASTY
    eventually(lambda: samples()["tidegate_tasks_finished_total"].value == 2)
    tg.get(tg.remote(lambda: Gauge("depth", NASTY, ("of",)).set(3, {"of": NASTY})).remote())
    assert eventually(lambda: samples().get("ray_depth"))[1:3] == ({"of": NASTY}, 3)


def test_page_follows_a_cluster_from_none_to_busy_to_gone(server, page):
    expect(page.locator("#problem")).to_contain_text("No cluster of yours was found")
    tg.init(num_cpus=2, object_store_memory="64MiB")
    expect(page.locator("#link")).to_have_text("live")
    expect(page.locator("#actors")).to_have_text("No actors.")
    expect(page.locator("#why")).to_have_text("Nothing waits.")

    data = train.Dataset(make_table(), "y")
    train.fit(BINARY | {"eval_metric": ["logloss", "auc"]}, data, 10, evals={"train": data})
    grower, hog = Grower.options(name=NASTY).remote(), Grower.remote()
    kept = (
        [tg.put(np.ones(3 << 20)) for _ in range(4)],
        tg.util.placement_group([{"GPU": 8}], name=NASTY),
    )
    tg.get([grower.grow.remote(100, NASTY), tg.remote(name=NASTY)(abs).remote(1)])
    hog.grow.remote(400), hog.__ray_call__.remote(lambda _: __import__("time").sleep(20))
    for box, text in {
        "actors": r'<img src=x onerror="window.owned=1">\x1b[31m',
        "logs": "<img src=x",
        "groups": "8 GPU",
        "timeline": "<img src=x",
        "events": "over its max_memory of 300 MiB",
        "why": kept[1].id.hex(),
        "store": "spilled: 48 MiB",
        "training": "finished: round 10 of 10",
    }.items():
        expect(page.locator(f"#{box}")).to_contain_text(text)
    for drawn in ("#actors line.limit", "#training polyline", "#timeline rect"):
        expect(page.locator(drawn).first).to_be_attached()
    expect(page.locator("#training svg")).to_have_count(2)
    assert (page.locator("img").count(), page.evaluate("window.owned")) == (0, None)

    backgrounds = set()
    for width, scheme in ((360, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        eventually(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"))
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{width}-{scheme}.png", full_page=True)
    assert len(backgrounds) == 2

    tg.shutdown()
    expect(page.locator("#ending")).to_contain_text("has ended")
    expect(page.locator("#nodes")).to_contain_text("ended with the cluster")
    server.terminate()
    expect(page.locator("#problem")).to_contain_text("server does not answer")


def test_page_says_what_failed_among_nodes_and_hundreds_of_actors(page):
    @tg.remote
    def parse(text):
        print(f"parsing {text}")
        return int(text)

    class Grower:  # Unlike the one above, it does not make its process import this module.
        def grow(self, mib):
            return b"x" * (mib << 20)

    with Cluster(True, True, {"num_cpus": 1}) as cluster:
        cluster.add_node()
        small = tg.remote(Grower)
        living = [small.remote() for _ in range(55)]
        tg.get([each.grow.remote(0) for each in living])
        doomed = cluster.add_node(resources={"doomed": 1})
        victim = small.options(name="victim", resources={"doomed": 1}).remote()
        pending = [small.options(resources={"none has": 1}).remote() for _ in range(250)]
        tg.get(victim.grow.remote(0))
        expect(page.locator("#totals")).to_contain_text("56 tasks done")
        tg.kill(living.pop())
        cluster.remove_node(doomed, allow_graceful=False)
        refs = [parse.remote(text) for text in ("1", "x", "y")] + [living[0].grow.remote("much")]
        tg.wait(refs, num_returns=4)
        stuck = parse.options(resources={"none has": 1}).remote("")
        waiting = [parse.remote(stuck) for _ in range(30)]

        for total in ("2 nodes", "31 tasks waiting", "57 tasks done", "3 tasks failed"):
            expect(page.locator("#totals")).to_contain_text(total)
        expect(page.locator("#totals")).to_contain_text("1 actor died")
        expect(page.locator("#failures")).to_contain_text("parse failed 2 times")
        expect(page.locator("#actors tbody tr").first).to_contain_text("Grower victimdied")
        expect(page.locator("#actors")).to_contain_text("The list is cut")
        expect(page.locator("#logs p").first).to_contain_text("parse pid=")

        page.locator("#failures").get_by_text("Grower.grow").click()
        expect(page.locator("#record .error")).to_contain_text("(mib << 20)")
        page.locator("#record dd button").click()
        expect(page.locator("#record h2")).to_have_text("Grower")
        expect(page.locator("#record")).to_contain_text("alive")
        page.keyboard.press("Escape")

        page.select_option("#state", "DEAD")
        expect(page.locator("#actors td:nth-child(2)")).to_have_text(["died", "ended"])
        page.select_option("#state", "FAILED")
        page.fill("#name", "PARSE")
        expect(page.locator("#tasks tbody tr")).to_have_count(2)
        page.locator("#tasks tbody tr", has_text="'x'").click()
        expect(page.locator("#record .output")).to_have_text("parsing x")

        page.locator("#record .error").select_text()
        tg.get(parse.remote("2"))
        expect(page.locator("#totals")).to_contain_text("58 tasks done")
        assert "int(text)" in page.evaluate("getSelection().toString()")
        page.locator("#totals").select_text()
        tg.get(parse.remote("3"))
        expect(page.locator("#totals")).to_contain_text("59 tasks done")
        del pending, waiting


def test_page_and_status_agree_on_two_programs_and_let_the_user_choose(page, tmp_path):
    source = """
        import tidegate as tg
        tg.init(num_cpus=1)
        print(tg.get_runtime_context().gcs_address, flush=True)
        tg.get(tg.remote(name="first")(lambda text: int(text)).remote(input()))
    """
    with start_script(tmp_path, source) as first:
        address = first.stdout.readline().strip()
        expect(page.locator("#address")).to_contain_text(address)
        second = tg.init(num_cpus=1)["address"]
        expect(page.locator("#address")).to_contain_text(second)
        status = command("status")
        assert status.startswith(f"Cluster {second}") and f"Also running: {address}" in status
        assert f"script.py (pid {first.pid})" in command("list", "clusters")

        page.select_option("#cluster", label=f"script.py (pid {first.pid}) at {address}")
        expect(page.locator("#address")).to_contain_text(address)
        first.communicate("no number\n")
    expect(page.locator("#ending")).to_contain_text("has failed: ValueError")
    expect(page.locator("#totals")).to_contain_text("1 task failed")
    page.locator("#failures").get_by_text("first").click()
    expect(page.locator("#record .error")).to_contain_text("'no number'")


def test_page_tells_of_a_new_program_while_a_record_is_open(page, tmp_path):
    first = tg.init(num_cpus=1)["address"]
    tg.get(tg.remote(name="kept")(abs).remote(1))
    page.locator("#tasks").get_by_text("kept").click()
    source = "import tidegate as tg; print(tg.init(num_cpus=1)['address'], flush=True); input()"
    with start_script(tmp_path, source) as program:
        second = program.stdout.readline().strip()
        expect(page.locator("#news")).to_contain_text("There is a new program: script.py")
        expect(page.locator("#record")).to_contain_text("There is a new program")
        expect(page.locator("#address")).to_contain_text(first)
        page.keyboard.press("Escape")
        expect(page.locator("#address")).to_contain_text(second)
        expect(page.locator("#news")).to_be_hidden()
        program.communicate("\n")


@pytest.mark.parametrize("engine", ["embedded", "ray"])
def test_page_and_metrics_follow_a_map_and_outlive_its_program(tab, tmp_path, flag, engine):
    if engine == "ray":
        needs_ray()
    go_on = flag()
    source = f"""
        import os, time, tidegate as tg

        def parse(text):
            while text == "299" and not os.path.exists({str(go_on.path)!r}):
                time.sleep(0.01)
            return int(text)

        if {engine == "embedded"}:
            from tidegate.cluster_utils import Cluster
            cluster = Cluster(True, True, {{"num_cpus": 1}})
            cluster.add_node(num_cpus=1)
        else:
            tg.init(num_cpus=2, engine="ray")
        print(tg.get_runtime_context().gcs_address, flush=True)
        texts = [f"<b>{{n}}" if n % 100 == 7 else str(n) for n in range(300)]
        list(tg.imap(parse, texts, return_exceptions=True))
        reader = tg.remote(type("Reader", (), {{"read": lambda _, text: int(text)}})).remote()
        tg.get(reader.read.remote(input()))
    """
    with start_script(tmp_path, source) as program:
        address = program.stdout.readline().strip()
        with serving("--engine", engine, "--address", address) as server:
            try:
                tab.goto(server.url)
                expect(tab.locator("#clients")).to_contain_text("script.py")
                cells = tab.locator("#maps td")
                expect(cells).to_contain_text(
                    ["parse", "296 of 300", "running", "imap", "0", "0", "3"]
                )
                expect(tab.locator("#totals")).to_contain_text("296 tasks done")
                expect(tab.locator("#failures")).to_contain_text("parse failed 3 times")
                metrics = fetch(server, f"/metrics?{urlsplit(server.url).query}")[1]
                assert re.search(r'tidegate_map_items_failed\{.*name="parse"\} 3.0', metrics)
                tab.select_option("#state", "FAILED")
                tab.locator("#tasks").get_by_text("parse, item 107").click()
                expect(tab.locator("#record dl")).to_contain_text("'<b>107'")
                expect(tab.locator("#record .error")).to_contain_text("return int(text)")
            finally:
                go_on.set()
            program.communicate("no number\n")
            expect(cells).to_contain_text(["297 of 300", "finished"])
            expect(tab.locator("#ending")).to_contain_text("has failed: ValueError")
            expect(tab.locator("#link")).to_have_text("ended")
            expect(tab.locator("#problem")).to_be_hidden()  # So the last snapshot has come.
            tab.keyboard.press("Escape")
            tab.locator("#failures").get_by_text("Reader.read").click()
            expect(tab.locator("#record h2")).to_have_text("Reader.read")
            expect(tab.locator("#record .error")).to_contain_text("int(text)")
            assert server.poll() is None


def test_page_shows_a_training_on_several_workers_and_why_it_failed(page):
    def give_up(news):
        if isinstance(news, train.Round) and news.round == 2:
            expect(page.locator("#training")).to_contain_text("on 2 workers")
            raise OSError("the disk is full")

    tg.init(num_cpus=2)
    data = train.Dataset(make_table(), "y")
    with pytest.raises(OSError, match="disk"):
        train.fit(BINARY, data, 10, workers=2, evals={"train": data}, on_progress=give_up)
    row = page.locator("#failures .failure", has_text="Training with xgboost failed after 3 rounds")
    expect(row).to_contain_text("the disk is full")
