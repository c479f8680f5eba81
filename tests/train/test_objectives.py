"""Every objective and metric, on sorted rows and 1 to 3 workers, against the library by itself."""

import contextlib
import warnings

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.metrics import roc_auc_score

from tests.train import direct
from tidegate import train
from tidegate.exceptions import TidegateWarning

pytestmark = pytest.mark.usefixtures("shared")

ROUNDS, ROWS = 5, 900
_rng = np.random.default_rng(0)
_x = _rng.normal(size=(ROWS, 4))
_amount = np.exp(_x[:, 0] * _x[:, 1] / 2 + _x[:, 2] / 2 + _rng.normal(0, 0.3, ROWS)) * 3
X, AMOUNT = _x[np.argsort(_amount)], np.sort(_amount)
X[_rng.random(X.shape) < 0.05] = np.nan
WEIGHT, QUERY = _rng.uniform(0.5, 3, ROWS), np.arange(ROWS) // 30
BINARY, CLASSES, SHARE = (AMOUNT > 3) * 1.0, np.digitize(AMOUNT, [2, 4]), AMOUNT / AMOUNT.max()
GRADE = np.digitize(np.nan_to_num(X[:, 3]) + _rng.normal(0, 0.5, ROWS), [-0.5, 0.5, 1])
CENSORED = _rng.random(ROWS) < 0.3
PAIR = np.column_stack([AMOUNT, GRADE])
XGBOOST = tuple(map(int, xgboost.__version__.split(".")[:2]))


def case(objective, label, since=(3, 1), roles=None, **params):
    marks = pytest.mark.skipif(since > XGBOOST, reason="this XGBoost lacks it")
    roles = {"label": label, **(roles or {})}
    name = "-".join([objective, *params, *list(roles)[1:], *["2d"] * (np.ndim(label) == 2)])
    return pytest.param({"objective": objective, **params}, roles, marks=marks, id=name)


def all_of(*cases, **usual):
    """Trees are kept small, since the workers meet for each level or leaf."""
    kept = (each for each in cases if not each.marks[0].args[0])
    return [(each.id, usual | each.values[0], each.values[1]) for each in kept]


@contextlib.contextmanager
def naming(name):
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {name}")
        raise


def matrix(roles, rows=slice(None)):
    roles = {{"group": "qid", "margin": "base_margin"}.get(r, r): v for r, v in roles.items()}
    roles = {role: value[rows] for role, value in roles.items() if value is not None}
    if "qid" in roles and "weight" in roles:
        roles["weight"] = roles["weight"][np.unique(roles["qid"], return_index=True)[1]]
    return xgboost.DMatrix(X[rows], **roles)


def lightgbm_set(roles, rows=slice(None), reference=None):
    own = {role: value[rows] for role, value in roles.items()}
    sizes = np.unique(own["group"], return_counts=True)[1] if "group" in own else None
    return lightgbm.Dataset(
        X[rows], own["label"], reference, own.get("weight"), sizes, own.get("margin")
    )


def ours(params, roles, workers, rows=slice(None), **options):
    data = train.Dataset(X[rows], **{r: v[rows] for r, v in roles.items() if v is not None})
    dies_after = 2 if workers == 3 else None
    options.setdefault("evals", {"own": data})
    return direct.fit(params, data, ROUNDS, workers=workers, dies_after=dies_after, **options)


def assert_same_history(result, log, rtol=1e-6):
    expected = {f"{of}-{name}": values for of in log for name, values in log[of].items()}
    assert set(result.history[0].metrics) == set(expected)
    for name, values in expected.items():
        found = [finished.metrics[name] for finished in result.history]
        np.testing.assert_allclose(found, values, rtol, err_msg=name)


