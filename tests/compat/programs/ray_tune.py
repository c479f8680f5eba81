"""Ray Tune: both kinds of trainable, a scheduler, Optuna, a crash, and a run that is restored."""

import os
import tempfile
from pathlib import Path

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch


class Settings:
    steps = 3


def climb(config, settings, folder):
    checkpoint = tune.get_checkpoint()
    first = int(Path(checkpoint.path, "step").read_text()) + 1 if checkpoint else 0
    for step in range(first, settings.steps):
        if step == 1 and config["rate"] == 2 and not checkpoint:
            os._exit(1)
        if step == 2 and config["rate"] == 3 and not Path(folder, "mended").exists():
            raise ValueError("not mended yet")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "step").write_text(str(step))
            metrics = {"score": config["rate"] * step, "first": first}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(scratch))


class Parabola(tune.Trainable):
    def step(self):
        return {"loss": (self.config["x"] - 1) ** 2 + 1 / (1 + self.iteration)}

    def reset_config(self, new_config):
        return True


def show(results):
    rows = [
        (r.config["rate"], r.metrics["score"], r.metrics["first"], bool(r.error)) for r in results
    ]
    print("=>", sorted(rows))


ray.init(num_cpus=2, include_dashboard=False)
with tempfile.TemporaryDirectory() as folder:
    trainable = tune.with_parameters(climb, settings=Settings(), folder=folder)
    failures = tune.FailureConfig(max_failures=1)
    run = tune.RunConfig(name="climb", storage_path=folder, failure_config=failures, verbose=0)
    space = {"rate": tune.grid_search([2, 3])}
    show(tune.Tuner(trainable, param_space=space, run_config=run).fit())
    Path(folder, "mended").touch()
    show(tune.Tuner.restore(f"{folder}/climb", trainable, resume_errored=True).fit())

    search = tune.TuneConfig(
        metric="loss",
        mode="min",
        num_samples=5,
        search_alg=OptunaSearch(seed=0),
        scheduler=ASHAScheduler(max_t=4),
        max_concurrent_trials=1,
        reuse_actors=True,
    )
    no_files = tune.CheckpointConfig(checkpoint_at_end=False)
    run = tune.RunConfig(storage_path=folder, checkpoint_config=no_files, verbose=0)
    space = {"x": tune.uniform(-4, 4)}
    results = tune.Tuner(Parabola, param_space=space, tune_config=search, run_config=run).fit()
    print("=>", [(round(r.config["x"], 4), r.metrics["training_iteration"]) for r in results])
