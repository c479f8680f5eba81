"""Training while nodes, the driver or the whole job come and go. Each test has its own cluster."""

import itertools
import os
import signal
import time

import numpy as np
import pytest

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.support import eventually, marked_processes, start_script
from tests.train import direct
from tests.train.faults import Faults, kill_node
from tests.train.helpers import BINARY, kinds, make_table, same_model, write_files
from tidegate import train
from tidegate.cluster_utils import AutoscalingCluster


@pytest.mark.parametrize("victim", ["process", "node"])
def test_two_deaths_change_nothing_in_the_model(cluster, tmp_path, victim):
    for _ in range(5 if victim == "node" else 3):
        cluster.add_node()
    data = train.Dataset(write_files(tmp_path / "data", make_table(8000), 50), "y")
    faults = Faults(tmp_path, {2: 2, 16: 0}, 3, kill_node if victim == "node" else None)
    options = {"evals": {"train": data}, "callbacks": [faults], "on_progress": faults.listener()}
    result = train.fit(BINARY, data, 30, workers=3, **options)
    assert [(r.round, r.rows) for r in result.history] == [(n, 8000) for n in range(30)]
    sizes = [r.workers for r in result.history]
    assert [size for size, _ in itertools.groupby(sizes)] == [3, 2, 3, 2, 3]
    assert (sizes[1:3], sizes[15:17]) == ([3, 2], [3, 2])
    assert kinds(result) == ["death", "hand-over", "return"] * 2
    assert [report.value for report in result.reports if report.rank == 1] == sizes
    assert result.history[-1].metrics["train-logloss"] < result.history[0].metrics["train-logloss"]
    assert result.model.num_boosted_rounds() == 30
    assert same_model(result, direct.fit(BINARY, data, 30))
    eventually(all_is_given_back)


def test_pause_of_the_whole_job_is_no_death(data, tmp_path, flag):
    started, woken = flag(), flag()
    program = f"""
        import xgboost
        from tests.support import Flag
        from tidegate import train
        class Waits(xgboost.callback.TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                Flag({started.path!r}).set()
                Flag({woken.path!r}).wait()
        data = train.Dataset({data._sources!r}, "y")
        print(train.fit({{}}, data, 3, workers=2, freeze_timeout_s=3, callbacks=[Waits()]).events)
    """
    driver = start_script(tmp_path, program, env=os.environ | {"PYTHONPATH": os.getcwd()})
    started.wait(2)
    everything = marked_processes()
    for process in everything:
        process.suspend()
    time.sleep(4)
    for process in everything:  # The driver is the oldest, and wakes first.
        process.resume()
    woken.set()
    out, err = driver.communicate(timeout=100)
    assert out.strip() == "[]", err


def test_survivors_without_the_memory_wait_for_the_replacement(embedded, tmp_path):
    x = np.full((500_000, 100), np.nan, np.float32)  # As large as any, but quick to bin.
    x[:, 0] = np.arange(len(x)) % 9
    options = {"max_memory": "460MB", "callbacks": [Faults(tmp_path, {1: 1}, 0)]}
    result = train.fit({"max_depth": 1}, train.Dataset(x, x[:, 0]), 3, workers=2, **options)
    assert kinds(result) == ["death", "waiting", "return"]
    assert "lack the memory" in result.events[1].message


def test_training_starts_short_handed_and_grows(cluster, data, tmp_path):
    cluster.add_node()

    def add_a_node(news):
        if isinstance(news, train.Round) and news.round == 0:
            cluster.add_node()

    options = {"cpus_per_worker": 1, "callbacks": [Faults(tmp_path, {}, 2)]}
    result = train.fit(BINARY, data, 20, workers=2, on_progress=add_a_node, **options)
    assert (result.history[0].workers, result.history[-1].workers) == (1, 2)


def test_missing_workers_bring_nodes(data):
    types = {"small": {"resources": {"CPU": 1}, "max_workers": 2}}
    with AutoscalingCluster({"CPU": 0}, types) as scaling:
        scaling.start()
        tg.init(scaling.address)
        assert train.fit(BINARY, data, 3, workers=2, min_workers=2).history[0].workers == 2


def test_killed_driver_resumes_and_other_jobs_are_told_apart(data, tmp_path):
    program = f"""
        import os, signal
        from tidegate import train
        def die(news):
            if news.round == 6:
                os.kill(os.getpid(), signal.SIGKILL)
        data = train.Dataset({data._sources!r}, "y")
        train.fit({BINARY!r}, data, 12, workers=2, checkpoint_dir="saved", on_progress=die)
    """
    driver = start_script(tmp_path, program, cwd=tmp_path)
    _, err = driver.communicate(timeout=100)
    assert driver.returncode == -signal.SIGKILL, err
    with open(tmp_path / "saved/rounds.log", "ab") as log:
        log.write(b"\x40\0\0\0\0\0\0\0half a record")
    saved = {"checkpoint_dir": tmp_path / "saved"}
    with pytest.raises(ValueError, match="other parameters"):
        train.fit({**BINARY, "eta": 0.1}, data, 12, **saved)
    with pytest.raises(ValueError, match="other data"):
        train.fit(BINARY, train.Dataset(make_table(seed=5), "y"), 12, **saved)
    result = train.fit(BINARY, data, 12, **saved)
    assert (kinds(result), result.events[0].round) == (["resume"], 7)
    assert [r.workers for r in result.history] == [2] * 7 + [1] * 5
    assert same_model(result, direct.fit(BINARY, data, 12))
