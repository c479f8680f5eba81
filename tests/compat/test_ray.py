import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tidegate
from tests.support import command, needs_module, needs_ray, run_script, write_script
from tidegate._os import gpus

ROOT = Path(__file__).parents[2]


def shown(text):
    return [line for line in text.splitlines() if line.startswith("=>")]


def assert_ray_shows_the_same(program, ours):
    """Ray need not run if it is on record as showing that. `RECORD_RAY=1` writes the record."""
    needs_ray()
    digest = hashlib.sha256(program.read_bytes()).hexdigest()[:16]
    title = f"Printed on Ray {importlib.metadata.version('ray')} by the program {digest}:"
    record, text = program.with_suffix(".txt"), "\n".join([title, *ours, ""])
    if record.exists() and record.read_text() == text:
        return
    theirs = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=150)
    assert ours == shown(theirs.stdout), theirs.stderr
    if os.environ.get("RECORD_RAY"):
        record.write_text(text)


@pytest.mark.parametrize("name", ["ray_core", "ray_joblib", "ray_modin", "ray_runtime_env"])
def test_program_prints_what_it_prints_on_ray(run, name):
    if name == "ray_modin" and not importlib.util.find_spec("modin"):
        pytest.skip("Modin needs an older pandas: run `make test-modin`")
    program = Path(__file__).parent / f"programs/{name}.py"
    ours = run(program)
    assert shown(ours.stdout)
    assert "TidegateWarning" not in ours.stderr
    assert_ray_shows_the_same(program, shown(ours.stdout))


def test_every_name_is_reached_by_attribute_and_by_import(run):
    run("""
        import importlib, sys, pytest, ray
        from tidegate.compat._ray import MODULES

        for module, names in MODULES.items():
            for name in () if module == "ray.data" else names:
                assert hasattr(importlib.import_module(module), name)
        assert ray.util.placement_group.__name__ == "placement_group"
        assert ray._private.test_utils.SignalActor is ray._common.test_utils.SignalActor
        assert ray.autoscaler.sdk.request_resources and not hasattr(ray, "no_such_name")
        for part in ("serve", "serve.handle", "job_submission"):
            with pytest.raises(ImportError, match="tidegate lacks.*--engine ray"):
                importlib.import_module(f"ray.{part}")
        with pytest.raises(ImportError, match="ray.serve is a part"):
            ray.serve
        assert "ray._private.worker" not in sys.modules
    """)


def test_ray_can_be_imported_lazily(run):
    run("""
        import importlib.util, sys

        spec = importlib.util.find_spec("ray")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        ray = sys.modules["ray"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(ray)
        assert ray.get(ray.put(1)) == 1 and sys.modules["ray"] is ray
        assert ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE
        assert ray.get(ray.remote(lambda: ray.get_runtime_context().worker.mode).remote()) == ray.WORKER_MODE
        assert "ray._private.worker" not in sys.modules
    """)


