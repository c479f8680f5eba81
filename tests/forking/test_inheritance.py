"""Workers have the driver's libraries, and nothing else of it. A fresh worker is the judge."""

import json
import textwrap

import pytest

from tests.support import needs_module, run_script, write_script

REPORT = """
import json, tidegate
tidegate.init(num_cpus=2{options})
found = tidegate.get(tidegate.remote(probe).remote())
print(json.dumps([tidegate.explain("workers"), found]))
"""


def run(tmp_path, source, options=""):
    """Return how the workers were started, and what the script's `probe` found in one."""
    done = run_script(
        tmp_path, textwrap.dedent(source) + REPORT.format(options=options), cwd=tmp_path
    )
    return json.loads(done.stdout.splitlines()[-1])


def same_as_fresh(tmp_path, source):
    way, found = run(tmp_path, source)
    assert found == run(tmp_path, source, ", preload=False")[1]
    return way


COPIED = "forked from a copy of its driver"


def test_library_of_the_driver_is_not_imported_again(tmp_path):
    source = """
        import sys, numpy
        driver = id(numpy), id(numpy.ndarray.__dict__["sum"])
        def probe():
            return "numpy" in sys.modules and id(sys.modules["numpy"]) == driver[0]
        """
    way, found = run(tmp_path, source)
    assert COPIED in way
    assert "born with numpy" in way
    assert found is True
    assert run(tmp_path, source, ", preload=False") == [
        "The workers of script.py each import their own libraries, because preload is off.",
        False,
    ]


def test_what_the_driver_has_set_up_is_undone(tmp_path):
    write_script(tmp_path, "import os\nimported_by, rate = os.getpid(), 1", "settings.py")
    source = """
        import atexit, logging, os, random, signal, sys, tempfile, warnings
        import numpy as np, settings
        settings.rate = 2
        random.seed(0), np.random.seed(0)
        logging.basicConfig(level=logging.DEBUG, filename="log.txt")
        own = logging.getLogger("own")
        own.setLevel(5)
        warnings.simplefilter("error")
        signal.signal(signal.SIGUSR1, print)
        signal.signal(signal.SIGTERM, print)
        secret = 1

        def probe():
            import settings, threading
            return {
                "module": [settings.rate, settings.imported_by == os.getpid()],
                "random": random.random() == random.Random(0).random(),
                "numpy": np.random.rand() == np.random.RandomState(0).rand(),
                "logging": [logging.root.level, len(logging.root.handlers), logging.getLogger("own").level],
                "warnings": [each[0] for each in warnings.filters if each[2] is Warning and not each[1]],
                "signals": [str(signal.getsignal(n)) for n in (signal.SIGUSR1, signal.SIGTERM)],
                "main": hasattr(sys.modules["__main__"], "secret"),
                "thread": threading.current_thread() is threading.main_thread(),
                "stdin": sys.stdin.read(),
                "errstate": np.geterr(),
                "files": sorted(n for n in (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")) if "log.txt" in n),
            }
        """
    assert COPIED in same_as_fresh(tmp_path, source)


def test_nothing_of_the_driver_acts_twice(tmp_path):
    source = """
        import atexit, ctypes, os, tempfile, time, tidegate
        class Note:
            def __del__(self):
                with open("notes.txt", "a") as file:
                    file.write("finalized ")
            def at_exit(self):
                with open("notes.txt", "a") as file:
                    file.write("exited ")
        atexit.register(Note().at_exit)
        folder, out = tempfile.TemporaryDirectory(), open("out.txt", "w")
        out.write("buffered")
        print("printed once")
        tidegate.init(num_cpus=1)
        once = tidegate.remote(max_calls=1)(lambda: os.getpid())
        pids = [tidegate.get(once.remote()) for _ in range(3)]
        while os.path.exists(f"/proc/{pids[-1]}"):
            time.sleep(0.01)
        print(tidegate.explain("workers"), os.path.isdir(folder.name), os.path.exists("notes.txt"))
        out.close()
        """
    out = run_script(tmp_path, source, cwd=tmp_path).stdout
    assert out.count("printed once") == 1
    assert COPIED in out
    assert out.endswith("True False\n")
    assert (tmp_path / "out.txt").read_text() == "buffered"
    assert (tmp_path / "notes.txt").read_text().count("exited") == 1


