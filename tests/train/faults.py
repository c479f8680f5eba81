"""Each rank imports this anew in each attempt, so it loads neither pandas nor pyarrow."""

import os
import signal
import time
from pathlib import Path

import psutil
import xgboost

from tidegate import train


def kill_node():
    (node,) = [p for p in psutil.Process().parents() if p.name() == "tidegate-node"]
    node.kill()
    time.sleep(60)


class Faults(xgboost.callback.TrainingCallback):
    """Strikes `{round: rank}` once each, and slows a short-handed job until it is whole again."""

    def __init__(self, folder, plan, full_size, strike=None):
        self.folder, self.plan, self.full_size = str(folder), plan, full_size
        self.strike = strike or (lambda: os.kill(os.getpid(), signal.SIGKILL))
        self.delay_s, self.waits = 0.3, False

    def listener(self):
        """With this as `on_progress`, a strike waits until all have finished the round before."""
        self.waits = True
        return lambda news: isinstance(news, train.Round) and self._heard(news.round).touch()

    def _heard(self, finished):
        return Path(self.folder, f"heard-{finished}")

    def before_iteration(self, model, epoch, evals_log):
        mark = f"{self.folder}/struck-{epoch}"
        if self.plan.get(epoch) == train.rank() and not os.path.exists(mark):
            open(mark, "w").close()
            while self.waits and not self._heard(epoch - 1).exists():
                time.sleep(0.01)
            self.strike()
        if train.world_size() < self.full_size:
            time.sleep(self.delay_s)
            self.delay_s = min(1.5 * self.delay_s, 8)  # On a busy machine, the wait is long.
        train.report(train.world_size())
        return False

    def __call__(self, env):
        """The same, for LightGBM."""
        Faults.before_iteration(self, None, env.iteration, None)
