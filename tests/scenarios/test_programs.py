"""Programs as people write and run them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

import tidegate as tg
from tests.support import eventually, printed, run_script, write_script
from tidegate.exceptions import RaySystemError

ROOT = Path(__file__).parents[2]


def test_unguarded_script_runs_once_and_workers_find_its_neighbour(tmp_path):
    write_script(tmp_path, "def triple(x): return 3 * x", "neighbour.py")
    done = run_script(
        tmp_path,
        """
        import neighbour, tidegate as tg
        class Point:
            x = 2
        print("top level")
        task = tg.remote(lambda p: print("in task") or neighbour.triple(p.x))
        print(tg.get(task.remote(Point())))
        """,
        cwd="/",
    )
    lines = done.stdout.splitlines()
    assert (lines.count("top level"), lines.count("6"), done.stdout.count("in task")) == (1, 1, 1)
    assert done.stderr == ""


def test_import_is_light(tmp_path):
    source = "import sys, tidegate; print({'numpy', 'asyncio', 'click', 'rich'} & set(sys.modules))"
    assert run_script(tmp_path, source).stdout == "set()\n"


def test_decorated_code_works_across_sessions_and_old_references_do_not():
    @tg.remote
    class Echo:
        def echo(self, value):
            return value

    same = tg.remote(lambda value: value)
    old = []
    for number in range(2):
        with tg.init(num_cpus=1):
            echo = Echo.remote()
            ref = echo.echo.remote(same.remote(number))
            assert tg.get(ref) == number
            old.append((ref, echo))
        assert not tg.is_initialized()
    ref, echo = old[0]
    uses = [tg.get, same.remote, echo.echo.remote, lambda r: tg.put([r]), lambda r: tg.wait([r])]
    for use in uses:
        with pytest.raises(RaySystemError, match="session that was shut down"):
            use(ref)


def test_second_init_is_refused_unless_ignored(embedded):
    with pytest.raises(RuntimeError, match="ignore_reinit_error"):
        tg.init()
    tg.init(ignore_reinit_error=True)
    assert tg.cluster_resources()["CPU"] == 2


def test_array_stays_readable_after_shutdown(embedded):
    array = tg.get(tg.put(np.arange(1_000_000)))
    tg.shutdown()
    assert array[-1] == 999_999


def test_long_tmpdir_with_spaces_works(monkeypatch, tmp_path):
    deep = tmp_path / ("a long name " * 13)
    deep.mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    with tg.init(num_cpus=1):
        actor = tg.remote(type("Box", (), {"make": lambda self: bytes(10**6)})).remote()
        assert len(tg.get(actor.make.remote())) == 10**6
    assert list(deep.iterdir()) == []


def test_python_that_was_built_for_an_old_c_library_works(monkeypatch, tmp_path):
    as_condas = """
        import os

        def posix_spawn(*args, setsid=False, real=os.posix_spawn, **kwargs):
            if setsid:
                raise NotImplementedError("posix_spawn: setsid unavailable on this platform")
            return real(*args, **kwargs)

        os.posix_spawn = posix_spawn
        vars(os).pop("memfd_create", None)
    """
    write_script(tmp_path, as_condas, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    program = """
        import os
        import tidegate as tg

        look = tg.remote(lambda data: (len(data), hasattr(os, "memfd_create")))
        print(*tg.get(look.remote(bytes(1_000_000))))
    """
    assert run_script(tmp_path, program).stdout == "1000000 False\n"


def test_python_without_the_gil_is_warned_about(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.warns(tg.exceptions.TidegateWarning, match="PYTHON_GIL=1"):
        tg.init(num_cpus=1)


def test_small_dev_shm_does_not_matter(tmp_path):
    program = "import tidegate as tg; print(len(tg.get(tg.put(bytes(200_000_000)))))"
    shell = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$0" -c "$1"'
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    done = subprocess.check_output(["unshare", "-rm", "sh", "-c", shell, sys.executable, program])
    assert done == b"200000000\n"


def test_forked_children_leave_the_parent_untouched(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, sys, warnings, tidegate as tg
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # From Python 3.12.
        address = tg.init(num_cpus=2)["address"]
        same = tg.remote(lambda value: value)
        actor = tg.remote(type("Box", (), {"peek": lambda self: "alive"})).remote()
        kept = same.remote(bytes(10**6))
        tg.get([kept, actor.peek.remote()])
        for joins in (False, True):
            if not os.fork():
                assert not tg.is_initialized()
                del kept, actor
                if joins:
                    tg.init(address)
                    print(tg.get(same.remote("child")), flush=True)
                sys.exit()
            assert os.wait()[1] == 0
        print(len(tg.get(kept)), tg.get(actor.peek.remote()))
        """,
    )
    assert (done.stdout, done.stderr) == ("child\n1000000 alive\n", "")