BOUNDS = {"label_lower_bound": AMOUNT, "label_upper_bound": np.where(CENSORED, np.inf, AMOUNT)}
OF_XGBOOST = all_of(
    *(
        case(f"reg:{n}", AMOUNT)
        for n in ("squarederror", "squaredlogerror", "absoluteerror", "gamma")
    ),
    case("reg:squarederror", AMOUNT, roles={"weight": WEIGHT, "margin": WEIGHT / 3}),
    case("reg:squarederror", AMOUNT, num_parallel_tree=2),
    case("reg:squarederror", PAIR),
    case("reg:squarederror", PAIR, multi_strategy="multi_output_tree"),
    case("reg:pseudohubererror", AMOUNT, huber_slope=5),
    case("reg:absoluteerror", AMOUNT, roles={"weight": WEIGHT, "margin": WEIGHT}),
    case("reg:absoluteerror", PAIR, num_parallel_tree=2),
    case("reg:quantileerror", AMOUNT, quantile_alpha=0.9, eta=0.7),
    case("reg:quantileerror", AMOUNT, roles={"weight": WEIGHT}, quantile_alpha=[0.1, 0.5]),
    case("reg:expectileerror", AMOUNT, (3, 3), expectile_alpha=0.8),
    case("reg:normal", AMOUNT, (3, 5)),
    case("reg:tweedie", AMOUNT, tweedie_variance_power=1.2),
    case("reg:logistic", SHARE),
    case("count:poisson", AMOUNT.round()),
    case("survival:cox", AMOUNT),
    case("survival:cox", np.where(CENSORED, -1, 1) * np.ceil(AMOUNT), roles={"weight": WEIGHT}),
    case("survival:aft", None, roles=BOUNDS, aft_loss_distribution="logistic"),
    case("binary:logistic", BINARY, scale_pos_weight=3),
    case("binary:logistic", (PAIR > 2) * 1.0),
    case("binary:logitraw", BINARY),
    case("binary:hinge", BINARY),
    case("multi:softprob", CLASSES, num_class=3),
    case("multi:softmax", CLASSES, num_class=3),
    case("rank:ndcg", GRADE, roles={"group": QUERY}),
    case("rank:pairwise", GRADE, roles={"group": QUERY}),
    case("rank:map", (GRADE > 1) * 1.0, roles={"group": QUERY}),
    max_depth=3,
)


@pytest.mark.filterwarnings("error::tidegate.exceptions.TidegateWarning")
@pytest.mark.parametrize("workers", [1, 3])
def test_each_objective_gives_xgboosts_own_model_to_the_last_bit(workers):
    for name, params, roles in OF_XGBOOST:
        with naming(name):
            rows, log = matrix(roles), {}
            options = {"evals": [(rows, "own")], "evals_result": log, "verbose_eval": False}
            plain = xgboost.train(params | {"nthread": 1}, rows, ROUNDS, **options)
            result = ours(params, roles, workers)
            found, expected = (m.predict(rows, output_margin=True) for m in (result.model, plain))
            np.testing.assert_array_equal(found, expected)
            assert_same_history(result, log, 1e-5)


def squared(margins, rows):
    return margins - rows.get_label(), np.ones(len(margins))


SAMPLED = all_of(
    case("binary:logistic", BINARY, subsample=0.6),
    case("reg:squarederror", AMOUNT, colsample_bytree=0.5),
    case("reg:squarederror", AMOUNT, colsample_bylevel=0.8, colsample_bynode=0.7),
    case("multi:softprob", CLASSES, num_class=3, subsample=0.5, colsample_bytree=0.5),
    case("reg:absoluteerror", AMOUNT, subsample=0.5, colsample_bytree=0.5),
    case("survival:cox", AMOUNT, roles={"weight": WEIGHT}, subsample=0.5),
    case("rank:ndcg", GRADE, roles={"group": QUERY}, colsample_bynode=0.5),
    max_depth=3,
)


@pytest.mark.filterwarnings("error::tidegate.exceptions.TidegateWarning")
def test_sampling_follows_the_seed_and_not_the_workers_or_their_deaths():
    custom = "custom", {"objective": squared, "subsample": 0.5}, {"label": AMOUNT}
    for name, params, roles in (*SAMPLED, custom):
        with naming(name):
            runs = [ours(params | {"seed": s}, roles, w) for s, w in ((1, 1), (1, 3), (2, 1))]
            one, three, reseeded = (run.model.inplace_predict(X) for run in runs)
            np.testing.assert_array_equal(one, three)
            assert not np.array_equal(one, reseeded)
            assert runs[1].history[-1].metrics == pytest.approx(runs[0].history[-1].metrics)


def test_each_round_draws_other_rows_and_columns_in_the_shares_asked_for():
    data = train.Dataset(X, AMOUNT)
    params = {"subsample": 0.6, "colsample_bytree": 0.25, "max_depth": 1}
    trees = direct.fit(params, data, 30, workers=2).model.trees_to_dataframe().query("Node == 0")
    assert trees["Cover"].mean() == pytest.approx(0.6 * ROWS, rel=0.02)
    assert trees["Cover"].nunique() > 15
    assert trees["Feature"].nunique() == 4


