"""The report: the dashboard's page as one file, however the program ends."""

import os
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import tidegate as tg
from tests.support import command, eventually, needs_ray, run_script, write_script

PROGRAM = """
    import os, sys, time
    import tidegate as tg

    @tg.remote
    def parse(text):
        print("parsing", text)
        return int(text)

    {before}
    tg.init(num_cpus=1)
    tg.get(parse.remote("1"))
    bad = parse.remote("</script><b>two")
    {ending}
"""


def run(tmp_path, ending, *options, **popen):
    script = write_script(tmp_path, PROGRAM.format(before="", ending=ending))
    words = [sys.executable, "-m", "tidegate", "run", "--report", tmp_path / "run.html", *options]
    return subprocess.Popen([*words, script], text=True, **popen)


def shows_the_failure(tab, tmp_path):
    tab.goto((tmp_path / "run.html").as_uri())
    expect(tab.locator("#totals")).to_contain_text("1 task done")
    expect(tab.locator("#totals")).to_contain_text("1 task failed")
    tab.select_option("#state", "FAILED")
    expect(tab.locator("#tasks tbody tr")).to_have_count(1)
    tab.locator("#tasks tbody tr").click()
    expect(tab.locator("#record .error")).to_contain_text("return int(text)")
    expect(tab.locator("#record .output")).to_have_text("parsing </script><b>two")


@pytest.mark.parametrize("engine", ["embedded", "ray"])
def test_report_of_a_program_that_raises(tab, tmp_path, engine):
    if engine == "ray":
        needs_ray()
    assert run(tmp_path, "tg.get(bad)", "--engine", engine).wait() == 1
    shows_the_failure(tab, tmp_path)
    expect(tab.locator("#ending")).to_contain_text("exited with status 1")
    expect(tab.locator("#ending")).to_contain_text("has failed: ValueError: invalid literal")


@pytest.mark.parametrize("target", ["program", "command"])
def test_report_of_a_program_that_is_killed(tab, tmp_path, target):
    ending = "tg.wait([bad]); print(os.getpid(), file=sys.stderr, flush=True); time.sleep(100)"
    with run(tmp_path, ending, stderr=subprocess.PIPE) as running:
        pid = int(running.stderr.readline())
        number = signal.SIGKILL if target == "program" else signal.SIGTERM
        os.kill(pid if target == "program" else running.pid, number)
        assert running.wait() == -number
    shows_the_failure(tab, tmp_path)
    expect(tab.locator("#ending")).to_contain_text(f"was killed by {number.name}")


def test_report_of_a_program_that_never_starts_a_cluster(tab, tmp_path):
    command("run", "--report", tmp_path / "run.html", "-c", "raise SystemExit(7)", status=7)
    tab.goto((tmp_path / "run.html").as_uri())
    expect(tab.locator("#ending")).to_contain_text("exited with status 7")
    expect(tab.locator("#problem")).to_contain_text("started no cluster")


def test_program_writes_its_own_report_at_its_exit(tab, tmp_path):
    before = "tg.write_report('run.html', at_exit=True); os.chdir('/')"
    source = PROGRAM.format(before=before, ending="tg.get(bad)")
    run_script(tmp_path, source, status=1, cwd=tmp_path)
    shows_the_failure(tab, tmp_path)
    expect(tab.locator("#ending")).to_contain_text("has failed: ValueError")


def test_report_of_the_moment_leaves_the_cluster_running(tab, tmp_path, embedded):
    stuck = tg.remote(resources={"none has": 1})(abs).remote(1)
    eventually(lambda: "waits" in tg.explain(stuck))
    tg.write_report(tmp_path / "now.html")
    assert tg.get(tg.remote(abs).remote(-1)) == 1
    tab.goto((tmp_path / "now.html").as_uri())
    expect(tab.locator("#totals")).to_contain_text("1 task waiting")
    expect(tab.locator("#why")).to_contain_text("none has")
    expect(tab.locator("#ending")).to_be_hidden()


def test_bad_path_is_refused_before_the_work(tmp_path):
    script = write_script(tmp_path, "open(__file__ + '.ran', 'w')")
    model = tmp_path / "model.json"
    for path, arguments, status, words in (
        (script, [], 2, "would replace"),
        (model, [f"--out={model}"], 2, "would replace"),
        (tmp_path / "none" / "run.html", [], 1, "There is no folder"),
    ):
        assert words in command("run", "--report", path, script, *arguments, status=status)
    assert os.listdir(tmp_path) == [script.name]
    with pytest.raises(IsADirectoryError, match="a file's name"):
        tg.write_report(tmp_path, at_exit=True)
