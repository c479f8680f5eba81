import pytest

from tests.support import needs_namespace
from tests.train.helpers import make_table, write_files

PRELUDE = """
        import itertools, os, time, numpy as np, pandas as pd, pytest, ray, xgboost as xgb
        import xgboost_ray as xr
        from xgboost_ray.callback import DistributedCallback, EnvironmentCallback
        from xgboost_ray.session import get_actor_rank, get_rabit_rank, put_queue

        PARAMS = {"objective": "binary:logistic", "eval_metric": ["logloss", "error"], "max_depth": 4}

        class Dies(xgb.callback.TrainingCallback):
            def __init__(self, plan, full=0):
                self.plan, self.full = plan, full

            def after_iteration(self, model, epoch, evals_log):
                put_queue(xgb.collective.get_world_size())
                if get_actor_rank() in self.plan.get(epoch, ()):
                    mark = f"died-{epoch}-{get_actor_rank()}"
                    if not os.path.exists(mark):
                        open(mark, "w").close()
                        os.kill(os.getpid(), 9)
                time.sleep(0.4 * (xgb.collective.get_world_size() < self.full))
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    needs_namespace()
    write_files(tmp_path / "data", make_table(8000), 40)


def test_elastic_training_loses_two_actors_and_no_rows(run):
    program = """
        ray.init(num_cpus=4)
        data = xr.RayDMatrix("data", "y", filetype=xr.RayFileType.PARQUET, ignore=["x5", "partition"])
        elastic = xr.RayParams(elastic_training=True, max_failed_actors=2, max_actor_restarts=3, num_actors=4)
        scores, extra, faults = {}, {}, Dies({14: [2], 44: [0]}, 4)
        model = xr.train(PARAMS, data, 100, evals=[(data, "train")], evals_result=scores,
                         additional_results=extra, ray_params=elastic, callbacks=[faults], verbose_eval=50)
        print([size for size, _ in itertools.groupby(extra["callback_returns"][1])][-5:], extra["total_n"])
        assert len(scores["train"]["error"]) == 100 and len(extra["callback_returns"]) == 4
        one = xr.RayParams(num_actors=1)
        calm = xr.train(PARAMS, data, 100, ray_params=one)
        assert np.array_equal(xr.predict(model, data, elastic), xr.predict(calm, data, one))
    """
    lines = run(PRELUDE + program).stdout.splitlines()
    assert lines[1].startswith("[50]\ttrain-logloss:")
    assert lines[2] == "[4, 3, 4, 3, 4] 8000"


def test_limits_on_failures_mean_what_they_mean_there(run):
    program = """
        ray.init(num_cpus=3)
        data, extra = xr.RayDMatrix("data/*.parquet", "y"), {}
        with pytest.raises(RuntimeError, match="max_actor_restarts is exhausted"):
            xr.train(PARAMS, data, 5, ray_params={"num_actors": 2}, callbacks=[Dies({1: [1]})])
        waits = xr.RayParams(num_actors=2, max_actor_restarts=1, checkpoint_frequency=1)
        xr.train(PARAMS, data, 5, ray_params=waits, callbacks=[Dies({2: [1]})], additional_results=extra)
        assert set(extra["callback_returns"][0]) == {2}

        class NeverBack(DistributedCallback):
            def after_data_loading(self, actor, data):
                time.sleep(100 * os.path.exists("died-20-0"))

        elastic = xr.RayParams(3, elastic_training=True, max_failed_actors=1, max_actor_restarts=5, distributed_callbacks=[NeverBack()])
        with pytest.raises(RuntimeError, match="max_failed_actors=1"):
            xr.train(PARAMS, data, 30, ray_params=elastic, callbacks=[Dies({20: [0], 22: [1]}, 3)])
        with pytest.raises(ValueError, match="num_actors"):
            xr.train(PARAMS, data)
        with pytest.raises(ValueError, match="does not take skiprows"):
            xr.RayDMatrix("data", skiprows=2)
        with pytest.raises(RuntimeError, match="Unknown objective") as caught:
            xr.train({"objective": "no:such"}, data, ray_params={"num_actors": 1})
        assert isinstance(caught.value, xgb.core.XGBoostError)
        with pytest.raises(xr.main.RayXGBoostTrainingError, match="division by zero") as caught:
            xr.train({}, data, ray_params={"num_actors": 1}, obj=lambda *_: 1 / 0)
        assert isinstance(caught.value, ZeroDivisionError)
    """
    run(PRELUDE + program)


def test_callbacks_see_each_stage_and_can_call_actors(run):
    program = """
        @ray.remote(num_cpus=0)
        class Diary:
            def __init__(self):
                self.lines = []

            def write(self, line):
                self.lines.append(line)

            def read(self):
                return self.lines

        diary = Diary.remote()
        STAGES = "on_init before_data_loading after_data_loading before_train after_train".split()

        def writer(stage):
            return lambda self, actor, *_: ray.get(diary.write.remote((actor.rank, stage, os.environ["TAG"])))

        Writes = type("Writes", (DistributedCallback,), {s: writer(s) for s in [*STAGES, "after_predict"]})
        both = xr.RayParams(2, distributed_callbacks=[EnvironmentCallback({"TAG": "set"}), Writes()])
        x = np.random.default_rng(0).random((500, 3))
        data = xr.RayDMatrix(x, pd.Series(x[:, 0] > 0.5), feature_names=list("abc"))
        stopped = xr.train(PARAMS, data, 30, ray_params={"num_actors": 1}, evals=[(data, "all")], early_stopping_rounds=2)
        model = xr.train(PARAMS, data, 3, ray_params=both, xgb_model=stopped)
        assert model.feature_names == list("abc") and model.num_boosted_rounds() == stopped.best_iteration + 4 < 30
        leaves = xr.predict(model, data, both, pred_leaf=True)
        assert np.array_equal(leaves, model.predict(xgb.DMatrix(x, feature_names=list("abc")), pred_leaf=True))
        lines = ray.get(diary.read.remote())
        assert [stage for rank, stage, _ in lines if rank == 1] == [*STAGES, "on_init", "after_predict"]
        assert {tag for *_, tag in lines} == {"set"}
    """
    run(PRELUDE + program)


def test_matrix_takes_what_it_takes_there(run):
    program = """
        ray.init(num_cpus=2)
        x, two = np.random.default_rng(0).random((300, 3), np.float32), xr.RayParams(2)
        frame = pd.DataFrame(x, columns=list("abc"))
        bounds = dict(label_lower_bound=x[:, 0] + 1, label_upper_bound=np.where(x[:, 1] > 0.8, np.inf, x[:, 0] + 2))
        model = xr.train({"objective": "survival:aft"}, xr.RayDMatrix(x, **bounds), 3, ray_params=two)
        plain = xgb.train({"objective": "survival:aft"}, xgb.DMatrix(x, **bounds), 3)
        shuffled_queries = xr.RayDMatrix(x, qid=np.arange(300) % 7)
        assert np.array_equal(xr.predict(model, shuffled_queries, two), plain.inplace_predict(x))

        frame.assign(y=x[:, 0] > 0.5, z=x[:, 1] > 0.5).to_csv("bare.csv", header=False, index=False)
        data = xr.RayDMatrix("bare.csv", ["y", "z"], names=list("abcyz"), feature_weights=[0, 1, 0])
        model = xr.train({"objective": "binary:logistic", "colsample_bytree": 0.34}, data, 5, ray_params=two)
        assert list(model.get_score()) == ["b"] and model.inplace_predict(frame).shape == (300, 2)

        share = xr.RayDMatrix(frame, "c", weight=x[:, 0]).get_data(1, 2)
        assert np.array_equal(share["data"], frame[["a", "b"]][1::2]) and list(share["data"]) == ["a", "b"]
        assert np.array_equal(share["label"], x[1::2, 2]) and np.array_equal(share["weight"], x[1::2, 0])
        assert share["qid"] is share["base_margin"] is share["label_lower_bound"] is None
        ranked = xr.RayDMatrix(x[:4], [0, 1, 2, 3], qid=np.array([70, 5, 70, 5])).get_data(0, 1)
        assert list(ranked["qid"]) == [5, 5, 70, 70] and list(ranked["label"]) == [1, 3, 0, 2]
        assert np.array_equal(ranked["data"], x[[1, 3, 0, 2]])
        batches = xr.RayDMatrix(x, num_actors=3, sharding=xr.RayShardingMode.BATCH)
        assert np.array_equal(batches.get_data(2)["data"], x[200:])

        def logistic(labels, margins):
            p = 1 / (1 + np.exp(-margins))
            return p - labels, p * (1 - p)

        ours, theirs = (kind(n_estimators=3, objective=logistic).fit(x, x[:, 0] > 0.5) for kind in (xr.RayXGBClassifier, xgb.XGBClassifier))
        assert np.allclose(ours.predict_proba(x), theirs.predict_proba(x))
    """
    run(PRELUDE + program)


def test_estimators_fit_and_predict(run):
    program = """
        import pickle
        from sklearn.base import clone
        from sklearn.datasets import load_wine

        x, y = load_wine(return_X_y=True, as_frame=True)
        classifier = clone(xr.RayXGBClassifier(n_estimators=8, max_depth=2, n_jobs=2))
        classifier.fit(x, y, eval_set=[(x, y)], verbose=False)
        assert pickle.loads(pickle.dumps(classifier)).score(x, y) > 0.95
        assert classifier.predict_proba(x).shape == (len(x), 3) and len(classifier.feature_importances_) == 13
        assert len(classifier.evals_result()["validation_0"]["mlogloss"]) == 8
        assert xr.RayXGBRFClassifier(n_estimators=5).fit(x, y).score(x, y) > 0.9
        assert xr.RayXGBRegressor(n_estimators=20).fit(x.values, x["ash"]).score(x.values, x["ash"]) > 0.9
        ranker = xr.RayXGBRanker(n_estimators=5).fit(x, y, qid=np.arange(len(x)) % 7, ray_params={"num_actors": 2})
        assert np.corrcoef(ranker.predict(x), y)[0, 1] > 0.8
    """
    run(PRELUDE + program)
