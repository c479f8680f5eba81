import os
import signal
import time

import numpy as np
import pytest
import xgboost
from sklearn.metrics import log_loss

from tests.conftest import all_is_given_back
from tests.support import Flag, eventually
from tests.train import direct
from tests.train.faults import Faults
from tests.train.helpers import BINARY, kinds, make_table, same_model
from tidegate import train
from tidegate.train._elastic.pool import WorkerPool
from tidegate.train._xgboost import parameters

pytestmark = pytest.mark.usefixtures("shared")


@pytest.mark.parametrize("frozen", [os.getpid, os.getppid], ids=["trainer", "holder"])
def test_frozen_worker_is_replaced(data, tmp_path, frozen):
    faults = Faults(tmp_path, {3: 1}, 2, lambda: os.kill(frozen(), signal.SIGSTOP))
    result = train.fit(BINARY, data, 8, workers=2, callbacks=[faults], freeze_timeout_s=2)
    assert "silent" in result.events[0].message
    assert same_model(result, direct.fit(BINARY, data, 8))


def test_rows_that_are_binned_anew_for_each_attempt_give_the_same_model(data, monkeypatch):
    """As on a GPU, which ranks cannot share."""
    expected = direct.fit(BINARY, data, 4)
    monkeypatch.setattr(parameters, "is_on_gpu", lambda _: True)
    assert same_model(direct.fit(BINARY, data, 4, workers=3, dies_after=2), expected)


def test_worker_that_is_placed_but_slow_to_start_is_waited_for(data, monkeypatch):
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


def test_death_while_the_others_still_load_is_survived(data, tmp_path):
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


def test_replacement_that_dies_is_replaced_while_the_others_are_in_a_long_round(data, tmp_path):
    def hook(stage, worker, _):
        if stage == "before load" and worker == 1:
            loads.set(1)
            if len(loads.lines()) == 2:
                eventually((tmp_path / "long round").exists)
                os.kill(os.getpid(), signal.SIGKILL)

    class LongRound(Faults):
        def before_iteration(self, model, epoch, evals_log):
            if epoch == 4 and train.world_size() == 1:
                eventually((tmp_path / "heard-3").exists)
                (tmp_path / "long round").touch()
                loads.wait(3)
            return super().before_iteration(model, epoch, evals_log)

    loads, faults = Flag(str(tmp_path / "loads")), LongRound(tmp_path, {2: 1}, 0)
    options = {"callbacks": [faults], "on_progress": faults.listener(), "_hook": hook}
    result = train.fit(BINARY, data, 6, workers=2, **options)
    assert (kinds(result).count("death"), len(loads.lines())) == (2, 3)


def test_waiting_and_skipping_rows_are_options(data, tmp_path):
    for policy, seen in (("wait", {(2, 4000)}), ("skip_rows", {(2, 4000), (1, 2000)})):
        (folder := tmp_path / policy).mkdir()
        options = {"missing_workers": policy, "callbacks": [Faults(folder, {2: 0}, 0)]}
        valid = train.Dataset(make_table(500, 1), "y")
        result = train.fit(BINARY, data, 5, workers=2, evals={"v": valid}, **options)
        assert {(r.workers, r.rows) for r in result.history} == seen
        true = log_loss(make_table(500, 1)["y"], train.predict(result.model, valid))
        assert result.history[-1].metrics["v-logloss"] == pytest.approx(true, rel=1e-5)


def test_past_max_restarts_the_error_has_the_model(data, tmp_path):
    faults = Faults(tmp_path, {2: 1, 4: 0}, 0)
    with pytest.raises(train.TrainingError, match="max_restarts=1") as caught:
        train.fit(BINARY, data, 10, workers=2, max_restarts=1, callbacks=[faults])
    assert caught.value.model.num_boosted_rounds() == len(caught.value.result.history) >= 3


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
def test_users_error_is_raised_with_no_restart(data, options, error):
    events = []
    with pytest.raises(error):
        train.fit(**{"params": BINARY, **options}, data=data, workers=2, on_progress=events.append)
    assert not [event for event in events if isinstance(event, train.Event)]
    eventually(all_is_given_back)


@pytest.mark.filterwarnings("ignore:The trees will depend")
@pytest.mark.parametrize(("learner", "tolerance"), [(None, 1e-9), ("data", 0.02)])
def test_lightgbm_survives_a_death(data, tmp_path, learner, tolerance):
    params = {"objective": "binary", "tree_learner": learner, "num_leaves": 12}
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
