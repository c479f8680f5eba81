"""FLAML: a search through Tune."""

import tempfile

import ray
from flaml import tune

ray.init(num_cpus=2)
with tempfile.TemporaryDirectory() as folder:
    found = tune.run(
        lambda config: {"loss": (config["x"] - 2) ** 2},
        config={"x": tune.randint(0, 5)},
        points_to_evaluate=[{"x": x} for x in range(4)],
        metric="loss",
        mode="min",
        num_samples=4,
        storage_path=folder,
        use_ray=True,
        verbose=0,
    )
    print("=>", found.best_config["x"])
