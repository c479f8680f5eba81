"""The jobs whose checkpoints and models, as release 0.3.0 wrote them, lie beside this file.

To write them again, put that release's `src` and this repository on PYTHONPATH, and call `write`
under scripts/offline with Python 3.11. The checkpoints know the functions below by their code.
"""

import pickle
import shutil
import tempfile

import lightgbm
import numpy as np
import pandas as pd
import xgboost

from tests.train.formats import jobs
from tidegate import train
from tidegate.train import report

LIBRARIES = ["xgboost", "lightgbm"]
NAMES = [f"{library}-{kind}" for library in LIBRARIES for kind in ("frame", "csv", "custom")]
WEIGHTS = {"over": 0.5, "under": 2.0}


def lopsided(scores, rows):
    errors = scores - rows.get_label()
    weights = np.where(errors > 0, WEIGHTS["over"], WEIGHTS["under"])
    return weights * errors, weights


def worst(scores, rows):
    return "worst", float(abs(scores - rows.get_label()).max())


def worst_for_lightgbm(scores, rows):
    return *worst(scores, rows), False


def slower(done):
    report(done)
    return 0.5 / (1 + done)


class Slows(xgboost.callback.TrainingCallback):
    def before_iteration(self, model, epoch, evals_log):
        model.set_param("eta", slower(epoch))


def job(name, folder):
    """Return the arguments of `fit`, but for the rounds."""
    options = jobs.job(name, folder)
    if name == "xgboost-custom":
        options |= {"objective": lopsided, "metric": worst, "callbacks": [Slows()]}
    if name == "lightgbm-custom":
        schedule = lightgbm.reset_parameter(learning_rate=slower)
        options |= {"objective": lopsided, "metric": worst_for_lightgbm, "callbacks": [schedule]}
    return options


def write():
    predictions = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            options = job(name, scratch) | {"checkpoint_dir": scratch}
            model = train.fit(rounds=jobs.SAVED_ROUNDS, **options).model
            shutil.copy(f"{scratch}/rounds.log", jobs.HERE / f"{name}-v2.log")
            model.save_model(jobs.HERE / f"{name}-v2.{'json' if 'xgboost' in name else 'txt'}")
            predictions[f"{name} saved"] = train.predict(model, options["data"])[:60]
            model = train.fit(rounds=jobs.ROUNDS, **options).model
            predictions[f"{name} resumed"] = train.predict(model, options["data"])[:60]
    x, y = jobs.frame().drop(columns="y"), jobs.frame()["y"] > 20
    for library in LIBRARIES:
        estimator = train.Classifier(2, max_depth=2, library=library).fit(x, y)
        (jobs.HERE / f"{library}-classifier-v2.pickle").write_bytes(pickle.dumps(estimator))
        predictions[f"{library} classifier"] = estimator.predict_proba(x)[:60, 1]
    table = pd.DataFrame(predictions)
    table.to_csv(jobs.HERE / "predictions-v2.csv", index=False, float_format="%.8g")
