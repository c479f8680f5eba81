"""pytest and coverage.py, run as a user runs them on a project of their own."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support import eventually, needs_module, needs_ray, start_script

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "tidegate.pytest_plugin"]

LIBRARY = """\
def in_task(x):
    return x
def in_map(x):
    return x
def failing():
    raise ValueError
def never():
    return 0
class Killed:
    def call(self):
        return 1
"""
USE = """
import pytest, tidegate, library

def test_all():
    tidegate.get(tidegate.remote(library.in_task).remote(1))
    list(tidegate.imap(library.in_map, range(3)))
    with pytest.raises(ValueError):
        tidegate.get(tidegate.remote(library.failing).remote())
    actor = tidegate.remote(library.Killed).remote()
    tidegate.get(actor.call.remote())
    tidegate.kill(actor)

if __name__ == "__main__":
    test_all()
"""


@pytest.mark.parametrize(
    "commands",
    [
        ["coverage run test_it.py", "coverage combine", "coverage json"],
        ["pytest --cov --cov-report json"],
    ],
    ids=["coverage.py", "pytest-cov"],
)
def test_coverage_counts_the_lines_that_workers_run(tmp_path, commands):
    needs_module("pytest_cov")
    (tmp_path / ".coveragerc").write_text("[run]\nsource = .\npatch = subprocess\n")
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "test_it.py").write_text(USE)
    for command in commands:
        subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "coverage.json").read_text())
    assert report["files"]["library.py"]["missing_lines"] == [8]


@pytest.mark.parametrize(("line", "flags"), [("breakpoint()", []), ("1 / 0", ["--pdb"])])
def test_pdb_stops_inside_a_task_on_the_inline_engine(tmp_path, line, flags):
    source = f"""
        import tidegate

        def work(secret):
            {line}
            return secret

        def test_it(tidegate_inline):
            tidegate.get(tidegate.remote(work).remote(21))
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
    typed = "p f'seen {2 * secret}'\nc\n"
    done = subprocess.run(
        [*PYTEST, *flags], cwd=tmp_path, input=typed, capture_output=True, text=True
    )
    assert "seen 42" in done.stdout


def test_coverage_runs_on_the_inline_engine_after_another_engine(tmp_path):
    needs_module("pytest_cov")
    source = """
        import threading, tidegate

        def test_first():
            tidegate.put(1)

        def test_inline(tidegate_inline):
            began, never = threading.Event(), threading.Event()
            blocked = tidegate.remote(lambda: (began.set(), never.wait())).remote()
            began.wait()
            tidegate.cancel(blocked, force=True)
            assert list(tidegate.imap(abs, [-1, -2])) == [1, 2]
            never.set()
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
    subprocess.run([*PYTEST, "--cov=test_it"], cwd=tmp_path, timeout=60, check=True)


@pytest.mark.parametrize(
    ("engine", "gpus", "notice"),
    [("embedded", 0, "waits for: tidegate debug"), ("inline", 1, "will wait for ever")],
)
def test_an_endless_wait_is_announced_through_pytests_capture(tmp_path, engine, gpus, notice):
    source = f"""
        import tidegate

        def test_it():
            tidegate.init(engine={engine!r})
            tidegate.get(tidegate.remote(num_gpus={gpus})(lambda: breakpoint()).remote())
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
    screen = tmp_path / "screen"
    with (
        screen.open("w") as out,
        subprocess.Popen(PYTEST, cwd=tmp_path, stdout=out, stderr=out) as run,
    ):
        try:
            eventually(lambda: notice in screen.read_text())
        finally:
            run.send_signal(signal.SIGINT)


def test_breakpoint_works_on_the_inline_engine_after_the_ray_engine(tmp_path):
    needs_ray()
    source = """
        import tidegate

        tidegate.init(engine="ray", num_cpus=1)
        tidegate.shutdown()
        tidegate.init(engine="inline")

        def work(secret):
            breakpoint()
            return secret

        tidegate.get(tidegate.remote(work).remote(21))
    """
    out, _ = start_script(tmp_path, source).communicate("p f'seen {2 * secret}'\nc\n", 150)
    assert "seen 42" in out
