"""What can be seen of a cluster, on either engine."""

import json
import os
import time

import pytest

import tidegate as tg
from tests.support import command, eventually
from tidegate.observe.metrics import exposition
from tidegate.observe.sampler import Sampler


@tg.remote(resources={"widget": 1}, num_cpus=0)
class Hoarder:
    def say(self, text):
        print(text)


def says(subject, *texts):
    """Ray's tables lag behind, so wait for the explanation to have all of `texts`."""

    def explained():
        try:
            found = tg.explain(subject)
        except ValueError:
            return None
        return all(text in found for text in texts)

    eventually(explained)


def test_waiting_work_names_the_resource_and_its_holder():
    hoarder = Hoarder.remote()
    tg.get(hoarder.say.remote(""))
    waiting = tg.remote(resources={"widget": 1}, name="eager")(lambda: 1).remote()
    second = tg.remote(name="next")(lambda value: value).remote(waiting)
    group = tg.util.placement_group([{"CPU": 9}])
    holder = f"held by actor Hoarder ({hoarder._actor_id.hex()})"
    says(waiting, "Task eager", "waits for {", "widget: 1", holder)
    says(second, "Task next", "among its arguments")
    says(group, "waits for {CPU: 9}", "The nodes cannot give that")
    says(None, "Task eager", holder, group.id.hex())
    says(hoarder, "is alive in pid")
    says(tg.nodes()[0]["NodeID"], "holds the head", "It runs", "actor Hoarder")
    tg.kill(hoarder)
    assert tg.get(second) == 1
    says(hoarder, "is dead")
    tg.util.remove_placement_group(group)
    says(None, "Nothing waits.")
    with pytest.raises(ValueError, match="knows no task"):
        tg.explain("0123")


def test_object_names_who_keeps_it():
    says(tg.put(bytes(3 << 20)), "takes 3", "a reference in the driver", f"pid {os.getpid()}")


def test_timeline_is_a_chrome_trace(tmp_path):
    tg.get(tg.progress([tg.remote(name="traced")(lambda: os.getpid()).remote() for _ in range(3)]))
    eventually(lambda: sum(event["name"] == "traced" for event in tg.timeline()) == 3)
    tg.timeline(tmp_path / "trace.json")
    event = next(
        e for e in json.loads((tmp_path / "trace.json").read_text()) if e["name"] == "traced"
    )
    assert (event["ph"], event["dur"] >= 0, event["ts"] > 1e15) == ("X", True, True)


def test_dashboards_data_has_memory_against_limits_and_kills(engine):
    hog = Hoarder.options(max_memory="250MiB").remote()
    tg.get(hog.say.remote(""))
    sampler, actor_id = Sampler(tg.get_runtime_context().gcs_address, engine), hog._actor_id.hex()
    sampler.start()
    try:
        eventually(lambda: json.loads(sampler.page()).get("memory", {}).get(actor_id))
        assert f'actor="{actor_id}"' in exposition(sampler.latest()).decode()
        with pytest.raises(tg.exceptions.OutOfMemoryError):
            tg.get(hog.__ray_call__.remote(lambda _: (b"x" * (400 << 20), time.sleep(20))))
        eventually(lambda: b"over its max_memory of 250 MiB" in sampler.page())
    finally:
        sampler.stop()


def test_commands_find_the_cluster_and_keep_users_text_as_text(engine):
    hoarder = Hoarder.options(name="\x1b[2J[red]<b>", max_memory="400MB").remote()
    tg.get(hoarder.say.remote("\x1b]0;owned\x07 printed"))
    where = (
        ["--engine", "ray", "--address", tg.get_runtime_context().gcs_address]
        if engine == "ray"
        else []
    )
    status = json.loads(command("status", "--json", *where))
    (client,) = status["clients"]
    assert (client["pid"], status["nodes"][0]["total"]["widget"]) == (os.getpid(), 1)
    assert min(client["actors"], status["totals"]["actors"]) >= 1
    actors = eventually(
        lambda: (text := command("list", "actors", *where)).count("of 381 MiB") and text
    )
    logs = eventually(lambda: (text := command("logs", *where)).count("printed") and text)
    assert r"\x1b[2J[red]<b>" in actors
    assert r"\x1b]0;owned\x07 printed" in logs
    assert "\x1b" not in actors + logs
