import os
import re
import signal
import subprocess
import sys

import pyarrow.parquet
import pytest
import xgboost

from tests.support import eventually
from tests.train.helpers import BINARY, make_table
from tidegate import train
from tidegate.train._checkpoints.log import FILE_NAME

pytestmark = pytest.mark.usefixtures("shared")


def fit(rounds, **options):
    data, valid = (train.Dataset(make_table(300, seed), "y") for seed in (0, 1))
    params = {**BINARY, "eta": 1, "eval_metric": ["logloss", "auc"]}
    return train.fit(params, data, rounds, evals={"train": data, "hold-out": valid}, **options)


def words(result, folder):
    result.save_report(folder / "report.html")
    return " ".join(re.sub("<[^>]*>", " ", (folder / "report.html").read_text()).split())


@pytest.mark.parametrize(
    ("patience", "opening"),
    [
        (None, "Finished after 30 rounds"),
        (2, r"Stopped early after \d+ rounds, .* hold-out-auc had not improved for 2 rounds"),
    ],
)
def test_report_gives_the_end_and_the_best_round(tmp_path, patience, opening):
    result = fit(30, early_stopping_rounds=patience)
    best = max(result.history, key=lambda finished: finished.metrics["hold-out-auc"])
    page = words(result, tmp_path)
    assert re.search(opening, page)
    assert best is not result.history[-1]
    assert f"Best round: {best.round} By hold-out-auc" in page
    assert f"hold-out-logloss {best.metrics['hold-out-logloss']:.5g}" in page
    assert (tmp_path / "report.html").read_text().count("<figure>") == 2


def test_report_of_a_failure_says_why(tmp_path):
    class Dies(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            if epoch == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(train.TrainingError) as caught:
        fit(30, callbacks=[Dies()], max_restarts=0)
    assert caught.value.result.state == "failed"
    assert re.search(
        "Failed after .* max_restarts=0.* Death in", words(caught.value.result, tmp_path)
    )


def test_report_after_ctrl_c_has_the_best_round_and_says_that_no_model_was_saved(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table(make_table(300)), tmp_path / "data.parquet")
    line = "train data.parquet --label y --out model.ubj --report report.html --rounds 100000"
    full = [sys.executable, "-m", "tidegate", *line.split(), "--address", "local"]
    with subprocess.Popen([*full, "--checkpoint-dir", "rounds"], cwd=tmp_path) as running:
        log = tmp_path / "rounds" / FILE_NAME
        eventually(lambda: log.exists() and log.read_bytes().count(b'"watched"') > 2, 60)
        running.send_signal(signal.SIGINT)
    page = (tmp_path / "report.html").read_text()
    assert "It was interrupted" in page and "No model was saved" in page
    assert "Best round: " in page and "The model ends" not in page
    assert running.returncode and not (tmp_path / "model.ubj").exists()
