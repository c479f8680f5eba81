import subprocess
import sys
import time

import pytest

from tests.support import MIB, eventually
from tidegate import _linux
from tidegate.memory._guard import MemoryGuard

PARENT = """
import os, signal
input()
if not os.fork():
    held = b"x" * (100 << 20)
signal.pause()
"""


@pytest.mark.parametrize("kernel_tells_of_births", [True, False])
def test_child_born_after_the_first_look_counts(monkeypatch, kernel_tells_of_births):
    if not kernel_tells_of_births:
        monkeypatch.setattr(_linux, "newest_pid", lambda: 0)
    guard = MemoryGuard()
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=subprocess.PIPE) as parent:
        try:
            guard.watch(parent.pid, 60 * MIB)
            assert not list(guard.check(time.monotonic()))
            parent.stdin.write(b"\n")
            parent.stdin.flush()
            ((pid, used_bytes),) = eventually(lambda: list(guard.check(time.monotonic())))
        finally:
            guard.stop(parent.pid)
    assert pid == parent.pid
    assert used_bytes > 60 * MIB
