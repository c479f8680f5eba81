"""A script's own code in workers. Each program checks itself, and runs on every engine."""

import os
import pathlib
import subprocess
import sys

import pytest

PROGRAMS = pathlib.Path(__file__).with_name("programs")


@pytest.fixture
def engine(engine_name):
    """The programs call `init` themselves."""
    return engine_name


@pytest.fixture
def run(engine, tmp_path):
    environ = {**os.environ, "TIDEGATE_ENGINE": engine}
    if engine == "ray":
        environ["TIDEGATE_ADDRESS"] = sys.modules["ray"].get_runtime_context().gcs_address

    def run(name):
        command = [sys.executable, PROGRAMS / name]
        done = subprocess.run(
            command, cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=150
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.endswith("done\n")

    return run


def test_workers_follow_the_driver(run):
    run("following.py")


def test_a_scripts_code_is_ordinary_python_in_a_worker(run):
    run("ordinary.py")


def test_a_call_sees_what_its_caller_saw(run):
    run("seeing.py")
