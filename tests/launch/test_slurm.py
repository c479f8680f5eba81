"""`tidegate run --slurm` and `submit --sbatch`, on a real Slurm."""

import ast
import json
import re
import sys

import psutil
import pytest

from tests.launch.test_hosts import BUSY, EVERYWHERE
from tests.support import MIB, Flag, eventually, write_script

CACHED = """
import sys, time
import tidegate

def work(number):
    time.sleep(1)
    with open("ran", "a") as file:
        print(number, file=file)
    return number * number

print("sum", sum(tidegate.imap(work, range(int(sys.argv[1])), cache="results")))
"""


def submit(site, options, *program):
    site.run(["tidegate", "submit", "--name", "job", "--sbatch", options, *program])


def test_a_queued_job_works_within_its_allocation_and_scancel_leaves_nothing(site):
    sizes = """
print([(n["CPU"], n["memory"] + n["object_store_memory"]) for n in (n["Resources"] for n in await_hosts(2))])
"""
    write_script(site.home, BUSY.replace("import subprocess", f"import subprocess{sizes}"))
    submit(site, "-N2 --mem=1500 -t 10", "script.py", "2")
    assert sorted(Flag(site.home / "busy").wait(2)) == ["n1", "n2"]
    assert ast.literal_eval(site.run("tidegate logs job")) == [(1, 1500 * MIB)] * 2
    assert len(json.loads(site.run("tidegate status job --json"))["nodes"]) == 2
    site.run(["scancel", site.jobs()["job"]["slurm_id"]])
    assert "job is CANCELLED" in site.run("tidegate wait job", None)


def test_what_slurm_refuses_or_has_not_started_is_said(site):
    write_script(site.home, "")
    assert "needs an allocation" in site.run("tidegate run --slurm script.py", 1)
    assert "invalid partition" in site.run("tidegate submit --sbatch=-pnone script.py", 1).lower()
    assert site.jobs() == {}
    submit(site, "--hold", "script.py")
    assert "JobHeld" in site.jobs()["job"]["reason"]
    assert "job is QUEUED" in site.run("tidegate status job", 1)
    assert site.run("tidegate cancel job") == "job is CANCELLED.\n"
    assert site.run("squeue --noheader") == ""


@pytest.mark.long
@pytest.mark.parametrize(
    "start",
    [
        "salloc --quiet -N3 -c2 tidegate run --slurm script.py",
        "sbatch -Q -W -N3 --ntasks-per-node=2 -o out --wrap 'tidegate run --slurm script.py'; cat out",
    ],
    ids=["salloc", "sbatch"],
)
def test_a_program_runs_on_all_nodes_of_its_allocation(site, start):
    program = """
print(sorted(tidegate.get(on_each(socket.gethostname, 3))))
total = tidegate.cluster_resources()
print(total["CPU"], total["memory"] == 3 * 1400 * 2**20)
"""
    write_script(site.home, EVERYWHERE + program)
    assert site.run(start) == "['n1', 'n2', 'n3']\n6.0 True\n"


@pytest.mark.long
def test_the_dashboard_and_stacks_of_a_queued_job_are_seen_from_the_login_host(site):
    write_script(site.home, BUSY)
    submit(site, "-N2", "script.py", "2")
    Flag(site.home / "busy").wait(2)
    assert site.run("tidegate stack job").count("time.sleep(600)") == 2
    dashboard = site.start("exec tidegate dashboard job --port 0")
    url = dashboard.stdout.readline().split()[1]
    metrics = url.replace("/?", "/metrics?")
    fetch = f"import urllib.request as u; print(u.urlopen({metrics!r}).read().decode())"
    eventually(lambda: re.search(r"tidegate_nodes\S* 2", site.run([sys.executable, "-c", fetch])))
    psutil.Process(dashboard.pid).children()[0].send_signal(2)
    dashboard.communicate(timeout=30)
    assert site.run("tidegate cancel job") == "job is CANCELLED.\n"


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_job_three_times_as_long_as_its_limit_finishes_unattended(site):
    write_script(site.home, CACHED)
    submit(site, "-N2 -t 1", "script.py", "360")
    site.run("tidegate wait job", timeout_s=550)
    runs = site.jobs()["job"]["runs"]
    assert runs > 3
    assert f"sum {sum(n * n for n in range(360))}" in site.run("tidegate logs job")
    assert len(Flag(site.home / "ran").lines()) < 360 + 10 * runs


@pytest.mark.long
def test_a_job_that_keeps_nothing_is_not_queued_again_and_says_why(site):
    write_script(site.home, "import time; time.sleep(600)")
    submit(site, "-t 1", "script.py")
    assert "It has kept nothing" in site.run("tidegate wait job", 124)
    assert (site.jobs()["job"]["state"], site.jobs()["job"]["runs"]) == ("TIMEOUT", 1)


@pytest.mark.long
@pytest.mark.parametrize("partition", ["all", "doomed"])
def test_a_preempted_job_resumes_whether_slurm_would_requeue_or_cancel_it(site, partition):
    write_script(site.home, CACHED)
    submit(site, f"-N2 -p {partition}", "script.py", "30")
    Flag(site.home / "ran").wait(16)
    site.run("srun -N3 -c2 -p urgent true")
    site.run("tidegate wait job")
    assert site.jobs()["job"]["runs"] == 2
    assert f"sum {sum(n * n for n in range(30))}" in site.run("tidegate logs job")
    assert len(Flag(site.home / "ran").lines()) < 40
