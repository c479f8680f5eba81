"""xgboost_ray in Tune trials, on a Ray dataset. One worker dies, and its trial goes on."""

import os
import signal
import tempfile

import ray
import ray.data
import xgboost
from ray import tune
from xgboost_ray import RayDMatrix, RayParams, train
from xgboost_ray.session import get_actor_rank
from xgboost_ray.tune import TuneReportCheckpointCallback

ELASTIC = RayParams(2, 1, elastic_training=True, max_failed_actors=1, max_actor_restarts=1)


class DiesOnce(xgboost.callback.TrainingCallback):
    def __init__(self, mark):
        self.mark = mark

    def after_iteration(self, model, epoch, evals_log):
        if epoch == 1 and get_actor_rank() == 1 and not os.path.exists(self.mark):
            os.mkdir(self.mark)
            os.kill(os.getpid(), signal.SIGKILL)


def trial(config, rows, mark):
    data = RayDMatrix(rows, label="y")
    callbacks = [DiesOnce(mark), TuneReportCheckpointCallback("train-rmse", frequency=2)]
    train(config, data, 4, evals=[(data, "train")], ray_params=ELASTIC, callbacks=callbacks)


ray.init(num_cpus=2)
rows = ray.data.range(200, override_num_blocks=4).map(lambda row: row | {"y": row["id"] % 7})
with tempfile.TemporaryDirectory() as folder:
    trainable = tune.with_parameters(trial, rows=rows.materialize(), mark=f"{folder}/died")
    results = tune.Tuner(
        tune.with_resources(trainable, ELASTIC.get_tune_resources()),
        param_space={"max_depth": tune.grid_search([1, 6])},
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    print("=>", os.path.exists(f"{folder}/died"), [len(r.metrics_dataframe) for r in results])
    best = results.get_best_result("train-rmse", "min")
    frame = rows.to_pandas()
    plain = xgboost.train(best.config, xgboost.DMatrix(frame[["id"]], frame["y"]), 4)
    model = TuneReportCheckpointCallback.get_model(best.checkpoint)
    ours, theirs = (each.inplace_predict(frame[["id"]]) for each in (model, plain))
    print("=>", best.config, abs(ours - theirs).max() < 1e-5)