@pytest.mark.parametrize(
    ("params", "roles", "cause"),
    [
        ({"subsample": 0.5, "num_parallel_tree": 2}, {}, "num_parallel_tree"),
        ({"objective": "rank:ndcg", "lambdarank_pair_method": "mean"}, {"group": QUERY}, "pairs"),
        ({"objective": "rank:ndcg"}, {"group": QUERY, "weight": WEIGHT}, "weights of its queries"),
    ],
)
def test_what_would_depend_on_the_workers_is_said_at_fit(params, roles, cause):
    with warnings.catch_warnings():
        warnings.simplefilter("error", TidegateWarning)
        ours(params, {"label": GRADE, **roles}, 1)
    with pytest.warns(TidegateWarning, match=f"depend on the number of workers.*{cause}"):
        ours(params, {"label": GRADE, **roles}, 2)


def test_ranking_without_groups_is_refused_for_several_workers():
    with pytest.raises(ValueError, match="one query"):
        ours({"objective": "rank:ndcg"}, {"label": GRADE}, 2)


OF_LIGHTGBM = all_of(
    *(case(name, AMOUNT) for name in ("l2", "l1", "fair", "mape", "poisson", "gamma", "tweedie")),
    case("poisson", np.floor(AMOUNT / 5)),
    case("huber", AMOUNT, alpha=5),
    case("quantile", AMOUNT, alpha=0.8),
    case("quantile", AMOUNT, roles={"weight": WEIGHT}, alpha=0.3, reg_sqrt=True),
    case("l1", AMOUNT, roles={"margin": WEIGHT}),
    case("regression", AMOUNT, reg_sqrt=True),
    case("regression", AMOUNT, lambda_l1=20, num_leaves=31),
    case("regression", AMOUNT, boost_from_average=False),
    case("cross_entropy", SHARE),
    case("cross_entropy_lambda", SHARE),
    case("binary", BINARY, scale_pos_weight=3, sigmoid=2),
    case("binary", (AMOUNT > 5) * 1.0, is_unbalance=True),
    case("multiclass", CLASSES, num_classes=3),
    case("multiclassova", CLASSES, num_class=3),
    case("lambdarank", GRADE, roles={"group": QUERY}),
    case("rank_xendcg", GRADE, roles={"group": QUERY}),
    num_leaves=8,
)


@pytest.mark.parametrize(("workers", "learner"), [(1, None), (3, None), (3, "data")])
def test_each_objective_gives_lightgbms_own_model_or_with_shards_a_warning(workers, learner):
    for name, params, roles in OF_LIGHTGBM:
        with naming(name), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows, log = lightgbm_set(roles), {}
            options = {"valid_sets": [rows], "valid_names": ["own"]}
            options["callbacks"] = [lightgbm.record_evaluation(log)]
            plain = lightgbm.train(params | {"verbosity": -1, "n_jobs": 1}, rows, ROUNDS, **options)
            result = ours(params | {"tree_learner": learner}, roles, workers, library="lightgbm")
            if any("depend on the number of workers" in str(w.message) for w in caught):
                assert learner
                assert_same_history(result, log, 0.1 if "rank" in name else 0.05)
            elif (name, workers) != ("rank_xendcg-group", 3):  # A death starts its draws anew.
                np.testing.assert_allclose(result.model.predict(X), plain.predict(X), 1e-6)
                assert_same_history(result, log)


