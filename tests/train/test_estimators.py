import pickle

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import base, datasets, metrics, model_selection

from benchmarks.quality import sklearn_checks
from tests.train import direct
from tidegate import train
from tidegate.train import _sklearn

pytestmark = pytest.mark.usefixtures("shared")
IRIS = datasets.load_iris(return_X_y=True, as_frame=True)
DIABETES = datasets.load_diabetes(return_X_y=True, as_frame=True)


@pytest.fixture
def quick(monkeypatch):
    """`make bench ARGS=quality` has scikit-learn's checks with real workers, and the ranker's."""
    monkeypatch.setattr(_sklearn, "fit", direct.fit)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [train.Regressor, train.Classifier])
def test_scikit_learns_checks_pass(quick, kind):
    results = sklearn_checks(kind)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert kind.__doc__.startswith("Predicts")


def test_search_reaches_named_and_other_parameters(quick):
    grid = {"subsample": [0.02, 1.0], "num_leaves": [2, 8]}
    estimator = train.Regressor(10, library="lightgbm", random_state=1)
    search = model_selection.GridSearchCV(estimator, grid, cv=2, error_score="raise").fit(*DIABETES)
    assert search.best_params_ == {"subsample": 1.0, "num_leaves": 8}
    assert len(set(search.cv_results_["mean_test_score"])) >= 3
    assert (
        base.clone(pickle.loads(pickle.dumps(search.best_estimator_))).get_params()["num_leaves"]
        == 8
    )


def squared(labels, scores):
    return scores - labels, np.ones(len(labels))


@pytest.mark.filterwarnings("error::tidegate.exceptions.TidegateWarning")
def test_estimators_give_what_the_librarys_own_give(quick):
    usual = {"n_estimators": 6, "max_depth": 3, "reg_lambda": 5, "min_child_weight": 2, "n_jobs": 1}
    x, y = IRIS
    for ours, theirs, label, params in [
        (train.Classifier, xgboost.XGBClassifier, y, {"objective": "multi:softmax"}),
        (train.Classifier, xgboost.XGBClassifier, np.eye(3, dtype=int)[y], {"gamma": 1}),
        (train.Regressor, xgboost.XGBRegressor, np.eye(3)[y], {}),
        (train.Regressor, xgboost.XGBRegressor, y, {"missing": 1.5, "enable_categorical": True}),
        (train.Regressor, xgboost.XGBRegressor, y, {"objective": squared}),
        (train.Regressor, lightgbm.LGBMRegressor, y, {"objective": squared}),
        (
            train.Classifier,
            lightgbm.LGBMClassifier,
            np.where(y, "some", "none"),
            {"class_weight": "balanced"},
        ),
    ]:
        library = theirs.__module__.partition(".")[0]
        more = {"verbosity": -1, "importance_type": "gain"} if library == "lightgbm" else {}
        plain = theirs(**usual, **params, **more).fit(x, label)
        estimator = ours(library=library, **usual, **params).fit(x, label)
        method = "predict_proba" if ours is train.Classifier else "predict"
        np.testing.assert_allclose(
            getattr(estimator, method)(x), getattr(plain, method)(x), atol=1e-6
        )
        assert estimator.score(x, label) == pytest.approx(plain.score(x, label))
        shares = plain.feature_importances_ / plain.feature_importances_.sum()
        np.testing.assert_allclose(estimator.feature_importances_, shares, atol=1e-5)
        assert list(estimator.feature_names_in_) == list(x)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_real_workers_stop_early_by_a_metric_of_scikit_learn(library):
    x, y = DIABETES
    options = {"eval_metric": metrics.median_absolute_error, "early_stopping_rounds": 3}
    estimator = train.Regressor(library=library, workers=2, **options)
    estimator.fit(x[:300], y[:300], eval_set=[(x[300:], y[300:])])
    curve = [r.metrics["validation_0-median_absolute_error"] for r in estimator.result_.history]
    assert len(curve) < 100
    assert metrics.median_absolute_error(y[300:], estimator.predict(x[300:])) == pytest.approx(
        min(curve)
    )
