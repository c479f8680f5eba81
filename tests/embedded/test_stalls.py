"""Small pipes and frozen processes lose no work."""

import fcntl
import os
import time

import psutil

import tidegate as tg
from tests.support import eventually, is_running, marked_processes, only_process, printed


def test_no_task_is_lost_in_pipes_of_one_page(embedded):
    """That is all that an ordinary user may get, past `fs.pipe-user-pages-soft`."""
    same = tg.remote(lambda n: n)
    eventually(lambda: len(marked_processes("tidegate-worker")) == 2)
    tg.get([same.remote(n) for n in range(10)])
    for worker in marked_processes("tidegate-worker"):
        for name in os.listdir(f"/proc/{worker.pid}/fd"):
            if int(name) > 2 and os.readlink(path := f"/proc/{worker.pid}/fd/{name}")[:4] == "pipe":
                fd = os.open(path, os.O_RDWR)
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 4096)
                os.close(fd)
    assert tg.get([same.remote(n) for n in range(20_000)], timeout=60) == list(range(20_000))


def test_frozen_idle_worker_is_replaced_at_no_cost_in_retries():
    tg.init(num_cpus=1)
    pid = tg.remote(max_retries=0)(lambda: os.getpid())
    frozen = tg.get(pid.remote())
    psutil.Process(frozen).suspend()
    assert frozen not in tg.get([pid.remote() for _ in range(20)], timeout=60)


def test_task_that_runs_long_keeps_its_worker(embedded):
    pid = tg.get(tg.remote(max_retries=0)(lambda: time.sleep(3.2) or os.getpid()).remote())
    assert is_running(pid)


def test_program_outlasts_a_freeze_of_its_only_node(monkeypatch, capfd):
    monkeypatch.setenv("TIDEGATE_NODE_TIMEOUT_S", "0.3")
    tg.init(num_cpus=1)
    stored, node = tg.put(b"x" * (1 << 20)), only_process("tidegate-node")
    node.suspend()
    printed(capfd, "has been silent for 0.3 s")
    node.resume()
    assert tg.get(tg.remote(lambda data: len(data)).remote(stored)) == 1 << 20
