import os
import signal
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

from tidegate import train

BINARY = {"objective": "binary:logistic", "max_depth": 4}


def make_table(rows=4000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 6)).astype(np.float32)
    colour = rng.choice(["red", "green", "blue"], rows)
    score = x[:, 0] * x[:, 1] + x[:, 2] + (colour == "red") + rng.normal(0, 0.3, rows)
    x[rng.random(x.shape) < 0.05] = np.nan
    columns = {f"x{i}": x[:, i] for i in range(6)}
    return pa.table({**columns, "colour": colour, "y": (score > 0.5).astype(int)})


def write_files(folder, table, count):
    folder.mkdir(exist_ok=True)
    size = -(-len(table) // count)
    for index in range(count):
        pq.write_table(table[index * size : (index + 1) * size], folder / f"part-{index}.parquet")
    return str(folder / "*.parquet")


class Faults(xgboost.callback.TrainingCallback):
    """Strikes `{round: rank}` once each, and slows a short-handed job until it is whole again."""

    def __init__(self, folder, plan, full_size, strike=None):
        self.folder, self.plan, self.full_size = str(folder), plan, full_size
        self.strike = strike or (lambda: os.kill(os.getpid(), signal.SIGKILL))

    def before_iteration(self, model, epoch, evals_log):
        mark = f"{self.folder}/struck-{epoch}"
        if self.plan.get(epoch) == train.rank() and not os.path.exists(mark):
            open(mark, "w").close()
            self.strike()
        if train.world_size() < self.full_size:
            time.sleep(0.5)
        train.report(train.world_size())
        return False

    def __call__(self, env):
        """The same, for LightGBM."""
        Faults.before_iteration(self, None, env.iteration, None)


def kinds(result):
    return [event.kind for event in result.events]
