"""The dashboard, against a live cluster, and in a real browser."""

import http.client
import os
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

import tidegate as tg
from tests.support import eventually, needs_namespace
from tests.train.helpers import BINARY, make_table
from tidegate import train
from tidegate.compat._ray.metrics import Gauge

NASTY = '<img src=x onerror="window.owned=1">\x1b[31m"\\\n'
expect.set_options(timeout=30_000)


@tg.remote(max_memory="300MiB")
class Grower:
    def __init__(self):
        self.held = []

    def grow(self, mib, text=None):
        self.held.append(b"x" * (mib << 20))
        if text:
            print(text)


@pytest.fixture
def server(nothing_is_left):
    full = [sys.executable, "-m", "tidegate", "dashboard", "--port", "0"]
    with subprocess.Popen(full, stdout=subprocess.PIPE, text=True) as process:
        process.url = process.stdout.readline().split()[1]
        yield process
        process.terminate()


@pytest.fixture
def page(server):
    needs_namespace()  # Chromium calls home otherwise.
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        opened, faults = browser.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on(
            "console", lambda line: "Content Security" in line.text and faults.append(line.text)
        )
        opened.goto(server.url)
        yield opened
        browser.close()
    assert faults == []


def fetch(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    connection.request(method, path, headers=headers)
    answer = connection.getresponse()
    return answer.status, answer.read().decode()


def test_server_is_read_only_local_and_needs_its_token(server):
    query = urlsplit(server.url).query
    for path in ("/", "/page.json", "/metrics"):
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
    eventually(lambda: samples()["tidegate_tasks_finished_total"].value == 1)
    tg.get(tg.remote(lambda: Gauge("depth", NASTY, ("of",)).set(3, {"of": NASTY})).remote())
    assert eventually(lambda: samples().get("ray_depth"))[1:3] == ({"of": NASTY}, 3)


def test_page_follows_a_cluster_from_none_to_busy_to_gone(server, page):
    expect(page.locator("#problem")).to_contain_text("No cluster of yours was found")
    tg.init(num_cpus=2, object_store_memory="64MiB")
    expect(page.locator("#link")).to_have_text("live")
    expect(page.locator("#actors")).to_have_text("No actors.")
    expect(page.locator("#why")).to_have_text("Nothing waits.")

    data = train.Dataset(make_table(), "y")
    train.fit(BINARY, data, 10, evals={"train": data})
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
    expect(page.locator("#problem")).to_contain_text("Below is how it stood")
    server.terminate()
    expect(page.locator("#problem")).to_contain_text("server does not answer")
