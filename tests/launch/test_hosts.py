"""`tidegate run --hosts`, over a real sshd."""

import ast
import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.launch.sites import ADDRESSES, NODES, PRIVATE
from tests.support import Flag, eventually, write_script

ON_ALL = ["tidegate", "run", "--hosts", "n1,n2,n3"]
EVERYWHERE = """
import socket, sys, time
import tidegate

def await_hosts(count):
    while len(nodes := [n for n in tidegate.nodes() if n["Alive"] and "CPU" in n["Resources"]]) < count:
        time.sleep(0.05)
    return nodes

def on_each(function, count):
    at = tidegate.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    task = tidegate.remote(function)
    return [task.options(scheduling_strategy=at(n["NodeID"], False)).remote() for n in await_hosts(count)]
"""
BUSY = f"""{EVERYWHERE}
import subprocess

def stay():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open("busy", "a") as file:
        print(socket.gethostname(), file=file)
    time.sleep(600)

subprocess.Popen(["sleep", "600"], start_new_session=True)
tidegate.get(on_each(stay, int(sys.argv[1])))
"""


def start_busy(site, hosts=NODES):
    write_script(site.home, BUSY)
    running = site.start(["tidegate", "run", "--hosts", ",".join(hosts), "script.py", len(hosts)])
    Flag(site.home / "busy").wait(len(hosts))
    return running, psutil.Process(running.pid).children()[0]


def test_a_program_for_ray_runs_unchanged_with_modules_that_only_the_caller_has(site):
    """n2 has an older module at the same path. The token is looked for while all is running."""
    program = """
        import os, pathlib, socket, sys, time
        import ray
        from helper import word
        import package.inner

        ray.init(num_cpus=1)
        task = ray.remote(lambda: (time.sleep(0.05), socket.gethostname(), word(), package.inner.data()))
        seen = set()
        while len(seen) < 2:
            seen |= {found[1:] for found in ray.get([task.remote() for _ in range(8)])}
        print(sorted(seen), sys.argv[1:], input())
        print(os.environ["RAY_AUTH_TOKEN"], os.environ["RAY_ADDRESS"])
        input()
        sys.exit(7)
    """
    source = site.home / "source"
    (source / "package").mkdir(parents=True)
    write_script(source, program)
    write_script(source, "def word(): return 'new'", "helper.py")
    write_script(source, "", "package/__init__.py")
    write_script(source, "kept", "package/data.txt")
    reading = "def data(): return open(__file__.replace('inner.py', 'data.txt')).read()"
    write_script(source, reading, "package/inner.py")
    site.run(f"mv source '{PRIVATE}/my work'")
    site.run(
        f"cd {PRIVATE}; mkdir 'my work'; echo 'def word(): return 0' >'my work/helper.py'", on="n2"
    )
    words = ["a b", "$(touch owned)", "--hosts", "'"]
    command = ["tidegate", "run", "--hosts", "n1,n2", f"{PRIVATE}/my work/script.py", *words]
    running = site.start(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    print("typed", file=running.stdin, flush=True)
    expected = [("n1", "new", "kept"), ("n2", "new", "kept")]
    assert running.stdout.readline() == f"{expected} {words} typed\n"
    token, address = running.stdout.readline().split()
    assert [p for p in site.processes() if token in " ".join(p.cmdline())] == []
    for host in ("login", "n1"):
        assert site.run(["grep", "-rlF", "-Dskip", token, "/run/tmp", "."], 1, on=host) == ""
    without = (
        f"import ray._raylet as r; r.GcsClient(address={address!r}).internal_kv_keys(b'', b'')"
    )
    refused = site.run(
        [sys.executable, "-c", without], 1, env={"RAY_py_gcs_connect_timeout_s": "1"}
    )
    assert "uthentication" in refused
    _, errors = running.communicate("\n", timeout=60)
    assert running.returncode == 7, errors
    assert "ignores num_cpus" in errors
    assert site.leftovers() == []
    assert not (site.home / "owned").exists()


def test_each_bad_host_is_named_with_its_fix_before_the_program_starts(site):
    write_script(site.home, "open('started', 'w')")
    python = f"{PRIVATE}/my python"
    other = site.home / "other/ray-2.0.0.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: ray\nVersion: 2.0.0\n")
    (site.home / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={other.parent} exec {sys.executable} "$@"'
    )
    site.run(["install", "python", python], on="n1")
    said = site.run([*ON_ALL[:3], "n1,n2,nowhere", "--python", python, "script.py"], 1)
    assert re.search(
        r"n1 has Ray 2\.0\.0 in .*this machine has Ray 2\.\d\d.*Install the same", said
    )
    assert re.search(r"n2 could not be started .*my python.*--python", said)
    assert re.search(r"nowhere cannot be reached .*`ssh nowhere true`", said)
    assert not (site.home / "started").exists()


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, *(pytest.param(n, marks=pytest.mark.long) for n in (2, 15))],
)
def test_a_signal_to_the_command_leaves_nothing_and_touches_nothing_else(site, number):
    bystander = site.start(["sleep", "600"], on="n1")
    running, command = start_busy(site, ["n1"])
    command.send_signal(number)
    running.communicate(timeout=60)
    assert running.returncode
    (left,) = eventually(lambda: len(found := site.leftovers()) <= 1 and found)
    assert (left.name(), bystander.poll()) == ("sleep", None)
    left.kill()
    bystander.communicate()