def test_version_is_that_of_the_installed_ray(run, tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/__init__.py").write_text("raise SystemExit('The real one was imported.')")
    (tmp_path / "ray/_version.py").write_text("version, commit = '2.55.3', 'abc'")
    run(f"""
        import sys

        sys.path.remove({str(tmp_path)!r})
        import ray

        sys.path.insert(0, {str(tmp_path)!r})
        assert (ray.__version__, ray.__commit__) == ("2.55.3", "abc")
        assert ray.__file__ == {str(tmp_path / "ray/__init__.py")!r}
    """)


def test_path_is_that_of_the_installed_ray(run):
    needs_ray()
    run("""
        import os, sys, ray

        assert ray.__path__ == [os.path.dirname(ray.__file__)]
        assert "ray._raylet" not in sys.modules
    """)


def test_what_the_tables_lack_comes_from_the_installed_ray(run):
    needs_ray()
    run("""
        import pickle, ray, tidegate
        from ray import logger
        from ray.dag import DAGContext
        from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
        from ray.util.iter import from_range
        import ray._private.worker

        assert logger.name == "ray" and DAGContext.get_current()
        assert sorted(from_range(4, num_shards=2).for_each(lambda x: x * x).gather_sync()) == [0, 1, 4, 9]
        assert tidegate.is_initialized()
        _internal_kv_put(b"key", b"value")
        assert _internal_kv_get(b"key") == b"value"
        assert pickle.loads(ray.cloudpickle.dumps(ray._private.worker)) is ray._private.worker
    """)


def test_an_installed_xgboost_ray_keeps_the_names_that_we_do_not_replace(run, tmp_path):
    needs_module("xgboost")
    package = tmp_path / "installed/xgboost_ray"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from xgboost_ray.main import train")
    (package / "main.py").write_text("train, DEFAULT_PG = 'theirs', 'default'")
    (package / "util.py").write_text("from xgboost_ray.main import train as seen")
    run(f"""
        import sys

        sys.path.append({str(package.parent)!r})
        from xgboost_ray import train as ours
        from xgboost_ray.main import DEFAULT_PG, train
        from xgboost_ray.util import seen

        assert DEFAULT_PG == "default" and train is ours is seen and callable(ours)
    """)


def test_an_actors_repr_is_the_prefix_of_its_output(run):
    done = run("""
        import ray

        @ray.remote
        class Named:
            def __init__(self, number):
                self.number = number

            def __repr__(self):
                return f"Named({self.number})"

            def say(self):
                print("hello")

        ray.get(Named.remote(7).say.remote())
    """)
    assert done.stdout.startswith("(Named(7) pid=") and done.stdout.endswith(") hello\n")


def test_manual_has_the_present_comparison_with_ray():
    needs_ray()
    found = subprocess.check_output(
        [sys.executable, ROOT / "scripts/compare_with_ray.py"], text=True
    )
    assert found in (ROOT / "docs/migration.md").read_text()


def test_gpus_are_named_as_ray_names_them():
    needs_ray()
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Theirs

    for model in (
        *("Tesla V100-SXM2-16GB", "Tesla T4", "NVIDIA A10G", "NVIDIA H100 80GB HBM3"),
        *("NVIDIA RTX PRO 6000 Blackwell Server Edition", "NVIDIA GeForce RTX 4090"),
        *("NVIDIA RTX A6000", "NVIDIA TITAN V", "Quadro RTX 8000", "GRID A100D-40C"),
    ):
        assert gpus.accelerator_type(model) == Theirs._gpu_name_to_accelerator_type(model)


def test_node_offers_the_type_of_its_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "gpu_model", lambda: "NVIDIA A100-SXM4-40GB")
    tidegate.init(num_cpus=1, num_gpus=1)
    wants = {"accelerator_type": "A100", "label_selector": {"ray.io/accelerator-type": "A100"}}
    assert tidegate.get(tidegate.remote(abs).options(**wants).remote(-1), timeout=60) == 1


def test_settings_of_a_job_apply(run):
    run("""
        import os, ray

        ray.get_runtime_context()
        os.environ["RAY_NAMESPACE"] = "named"
        ray.init(num_cpus=1, job_config=ray.job_config.JobConfig(default_actor_lifetime="detached"))
        Idle = ray.remote(type("Idle", (), {}))
        ray.get(ray.remote(lambda: Idle.options(name="kept").remote() and None).remote())
        assert ray.get(ray.get_actor("kept", "named").__ray_ready__.remote())
        ray.shutdown()
        assert not ray.is_initialized() and ray.get_runtime_context() and ray.is_initialized()
    """)


