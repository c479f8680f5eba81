"""Every Python block of the manual, and every example, runs as it stands.

The blocks that need a Ray cluster run in tests/on_ray/test_hosts.py.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs_namespace, run_script

ROOT = Path(__file__).parents[2]
BLOCKS = {
    f"{page.stem}-{number}": block
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", [name for name in BLOCKS if not name.startswith("ray-")])
def test_block_runs_without_complaint(tmp_path, name):
    if "train" in BLOCKS[name]:
        needs_namespace()
    complaints = run_script(tmp_path, BLOCKS[name], cwd=tmp_path).stderr.splitlines()
    assert [line for line in complaints if not line.startswith("Signs ")] == []  # A progress bar.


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
    assert expected in subprocess.check_output(
        [sys.executable, ROOT / f"examples/{name}.py"], text=True
    )