@pytest.mark.long
@pytest.mark.parametrize("victim", ["agent", "node", "raylet"])
def test_a_host_whose_process_is_killed_is_cleaned_up(site, victim):
    running, command = start_busy(site, ["n1"])
    (raylet,) = (
        p for p in site.processes() if p.name() == "raylet" and ADDRESSES["n1"] in str(p.cmdline())
    )
    old = [raylet, *raylet.children(recursive=True)]
    {"raylet": raylet, "node": raylet.parent(), "agent": raylet.parent().parent()}[victim].kill()
    eventually(lambda: not any(process.is_running() for process in old))
    running.communicate(timeout=100)  # Its task was tied to that node.
    assert not command.is_running()


@pytest.mark.long
def test_a_host_that_is_cut_off_cleans_up_by_itself(site):
    running, command = start_busy(site, ["n1", "n2"])
    with site.without("n2", "link"):
        command.kill()
        running.communicate()
        eventually(
            lambda: {str(getattr(p, "name", str)()) for p in site.processes()} <= {"sshd"}, 60
        )
    site.await_clean(60)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["power", "link"])
def test_a_map_goes_on_without_a_host_which_then_joins_again(site, fault):
    program = f"""{EVERYWHERE}
import itertools, os

def work(number):
    time.sleep(0.05)
    return number, socket.gethostname()

await_hosts(3)
numbers = itertools.takewhile(lambda _: not os.path.exists("enough"), itertools.count())
with open("seen", "a", buffering=1) as seen:
    for expected, (number, host) in enumerate(tidegate.imap(work, numbers)):
        assert number == expected
        print(host, file=seen)
"""
    write_script(site.home, program)
    running, seen = site.start([*ON_ALL, "script.py"]), Flag(site.home / "seen")
    eventually(lambda: set(seen.lines()) == set(NODES), 60)
    with site.without("n1", fault):
        eventually(lambda: "n1" not in seen.lines()[-300:], 100)
    eventually(lambda: "n1" in seen.lines()[-100:], 120)
    (site.home / "enough").touch()
    said, _ = running.communicate(timeout=60)
    assert running.returncode == 0, said
    assert re.search(r"(?s)n1 .*The work goes on.*n1 has joined again", said)


