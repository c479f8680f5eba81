"""Parameters mean what they mean to the library, or else they are refused or warned about."""

import warnings

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

from tests.train import direct
from tidegate import train
from tidegate.exceptions import TidegateWarning

pytestmark = pytest.mark.usefixtures("shared")

X = np.random.default_rng(0).integers(1, 9, (600, 3)).astype(np.float32)
AMOUNT = X[:, 0] * X[:, 1] + X[:, 2] + np.random.default_rng(1).random(600, np.float32)
FRAME, ROUNDS = pd.DataFrame(X, columns=["floor area", "rooms [n]", "age"]), 4


@pytest.mark.filterwarnings("ignore:(?s).*(are|does) not use")
@pytest.mark.parametrize("params", [{"rate_drop": 0.9}, {"one_drop": True}, {"rate_drop": 0.0}])
def test_dropout_is_refused_just_where_xgboost_would_apply_it(params):
    plain, dropping = (
        xgboost.train({**each, "nthread": 1}, xgboost.DMatrix(X, AMOUNT), ROUNDS).inplace_predict(X)
        for each in ({}, params)
    )
    if np.allclose(plain, dropping):
        ours = direct.fit(params, train.Dataset(X, AMOUNT), ROUNDS).model
        np.testing.assert_allclose(ours.inplace_predict(X), plain, atol=1e-4)
    else:
        with pytest.raises(ValueError, match="dropout changes earlier trees"):
            train.fit(params, train.Dataset(X, AMOUNT))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("xgboost", {"booster": "dart", "rate_drop": 0.9}),
        ("xgboost", {"booster": "gblinear"}),
        ("lightgbm", {"boosting": "rf", "feature_fraction": 0.5, "verbosity": -1}),
    ],
)
def test_model_that_is_no_sum_of_trees_is_refused_as_a_start(name, params):
    plain, rows = (xgboost, xgboost.DMatrix) if name == "xgboost" else (lightgbm, lightgbm.Dataset)
    model = plain.train({**params, "nthread": 1}, rows(X, AMOUNT), ROUNDS)
    with pytest.raises(ValueError, match="Rounds can be added only to"):
        train.fit({}, train.Dataset(X, AMOUNT), library=name, start_from=model)


def test_start_that_is_no_booster_of_the_library_is_refused():
    data, model = train.Dataset(X, AMOUNT), xgboost.train({}, xgboost.DMatrix(X, AMOUNT), 1)
    with pytest.raises(TypeError, match="start_from must be an XGBoost or LightGBM Booster"):
        train.fit({}, data, start_from="model.json")
    with pytest.raises(ValueError, match="start_from is no model of lightgbm"):
        train.fit({}, data, library="lightgbm", start_from=model)


def test_further_rounds_keep_the_objective_of_the_model_as_in_xgboost():
    rows, data, log = xgboost.DMatrix(X, AMOUNT), train.Dataset(X, AMOUNT), {}
    for params in (
        {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.9]},
        {"objective": "reg:tweedie", "tweedie_variance_power": 1.1},
    ):
        first = xgboost.train(params | {"nthread": 1}, rows, 2)
        first = xgboost.Booster({"nthread": 1}, model_file=first.save_raw())
        options = {"evals": [(rows, "own")], "evals_result": log, "verbose_eval": False}
        plain = xgboost.train({"nthread": 1}, rows, 2, xgb_model=first, **options)
        ours = direct.fit({}, data, 2, workers=2, start_from=first, evals={"own": data})
        np.testing.assert_allclose(ours.model.inplace_predict(X), plain.inplace_predict(X), 1e-5)
        expected = {f"own-{name}": values[-1] for name, values in log["own"].items()}
        assert ours.history[-1].metrics == pytest.approx(expected, rel=1e-5)


def test_old_name_of_squared_error_trains_and_other_updaters_are_refused():
    data = train.Dataset(X, AMOUNT)
    old, new = (direct.fit(params, data, 2).model for params in ({"objective": "reg:linear"}, {}))
    assert old.get_dump() == new.get_dump()
    for updater in ("grow_colmaker,prune", "grow_quantile_histmaker,prune"):
        with pytest.raises(ValueError, match=f"updater='{updater}'"):
            direct.fit({"updater": updater}, data, workers=2)