def test_module_whose_import_a_library_allows_only_once(tmp_path):
    once = """
        import multiprocessing, settings
        multiprocessing.set_start_method("spawn")
        def rate(): return settings.RATE
        hooks = []
        """
    write_script(tmp_path, once, "once.py")
    write_script(tmp_path, "RATE = 1", "settings.py")
    source = """
        import settings, once
        def probe():
            return settings.RATE, once.rate(), once.hooks[0]()
        factor = 1
        once.hooks.append(lambda: factor)
        import tidegate
        plain = tidegate.init
        def init(**options):
            global factor
            plain(**options)
            settings.RATE, factor = 2, 3
        tidegate.init = init
        """
    way, found = run(tmp_path, source)
    assert (COPIED in way, found) == (True, [2, 2, 3])
    way, found = run(tmp_path, source + "log = open('log', 'w')")
    assert ("log is open" in way, found) == (True, [2, 2, 3])


def test_context_around_init_does_not_reach_workers(tmp_path):
    needs_module("torch")
    source = """
        import numpy as np, tidegate, torch
        torch.manual_seed(0)
        def probe():
            return torch.is_grad_enabled(), np.geterr()["over"], torch.rand(1).item(), torch.get_num_threads()
        with torch.no_grad(), np.errstate(over="raise"):
            tidegate.init(num_cpus=2)
        A = tidegate.remote(type("A", (), {"probe": lambda _: probe()}))
        one, two = tidegate.get([A.remote().probe.remote(), A.options(num_cpus=2).remote().probe.remote()])
        assert one[:2] == two[:2] == (True, "warn"), one
        assert len({one[2], two[2], torch.rand(1).item()}) == 3
        assert (one[3], two[3]) == (1, 2)
        print(tidegate.explain("workers"))
        """
    assert "inside a `with` block" in run_script(tmp_path, source).stdout


def test_settings_of_libraries_are_the_drivers_however_a_worker_is_started(tmp_path):
    source = """
        import sys, numpy as np
        np.set_printoptions(precision=2)
        old = np.seterr(all="raise")
        sys.setrecursionlimit(5000)
        def probe():
            return [np.get_printoptions()["precision"], np.geterr()["over"], sys.getrecursionlimit()]
        """
    way, found = run(tmp_path, source)
    assert COPIED in way
    assert found == run(tmp_path, source, ", preload=False")[1] == [2, "raise", 5000]


@pytest.mark.parametrize(
    ("hazard", "reason"),
    [
        (
            "import threading; lock = threading.Lock()\n"
            "threading.Thread(target=threading.Event().wait, daemon=True).start()",
            "other threads are running",
        ),
        ("import socket; pair = socket.socketpair()", "socket:"),
        ("import asyncio; loop = asyncio.new_event_loop()", "is open"),
        ("import subprocess; child = subprocess.Popen('true')", "child processes"),
        ("import grpc", "grpc is loaded"),
        ("data = b'x' * (600 << 20)", "which its copy would keep"),
        ("import sys; sys.settrace(lambda *_: None)", "debugger"),
    ],
)
def test_driver_that_is_unsafe_to_fork_is_not(tmp_path, hazard, reason):
    pytest.importorskip(hazard.removeprefix("import ") if "grpc" in hazard else "os")
    source = f"import numpy\n{hazard}\ndef probe(): return int(numpy.ones(3).sum())\n"
    way, found = run(tmp_path, source)
    assert reason in way
    assert "born with numpy" in way
    assert found == 3


def test_openmp_that_the_driver_has_used_hangs_no_worker(tmp_path):
    needs_module("torch")
    source = """
        import tidegate, torch
        torch.set_num_threads(2)
        used = torch.ones(1 << 22).exp().sum()
        @tidegate.remote(num_cpus=2)
        def parallel():
            return float(torch.ones(1 << 22).mul(2).sum()), torch.get_num_threads()
        tidegate.init(num_cpus=2)
        assert tidegate.get(parallel.remote(), timeout=100) == (1 << 23, 2)
        print(tidegate.explain("workers"))
        """
    out = run_script(tmp_path, source).stdout
    assert "OpenMP" in out
    assert "born with torch" in out


