import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import xgboost

import tidegate as tg
from tests.conftest import all_is_given_back
from tests.support import eventually, start_script
from tests.train.helpers import BINARY, Faults, kinds, make_table, write_files
from tidegate import train
from tidegate.cluster_utils import AutoscalingCluster
from tidegate.train._crew import Crew


@pytest.fixture
def data(tmp_path):
    return train.Dataset(write_files(tmp_path / "data", make_table(), 8), "y")


def same_model(first, second):
    return np.array_equal(*(train.predict(r.model, make_table(500, 1)) for r in (first, second)))


def kill_node():
    (node,) = [p for p in psutil.Process().parents() if p.name() == "tidegate-node"]
    node.kill()
    time.sleep(60)


@pytest.mark.parametrize("victim", ["process", "node"])
def test_two_deaths_change_nothing_in_the_model(cluster, tmp_path, victim):
    for _ in range(6):
        cluster.add_node()
    data = train.Dataset(write_files(tmp_path / "data", make_table(8000), 200), "y")
    faults = Faults(tmp_path, {14: 2, 34: 0}, 4, kill_node if victim == "node" else None)
    result = train.fit(BINARY, data, 100, workers=4, evals={"train": data}, callbacks=[faults])
    assert [(r.round, r.rows) for r in result.history] == [(n, 8000) for n in range(100)]
    sizes = [r.workers for r in result.history]
    assert [size for size, _ in itertools.groupby(sizes)] == [4, 3, 4, 3, 4]
    assert (sizes[13:15], sizes[33:35]) == ([4, 3], [4, 3])
    assert kinds(result) == ["death", "hand-over", "return"] * 2
    assert [report.value for report in result.reports if report.rank == 1] == sizes
    assert result.history[-1].metrics["train-logloss"] < result.history[0].metrics["train-logloss"]
    assert result.model.num_boosted_rounds() == 100
    assert same_model(result, train.fit(BINARY, data, 100))
    eventually(all_is_given_back)


@pytest.mark.parametrize("frozen", [os.getpid, os.getppid], ids=["trainer", "keeper"])
def test_frozen_worker_is_replaced(local, data, tmp_path, frozen):
    faults = Faults(tmp_path, {3: 1}, 2, lambda: os.kill(frozen(), signal.SIGSTOP))
    result = train.fit(BINARY, data, 8, workers=2, callbacks=[faults], freeze_timeout_s=2)
    assert "silent" in result.events[0].message
    assert same_model(result, train.fit(BINARY, data, 8))


def test_worker_that_is_placed_but_slow_to_start_is_waited_for(local, data, monkeypatch):
    def hire(crew, slot, is_replacement):
        crew._hook = SlowToLoad() if slot else None
        return really_hire(crew, slot, is_replacement)

    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (6,)

    really_hire = Crew._hire
    monkeypatch.setattr(Crew, "_hire", hire)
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
        result = train.fit(BINARY, data, 5, workers=2, **options)
        assert {(r.workers, r.rows) for r in result.history} == seen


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
    result = train.fit(BINARY, data, 60, workers=2, on_progress=add_a_node, **options)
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
    assert same_model(result, train.fit(BINARY, data, 12))


def test_checkpoint_of_the_first_format_resumes(local, tmp_path):
    shutil.copy(Path(__file__).parent / "formats/rounds-v1.log", tmp_path / "rounds.log")
    x = np.arange(40.0).reshape(20, 2)
    data, params = train.Dataset(x, x[:, 0] % 3), {"max_depth": 2}
    result = train.fit(params, data, 4, checkpoint_dir=tmp_path)
    assert result.events[0].round == 2
    assert result.model.get_dump() == train.fit(params, data, 4).model.get_dump()


def test_lightgbm_survives_a_death_with_the_same_quality(local, data, tmp_path):
    params, valid = {"objective": "binary"}, {"valid": train.Dataset(make_table(4000, 9), "y")}
    options = {"library": "lightgbm", "evals": valid}
    calm = train.fit(params, data, 30, **options)
    struck = train.fit(
        params, data, 30, workers=3, callbacks=[Faults(tmp_path, {5: 0}, 0)], **options
    )
    assert (kinds(struck)[:2], struck.model.num_trees()) == (["death", "hand-over"], 30)
    losses = [result.history[-1].metrics["valid-binary_logloss"] for result in (calm, struck)]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    p, y = train.predict(struck.model, make_table(4000, 9)), make_table(4000, 9)["y"].to_numpy()
    assert -np.mean(np.log(np.where(y, p, 1 - p))) == pytest.approx(losses[1], rel=1e-4)