def test_constraints_may_name_columns():
    named = {
        "monotone_constraints": {"rooms [n]": -1},
        "interaction_constraints": [["floor area"], ["rooms [n]", "AGE"]],
    }
    numbered = {"monotone_constraints": (0, -1, 0), "interaction_constraints": "[[0], [1, 2]]"}
    data = train.Dataset(FRAME, AMOUNT)
    plain = xgboost.train(numbered | {"nthread": 1}, xgboost.DMatrix(X, AMOUNT), ROUNDS)
    ours = direct.fit(named, data, ROUNDS, workers=2, evals={"own": data}).model
    np.testing.assert_array_equal(train.predict(ours, FRAME), plain.inplace_predict(X))
    numbered |= {"interaction_constraints": [[0], [1, 2]], "verbosity": -1, "n_jobs": 1}
    plain = lightgbm.train(numbered, lightgbm.Dataset(X, AMOUNT), ROUNDS)
    ours = direct.fit(named, data, ROUNDS, library="lightgbm", workers=2).model
    np.testing.assert_allclose(train.predict(ours, FRAME), plain.predict(X))
    with pytest.raises(ValueError, match="fails on interaction_constraints"):
        direct.fit(named | {"tree_learner": "data"}, data, library="lightgbm", workers=2)
    with pytest.raises(ValueError, match=r"names 'agee', which is no feature\. Did you mean 'age'"):
        direct.fit({"monotone_constraints": {"agee": 1}}, data)


def test_misspelt_or_idle_parameter_gets_one_warning():
    for library, params, message in [
        (
            "xgboost",
            {"max_dpeth": 2, "verbosity": 0},
            "'max_dpeth' here. Did you mean 'max_depth'?",
        ),
        ("xgboost", {"scale_pos_weight": 2, "objective": "count:poisson"}, "'scale_pos_weight'"),
        ("xgboost", {"n_estimators": 2}, "Give rounds="),
        ("xgboost", {"eta": 0.5, "learning_rate": 0.2}, "eta has no effect beside learning_rate"),
        ("xgboost", {"disable_default_eval_metric": 1}, "There is no metric"),
        ("lightgbm", {"metric": "rsme"}, "There is no metric"),
        ("lightgbm", {"scale_pos_weight": 3}, "scale_pos_weight has no effect without binary"),
        ("lightgbm", {"max_dpeth": 2}, "'max_dpeth'. Did you mean 'max_depth'?"),
        ("lightgbm", {"subsample": 0.5}, "no effect without bagging_freq"),
        ("lightgbm", {"eta": 0.5, "learning_rate": 0.2}, "eta has no effect beside learning_rate"),
        ("lightgbm", {"label_column": 2}, "label_column has no effect"),
        ("lightgbm", {"bundle": True}, "sets enable_bundle itself"),
        ("lightgbm", {"port": 5}, "sets local_listen_port itself"),
    ]:
        with pytest.warns(TidegateWarning) as caught:
            data = train.Dataset(X, AMOUNT)
            direct.fit(params, data, 1, library=library, evals={"own": data})
        assert [message in str(each.message) for each in caught] == [True]


def test_lightgbms_parameters_for_bins_count_under_any_name():
    x = np.where(X == 3, 0, X + np.random.default_rng(2).random(X.shape))
    for params in (
        {"max_bins": 7, "subsample_for_bin": 100, "seed": 3},
        {"min_data_in_bin": 50, "zero_as_missing": True},
        {"max_bin_by_feature": [3, 90, 9]},
    ):
        plain = lightgbm.train(
            params | {"verbose": -1, "n_jobs": 1}, lightgbm.Dataset(x, AMOUNT), ROUNDS
        )
        with warnings.catch_warnings():
            warnings.simplefilter("error", TidegateWarning)
            ours = direct.fit(params, train.Dataset(x, AMOUNT), ROUNDS, library="lightgbm").model
        np.testing.assert_allclose(ours.predict(x), plain.predict(x))


def test_lightgbms_parameters_for_early_stopping_count():
    params = {"metric": ["l1", "l2"], "first_metric_only": True, "early_stopping_min_delta": 1.5}
    rows, quiet = lightgbm.Dataset(X[:400], AMOUNT[:400]), {"verbosity": -1, "n_jobs": 1}
    valid = [rows.create_valid(X[400:], AMOUNT[400:])]
    plain = lightgbm.train(params | quiet | {"early_stopping_round": 3}, rows, 99, valid)
    options = {"evals": {"v": train.Dataset(X[400:], AMOUNT[400:])}, "early_stopping_rounds": 3}
    result = direct.fit(
        params, train.Dataset(X[:400], AMOUNT[:400]), 99, library="lightgbm", **options
    )
    assert 1 < result.best_round + 1 == plain.best_iteration < 30


def test_objective_may_be_a_function_among_the_parameters():
    def halved(scores, rows):
        return (scores - rows.get_label()) / 2, np.ones(len(scores))

    data, quiet = train.Dataset(X, AMOUNT), {"verbosity": -1, "n_jobs": 1}
    plain = xgboost.train({"nthread": 1}, xgboost.DMatrix(X, AMOUNT), ROUNDS, obj=halved)
    ours = direct.fit({"objective": halved}, data, ROUNDS, workers=3, dies_after=2).model
    np.testing.assert_array_equal(ours.inplace_predict(X), plain.inplace_predict(X))
    plain = lightgbm.train({"objective": halved} | quiet, lightgbm.Dataset(X, AMOUNT), ROUNDS)
    ours = direct.fit({"objective": halved}, data, ROUNDS, library="lightgbm", workers=2).model
    np.testing.assert_allclose(ours.predict(X), plain.predict(X))
