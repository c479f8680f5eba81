"""What a fork would lose or share by mistake: a thread's state, open files, a user, cores."""

import contextlib
import os
import subprocess
import sys
import sysconfig

import pytest

import tidegate
from tests.support import needs_module, run_script, write_script

COPIED = "forked from a copy of its driver"


def with_library(tmp_path, source):
    """Return an environment in which `lib` is an installed library."""
    (folder := tmp_path / "site-packages").mkdir()
    write_script(folder, source, "lib.py")
    return os.environ | {"PYTHONPATH": str(folder)}


def test_state_that_a_library_keeps_for_its_thread_reaches_workers(tmp_path):
    library = """
        import contextvars, threading
        rules, local = contextvars.ContextVar("rules"), threading.local()
        rules.set(1)
        local.depth = 2
        def work():
            return rules.get() + local.depth
        """
    source = """
        import lib, tidegate
        task = tidegate.remote(lib.work)
        try:
            tidegate.init(num_cpus=1)
        finally:
            print(tidegate.get(task.remote()), tidegate.explain("workers"))
        """
    out = run_script(tmp_path, source, env=with_library(tmp_path, library)).stdout
    assert out.startswith("3 ")
    assert COPIED in out


def test_stack_of_a_copied_worker_has_none_of_the_drivers_frames(tmp_path):
    source = """
        import tidegate
        def begin():
            tidegate.init(num_cpus=1)
        def look():
            from tidegate.debugging.stacks import _stacks
            return [frame.function for stack in _stacks() for frame in stack.frames]
        begun = begin()
        print(tidegate.get(tidegate.remote(look).remote()), tidegate.explain("workers"))
        """
    out = run_script(tmp_path, source).stdout
    assert out.startswith("['look'] ")
    assert COPIED in out


def test_file_that_c_code_has_open_reads_the_same_in_a_worker(tmp_path):
    """As HDF5 does, the library opens it with no close-on-exec, and reuses the descriptor."""
    library = """
        import ctypes, functools, os
        descriptor = functools.cache(lambda path: ctypes.CDLL(None).open(path, os.O_RDONLY))
        def read(path):
            return os.pread(descriptor(path), 9, 0)
        """
    (tmp_path / "data").write_text("ones")
    source = """
        import lib, tidegate
        assert lib.read(b"data") == b"ones"
        print(tidegate.get(tidegate.remote(lib.read).remote(b"data")), tidegate.explain("workers"))
        """
    out = run_script(tmp_path, source, env=with_library(tmp_path, library), cwd=tmp_path).stdout
    assert out.startswith("b'ones' ")
    assert "data is open" in out


def test_brief_copy_of_a_connected_driver_shares_no_descriptor(tmp_path):
    (tmp_path / "input").write_text("abcdef")
    source = """
        import os, socket, numpy, tidegate
        from tidegate.embedded.forking import hazards
        from tidegate.engine import current
        tidegate.init(num_cpus=1)
        array = tidegate.get(tidegate.put(numpy.ones(1 << 20)))
        ask = lambda: hazards.before_fork(current.engine.own_fds(), current.engine.own_pids(), True)
        with open("input", "rb", 0) as source, open("output", "wb", 0) as sink:
            source.read(2)
            print(ask(), flush=True)
            if not (pid := os.fork()):
                hazards.disarm_descriptors()
                sink.write(b"twice")
                os._exit(source.read() != b"cdef")
            print(hazards.after_fork(), os.waitpid(pid, 0)[1], source.read(), sink.tell())
        with socket.socket(socket.AF_UNIX):
            print(ask())
        """
    safe, after, unsafe = run_script(tmp_path, source, cwd=tmp_path).stdout.splitlines()
    assert (safe, after) == ("None", "None 0 b'cdef' 0")
    assert unsafe.startswith("socket:")


def test_library_that_starts_numbas_layer_is_left_to_each_worker(tmp_path):
    """`make survey` has the real Numba."""
    library = """
        import os, sys, types
        layer = sys.modules["numba.np.ufunc.parallel"] = types.ModuleType("layer")
        layer._is_initialized, importer = True, os.getpid()
        """
    source = """
        import os, tidegate
        tidegate.init(num_cpus=1, preload=["lib"])
        is_own = tidegate.remote(lambda: __import__("lib").importer == os.getpid())
        print(tidegate.get(is_own.remote()))
        """
    assert run_script(tmp_path, source, env=with_library(tmp_path, library)).stdout == "True\n"


def python_for_everyone():
    """Ours may lie in root's home. The system's can use our packages, if it is of our version."""
    homes = sysconfig.get_path("purelib"), os.path.dirname(tidegate.__path__[0])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(homes)}
    for python in sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([python, "-c", "import tidegate"], env=env, user=54321, check=True)
            return python, env
    pytest.skip("no other user can run this Python")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
@pytest.mark.parametrize("change", ["setuid", "seteuid"])
def test_driver_that_has_dropped_root_starts_workers(tmp_path, change):
    python, env = python_for_everyone()
    os.chown(os.environ["TMPDIR"], 54321, 54321)
    source = f"""
        import os, tidegate
        os.chdir(os.environ["TMPDIR"])
        os.{change}(54321)
        print(tidegate.get(tidegate.remote(os.geteuid).remote(), timeout=60))
        print(list(tidegate.imap(abs, [-1, -2])))
        """
    command = [python, write_script(tmp_path, source)]
    assert subprocess.check_output(command, env=env, text=True, timeout=150) == "54321\n[1, 2]\n"


def test_openmp_that_has_bound_the_driver_costs_the_cluster_no_core(tmp_path):
    needs_module("xgboost")
    source = """
        import os
        given = os.sched_getaffinity(0)
        import xgboost, tidegate
        from tidegate._os import processes
        bound = os.sched_getaffinity(0)
        assert len(bound) == 1 and processes.usable_cores() == len(given)
        tidegate.init(num_cpus=1, preload=False)
        cores = tidegate.remote(lambda: xgboost and os.sched_getaffinity(0))
        assert (tidegate.get(cores.remote()), os.sched_getaffinity(0)) == (given, bound)
        """
    run_script(
        tmp_path, source, env=os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    )
