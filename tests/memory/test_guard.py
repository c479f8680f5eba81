import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import MIB, eventually, is_running
from tidegate._os import meminfo, processes
from tidegate.limits.guard import MemoryGuard

LATE_CHILD = """
import os, signal
input()
if not os.fork():
    held = b"x" * (100 << 20)
signal.pause()
"""
THREE_SHARERS = """
import os, signal
held = b"x" * (100 << 20)
if all(os.fork() for _ in range(3)):
    print(flush=True)
signal.pause()
"""
SLOW_SPAWN = """
import os, sys
held = b"x" * (100 << 20)
open_first = [(os.POSIX_SPAWN_OPEN, 0, sys.argv[1], os.O_RDONLY, 0)]
os.posix_spawn(sys.executable, ["python", "-V"], {}, file_actions=open_first)
"""
FOUR_ALIKE = """
import os, signal
os.fork(), os.fork()
held = b"x" * (40 << 20)
print(flush=True)
signal.pause()
"""


@contextlib.contextmanager
def watched(code, limit_bytes, *args):
    guard, pipes = MemoryGuard(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, *args], bufsize=0, **pipes) as parent:
        try:
            guard.watch(parent.pid, limit_bytes)
            yield guard, parent
        finally:
            guard.stop(parent.pid)


def over_limit(guard):
    return list(guard.check(time.monotonic()))


@pytest.mark.parametrize("kernel_tells_of_births", [True, False])
def test_child_born_after_the_first_look_counts(monkeypatch, kernel_tells_of_births):
    if not kernel_tells_of_births:
        monkeypatch.setattr(processes, "newest_pid", lambda: 0)
    with watched(LATE_CHILD, 60 * MIB) as (guard, parent):
        assert not over_limit(guard)
        parent.stdin.write(b"\n")
        ((pid, used_bytes),) = eventually(lambda: over_limit(guard))
    assert pid == parent.pid
    assert used_bytes > 60 * MIB


def test_growth_brings_the_next_look_forward():
    code = "print(flush=True); input(); held = b'x' * (200 << 20); print(flush=True); input()"
    with watched(code, 150 * MIB) as (guard, hog):
        hog.stdout.readline()
        assert not list(guard.check(0.0))
        hog.stdin.write(b"\n")
        hog.stdout.readline()
        assert eventually(lambda: list(guard.check(0.0)))  # By the clock, no look is due.


def test_shared_pages_count_once_when_children_end_during_a_look(monkeypatch):
    read_share = meminfo.proportional_bytes

    def read_and_end_child(pid):
        size = read_share(pid)
        if pid in children:
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: not is_running(pid))
        return size

    with watched(THREE_SHARERS, 120 * MIB) as (guard, parent):
        parent.stdout.readline()
        children = processes.children(parent.pid)
        monkeypatch.setattr(meminfo, "proportional_bytes", read_and_end_child)
        assert not over_limit(guard)
        assert [is_running(child) for child in children] == [False] * 3


def test_child_that_has_yet_to_start_its_program_adds_nothing(tmp_path):
    os.mkfifo(tmp_path / "never-written")
    with watched(SLOW_SPAWN, 120 * MIB, tmp_path / "never-written") as (guard, parent):
        eventually(lambda: processes.children(parent.pid))
        assert not over_limit(guard)
        assert 100 * MIB < guard.total_bytes(exact=True) < 120 * MIB


def test_forks_that_grow_alike_all_count():
    with watched(FOUR_ALIKE, 150 * MIB) as (guard, parent):
        for _ in range(4):
            parent.stdout.readline()
        assert over_limit(guard)


@pytest.mark.parametrize(("gib_per_s", "is_hasty"), [(2, False), (30, True)])
def test_glances_come_sooner_for_a_second_after_a_fast_rise(monkeypatch, gib_per_s, is_hasty):
    machine_bytes = 1 << 30
    monkeypatch.setattr(meminfo.MachineGauge, "anonymous_bytes", lambda _: machine_bytes)
    guard = MemoryGuard()
    guard.watch(os.getpid(), 1 << 40)

    def gap_after(now):
        assert not list(guard.check(now))
        return guard.next_check - now

    usual = gap_after(64.0001)
    machine_bytes += int(usual * gib_per_s * 2**30)
    gaps = [gap_after(64.0001 + later) for later in (usual, 0.512, 2.048)]
    assert [gap < usual / 4 for gap in gaps] == [is_hasty, is_hasty, False]
    guard.forget(os.getpid())


def test_lone_process_is_not_stopped_on_a_figure_that_may_be_off(monkeypatch):
    """On 256 cores the kernel's quick count can be 512 MiB off."""
    monkeypatch.setattr(meminfo, "counting_error_bytes", lambda: 512 * MIB)
    monkeypatch.setattr(meminfo, "has_swap", lambda: False)
    monkeypatch.setattr(meminfo.MemoryGauge, "resident_bytes", lambda _: 300 * MIB)
    code = "held = b'x' * (40 << 20); print(flush=True); input()"
    for limit_bytes, is_over in ((100 * MIB, False), (30 * MIB, True)):
        with watched(code, limit_bytes) as (guard, process):
            process.stdout.readline()
            assert bool(list(guard.check(time.monotonic()))) == is_over
