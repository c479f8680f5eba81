"""Ray's own libraries on the embedded engine.

The expected lines are what the programs print on the real Ray, or for xgboost_ray, what plain
XGBoost gives. That takes minutes, so it is
`make bench ARGS=libraries` that runs both and compares them.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs_namespace, write_script

EXPECTED = {
    "ray_train": ["{'epoch': 2, 'rows': 50, 'weight': 0.914} None"],
    "ray_rllib": ["True", "1", "True True", "64 True"],
    "ray_tune": [
        "[(2, 4, 1, False), (3, 3, 0, True)]",
        "[(2, 4, 1, False), (3, 6, 2, False)]",
        "[(0.3905, 4), (1.7215, 1), (0.8221, 4), (0.3591, 1), (-0.6108, 1)]",
    ],
    "xgboost_ray_tune": ["True [4, 4]", "{'max_depth': 6} True"],
    "ray_data": [
        "500 2500000",
        "[(0, 836670), (1, 833330), (2, 830000)]",
        "[995, 997, 999]",
        "[('id', 1), ('key', 1), ('sum(value)', 833330), ('value', 10)]",
        "True",
    ],
}


@pytest.fixture(autouse=True)
def libraries_are_installed():
    if not importlib.util.find_spec("gymnasium"):
        pytest.skip("Ray's libraries need more packages: run `make test-ray-libraries`")
    needs_namespace()


@pytest.mark.parametrize("name", EXPECTED)
def test_program_prints_what_it_prints_on_ray(run, name):
    done = run(Path(__file__).parent / f"programs/{name}.py")
    assert [line[3:] for line in done.stdout.splitlines() if line[:2] == "=>"] == EXPECTED[name]
    assert "Exception ignored" not in done.stderr
    assert "request_resources has no effect" not in done.stderr


def test_program_that_trains_in_a_trial_reports_to_tune(run):
    run("""
        import os, ray
        from ray import train, tune
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        from ray.tune.integration.ray_train import TuneReportCallback

        def trial(config):
            DataParallelTrainer(
                lambda: [train.report({"loss": loss}) for loss in (3, 2)],
                run_config=train.RunConfig(storage_path=here, callbacks=[TuneReportCallback()]),
            ).fit()

        ray.init(num_cpus=2)
        here = os.getcwd()
        (result,) = tune.Tuner(trial, run_config=tune.RunConfig(storage_path=here)).fit()
        assert result.metrics_dataframe["loss"].tolist() == [3, 2]
    """)


def test_data_larger_than_the_stores_of_two_nodes_is_sorted(run):
    run("""
        import numpy as np, pytest, ray, psutil
        from ray.cluster_utils import Cluster

        small = {"num_cpus": 1, "object_store_memory": 20 << 20}
        head = small | {"resources": {"near": 1}}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        cluster.add_node(resources={"far": 1}, **small)
        ray.init(cluster.address)
        import ray.data
        from ray.ray_constants import REDIS_DEFAULT_PASSWORD  # Only tidegate has this module.

        def widen(batch):
            return batch | {"wide": np.ones((len(batch["id"]), 5000))}

        halves = ray.data.range(3000, override_num_blocks=24).split(2)
        near, far = (
            half.map_batches(widen, resources={node: 0.01}).materialize()
            for half, node in zip(halves, ("near", "far"))
        )
        rows = near.union(far).materialize()
        assert rows.size_bytes() > 100 << 20
        ids = [batch["id"] for batch in rows.sort("id", descending=True).iter_batches()]
        assert np.concatenate(ids).tolist() == list(range(2999, -1, -1))
        overhead = near.get_stats_summary(detail=True).operators_stats[-1].scheduling_overhead
        assert "execution_ms" in overhead[0].summary.phases
        assert "raylet" not in [child.name() for child in psutil.Process().children(True)]
        with pytest.raises(ImportError, match="tidegate lacks"):
            import ray.serve
    """)


def test_datas_request_reaches_an_autoscaler_and_only_a_users_own_is_warned_of(run):
    run("""
        import ray, ray.data, ray.util.state
        from ray._common.test_utils import wait_for_condition
        from tidegate.cluster_utils import AutoscalingCluster

        types = {"extra": {"resources": {"CPU": 1}, "max_workers": 1}}
        with AutoscalingCluster({"CPU": 1}, types) as cluster:
            cluster.start()
            ray.init("auto")
            as_data = {"__name__": "ray.data.asking", "ray": ray}
            ask = "ray.autoscaler.sdk.request_resources(bundles=[{'CPU': 1}] * 2)"
            exec(ask, as_data)
            wait_for_condition(lambda: ray.cluster_resources()["CPU"] == 2)
            ray.shutdown()

        ray.init(num_cpus=1)
        exec(ask, as_data)
        assert "no effect" not in str(ray.util.state.list_cluster_events())
        exec(ask)
        assert "no effect" in str(ray.util.state.list_cluster_events())
    """)


def test_trials_that_do_not_fit_together_take_turns(run):
    run("""
        import os, threading, ray, ray.util.state
        from ray import tune
        from ray._common.test_utils import wait_for_condition
        from ray.job_config import JobConfig

        ray.init(num_cpus=2, memory="600MB", job_config=JobConfig())
        here = os.getcwd()

        def trial(config):
            held = b"x" * config["size"]
            if config["size"] > 600e6:
                threading.Event().wait(30)
            actors = ray.util.state.list_actors  # Its module was imported before Tune.
            wait_for_condition(lambda: "preempted" in str(actors()), 10)
            return {"size": len(held)}

        sizes = {"size": tune.grid_search([300_000_000, 300_000_001, 700_000_000])}
        results = tune.run(trial, config=sizes, storage_path=here, raise_on_failed_trial=False)
        assert [each.status for each in sorted(results.trials, key=lambda t: t.config["size"])] == [
            "TERMINATED", "TERMINATED", "ERROR"
        ]
    """)


def test_trial_that_is_preempted_while_it_restores_goes_on(run):
    run("""
        import os, ray, ray.util.state
        from ray import tune
        from ray._common.test_utils import wait_for_condition

        class Large(tune.Trainable):
            held = b""

            def step(self):
                return {"done": True, "size": len(self.held)}

            def save_checkpoint(self, folder):
                return {}

            def load_checkpoint(self, checkpoint):
                self.held = b"x" * 300_000_000
                wait_for_condition(lambda: "preempted" in str(ray.util.state.list_actors()), 10)

        ray.init(num_cpus=2, memory="600MB")
        here = os.getcwd()
        (first,) = tune.run(Large, storage_path=here, checkpoint_at_end=True).trials
        again = tune.run(Large, storage_path=here, num_samples=2, restore=first.checkpoint.path)
        assert [each.last_result["size"] for each in again.trials] == [300_000_000] * 2
    """)


def test_an_actor_pool_that_does_not_fit_shrinks_and_finishes(run):
    run("""
        import ray, ray.data, ray.util.state
        from ray._common.test_utils import wait_for_condition

        class Model:
            def __init__(self):
                self.weights = b"x" * 400_000_000

            def __call__(self, batch):
                wait_for_condition(lambda: any(actor.num_restarts for actor in ray.util.state.list_actors(detail=True)), 60)
                return batch

        ray.init(num_cpus=4, memory="1200MB")
        pool = ray.data.ActorPoolStrategy(size=3)
        rows = ray.data.range(40, override_num_blocks=20).map_batches(Model, compute=pool, batch_size=None)
        assert sorted(row["id"] for row in rows.take_all()) == list(range(40))
        restarts = [actor.num_restarts for actor in ray.util.state.list_actors(detail=True) if "Model" in actor.class_name]
        assert 1 <= sum(restarts) <= 3, restarts
    """)


def test_elastic_train_asks_for_no_workers_on_a_node_that_it_has_lost(run):
    done = run("""
        import os, time, ray, ray.train
        from concurrent.futures import ThreadPoolExecutor
        from ray._common.test_utils import wait_for_condition
        from ray.cluster_utils import Cluster
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        cluster, here = Cluster(True, True, {"num_cpus": 1}), os.getcwd()
        other = cluster.add_node(num_cpus=1)

        def loop():
            size = ray.train.get_context().get_world_size()
            open(f"{here}/size-{size}", "w").close()
            while size == 2:
                time.sleep(0.1)

        def lose_a_node():
            wait_for_condition(lambda: os.path.exists("size-2"), 60)
            cluster.remove_node(other, allow_graceful=False)

        lost = ThreadPoolExecutor().submit(lose_a_node)
        one_failure = ray.train.RunConfig(storage_path=here, failure_config=ray.train.FailureConfig(1))
        DataParallelTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=(1, 2)), run_config=one_failure).fit()
        assert lost.result() is None and os.path.exists("size-1")
    """)
    assert done.stderr.count("start training worker group of size 2") == 1


@pytest.mark.parametrize("version", ["2.51.2", "2.62.0"])
def test_ray_of_another_version_is_refused_with_the_way_out(run, tmp_path, version):
    for folder in ("ray", f"ray-{version}.dist-info"):
        (tmp_path / "other" / folder).mkdir(parents=True)
    write_script(tmp_path / "other/ray", "", "__init__.py")
    write_script(tmp_path / f"other/ray-{version}.dist-info", f"Version: {version}", "METADATA")
    run(f"""
        import sys, pytest, ray

        sys.path.insert(0, "other")
        with pytest.raises(ImportError, match="2.52 to 2.61, .* is Ray {version}.*--engine ray"):
            import ray.tune
        assert ray.get(ray.put(1)) == 1
    """)


def list_lacking_names(**variables):
    script = Path(__file__).parents[2] / "scripts/ray_private_names.py"
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=os.environ | variables
    )
    assert not done.stderr
    return done.returncode, done.stdout.splitlines()


def test_installed_libraries_name_nothing_private_that_we_lack():
    assert list_lacking_names() == (0, [])


def test_script_lists_the_private_names_that_a_new_ray_adds(tmp_path):
    (tmp_path / "ray/data").mkdir(parents=True)
    write_script(tmp_path / "ray", "", "__init__.py")
    source = """
        from ray._private.state import actors, moons as satellites

        global_worker.core_worker.get_local_memory_store_bytes_used()
        global_worker.core_worker.pin_forever()  # Not core_worker.only_in_a_comment().
    """
    write_script(tmp_path / "ray/data", source, "new.py")
    lacking = ["core_worker.pin_forever", "ray._private.state.moons"]
    lines = [f"{name}, first in data/new.py" for name in lacking]
    assert list_lacking_names(PYTHONPATH=str(tmp_path)) == (1, lines)


def test_slice_of_a_table_leaves_a_warm_worker_without_the_rest(run):
    run("""
        import pyarrow, ray, ray.data, tidegate

        ray.init(num_cpus=1)
        assert "copy of its driver" in str(tidegate.explain("workers"))
        ref = ray.remote(lambda: pyarrow.table({"x": range(100_000)}).slice(5, 2)).remote()
        assert ray.get(ref)["x"].to_pylist() == [5, 6]
        assert ray.experimental.get_object_locations([ref])[ref]["object_size"] < 10_000
    """)


def test_actors_with_variables_of_their_own_are_born_with_a_library_that_one_imported(run):
    run("""
        import sys, ray, ray.tune

        @ray.remote(runtime_env={"env_vars": {"AS_TUNE_SETS": "1"}})
        class Trial:
            def __init__(self):
                self.was_warm = "ray.tune" in sys.modules
                __import__("ray.tune")

            def ask(self):
                return self.was_warm

        ray.init(num_cpus=1)
        assert [ray.get(Trial.remote().ask.remote()) for _ in range(4)][-1]
    """)


def test_trial_that_starts_work_it_reserved_nothing_for_is_told_so(run):
    run("""
        import ray, tempfile
        from ray import tune

        def trial(_):
            assert ray.get(ray.remote(num_cpus=0)(abs).remote(-1)) == 1
            refused = 0
            for work in (ray.remote(lambda: 1), ray.remote(num_cpus=0.5)(type("Helper", (), {}))):
                try:
                    work.remote()
                except RuntimeError as error:
                    refused += "PlacementGroupFactory" in str(error)
            tune.report({"refused": refused})

        ray.init(num_cpus=2)
        config = tune.RunConfig(storage_path=tempfile.mkdtemp(), verbose=0)
        assert tune.Tuner(trial, run_config=config).fit()[0].metrics["refused"] == 2
    """)
