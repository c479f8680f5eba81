"""Runs CPython's tests of Pool and ProcessPoolExecutor, and joblib's, against the stand-ins.

They are loaded from where they are installed. As a plugin, this module puts ours in their place.

    python -m tests.jobs.originals [pool] [executor] [joblib]
"""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

DIFFERENCES = {
    "it reads the original's private attributes": (
        "test_make_pool|test_pool_worker_lifetime$|test_context_manager_shutdown|test_del_shutdown"
        "|test_processes_terminate|test_shutdown_no_wait|test_killed_child|test_saturation"
        "|test_idle_process_reuse|test_ressources_gced|test_error_capture"
        "|test_max_tasks_per_child_defaults|test_shutdown_deadlock_pickle|test_cancel_futures_wait"
    ),
    "it asks for loky's own class, messages or memory maps": (
        "test_invalid_njobs|test_backend_context_manager|test_nested_parallelism_limit"
        "|test_auto_memmap|test_memmapping_leaks"
    ),
    "it expects what works here to be refused": (
        "test_nested_parallel_warnings|test_multiple_generator_call_separated_gc"
        "|test_unpickleable_result|test_resource_warning|test_max_tasks_per_child$"
    ),
    "it starts a program that makes the original by its name": "interpreter_shutdown|issue39205",
    "a Queue is among the initializer's arguments": "FailingInitializer",
    "the error has another class or text here, as the manual says": (
        "test_traceback|test_map_unplicklable|test_max_workers_negative|maxtasksperchild_invalid"
        "|test_(error|exit)_(at_task|during_result)_(un)?pickle"
    ),
}
"""By why each fails here, a pattern for the names of tests."""


def cpythons(*names):
    version = f"python{sys.version_info[0]}.{sys.version_info[1]}"
    for folder in (f"/usr/lib/{version}", sysconfig.get_path("stdlib")):
        for name in names:
            if (path := Path(folder, "test", name)).exists():
                return path
    sys.exit(f"CPython's {names[0]} is not installed. Debian has it in lib{version}-testsuite.")


def arguments_for(suite, folder):
    if suite == "joblib":
        tests = Path(importlib.util.find_spec("joblib").origin).with_name("test")
        return [tests / "test_parallel.py", "-k", "loky"]
    if suite == "executor":
        path = cpythons("test_concurrent_futures.py", "test_concurrent_futures")
        chosen = [path, "-k", "ProcessPoolFork and not Forkserver"]
    else:
        path = cpythons("test_multiprocessing_fork.py", "test_multiprocessing_fork")
        chosen = [path, "-k", "WithProcessesTestPool"]
    os.symlink(path.parent, Path(folder, "test"))
    return [Path(folder, "test", path.name), *chosen[1:]]


def pytest_configure():
    import concurrent.futures
    import multiprocessing

    import joblib.parallel

    from tidegate.util import Executor
    from tidegate.util.joblib import _Backend
    from tidegate.util.multiprocessing import Pool

    concurrent.futures.ProcessPoolExecutor, multiprocessing.Pool = Executor, Pool
    joblib.parallel.BACKENDS["loky"] = _Backend
    with Executor() as executor:  # CPython's tests wait for any thread that one of them starts.
        executor.submit(int).result()


def pytest_collection_modifyitems(items):
    for item in items:
        for why, pattern in DIFFERENCES.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(why))


def run(suite, options):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(__file__, Path(folder, "in_their_place.py"))
        command = [sys.executable, "-m", "pytest", "-p", "in_their_place", "-p", "no:cacheprovider"]
        command += [
            "-q",
            "--timeout=20",
            "-c",
            os.devnull,
            "--rootdir",
            folder,
            *arguments_for(suite, folder),
        ]
        return subprocess.run([*command, *options], cwd=folder).returncode


if __name__ == "__main__":
    options = [each for each in sys.argv[1:] if each.startswith("-")]
    suites = [each for each in sys.argv[1:] if each not in options] or [
        "pool",
        "executor",
        "joblib",
    ]
    sys.exit(max(map(functools.partial(run, options=options), suites)))
