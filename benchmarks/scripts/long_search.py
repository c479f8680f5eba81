"""A search in which the trials' own computing is nearly all of the time."""

import tempfile
import time

import ray
from ray import tune


def trial(config):
    until = time.thread_time() + 20
    while time.thread_time() < until:
        pass
    return {"score": config["x"] ** 2}


ray.init(num_cpus=2, include_dashboard=False)
with tempfile.TemporaryDirectory() as folder:
    run = tune.RunConfig(storage_path=folder, verbose=0)
    results = tune.Tuner(trial, param_space={"x": tune.grid_search(range(4))}, run_config=run).fit()
    print("=>", sorted(result.metrics["score"] for result in results))