def test_polars_is_left_to_each_worker_and_follows_num_cpus(tmp_path):
    source = """
        import polars
        used = polars.DataFrame({"a": range(1000)}).sum()
        def probe():
            return polars.DataFrame({"a": range(1000)}).sum().item(), polars.thread_pool_size()
        """
    way, found = run(tmp_path, source)
    assert "Each imports polars for itself" in way
    assert found == [499_500, 1]


@pytest.mark.parametrize(
    "first", ["", "import socket; pair = socket.socketpair()"], ids=["copy", "template"]
)
def test_thread_pools_follow_num_cpus(tmp_path, first):
    source = f"""
        {first}
        import numpy, pyarrow, tidegate
        from sklearn.cluster import KMeans
        def counts(_=None):
            import threadpoolctl
            KMeans, numpy
            pools = {{each["num_threads"] for each in threadpoolctl.threadpool_info()}}
            return sorted(pools | {{pyarrow.cpu_count()}})
        tidegate.init(num_cpus=4)
        task, actor = tidegate.remote(counts), tidegate.remote(type("A", (), {{"counts": counts}}))
        assert tidegate.get(task.remote()) == [1]
        assert tidegate.get(task.options(num_cpus=2).remote()) == [2]
        assert tidegate.get(actor.options(max_concurrency=2).remote().counts.remote()) == [1]
        print(tidegate.explain("workers"))
        """
    assert (COPIED in run_script(tmp_path, source).stdout) == (not first)


def test_pages_that_a_worker_only_shares_do_not_count_against_its_limit(tmp_path):
    source = """
        import time, tidegate
        data = b"x" * (200 << 20)
        tidegate.init(num_cpus=1, memory="300MB")
        @tidegate.remote(max_memory="100MB")
        def hold(megabytes):
            held = b"y" * (megabytes << 20)
            time.sleep(0.5 if megabytes < 100 else 30)
        tidegate.get(hold.remote(50))
        try:
            tidegate.get(hold.remote(130))
        except tidegate.exceptions.OutOfMemoryError as error:
            print(error, tidegate.explain("workers"))
        """
    out = run_script(tmp_path, source).stdout
    assert "over its max_memory" in out
    assert COPIED in out


def test_other_job_and_other_variables_get_nothing_of_the_driver(tmp_path):
    other = """
        import sys, tidegate
        tidegate.init(sys.argv[1])
        print(tidegate.get(tidegate.remote(lambda: "numpy" in sys.modules).remote()))
        """
    write_script(tmp_path, other, "other.py")
    source = """
        import subprocess, sys, numpy, tidegate
        address = tidegate.init(num_cpus=1)["address"]
        has_numpy = tidegate.remote(lambda: "numpy" in sys.modules)
        print(tidegate.get(has_numpy.remote()), flush=True)
        subprocess.run([sys.executable, "other.py", address], check=True)
        print(tidegate.get(has_numpy.options(runtime_env={"env_vars": {"A": "b"}}).remote()))
        """
    assert run_script(tmp_path, source, cwd=tmp_path).stdout.split() == ["True", "False", "False"]


def test_variables_that_no_import_can_notice_leave_a_worker_the_drivers_libraries(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SAME", "1")
    source = """
        import os, sys, numpy, tidegate
        tidegate.init(num_cpus=1)
        probe = tidegate.remote(lambda name: ("numpy" in sys.modules, os.environ[name]))
        for name, value in [("SAME", "1"), ("PL_DISABLE_FORK", "1"), ("SAME", "2")]:
            options = probe.options(runtime_env={"env_vars": {name: value}})
            print(*tidegate.get(options.remote(name)))
        print(tidegate.get(tidegate.remote(lambda: os.getenv("PL_DISABLE_FORK")).remote()))
        """
    lines = run_script(tmp_path, source, cwd=tmp_path).stdout.splitlines()
    assert lines == ["True 1", "True 1", "False 2", "None"]


def test_warning_filters_from_the_environment_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::FutureWarning")
    source = """
        import warnings
        def probe():
            return [entry[0] for entry in warnings.filters if entry[2] is FutureWarning]
        """
    way, found = run(tmp_path, source)
    assert (COPIED in way, found) == (True, ["error"])
