import itertools
import os
import signal
import time

import numpy as np
import pytest
import xgboost
from sklearn.metrics import log_loss

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.support import eventually, marked_processes, start_script
from tests.train import direct
from tests.train.faults import Faults, kill_node
from tests.train.helpers import BINARY, kinds, make_table, write_files
from tidegate import train
from tidegate.cluster_utils import AutoscalingCluster
from tidegate.train._pool import WorkerPool
from tidegate.train._xgboost import parameters


@pytest.fixture
def data(tmp_path):
    return train.Dataset(write_files(tmp_path / "data", make_table(), 8), "y")


def same_model(first, second):
    return np.array_equal(*(train.predict(r.model, make_table(500, 1)) for r in (first, second)))


@pytest.mark.parametrize("victim", ["process", "node"])
def test_two_deaths_change_nothing_in_the_model(cluster, tmp_path, victim):
    for _ in range(5 if victim == "node" else 3):
        cluster.add_node()
    data = train.Dataset(write_files(tmp_path / "data", make_table(8000), 50), "y")
    faults = Faults(tmp_path, {2: 2, 16: 0}, 3, kill_node if victim == "node" else None)
    result = train.fit(BINARY, data, 30, workers=3, evals={"train": data}, callbacks=[faults])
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


@pytest.mark.parametrize("frozen", [os.getpid, os.getppid], ids=["trainer", "keeper"])
def test_frozen_worker_is_replaced(local, data, tmp_path, frozen):
    faults = Faults(tmp_path, {3: 1}, 2, lambda: os.kill(frozen(), signal.SIGSTOP))
    result = train.fit(BINARY, data, 8, workers=2, callbacks=[faults], freeze_timeout_s=2)
    assert "silent" in result.events[0].message
    assert same_model(result, direct.fit(BINARY, data, 8))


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


def test_rows_that_are_binned_anew_for_each_attempt_give_the_same_model(local, data, monkeypatch):
    """As on a GPU, which ranks cannot share."""
    expected = direct.fit(BINARY, data, 4)
    monkeypatch.setattr(parameters, "is_on_gpu", lambda _: True)
    assert same_model(direct.fit(BINARY, data, 4, workers=3, dies_after=2), expected)


def test_worker_that_is_placed_but_slow_to_start_is_waited_for(local, data, monkeypatch):
    def start_worker(pool, slot, is_replacement):
        pool._hook = SlowToLoad() if slot else None
        return really_start(pool, slot, is_replacement)

    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (6,)

    really_start = WorkerPool._start_worker
    monkeypatch.setattr(WorkerPool, "_start_worker", start_worker)
    result = train.fit(BINARY, data, 3, workers=2, missing_workers="skip_rows")
    assert (kinds(result), [r.rows for r in result.history]) == ([], [4000] * 3)


def test_death_while_the_others_still_load_is_survived(local, data, tmp_path):
    def hook(stage, worker, _):
        if stage != "before load":
            return
        if worker == 1:
            (tmp_path / "both started").touch()
            eventually((tmp_path / "back").exists, 60)
        elif (tmp_path / "struck").exists():
            (tmp_path / "back").touch()
        else:
            (tmp_path / "struck").touch()
            eventually((tmp_path / "both started").exists)
            os.kill(os.getpid(), signal.SIGKILL)

    result = train.fit(BINARY, data, 3, workers=2, _hook=hook)
    assert (kinds(result), [r.workers for r in result.history]) == (["death"], [2] * 3)


def test_waiting_and_skipping_rows_are_options(local, data, tmp_path):
    for policy, seen in (("wait", {(2, 4000)}), ("skip_rows", {(2, 4000), (1, 2000)})):
        (folder := tmp_path / policy).mkdir()
        options = {"missing_workers": policy, "callbacks": [Faults(folder, {2: 0}, 0)]}
        valid = train.Dataset(make_table(500, 1), "y")
        result = train.fit(BINARY, data, 5, workers=2, evals={"v": valid}, **options)
        assert {(r.workers, r.rows) for r in result.history} == seen
        true = log_loss(make_table(500, 1)["y"], train.predict(result.model, valid))
        assert result.history[-1].metrics["v-logloss"] == pytest.approx(true, rel=1e-5)


def test_survivors_without_the_memory_wait_for_the_replacement(local, tmp_path):
    x = np.random.default_rng(0).random((500_000, 100), np.float32)
    options = {"max_memory": "460MB", "callbacks": [Faults(tmp_path, {1: 1}, 0)]}
    result = train.fit({"max_depth": 1}, train.Dataset(x, x[:, 0]), 3, workers=2, **options)
    assert kinds(result) == ["death", "waiting", "return"]
    assert "lack the memory" in result.events[1].message


def test_past_max_restarts_the_error_has_the_model(local, data, tmp_path):
    faults = Faults(tmp_path, {2: 1, 4: 0}, 0)
    with pytest.raises(train.TrainingError, match="max_restarts=1") as caught:
        train.fit(BINARY, data, 10, workers=2, max_restarts=1, callbacks=[faults])
    assert caught.value.model.num_boosted_rounds() == len(caught.value.result.history) >= 3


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


class Complains(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        if train.rank() == 1:
            raise KeyError("from the callback")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"callbacks": [Complains()]}, KeyError),
        ({"objective": lambda *_: 1 / 0}, ZeroDivisionError),
        ({"params": {"objective": "no:such"}}, xgboost.core.XGBoostError),
    ],
)
def test_users_error_is_raised_with_no_restart(local, data, options, error):
    events = []
    with pytest.raises(error):
        train.fit(**{"params": BINARY, **options}, data=data, workers=2, on_progress=events.append)
    assert not [event for event in events if isinstance(event, train.Event)]
    eventually(all_is_given_back)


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


@pytest.mark.filterwarnings("ignore:The trees will depend")
@pytest.mark.parametrize(("learner", "tolerance"), [(None, 1e-9), ("data", 0.02)])
def test_lightgbm_survives_a_death(local, data, tmp_path, learner, tolerance):
    params = {"objective": "binary", "tree_learner": learner}
    valid = {"valid": train.Dataset(make_table(4000, 9), "y")}
    options = {"library": "lightgbm", "evals": valid}
    calm = direct.fit(params, data, 15, **options)
    struck = train.fit(
        params, data, 15, workers=3, callbacks=[Faults(tmp_path, {5: 0}, 0)], **options
    )
    assert (kinds(struck)[:2], struck.model.num_trees()) == (["death", "hand-over"], 15)
    losses = [result.history[-1].metrics["valid-binary_logloss"] for result in (calm, struck)]
    assert losses[1] <= losses[0] * (1 + tolerance)
    assert {finished.rows for finished in struck.history} == {4000}
    p, y = train.predict(struck.model, make_table(4000, 9)), make_table(4000, 9)["y"].to_numpy()
    assert -np.mean(np.log(np.where(y, p, 1 - p))) == pytest.approx(losses[1], rel=1e-4)
