"""Optuna: its sampler, driving Tune's trials."""

import tempfile

import ray
from ray import tune
from ray.tune.search.optuna import OptunaSearch

ray.init(num_cpus=2)
with tempfile.TemporaryDirectory() as folder:
    results = tune.Tuner(
        lambda config: {"loss": abs(config["x"] - 1)},
        param_space={"x": tune.uniform(0, 3)},
        tune_config=tune.TuneConfig("min", "loss", OptunaSearch(seed=0), num_samples=4),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    print("=>", round(results.get_best_result().config["x"], 4))
