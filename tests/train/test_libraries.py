"""What training assumes of each library, against the library itself. No cluster is needed."""

import pickle

import lightgbm
import numpy as np
import pytest
import xgboost

from tidegate import train
from tidegate.exceptions import TidegateWarning
from tidegate.train._attempt import TRAIN, Attempt, Recipe, library
from tidegate.train._schema import Block, Schema

# So few values that each has a bin to itself, however the bins are found.
X = np.random.default_rng(0).integers(1, 9, (600, 3)).astype(np.float32)
AMOUNT = X[:, 0] * X[:, 1] + np.random.default_rng(1).random(600, np.float32)
BINARY, CLASSES = (AMOUNT > 30).astype(np.float32), np.float32(np.digitize(AMOUNT, [10, 40]))
SHARE, ROUNDS = AMOUNT / 70, 4
HAS_EXPECTILES = not xgboost.__version__.startswith(("3.1.", "3.2."))


def in_two_attempts(name, params, label):
    backend, pieces = library(name), []
    edges = np.repeat(np.arange(1, 9, dtype=np.float32)[:, None], 3, axis=1)
    schema, no_code = Schema(["f0", "f1", "f2"], False, {}), pickle.dumps((None, None, []))
    backend.check(params)
    for rounds in (ROUNDS // 2, ROUNDS):
        recipe = Recipe(params, schema, edges, Block(None, label), {}, rounds, 1, no_code, {})
        attempt = Attempt(
            1, 0, 1, {}, len(pieces), backend.merge(pieces) if pieces else None, [], 0
        )
        data = {TRAIN: [backend.compact(recipe, Block(X, label))]}
        pieces += [piece for piece, *_ in backend.boost(recipe, attempt, data)]
    return backend.load(backend.merge(pieces), None)


def cases(*rows):
    return pytest.mark.parametrize(("params", "label"), rows, ids=[str(row[0]) for row in rows])


@cases(
    *(
        ({"objective": f"reg:{name}"}, AMOUNT)
        for name in ("squarederror", "squaredlogerror", "absoluteerror", "gamma")
    ),
    ({"objective": "reg:pseudohubererror", "huber_slope": 20}, AMOUNT),
    ({"objective": "reg:quantileerror", "quantile_alpha": 0.8}, AMOUNT),
    *[({"objective": "reg:expectileerror", "expectile_alpha": 0.8}, AMOUNT)] * HAS_EXPECTILES,
    ({"objective": "reg:tweedie", "tweedie_variance_power": 1.2}, AMOUNT),
    ({"objective": "count:poisson", "max_delta_step": 0.2}, AMOUNT),
    ({"objective": "survival:cox"}, AMOUNT),
    ({"objective": "reg:logistic"}, SHARE),
    ({"objective": "binary:logistic", "scale_pos_weight": 3}, BINARY),
    ({"objective": "binary:logitraw"}, BINARY),
    ({"objective": "binary:hinge"}, BINARY),
    ({"objective": "multi:softprob", "num_class": 3}, CLASSES),
    ({"num_parallel_tree": 2}, AMOUNT),
)
def test_xgboost_gives_its_own_model(params, label):
    plain = xgboost.train({**params, "nthread": 1}, xgboost.DMatrix(X, label), ROUNDS)
    ours = in_two_attempts("xgboost", params, label)
    np.testing.assert_allclose(
        ours.inplace_predict(X, predict_type="margin"),
        plain.inplace_predict(X, predict_type="margin"),
        atol=1e-4,
    )
    assert len(ours.get_dump()) == len(plain.get_dump())


@pytest.mark.filterwarnings("ignore:(?s).*are not used")
@pytest.mark.parametrize("params", [{"rate_drop": 0.9}, {"one_drop": True}, {"rate_drop": 0.0}])
def test_dropout_is_refused_just_where_xgboost_would_apply_it(params):
    plain, dropping = (
        xgboost.train({**each, "nthread": 1}, xgboost.DMatrix(X, AMOUNT), ROUNDS).inplace_predict(X)
        for each in ({}, params)
    )
    if np.allclose(plain, dropping):
        ours = in_two_attempts("xgboost", params, AMOUNT)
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


@cases(
    *(({"objective": name}, AMOUNT) for name in ("l2", "l1", "fair", "mape", "poisson", "gamma")),
    ({"objective": "huber", "alpha": 5}, AMOUNT),
    ({"objective": "quantile", "alpha": 0.8}, AMOUNT),
    ({"objective": "tweedie", "tweedie_variance_power": 1.2}, AMOUNT),
    ({"reg_sqrt": True}, AMOUNT),
    ({"boost_from_average": False}, AMOUNT),
    ({"objective": "cross_entropy"}, SHARE),
    ({"objective": "binary", "scale_pos_weight": 3, "sigmoid": 2}, BINARY),
    ({"loss": "binary", "verbose": -1, "n_jobs": 1}, BINARY),
    ({"objective": "multiclass", "num_classes": 3}, CLASSES),
    ({"objective_type": "multiclassova", "num_class": 3}, CLASSES),
)
def test_lightgbm_gives_its_own_model(params, label):
    quiet = {"verbosity": -1, "num_threads": 1}
    plain = lightgbm.train(params | quiet, lightgbm.Dataset(X, label), ROUNDS)
    ours = in_two_attempts("lightgbm", params, label)
    np.testing.assert_allclose(ours.predict(X), plain.predict(X), rtol=1e-4)


def test_lightgbms_aliases_count_as_their_parameter():
    assert library("lightgbm").check({"max_bins": 1000}) == 1000
    model = in_two_attempts("lightgbm", {"n_jobs": 2}, AMOUNT)
    assert "[num_threads: 2]" in model.model_to_string()


@pytest.mark.parametrize("name", ["min_data_in_bin", "bundle", "port"])
def test_lightgbm_parameter_that_training_sets_itself_is_warned_about(name):
    with pytest.warns(TidegateWarning, match=name):
        in_two_attempts("lightgbm", {name: 5}, AMOUNT)
