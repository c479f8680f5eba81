"""The jobs whose checkpoints and models, as release 0.2.0 wrote them, lie beside this file.

To write them again, put that release's `src` on PYTHONPATH and run this under scripts/offline.
"""

import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tidegate import train

HERE = Path(__file__).parent
SAVED_ROUNDS, ROUNDS = 2, 4


def frame():
    rng = np.random.RandomState(0)  # Its stream is frozen.
    rows = pd.DataFrame(
        {
            "floor area": np.where(rng.rand(400) < 0.6, 0, rng.rand(400) * 90).round(2),
            "serial": 2**30 + rng.randint(0, 300, 400),
            "town": pd.Categorical(rng.choice(["Oslo", "Graz"], 400), ["Oslo", "Bern", "Graz"]),
            "store": rng.choice([3.0, 7.0, 11.0], 400),
            "opened": rng.choice(["2020-01-31", "2021-06-01"], 400),
        }
    )
    effects = 9 * (rows["town"] == "Oslo") + 8 * (rows["store"] == 7) + (rows["serial"] % 512) / 20
    late = 7 * (rows["opened"] > "2021")
    return rows.assign(y=(rows["floor area"] / 5 + effects + late + rng.rand(400)).round(3))


def halved(scores, rows):
    return (scores - rows.get_label()) / 2, np.ones(len(scores))


def job(name, folder):
    """Return the arguments of `fit`, but for the rounds."""
    library, _, kind = name.partition("-")
    source = frame()
    if kind == "csv":
        source = Path(folder, "shop=main", "rows.csv")
        source.parent.mkdir(exist_ok=True)
        frame().to_csv(source, index=False)
        source = folder
    data = train.Dataset(source, "y", categorical=["store"])
    params = {"max_depth": 3, "max_bin": 16, "eta": 0.5}
    options = {"params": params, "data": data, "library": library, "evals": {"own": data}}
    return options | ({"objective": halved} if kind == "custom" else {})


NAMES = ["xgboost-frame", "xgboost-csv", "xgboost-custom", "lightgbm-frame", "lightgbm-csv"]

if __name__ == "__main__":
    predictions = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            options = job(name, scratch) | {"checkpoint_dir": scratch}
            model = train.fit(rounds=SAVED_ROUNDS, **options).model
            shutil.copy(f"{scratch}/rounds.log", HERE / f"{name}-v1.log")
            model.save_model(HERE / f"{name}-v1.{'json' if 'xgboost' in name else 'txt'}")
            predictions[f"{name} saved"] = train.predict(model, options["data"])[:60]
            model = train.fit(rounds=ROUNDS, **options).model
            predictions[f"{name} resumed"] = train.predict(model, options["data"])[:60]
    x = frame().drop(columns="y")
    estimator = train.Classifier(2, max_depth=2, library="lightgbm").fit(x, frame()["y"] > 20)
    (HERE / "classifier-v1.pickle").write_bytes(pickle.dumps(estimator))
    predictions["classifier"] = estimator.predict_proba(x)[:60, 1]
    pd.DataFrame(predictions).to_csv(HERE / "predictions-v1.csv", index=False, float_format="%.8g")
