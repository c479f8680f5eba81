"""Jobs in the background of one machine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import Flag, command, eventually, marked_processes, write_script
from tidegate._os import cgroups
from tidegate.launch import records, requeuing
from tidegate.launch.requeuing import Marks


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEGATE_JOBS_DIR", str(tmp_path / "jobs"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def jobs():
    return {row["id"]: row for row in json.loads(command("jobs", "--json"))}


def test_a_job_is_listed_with_its_output_and_status_after_it_has_ended(folder):
    program = """
        import ray, sys
        ray.init(num_cpus=1)
        ray.get(ray.remote(print).remote("from a worker"))
        print("\\x1b[36mfrom\\x1b[0m the driver\\x1b[2J", sys.argv[1:], end="")
        sys.exit(3)
    """
    write_script(folder, program, "embed it.py")
    words = ["--name", "a b", "$(x)", os.fsdecode(b"\xff")]
    assert command("submit", "embed it.py", *words).startswith("Submitted embed-it.")
    output = command("logs", "embed-it", "--follow")
    assert "from a worker" in output
    assert f"from the driver\\x1b[2J {words}" in output
    assert "embed-it is FAILED. The program exited with status 3" in command(
        "wait", "embed-it", status=3
    )
    row = jobs()["embed-it.1"]
    assert (row["arguments"], row["state"], row["exit_status"]) == (
        ["embed it.py", *words],
        "FAILED",
        3,
    )
    assert command("jobs").splitlines()[1].split()[:3] == ["embed-it", "FAILED", "3"]

    command("submit", "--name", "embed-it", "-c", "print(1); print(2)")
    command("wait", "embed-it")
    assert command("logs", "embed-it", "--tail", 1) == "2\n"
    assert command("logs", "embed-it.1") == output
    assert {path.stat().st_mode & 0o077 for path in (folder / "jobs").rglob("*")} == {0}


def test_jobs_share_the_cpus_and_the_higher_priority_goes_first(folder):
    """Each task of `low` ends only when it is let through, so what starts next is certain."""
    program = """
        import os, sys, time, tidegate

        def work(job, number):
            with open("started", "a") as file:
                print(job, file=file)
            while job == "low" and not os.path.exists(f"go-{number}"):
                time.sleep(0.01)

        refs = [tidegate.remote(work).remote(sys.argv[1], n) for n in range(int(sys.argv[2]))]
        tidegate.get(refs)
    """
    write_script(folder, program)
    cpus, started = cgroups.cpu_count(cgroups.Cgroups()), Flag(folder / "started")
    command("submit", "--name", "low", "script.py", "low", cpus + 5)
    started.wait(cpus)
    command("submit", "--name", "high", "--priority", 1, "script.py", "high", 3)
    assert eventually(lambda: jobs()["high.1"]["progress"]) == {
        "done": 0,
        "total": 3,
        "unit": "tasks",
    }
    assert started.lines() == ["low"] * cpus
    assert "low has not ended" in command("submit", "--name", "low", "script.py", status=1)
    assert "in work" in command("stack", "low")
    assert len(json.loads(command("status", "high", "--json"))["clients"]) == 2
    (folder / "go-0").touch()
    assert started.wait(cpus + 4)[cpus:] == ["high"] * 3 + ["low"]
    command("wait", "high")
    row = eventually(lambda: (found := jobs()["low.1"])["time_left_s"] and found)
    assert row["progress"] == {"done": 1, "total": cpus + 5, "unit": "tasks"}
    assert "low is RUNNING" in command("wait", "low", "--timeout", 0, status=124)
    assert command("cancel", "low") == "low is CANCELLED.\n"
    assert "KeyboardInterrupt" in command("logs", "low")
    command("wait", "low", status=130)


def test_progress_of_a_map_counts_all_of_its_items(folder):
    program = """
        import time, tidegate
        list(tidegate.imap(time.sleep, [0.1] * 10_000))
    """
    write_script(folder, program)
    command("submit", "script.py")
    row = eventually(lambda: (found := jobs()["script.1"])["time_left_s"] and found)
    assert (row["progress"]["total"], row["progress"]["unit"]) == (10_000, "items")
    assert "/10,000 items of sleep, " in command("jobs")
    command("cancel", "script")


def test_a_job_whose_supervisor_is_killed_is_lost_and_leaves_nothing(folder):
    program = """
        import subprocess, time
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("started", "w").write("yes")
        time.sleep(600)
    """
    write_script(folder, program)
    command("submit", "script.py")
    Flag(folder / "started").wait()
    psutil.Process(records.find("script").job().pid).send_signal(signal.SIGKILL)
    assert "script is LOST" in command("wait", "script", status=1)
    eventually(lambda: not marked_processes())


def test_a_job_ends_with_its_own_status_after_a_pause_and_with_sigchld_ignored(folder):
    program = "import os, time\nprint(1, file=open('started', 'w'))\n"
    program += "while not os.path.exists('go'): time.sleep(0.01)\ntime.sleep(0.3); exit(3)"
    subprocess.run(
        [sys.executable, "-m", "tidegate", "submit", "-c", program],
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
        check=True,
    )
    Flag(folder / "started").wait()
    group = records.find("job").job().pid
    os.killpg(group, signal.SIGSTOP)
    time.sleep(0.3)  # Longer than any of the supervisor's waits.
    os.killpg(group, signal.SIGCONT)
    (folder / "go").touch()
    assert "job is FAILED" in command("wait", "job", status=3)


def test_a_followed_log_keeps_characters_that_are_written_in_two_parts():
    job = records.Job(
        version=1, name="job", arguments=[], submitted_at=time.time(), host="", engine="embedded"
    )
    made = records.create(job, 1)
    following = [sys.executable, "-m", "tidegate", "logs", "job", "--follow"]
    with open(made.log, "ab", 0) as log, subprocess.Popen(following, stdout=subprocess.PIPE) as run:
        try:
            for part, line in [(b"1\ncaf\xc3", "1"), (b"\xa9\r", "café"), (b"\n2\r3\n", "2")]:
                log.write(part)
                assert run.stdout.readline().decode() == f"{line}\n"
                time.sleep(0.05)  # It reads on to the end.
        finally:
            made.save(records.State(version=1, name="FINISHED"))
        assert run.stdout.read() == b"3\n"


def test_the_first_format_is_read_and_a_later_or_damaged_one_is_named(folder):
    shutil.copytree(Path(__file__).parent / "format-1", folder / "jobs")
    for name, text in {"later.1": '{"version": 2, "name": []}', "cut.1": '{"vers'}.items():
        (folder / "jobs" / name).mkdir()
        (folder / "jobs" / name / "job.json").write_text(text)
    (row,) = jobs().values()
    assert (row["arguments"], row["state"], row["exit_status"]) == (["-c", "exit(3)"], "FAILED", 3)
    assert "Upgrade" in command("wait", "later", status=1)
    assert "is damaged" in command("wait", "cut", status=1)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["run", "--hosts=-oProxyCommand=x", "-c", ""], "is not a host's name"),
        (["run", "--hosts=a;b", "-c", ""], "is not a host's name"),
        (["run", "--hosts=a,a", "-c", ""], "names a twice"),
        (["run", "--hosts=a", "--engine=embedded", "-c", ""], "no other --engine"),
        (["submit", "--name=../x", "-c", ""], "A job's name has"),
        (["submit", "missing.py"], "There is no script"),
        (["submit", "--sbatch=-N2 --array=1-9", "-c", ""], "cannot have --array"),
        (["submit", "--hosts=a", "--priority=1", "-c", ""], "on this machine"),
        (["submit", "--hosts=a", "--python=/caf\udce9", "-c", ""], "--python has bytes"),
        (["submit", "--sbatch=-D/caf\udce9", "-c", ""], "--sbatch has bytes"),
        (["wait", "nothing"], "There is no job 'nothing'"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(words, expected):
    from click.testing import CliRunner

    from tidegate.cli.main import main

    result = CliRunner().invoke(main, words)
    assert result.exit_code and expected in result.output
    assert records.folders() == []


NOTHING, KEPT, OWN = (
    Marks(False, False, False),
    Marks(False, True, False),
    Marks(True, False, False),
)
RESUMED, WENT_ON = Marks(False, False, True), Marks(False, True, True)


@pytest.mark.parametrize(
    ("runs", "is_out_of_time", "expected"),
    [
        ([NOTHING], True, "has kept nothing"),
        ([KEPT, WENT_ON, WENT_ON, RESUMED], True, "made no progress"),
        ([KEPT, KEPT], True, "used nothing that its earlier runs had kept"),
        ([NOTHING] * 4 + [KEPT] + [RESUMED] * 5, False, "made no progress"),
        ([OWN] * 100, True, "has run 100 times"),
    ],
)
def test_no_job_is_queued_for_ever(runs, is_out_of_time, expected):
    state, objections = records.State(version=1), []
    for marks in runs:
        state.runs += 1
        requeuing.note_run(state, marks)
        objections.append(requeuing.objection(state, marks, is_out_of_time))
    assert not any(objections[:-1])
    assert expected in objections[-1]
