import re
import subprocess
import sys

import pytest

import tidegate as tg
from tests.support import MIB, eventually, printed

HOLD = [sys.executable, "-c", "import time; x = b'x' * (60 << 20); time.sleep(0.7)"]


def two_commands(_):
    for command in [subprocess.Popen(HOLD), subprocess.Popen(HOLD)]:
        command.wait()


def test_a_maps_peak_counts_the_commands_that_ran_at_one_time(capfd):
    list(tg.imap(two_commands, [0], progress=True))
    assert 120 < float(re.search(r"peak memory ([\d.]+) MiB", printed(capfd, "peak"))[1]) < 300


@pytest.mark.not_on_ray
def test_a_tasks_peak_counts_its_commands_and_not_those_before_it():
    def peak_bytes(function, name):
        tg.get(tg.remote(name=name)(function).remote(0))
        tasks = lambda: tg.state.snapshot("history").history  # noqa: E731
        return eventually(lambda: [each for each in tasks() if each.name == name])[
            0
        ].peak_memory_bytes

    large = [*HOLD[:2], HOLD[2].replace("60", "200")]
    assert peak_bytes(lambda _: subprocess.run(large).returncode, "first") > 100 * MIB
    assert 120 * MIB < peak_bytes(two_commands, "second") < 180 * MIB
