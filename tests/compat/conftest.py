import subprocess
import sys

import pytest

from tests.support import write_script


@pytest.fixture
def run(tmp_path):
    """Runs a program's text, or its file, under `tidegate run`."""

    def run_program(program, *before, status=0):
        script = write_script(tmp_path, program) if isinstance(program, str) else program
        full = [sys.executable, "-m", "tidegate", "run", *before, script]
        done = subprocess.run(full, capture_output=True, text=True, timeout=170, cwd=tmp_path)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run_program
