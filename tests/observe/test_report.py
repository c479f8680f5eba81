"""The report: the dashboard's page as one file, however the program ends."""

import os
import re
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


def report_of(tab, tmp_path, source, *options, status=0):
    script = write_script(tmp_path, source)
    command("run", "--report", tmp_path / "run.html", *options, script, status=status)
    tab.goto((tmp_path / "run.html").as_uri())
    return tab


ENDINGS = {
    "before init": ("int('early')", "ValueError: invalid literal for int() with base 10: 'early'"),
    "after shutdown": ("tg.init(num_cpus=1); tg.shutdown(); {}['late']", "KeyError: 'late'"),
    "exit with a text": ("tg.init(num_cpus=1); raise SystemExit('no <b>data')", "no <b>data"),
}


@pytest.mark.parametrize(("ending", "words"), ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize("is_own", [False, True])
def test_last_error_is_told_whenever_it_comes(tab, tmp_path, ending, words, is_own):
    if is_own:
        source = f"import tidegate as tg\ntg.write_report('run.html', at_exit=True)\n{ending}"
        run_script(tmp_path, source, status=1, cwd=tmp_path)
        tab.goto((tmp_path / "run.html").as_uri())
    else:
        report_of(tab, tmp_path, f"import tidegate as tg\n{ending}", status=1)
    expect(tab.locator("#ending .bad").last).to_contain_text(words)
    expect(tab.locator("body")).not_to_contain_text("Nothing has failed", use_inner_text=True)


def test_program_under_a_report_has_its_own_path_and_sitecustomize(tmp_path, monkeypatch):
    write_script(tmp_path, "MARK = 'theirs'", "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    source = """if True:
        import os, sys
        print(sys.modules["sitecustomize"].MARK, sys.path, os.environ["PYTHONPATH"])
    """
    plain = command("run", "-c", source)
    assert plain.startswith("theirs")
    assert command("run", "--report", tmp_path / "run.html", "-c", source).startswith(plain)


def test_traceback_of_a_driver_on_a_shared_cluster(tab, tmp_path, cluster):
    source = "import tidegate as tg\ntg.init()\nnumber = int('shared')"
    report_of(tab, tmp_path, source, "--address", cluster.address, status=1)
    expect(tab.locator("#ending pre")).to_contain_text("number = int('shared')")
    expect(tab.locator("#failures")).to_contain_text("ValueError")


@pytest.mark.parametrize(("engine", "count"), [("embedded", 12_000), ("ray", 2100)])
def test_report_of_a_long_run_that_is_interrupted(tab, tmp_path, engine, count):
    """It has the slow first task, each task's own output, and all that waited at the end."""
    if engine == "ray":
        needs_ray()
    source = f"""
        import time, tidegate as tg
        tg.init(num_cpus=1)
        tg.get(tg.remote(name="slow")(time.sleep).remote(2))
        short = tg.remote(name="short")(abs)
        tg.get([short.remote(number) for number in range({count})])
        unended = tg.remote(lambda text: print(text, end=""))
        for name in ("one", "two"):
            tg.get(unended.options(name=name).remote(f"said by {{name}}"))

        actor = tg.remote(type("Sleeper", (), {{"nap": lambda _, s: time.sleep(s)}})).remote()
        tg.get(actor.nap.remote(0))
        calls = [actor.nap.remote(100) for _ in range(4)]
        stuck = tg.remote(name="stuck", resources={{"none has": 1}})(abs).remote(1)
        after = [tg.remote(name=name)(abs).remote(stuck) for name in ("first", "second")]
        while not all(name in tg.explain() for name in ("stuck", "first", "second")):
            time.sleep(0.05)
        raise KeyboardInterrupt
    """
    words = ["run", "--report", "run.html", "--engine", engine, write_script(tmp_path, source)]
    assert subprocess.run([sys.executable, "-m", "tidegate", *words], cwd=tmp_path).returncode
    tab.goto((tmp_path / "run.html").as_uri())
    for words in ("none has", "first", "second"):
        expect(tab.locator("#why")).to_contain_text(words)
    expect(tab.locator("#tasks tr", has_text="Sleeper.nap")).to_have_count(5)
    expect(tab.locator("#totals")).to_contain_text(re.compile("[67] tasks waiting at the end"))

    first = (
        "rects => rects.toSorted((a, b) => a.x.baseVal.value - b.x.baseVal.value)[0].textContent"
    )
    assert tab.locator("#timeline rect").evaluate_all(first).startswith("slow: ")
    assert tab.evaluate("last.snapshot.timeline.reduce((n, s) => n + s.count, 0)") == count + 4
    for name in ("one", "two"):
        tab.locator("#tasks").get_by_role("button", name=name, exact=True).click()
        expect(tab.locator("#record .output")).to_have_text(f"said by {name}")
        tab.keyboard.press("Escape")

    tab.locator("#tasks").get_by_role("button", name="took").click()
    top = tab.locator("#tasks tbody tr", has_text="finished").first
    expect(opener := top.get_by_role("button")).to_have_text("slow")
    opener.press("Enter")
    expect(tab.locator("#record")).to_be_focused()
    expect(tab.locator("#record h2")).to_have_text("slow")
    tab.keyboard.press("Escape")
    expect(opener).to_be_focused()


def test_restarts_and_the_commonest_failure_are_shown_and_totals_do_not_break(tab, tmp_path):
    source = """
        import tidegate as tg
        tg.init(num_cpus=1)
        sum(tg.imap(abs, range(1_234_567)))
        tg.get(tg.remote(name="slowest")(__import__("time").sleep).remote(0.3))
        fail = tg.remote(lambda: 1 / 0)
        tg.wait(refs := [fail.options(name="common").remote() for _ in range(9)], num_returns=9)
        tg.wait(refs := [fail.options(name=f"rare{n}").remote() for n in range(60)], num_returns=60)

        @tg.remote(max_memory="100MiB", max_restarts=-1)
        class Hog:
            def eat(self, mib):
                self.held = b"x" * (mib << 20)
                __import__("time").sleep(mib)

        hog = Hog.remote()
        tg.wait([hog.eat.remote(200)])
        tg.get(hog.eat.options(max_task_retries=-1).remote(0))
    """
    tab.set_viewport_size({"width": 320, "height": 800})
    failures = report_of(tab, tmp_path, source).locator("#failures")
    expect(failures).to_contain_text("common failed 9 times")
    expect(failures.locator(".failure", has_text="Hog was restarted")).to_contain_text("max_memory")
    number = tab.locator("#totals b", has_text="1,234,569")
    assert (
        number.bounding_box()["height"] == tab.locator("#totals b").first.bounding_box()["height"]
    )
    expect(tab.locator("#timeline .legend")).to_contain_text("slowest")
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