def test_impossible_request_is_warned_about(capfd):
    tg.init(num_cpus=2, num_gpus=0)
    ref = tg.remote(num_gpus=1, name="train")(lambda: 1).remote()
    assert "they have {CPU: 2," in printed(capfd, "Task train needs {CPU: 1, GPU: 1}")
    tg.cancel(ref)


def test_log_to_driver_can_be_turned_off(tmp_path):
    source = (
        "import tidegate as tg; tg.init(log_to_driver=False); tg.get(tg.remote(print).remote(1))"
    )
    assert run_script(tmp_path, source).stdout == ""


def test_workers_have_their_own_random_state(embedded):
    @tg.remote(max_calls=1)
    def draw():
        import random

        return random.random(), np.random.random()

    plain, from_numpy = zip(*tg.get([draw.remote() for _ in range(3)]), strict=True)
    assert len(set(plain)) == len(set(from_numpy)) == 3


def test_variable_that_python_reads_at_start_takes_effect():
    tg.init(num_cpus=1, runtime_env={"env_vars": {"PYTHONHASHSEED": "0"}})
    assert tg.get(tg.remote(lambda: sys.flags.hash_randomization).remote()) == 0


def test_gpus_follow_the_drivers_visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with pytest.raises(ValueError, match="allows 2"):
        tg.init(num_gpus=3)
    tg.init(num_gpus=2)
    assert tg.get(tg.remote(num_gpus=2)(tg.get_gpu_ids).remote()) == [3, 5]


def test_nothing_stays_in_the_head_after_the_work(embedded):
    from tidegate.engine import current

    def work():
        @tg.remote
        class Box:
            def wrap(self, value):
                return [tg.put(value)]

        nested = tg.remote(lambda refs: tg.get(refs[0]))
        box, big = Box.remote(), bytes(200_000)
        return tg.get([nested.remote(box.wrap.remote(tg.put(v))) for v in (1, big) * 50])

    assert len(work()) == 100
    eventually(lambda: current.engine.snapshot([]).totals["objects"] == 0)


def test_types_reach_through_remote_and_get(tmp_path):
    path = write_script(
        tmp_path,
        """
        from collections.abc import Iterator
        from typing import assert_type
        import tidegate as tg

        @tg.remote
        def length(text: str) -> int:
            return len(text)

        @tg.remote(num_cpus=2)
        def words(text: str) -> Iterator[str]:
            yield from text.split()

        assert_type(tg.get(length.remote("a")), int)
        assert_type(tg.get([length.options(num_cpus=1).remote(tg.put("a"))]), list[int])
        assert_type(tg.get(next(words.remote("a b"))), str)
        assert_type(tg.wait([length.remote("a")])[0], list[tg.ObjectRef[int]])
        """,
    )
    command = [sys.executable, "-m", "mypy", "--strict", path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_wheel_works_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    program = "import tidegate as t; print(t.get(t.remote(lambda: t.__file__).remote()))"
    found = subprocess.check_output(
        [tmp_path / "env/bin/python", "-c", program], cwd="/", text=True
    )
    assert os.path.dirname(found) == str(site / "tidegate")
    assert (site / "tidegate/py.typed").exists()
