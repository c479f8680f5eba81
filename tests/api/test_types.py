import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs_module
from tidegate.api import options

PROGRAM = Path(__file__).parent / "programs/typed.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    "checker",
    [["mypy", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_checker_finds_each_planted_mistake_and_nothing_else(checker, tmp_path):
    needs_module(checker[0])
    (tmp_path / "program.py").write_text(source := PROGRAM.read_text())
    command = [sys.executable, "-m", *checker, "program.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"program\.py:(\d+)\S* (?:- )?error", said)}
    planted = {n for n, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")}
    assert found == planted, said


@pytest.mark.parametrize("kind", ["Task", "Actor", "Method"])
def test_every_option_has_a_type(kind):
    stub = ast.parse(Path(options.__file__).with_name("typed.pyi").read_text())
    classes = {each.name: each for each in stub.body if isinstance(each, ast.ClassDef)}

    def keys(name):
        own = {each.target.id for each in classes[name].body if isinstance(each, ast.AnnAssign)}
        return own.union(*(keys(base.id) for base in classes[name].bases if base.id in classes))

    assert set(getattr(options, kind.upper())) - keys(f"{kind}Options") <= {"num_returns"}
