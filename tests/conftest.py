import contextlib
import gc
import itertools
import os
import shutil
import signal
import tempfile
import uuid

import pytest
from hypothesis import settings

import tidegate
from tests.support import MARK, Flag, eventually, marked_processes
from tidegate.cluster_utils import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Ray lowers its workers' priority, and on a busy machine they would hardly run.
os.environ.setdefault("RAY_worker_niceness", "0")

# Tests run side by side, so a spinning OpenMP thread takes the core of the one it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A shell has its background jobs ignore SIGINT, and the programs that we interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Many tests collect garbage, which would walk all the libraries that any test imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    with leaving_nothing(monkeypatch):
        yield


@contextlib.contextmanager
def leaving_nothing(monkeypatch):
    """Give a test its own TMPDIR, and fail it if it leaves a process or a file of ours."""
    scratch = tempfile.mkdtemp(prefix="tg")
    monkeypatch.setenv("TMPDIR", scratch)
    monkeypatch.setenv(MARK, uuid.uuid4().hex)
    for name in ("TIDEGATE_ADDRESS", "TIDEGATE_ENGINE", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # A bare `ray.init` leaves its own.
    yield
    try:
        tidegate.shutdown()
        eventually(lambda: not marked_processes(), 15)
        eventually(lambda: not [n for n in os.listdir(scratch) if n.startswith("tidegate")], 5)
    finally:
        for process in marked_processes():
            process.kill()
        shutil.rmtree(scratch)


def all_is_given_back():
    gc.collect()
    total, free = tidegate.cluster_resources(), tidegate.available_resources()
    return all(free.get(name) == total[name] for name in total if name != "object_store_memory")


@pytest.fixture
def flag(tmp_path):
    """Makes flags: `started = flag()`."""
    numbers = itertools.count()
    return lambda: Flag(tmp_path / f"flag-{next(numbers)}")


@pytest.fixture
def embedded():
    tidegate.init(num_cpus=2)


@pytest.fixture
def cluster():
    """A joined cluster whose head has no CPU."""
    with Cluster(True, True, {"num_cpus": 0}) as running:
        yield running
