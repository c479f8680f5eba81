"""What only the Ray engine has, in programs that start a Ray of their own."""

import pytest

import tidegate as tg
from tests.support import needs_ray, run_script


@pytest.fixture
def run(tmp_path, monkeypatch):
    needs_ray()
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    return lambda source, status=0: run_script(tmp_path, source, status, cwd=tmp_path)


def test_one_argument_moves_a_program_to_a_ray_of_its_own(run, tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'found'")
    program = """
        import os, sys, time, psutil, pytest, tidegate as tg

        @tg.remote
        def look():
            import beside, ray
            return beside.NAME, ray.is_initialized(), os.environ["RAY_USAGE_STATS_ENABLED"]

        @tg.remote(max_memory="200MiB")
        class Hog:
            def eat(self):
                held = b"x" * (400 << 20)
                time.sleep(20)

        def guards():
            ours = lambda p: p.environ().get("TMPDIR") == os.environ["TMPDIR"]
            named = (p for p in psutil.process_iter(["name"]) if p.info["name"] == "tidegate-guard")
            return [p for p in named if p.status() != "zombie" and ours(p)]

        tg.init(num_cpus=1, engine="ray", namespace="mine")
        assert tg.get(look.remote()) == ("found", True, "0")
        path = dict.fromkeys(tg.get(tg.remote(lambda: sys.path).remote()))
        ours = [entry for entry in path if entry in sys.path[1:]]
        assert ours == sorted(ours, key=sys.path.index)
        assert tg.get_runtime_context().namespace == "mine"
        with pytest.raises(NotImplementedError, match="drain_node.* not on the Ray engine"):
            tg.drain_node(tg.nodes()[0]["NodeID"])

        optimized = {"py_executable": f"{sys.executable} -O"}
        assert tg.get(tg.remote(runtime_env=optimized)(lambda: sys.flags.optimize).remote()) == 1
        tg.request_resources(num_cpus=3, bundles=[{"GPU": 0.5}])

        if not (child := os.fork()):
            with pytest.raises(RuntimeError, match="'spawn'"):
                tg.init(engine="ray")
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        hog = Hog.remote()
        tg.get(hog.__ray_ready__.remote())
        (guard,) = guards()
        guard.kill()
        with pytest.raises(tg.exceptions.OutOfMemoryError):
            tg.get([look.remote(), hog.eat.remote()])

        stale = tg.put(1)
        tg.shutdown()
        import ray
        assert not ray.is_initialized()
        tg.init(num_cpus=1)
        assert tg.get(look.remote())[1] is False
        with pytest.raises(tg.exceptions.RaySystemError, match="shut down"):
            tg.get(stale)
    """
    run(program)


def test_ray_and_tidegate_mix_in_a_process_that_called_ray_init(run):
    program = """
        import pytest, ray, tidegate as tg

        @ray.remote(num_cpus=0)
        def plain():
            nested = tg.remote(lambda: ray.is_initialized()).remote()
            return tg.get(nested), tg.get_runtime_context().get_job_id()

        @ray.remote
        class Theirs:
            pass

        ray.init(num_cpus=1, include_dashboard=False)
        with pytest.raises(ValueError, match="cannot set its resources"):
            tg.init(engine="ray", num_cpus=4)
        tg.init(engine="ray", runtime_env={"env_vars": {"WHO": "ours"}})
        assert ray.get(plain.remote()) == (True, ray.get_runtime_context().get_job_id())
        import os
        assert tg.get(tg.remote(lambda n: (n, os.environ["WHO"])).remote(ray.put(3))) == (3, "ours")
        theirs = Theirs.options(name="theirs").remote()
        with pytest.raises(ValueError, match="made with ray.remote"):
            tg.get_actor("theirs")
        tg.shutdown()
        assert ray.get(ray.put(1)) == 1
    """
    run(program)


@pytest.mark.parametrize(
    ("before", "advice"),
    [
        ("import sys; sys.modules['ray'] = None", "pip install '.[ray]'"),
        ("import ray; ray.__version__ = '2.9.0'", "works with Ray 2.52 to 2.61"),
    ],
)
def test_missing_or_old_ray_says_what_to_install(run, before, advice):
    assert advice in run(f"{before}\nimport tidegate\ntidegate.init(engine='ray')", 1).stderr


@pytest.mark.parametrize("env", [{"conda": "base"}, {"working_dir": "s3://bucket/code.zip"}])
def test_embedded_engine_refuses_what_only_ray_has(embedded, env):
    with pytest.raises(ValueError, match=rf"no runtime_env with {next(iter(env))}.*engine='ray'"):
        tg.remote(runtime_env=env)(abs).remote(1)