@pytest.mark.long
def test_an_actor_with_a_checkpoint_goes_on_without_its_host(site):
    program = f"""{EVERYWHERE}
@tidegate.remote(num_cpus=1, checkpoint_dir="kept")
class Walk:
    steps = 0

    def step(self):
        time.sleep(0.01)
        self.steps += 1
        return self.steps, socket.gethostname()

await_hosts(3)
walk = Walk.remote()
with open("seen", "a", buffering=1) as seen:
    for expected, call in enumerate([walk.step.remote() for _ in range(600)], 1):
        steps, host = tidegate.get(call)
        assert steps == expected
        print(host, file=seen)
"""
    write_script(site.home, program)
    running, seen = site.start([*ON_ALL, "script.py"]), Flag(site.home / "seen")
    with site.without(seen.wait(20)[0], "power"):
        said, _ = running.communicate(timeout=150)
    assert running.returncode == 0, said
    assert len(seen.lines()) == 600 and len(set(seen.lines())) == 2


@pytest.mark.long
def test_training_goes_on_without_a_host(site):
    program = f"""{EVERYWHERE}
from sklearn.datasets import load_breast_cancer
from tidegate import train

def note(event):
    with open("rounds", "a") as file:
        print(type(event).__name__, file=file)

await_hosts(3)
data = train.Dataset(load_breast_cancer(as_frame=True).frame, "target")
result = train.fit({{"objective": "binary:logistic"}}, data, 500, workers=3, cpus_per_worker=2, on_progress=note)
print("rounds", result.model.num_boosted_rounds())
"""
    write_script(site.home, program)
    running, rounds = site.start([*ON_ALL, "script.py"]), Flag(site.home / "rounds")
    eventually(lambda: running.poll() is not None or "Round" in rounds.lines(), 90)
    with site.without("n2", "power"):
        assert rounds.lines().count("Round") < 500
        said, _ = running.communicate(timeout=150)
    assert "rounds 500" in said, said


@pytest.mark.long
@pytest.mark.parametrize("pair", range(20))
def test_two_jobs_share_hosts(site, pair):
    program = "print(sorted(tidegate.get(on_each(lambda: (socket.gethostname(), WORD), 2))))"
    for word in "ab":
        write_script(site.home, f"{EVERYWHERE}WORD = {word!r}\n{program}", f"{word}.py")
    both = {w: site.start([*ON_ALL[:3], "n1,n2", f"{w}.py"], on="n1") for w in "ab"}
    for word, running in both.items():
        assert running.communicate(timeout=100)[0] == f"{[('n1', word), ('n2', word)]}\n"


@pytest.mark.long
def test_a_submitted_job_outlasts_the_login_and_is_found_from_another_host(site):
    write_script(site.home, BUSY)
    submit = f"cd {site.home} && {sys.executable} -m tidegate submit --hosts n1,n2 script.py 2"
    site.run(["ssh", "-tt", "n1", submit])
    Flag(site.home / "busy").wait(2)
    status = json.loads(site.run("tidegate status script --json"))
    assert sorted(node["host"] for node in status["nodes"]) == [ADDRESSES["n1"], ADDRESSES["n2"]]
    stacks = json.loads(site.run("tidegate stack script --json"))
    staying = [each["host"] for each in stacks if "time.sleep(600)" in str(each["stacks"])]
    assert sorted(staying) == [ADDRESSES["n1"], ADDRESSES["n2"]]
    progress = eventually(lambda: site.jobs()["script"]["progress"])
    assert progress["total"] - progress["done"] == 2
    assert site.run("tidegate cancel script") == "script is CANCELLED.\n"
    assert not list(site.home.rglob("token"))


@pytest.mark.long
def test_a_report_has_all_hosts(site):
    write_script(site.home, f"{EVERYWHERE}print(tidegate.get(on_each(socket.gethostname, 2)))")
    said = site.run([*ON_ALL[:3], "n1,n2", "--report", "report.html", "script.py"])
    assert sorted(ast.literal_eval(said.splitlines()[0])) == ["n1", "n2"]
    assert "gethostname" in (site.home / "report.html").read_text()
