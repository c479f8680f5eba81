"""Each package gives the driver's result in workers, whichever way they start: `make survey`."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import needs_namespace, run_script

HERE = Path(__file__).parent
PACKAGES = tomllib.loads((HERE / "packages.toml").read_text())

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("package", PACKAGES)
def test_package_works_in_workers(tmp_path, package, when):
    needs_namespace()
    command = [sys.executable, HERE / "program.py", when, *PACKAGES[package]]
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.parametrize("preload", [True, False, ["numba", "cv2"]], ids=str)
def test_pools_of_numba_and_opencv_follow_num_cpus(tmp_path, preload):
    source = f"""
        import cv2, numba, tidegate
        tidegate.init(num_cpus=3, preload={preload})
        counts = tidegate.remote(lambda: (numba.get_num_threads(), cv2.getNumThreads()))
        for cpus in (1, 3):
            assert tidegate.get(counts.options(num_cpus=cpus).remote()) == (cpus, cpus)
        """
    run_script(tmp_path, source)
