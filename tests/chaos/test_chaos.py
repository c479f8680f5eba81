"""A short storm. `make chaos` runs a long one, and takes SEED and FAULTS."""

import json
import os
import subprocess
import sys

import pytest

from tests.chaos.storm import DISK_MIB
from tests.support import needs_namespace

SEED, FAULTS = os.environ.get("SEED", "0"), int(os.environ.get("FAULTS", "60"))


@pytest.mark.timeout(400 + FAULTS)
def test_no_wrong_answer_no_hang_and_nothing_left(tmp_path):
    needs_namespace()
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    (tmp_path / "disk").mkdir()
    shell = f'mount -t tmpfs -o size={DISK_MIB}m none "$0" && exec "$@"'
    storm = [sys.executable, "-m", "tests.chaos.storm", SEED, str(FAULTS), tmp_path]
    output = subprocess.check_output(
        ["unshare", "-rm", "sh", "-c", shell, tmp_path / "disk", *storm]
    )
    print(report := json.loads(output))
    outcomes = report["outcomes"]
    assert sum(report["faults"].values()) == FAULTS
    assert sum(outcomes.get(kind, 0) for kind in ("right", "mapped")) > sum(outcomes.values()) / 2