def test_memory_summary_has_rays_text_form(run):
    run("""
        import re, numpy as np, ray

        ray.init(num_cpus=1, object_store_memory=100 << 20)
        summary = ray._private.internal_api.memory_summary
        actor = ray.remote(type("Idle", (), {})).remote()
        refs = [ray.put(1), *(ray.put(np.zeros(40 << 20, np.uint8)) for _ in range(3))]
        text = summary()
        assert sorted(re.findall(r"LOCAL_REFERENCE\\s+([0-9a-f]+)", text)) == sorted(r.hex() for r in refs)
        assert re.search(rf"ACTOR_HANDLE\\s+{actor._actor_id.hex()}", text)
        assert "Plasma memory usage 80 MiB, 2 objects" in text and "Spilled 40 MiB, 1 objects" in text
        del refs
        emptied = lambda: "Plasma memory usage 0 MiB, 0 objects" in summary(stats_only=True)
        ray._private.test_utils.wait_for_condition(emptied)
    """)


def test_clusters_take_rays_arguments_without_a_warning(run, tmp_path):
    program = """
        import json, os, ray
        from ray.cluster_utils import AutoscalingCluster, Cluster

        spilling = json.dumps({"type": "filesystem", "params": {"directory_path": "spill"}})
        cluster = Cluster(shutdown_at_exit=False)
        cluster.add_node(num_cpus=0, include_dashboard=False, _system_config={"object_spilling_config": spilling})
        node = cluster.add_node(num_cpus=1, node_manager_port=0)
        ray.init(address=cluster.gcs_address, configure_logging=False)
        assert os.path.isdir("spill") and cluster.remaining_processes_alive()
        assert ray.util.state.get_node(node.unique_id).resources_total["CPU"] == 1
        ray.shutdown()
        cluster.shutdown()

        types = {"small": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 2}}
        cluster = AutoscalingCluster({"CPU": 0}, types, idle_timeout_minutes=1, autoscaler_v2=True)
        cluster.start()
        ray.init("auto")
        ray.autoscaler.sdk.request_resources(num_cpus=2)
        ray._common.test_utils.wait_for_condition(lambda: ray.cluster_resources().get("CPU") == 2)
    """
    assert run(program).stderr == ""


def test_pytest_runs_with_rays_fixtures(tmp_path):
    tests = """
        import pytest, ray

        def test_regular(ray_start_regular):
            assert ray.cluster_resources()["CPU"] == 1 and ray_start_regular["address"]

        def test_own_init(shutdown_only):
            ray.init(num_cpus=3)

        @pytest.mark.parametrize("ray_start_cluster", [{"num_nodes": 2, "num_cpus": 2}], indirect=True)
        def test_cluster(ray_start_cluster):
            assert ray.cluster_resources()["CPU"] == 4
    """
    arguments = ["-q", "-p", "tidegate.pytest_plugin", "-c", "/dev/null", "-p", "no:cacheprovider"]
    assert "3 passed" in command("run", "-m", "pytest", *arguments, write_script(tmp_path, tests))


def test_run_passes_arguments_and_the_exit_status_on(tmp_path):
    script = write_script(tmp_path, "import sys; print(sys.argv[1:]); sys.exit(7)")
    assert "['--engine', 'x']" in command("run", script, "--engine", "x", status=7)
    assert "Did you mean 'ray'" in command("run", "--engine", "rey", script, status=1)


def test_ray_stays_real_on_the_ray_engine(run):
    needs_ray()
    program = (
        "import ray, xgboost_ray; print(hasattr(ray, '_raylet'), xgboost_ray.train.__module__)"
    )
    assert run(program, "--engine", "ray").stdout.startswith("True tidegate.")


def test_install_reaches_workers_and_refuses_to_come_late(tmp_path):
    program = """
        import pytest, tidegate

        tidegate.init(num_cpus=1)
        with pytest.raises(RuntimeError, match="tidegate has started"):
            tidegate.compat.install()
        tidegate.shutdown()
        tidegate.compat.install()
        import ray

        assert ray.get(ray.remote(lambda: __import__("ray").get is tidegate.get).remote())
        tidegate.compat.install()
        ray.shutdown()
        with pytest.raises(RuntimeError, match="Choose it first"):
            tidegate.init(engine="ray")
    """
    run_script(tmp_path, program)
    needs_ray()
    late = run_script(tmp_path, "import ray, tidegate; tidegate.compat.install()", status=1)
    assert "real ray has been imported already" in late.stderr
