"""Half a minute of mixed work. Run `tidegate dashboard` or `tidegate status` beside it."""

import contextlib
import os
import random
import time

import numpy as np
import xgboost

import tidegate
from tidegate import train


@tidegate.remote(max_memory="300MiB", max_restarts=1)
class Simulator:
    def __init__(self):
        self.states = []

    def step(self, mib):
        self.states.append(np.ones(mib << 17))


@tidegate.remote(num_cpus=0.25)
def rollout():
    time.sleep(random.uniform(0.2, 0.9))
    return np.ones(400_000)


@tidegate.remote(num_cpus=0.25)
def score(episode):
    time.sleep(random.uniform(0.1, 0.4))
    if random.random() < 0.05:
        raise ValueError("the episode has no reward")
    return episode.mean()


class Unlucky(xgboost.callback.TrainingCallback):
    """Slows training down enough to watch, and kills one worker once."""

    def after_iteration(self, model, epoch, evals_log):
        time.sleep(0.4)
        if (epoch, train.rank(), train.world_size()) == (20, 1, 2):
            os.kill(os.getpid(), 9)
        return False


def main(rounds):
    tidegate.init(num_cpus=2, object_store_memory="128MiB", log_to_driver=False)
    simulators = {mib: Simulator.options(name=f"world-{mib}").remote() for mib in (1, 3, 7)}
    tidegate.util.placement_group([{"CPU": 0.25}] * 2, name="replay")
    tidegate.util.placement_group([{"GPU": 1}] * 2, "STRICT_SPREAD", name="learners")
    episodes, scores = [], []

    def each_round(news):
        if isinstance(news, train.Round):
            episodes.append(rollout.remote())
            scores.append(score.remote(episodes[-1]))
            with contextlib.suppress(tidegate.exceptions.RayError):
                tidegate.get([simulator.step.remote(mib) for mib, simulator in simulators.items()])

    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 10))
    y = x[:, 0] * x[:, 1] + x[:, 2] + rng.normal(0, 0.5, 6000) > 0
    evals = {"train": train.Dataset(x[:4000], y[:4000]), "valid": train.Dataset(x[4000:], y[4000:])}
    options = {"workers": 2, "cpus_per_worker": 0.25, "callbacks": [Unlucky()], "evals": evals}
    params = {"objective": "binary:logistic", "eta": 0.1}
    train.fit(params, evals["train"], rounds, on_progress=each_round, **options)
    tidegate.wait(scores, num_returns=len(scores))
    failed = [task for task in tidegate.state.snapshot("failures").failures if task.name == "score"]
    print(f"Scored {len(scores)} episodes, and {len(failed)} of those failed.")
    print(tidegate.explain())


if __name__ == "__main__":
    main(int(os.environ.get("ROUNDS", 70)))