EVEN, ODD = slice(0, None, 2), slice(1, None, 2)
XGBOOST_METRICS = [
    ("binary:logistic", BINARY, None, "logloss error error@0.7 rmse rmsle mae mphe"),
    ("binary:logistic", BINARY, None, "auc aucpr ams@0.5 ndcg map pre@50"),
    ("multi:softmax", CLASSES, None, "mlogloss merror"),
    ("multi:softprob", CLASSES, None, "auc aucpr"),
    (
        "reg:gamma",
        AMOUNT,
        None,
        "mape poisson-nloglik gamma-nloglik gamma-deviance tweedie-nloglik@1.5",
    ),
    ("binary:logistic", (GRADE > 2) * 1.0, QUERY, "ndcg ndcg@3- map@5 pre@3"),
    ("binary:logistic", (GRADE > 1) * 1.0, QUERY, "auc"),
]
LIGHTGBM_METRICS = [
    ("binary", BINARY, None, "binary_logloss binary_error cross_entropy kldiv"),
    ("binary", BINARY, None, "auc average_precision xentlambda"),
    ("multiclass", CLASSES, None, "multi_logloss multi_error"),
    ("multiclass", CLASSES, None, "auc_mu"),
    ("gamma", AMOUNT, None, "l1 l2 rmse quantile huber fair poisson mape gamma tweedie"),
    ("gamma", AMOUNT, None, "gamma_deviance r2"),
    ("lambdarank", GRADE, QUERY, "ndcg map"),
]


@pytest.mark.filterwarnings("ignore:The trees will depend")
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_each_metric_is_that_of_the_whole_sorted_and_weighted_set(library):
    for objective, label, query, names in (
        XGBOOST_METRICS if library == "xgboost" else LIGHTGBM_METRICS
    ):
        roles = {"label": label} | ({} if query is None else {"group": query})
        weighted = roles | ({} if "ams" in names else {"weight": WEIGHT})
        valid = train.Dataset(X[ODD], **{role: value[ODD] for role, value in weighted.items()})
        params = {
            "objective": objective,
            "max_depth": 3,
            "eval_metric" if library == "xgboost" else "metric": names.split(),
        }
        params |= {"num_class": 3} if label is CLASSES else {}
        learner = {"tree_learner": "data"} if library == "lightgbm" else {}
        result = ours(params | learner, roles, 3, EVEN, library=library, evals={"v": valid})
        if library == "xgboost":
            result.model.set_param([("eval_metric", name) for name in names.split()])
            entries = result.model.eval(matrix(weighted, ODD), "v").split("\t")[1:]
            expected = {entry.split(":")[0]: float(entry.split(":")[1]) for entry in entries}
        else:
            scored = weighted | {"margin": result.model.predict(X, raw_score=True)}
            judge = lightgbm.Booster(params | {"verbosity": -1}, lightgbm_set(scored, ODD))
            expected = {f"v-{row[1]}": row[2] for row in judge.eval_train()}
        assert result.history[-1].metrics == pytest.approx(expected, rel=1e-6)


@pytest.mark.filterwarnings("ignore:The trees will depend")
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_early_stopping_follows_a_custom_metric_of_all_rows_in_their_order(library):
    def metric(predicted, rows):
        assert np.array_equal(rows.get_label(), BINARY[ODD])
        found = "roc", roc_auc_score(rows.get_label(), predicted)
        return found if library == "xgboost" else (*found, True)

    params = {"objective": "binary:logistic" if library == "xgboost" else "binary", "eta": 0.9}
    valid = train.Dataset(X[ODD], BINARY[ODD])
    options = {"library": library, "metric": metric, "early_stopping_rounds": 3, "maximize": True}
    data = train.Dataset(X[EVEN], BINARY[EVEN])
    result = direct.fit(params, data, 99, workers=3, dies_after=1, evals={"v": valid}, **options)
    curve = [finished.metrics["v-roc"] for finished in result.history]
    assert result.best_round == np.argmax(curve) == len(curve) - 4
    assert roc_auc_score(BINARY[ODD], train.predict(result.model, valid)) == pytest.approx(
        max(curve)
    )


@pytest.mark.parametrize("objective", ["reg:squarederror", "reg:absoluteerror"])
def test_what_a_callback_sets_reaches_the_rows_that_were_taken_over(objective):
    class Checks(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            assert model.num_boosted_rounds() == epoch
            assert (
                xgboost.collective.allreduce(np.ones(1), xgboost.collective.Op.SUM)
                == (3, 2)[epoch > 1]
            )
            model.set_param("eta", 0.9 / (epoch + 1))

    class Sets(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            model.set_param("eta", 0.9 / (epoch + 1))

    params, rows = {"objective": objective, "nthread": 1}, matrix({"label": AMOUNT})
    plain = xgboost.train(params, rows, ROUNDS, callbacks=[Sets()])
    result = ours(params, {"label": AMOUNT}, 3, callbacks=[Checks()])
    np.testing.assert_array_equal(result.model.predict(rows), plain.predict(rows))
