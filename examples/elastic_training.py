"""Four workers train on 200 Parquet files. Two are killed, and the model is the same."""

import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

from tidegate import train


class Saboteur(xgboost.callback.TrainingCallback):
    """Kills rank 2 at round 14, and rank 0 at round 34."""

    def __init__(self, folder):
        self.folder = folder

    def before_iteration(self, model, epoch, evals_log):
        mark = self.folder / f"killed-at-{epoch}"
        if (epoch, train.rank()) in ((14, 2), (34, 0)) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if train.world_size() < 4:
            time.sleep(0.3)  # This small job would otherwise end before the replacement is up.
        return False


with tempfile.TemporaryDirectory() as scratch:
    folder, rng = Path(scratch), np.random.default_rng(0)
    for number in range(200):
        x = rng.normal(size=(10, 200))
        columns = {f"x{i}": column for i, column in enumerate(x)}
        table = pa.table({**columns, "y": x[0] * x[1] + x[2] > 0})
        pq.write_table(table, folder / f"part-{number}.parquet")

    params, data = {"objective": "binary:logistic"}, train.Dataset(folder, label="y")
    struck = train.fit(params, data, rounds=100, workers=4, callbacks=[Saboteur(folder)])
    for event in struck.events:
        print(f"round {event.round:3}: {event.message}")
    calm = train.fit(params, data, rounds=100)
    same = np.array_equal(train.predict(struck.model, data), train.predict(calm.model, data))
    print(f"{len(struck.history)} rounds. Predictions equal to a run with no deaths: {same}")
