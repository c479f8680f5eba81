"""Every Python and shell block of the manual, and every example, runs as it stands.

The blocks that need a Ray cluster run in tests/on_ray.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import BLOCKS, ON_RAY, OUTPUT, PAGES, ROOT, SHELL
from tests.support import needs_namespace, run_script, write_script


@pytest.mark.parametrize("name", [name for name in BLOCKS if name not in ON_RAY])
def test_block_runs_without_complaint(tmp_path, name):
    if "train" in BLOCKS[name]:
        needs_namespace()
    done = run_script(tmp_path, BLOCKS[name], cwd=tmp_path)
    assert done.stdout == OUTPUT.get(BLOCKS[name], done.stdout)
    if '"FAILED"' in BLOCKS[name]:  # It looks at an error that it never fetches.
        assert done.stderr.startswith("(tidegate) An error was never fetched")
        return
    shows_a_death = re.search(r"os\._exit|max_memory|timeout_s", BLOCKS[name])
    expected = ("Signs ", "(tidegate) ") if shows_a_death else "Signs "  # Signs is a progress bar.
    assert [line for line in done.stderr.splitlines() if not line.startswith(expected)] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("demo", "Equal to a serial run"),
        ("memory_limits", "After its restart, it ran with 100 MB"),
        ("autoscaling", "Only the head is left, and has: [0, 1, 2]"),
        ("elastic_training", "100 rounds. Predictions equal to a run with no deaths: True"),
        ("watching", "Scored 5 episodes"),
    ],
)
def test_example_runs(monkeypatch, name, expected):
    monkeypatch.setenv("ROUNDS", "5")
    if name in ("elastic_training", "watching"):
        needs_namespace()
    arguments = [ROOT / "src/tidegate/embedded"] if name == "demo" else []
    assert expected in subprocess.check_output(
        [sys.executable, ROOT / f"examples/{name}.py", *arguments], text=True
    )


def run_in_shell(name, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command, env = ["sh", "-ec", SHELL[name]], {**os.environ, "PATH": path}
    return subprocess.check_output(command, cwd=folder, env=env, text=True)


def test_no_shell_block_is_left_out():
    assert list(SHELL) == ["README-0", "clusters-0", "migration-0", "training-0"]


def test_make_targets_that_the_manual_names_exist():
    named = {
        name
        for page in PAGES
        for name in re.findall(r"(?m)(?:^(?=make \S+  )|`)make ([a-z-]+)", page.read_text())
    }
    assert (
        {"demo", "test"}
        <= named
        <= set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()))
    )


def test_migrations_commands_run(tmp_path):
    program = "import ray, sys; print(ray.get(ray.remote(sorted).remote(sys.argv[1:])))"
    write_script(tmp_path, program)
    (tmp_path / "tests").mkdir()
    test = "import ray\ndef test_it(): assert ray.get(ray.put(1)) == 1"
    write_script(tmp_path / "tests", test, "test_it.py")
    output = run_in_shell("migration-0", tmp_path)
    assert "['--arguments', '--its']" in output
    assert "1 passed" in output


def test_trainings_commands_run(tmp_path):
    needs_namespace()
    from tests.train.helpers import make_table, write_files

    write_files(tmp_path / "data", make_table(), 4)
    make_table(50, seed=1).drop_columns("y").to_pandas().to_csv(tmp_path / "new.csv", index=False)
    run_in_shell("training-0", tmp_path)
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 1 + 50
    assert "<html" in (tmp_path / "report.html").read_text()
