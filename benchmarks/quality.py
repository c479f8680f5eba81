"""Is the model as good as the plain library's? Trains both ways on seeded tables, and compares.

The loss is scikit-learn's, on held-out rows. It must be at most 2% above the plain library's, or
else no worse than the worst of the library's own runs with other seeds and other orders of rows.
"""

import functools
import warnings
from dataclasses import dataclass, field

import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse
import xgboost
from sklearn import datasets, metrics
from sklearn.utils.estimator_checks import check_estimator

import tidegate as tg
from benchmarks import measure
from tidegate import train

TOLERANCE, SEEDS, ROUNDS, WORKERS = 0.02, 8, 40, 2
LIBRARIES = ("xgboost", "lightgbm")


@dataclass
class Objective:
    xgboost: dict
    lightgbm: dict
    loss: object


def named(xgboost_name, lightgbm_name, loss, **both):
    return Objective(
        {"objective": xgboost_name, **both}, {"objective": lightgbm_name, **both}, loss
    )


def misordered(y, scores, sample_weight=None):
    return 1 - metrics.ndcg_score(y.reshape(-1, QUERY_ROWS), scores.reshape(-1, QUERY_ROWS))


QUERY_ROWS = 20
SQUARED = named("reg:squarederror", "regression", metrics.root_mean_squared_error)
BINARY = named("binary:logistic", "binary", metrics.log_loss)
ABSOLUTE = named("reg:absoluteerror", "l1", metrics.mean_absolute_error)
POISSON = named("count:poisson", "poisson", metrics.mean_poisson_deviance)
GAMMA = named("reg:gamma", "gamma", metrics.mean_gamma_deviance)
TWEEDIE = named(
    "reg:tweedie", "tweedie", functools.partial(metrics.mean_tweedie_deviance, power=1.5)
)
HUBER = named("reg:pseudohubererror", "huber", metrics.mean_absolute_error)
RANKING = named("rank:ndcg", "lambdarank", misordered)
QUANTILE = Objective(
    {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
    {"objective": "quantile", "alpha": 0.9},
    functools.partial(metrics.mean_pinball_loss, alpha=0.9),
)


def classes(count):
    return named("multi:softprob", "multiclass", metrics.log_loss, num_class=count)


def sampled(objective):
    shares = {"subsample": 0.7, "colsample_bytree": 0.7}
    own = objective.lightgbm | shares | {"bagging_freq": 1}
    return Objective(objective.xgboost | shares, own, objective.loss)


@dataclass
class Table:
    x: object
    y: object
    objective: Objective = field(default_factory=lambda: SQUARED)
    weight: object = None
    is_sorted: bool = False
    """Whether the training rows are in the order of their labels."""


def beside_noise(rng, column, effect, **options):
    x = pd.DataFrame({"x": column, "z": rng.random(len(column))})
    return Table(x, effect + rng.normal(0, 0.5, len(column)), **options)


def spike(at, share):
    def make(rng, rows):
        column = np.where(rng.random(rows) < share, at, rng.uniform(1, 1000, rows))
        return beside_noise(rng, column, column)

    return make


def long_tail(rng, rows):
    column = rng.pareto(0.7, rows)
    return beside_noise(rng, column, 10 * np.log1p(column))


def mostly_missing(rng, rows):
    column = np.where(rng.random(rows) < 0.95, np.nan, rng.normal(size=rows))
    return beside_noise(rng, column, np.nan_to_num(20 * column, nan=5))


def large_whole_numbers(rng, rows):
    column = 2**30 + rng.integers(0, 60, rows)
    return beside_noise(rng, column, column % 7 * 5.0)


def skewed_categories(rng, rows):
    """The commonest of 1,000 sort last."""
    code = 999 - np.minimum(rng.zipf(1.3, rows) - 1, rng.integers(0, 1000, rows))
    column = pd.Categorical.from_codes(code, [f"c{number:03}" for number in range(1000)])
    return beside_noise(rng, column, rng.normal(0, 10, 1000)[code])


def rare_values(width):
    """A few dozen rows differ from the rest: by a code between others, and by amounts."""

    def make(rng, rows):
        x = rng.integers(0, 3, (rows, width), np.int8).astype(np.float32)
        x[:, 0] = np.where(rng.random(rows) < 60 / rows, 1.5, x[:, 0])
        x[:, 1] = np.where(rng.random(rows) < 200 / rows, rng.uniform(1, 100, rows), 0)
        return Table(x, 300 * (x[:, 0] == 1.5) + 3 * x[:, 1] + rng.normal(size=rows))

    return make


def wide(make, width):
    """Adds columns, so that the table is larger than either library's sample."""

    def widened(rng, rows):
        table = make(rng, rows)
        more = pd.DataFrame(rng.integers(0, 2, (rows, width), np.int8)).add_prefix("more")
        table.x = pd.concat([table.x, more], axis=1)
        return table

    return widened


def sparse(rng, rows):
    x = scipy.sparse.random_array((rows, 200), density=0.02, format="csr", rng=rng)
    return Table(scipy.sparse.csr_matrix(x), x @ rng.normal(0, 5, 200) + rng.normal(size=rows))


def heavy_rows(rng, rows):
    column = rng.random(rows)
    weight = np.where(column < 0.01, 2000.0, 1.0)
    return beside_noise(rng, column, 20 * np.sin(500 * column) * (column < 0.01), weight=weight)


def smooth(objective, label, is_sorted=True):
    def make(rng, rows):
        x = rng.normal(size=(rows, 8))
        signal = (x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2]) + x[:, 3]) / 2
        return Table(x, label(rng, signal), objective, is_sorted=is_sorted)

    return make


def noisy(rng, signal):
    return signal + rng.standard_t(3, len(signal)) / 3


def graded(rng, signal):
    return np.digitize(noisy(rng, signal), [-0.5, 0.5])


def real(load, objective):
    def make(rng, _):
        x, y = load(return_X_y=True, as_frame=True)
        order = rng.permutation(len(y))
        return Table(x.iloc[order], y.to_numpy()[order], objective, is_sorted=True)

    return make


ROWS, MANY_ROWS = 120_000, 1_500_000
TABLES = {
    "90% zeros": (spike(0, 0.9), ROWS),
    "99.7% zeros": (spike(0, 0.997), ROWS),
    "95% at a value in the middle": (spike(500, 0.95), ROWS),
    "80% at the highest value": (spike(9999, 0.8), ROWS),
    "a long tail": (long_tail, ROWS),
    "95% missing": (mostly_missing, ROWS),
    "whole numbers beyond float32": (large_whole_numbers, ROWS),
    "1,000 skewed categories": (skewed_categories, ROWS),
    "sparse": (sparse, ROWS // 4),
    "a few heavy rows": (heavy_rows, ROWS),
    "large: rare values": (rare_values(30), MANY_ROWS),
    "large: 90% zeros": (wide(spike(0, 0.9), 28), MANY_ROWS),
    "large: 99.97% at one value": (wide(spike(7, 0.9997), 28), MANY_ROWS),
    "large: a long tail": (wide(long_tail, 28), MANY_ROWS),
    "large: skewed categories": (wide(skewed_categories, 28), MANY_ROWS),
    "large: a few heavy rows": (wide(heavy_rows, 28), MANY_ROWS),
    "sorted: squared error": (smooth(SQUARED, noisy), ROWS // 4),
    "sorted: absolute error": (smooth(ABSOLUTE, noisy), ROWS // 4),
    "sorted: quantile": (smooth(QUANTILE, noisy), ROWS // 4),
    "sorted: Huber": (smooth(HUBER, noisy), ROWS // 4),
    "sorted: Poisson": (smooth(POISSON, lambda rng, s: rng.poisson(np.exp(s))), ROWS // 4),
    "sorted: gamma": (smooth(GAMMA, lambda rng, s: rng.gamma(4, np.exp(s))), ROWS // 4),
    "sorted: Tweedie": (smooth(TWEEDIE, lambda rng, s: rng.poisson(np.exp(s))), ROWS // 4),
    "sorted: two classes": (smooth(BINARY, lambda *s: 1 * (noisy(*s) > 1)), ROWS // 4),
    "sorted: three classes": (smooth(classes(3), graded), ROWS // 4),
    "sorted: sampling": (smooth(sampled(SQUARED), noisy), ROWS // 4),
    "sorted: sampling, three classes": (smooth(sampled(classes(3)), graded), ROWS // 4),
    "ranking": (smooth(RANKING, graded, is_sorted=False), ROWS // 3 // 80 * 80),
    "diabetes": (real(datasets.load_diabetes, SQUARED), 0),
    "breast cancer": (real(datasets.load_breast_cancer, BINARY), 0),
    "wine": (real(datasets.load_wine, classes(3)), 0),
    "digits": (real(datasets.load_digits, classes(10)), 0),
}


def part(array, rows):
    return None if array is None else getattr(array, "iloc", array)[rows]


def plain_model(library, params, x, y, weight, is_ranked):
    sizes = [QUERY_ROWS] * (len(y) // QUERY_ROWS) if is_ranked else None
    if library == "lightgbm":
        rows = lightgbm.Dataset(x, y, weight=weight, group=sizes)
        return lightgbm.train(params | {"verbosity": -1}, rows, ROUNDS).predict
    rows = xgboost.DMatrix(x, y, weight=weight, group=sizes, enable_categorical=True)
    model = xgboost.train(params, rows, ROUNDS)
    return lambda new: model.predict(xgboost.DMatrix(new, enable_categorical=True))


@dataclass
class Comparison:
    ours: float
    plain: float
    is_identical: bool
    worst_seed: float | None = None

    @property
    def is_as_good(self):
        return self.ours <= max(self.plain * (1 + TOLERANCE), self.worst_seed or 0)


def compare(table, library, fit=train.fit, **only_ours):
    rows, objective = len(table.y), table.objective
    is_ranked, cut = objective is RANKING, rows * 3 // 4
    seen = np.argsort(table.y[:cut], kind="stable") if table.is_sorted else np.arange(cut)
    new, y_new, weight_new = (part(a, slice(cut, None)) for a in (table.x, table.y, table.weight))
    params = getattr(objective, library)

    def loss(predicted):
        if predicted.ndim == 2:
            predicted = predicted / predicted.sum(1, keepdims=True, dtype=float)
        return float(objective.loss(y_new, predicted, sample_weight=weight_new))

    def plain(order, **more):
        arrays = (part(array, order) for array in (table.x, table.y, table.weight))
        return plain_model(library, params | {"nthread": 1} | more, *arrays, is_ranked)(new)

    group = np.arange(cut) // QUERY_ROWS if is_ranked else None
    data = train.Dataset(
        part(table.x, seen), table.y[seen], weight=part(table.weight, seen), group=group
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The trees will depend on the number of workers")
        model = fit(params | only_ours, data, ROUNDS, library=library, workers=WORKERS).model
    ours, theirs = train.predict(model, new), plain(seen)
    found = Comparison(loss(ours), loss(theirs), np.allclose(ours, theirs, 1e-9, 1e-12))
    if not found.is_as_good:
        shuffled = (np.random.default_rng(seed).permutation(seen) for seed in range(SEEDS))
        runs = (plain(seen if is_ranked else order, seed=s) for s, order in enumerate(shuffled))
        found.worst_seed = max(map(loss, runs))
    return found


def comparisons(name):
    """Yield each library's, and LightGBM's as it trains tables too large for one worker."""
    make, rows = TABLES[name]
    table = make(np.random.default_rng(0), rows)
    yield from ((library, compare(table, library)) for library in LIBRARIES)
    if name.startswith(("large", "sorted")):
        yield "lightgbm on shards", compare(table, "lightgbm", tree_learner="data")


def quality_rows(names):
    for name in names:
        for library, found in comparisons(name):
            measured = f"{found.ours:.4g}" + ", the same model" * found.is_identical
            target = f"{found.plain:.4g} ({found.ours / found.plain - 1:+.1%})"
            target += f"; worst seed {found.worst_seed:.4g}" if found.worst_seed else ""
            yield f"{name}, {library}", measured, target, found.is_as_good


def sklearn_checks(estimator):
    """A ranker's weights are those of queries, so they are not the same as copies of rows."""
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    excused = dict.fromkeys(names if estimator is train.Ranker else (), "weights are of queries")
    return check_estimator(estimator(10), expected_failed_checks=excused, on_fail=None)


def estimator_rows():
    for estimator in (train.Regressor, train.Classifier, train.Ranker):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = sklearn_checks(estimator)
        failed = [each["check_name"] for each in results if each["status"] == "failed"]
        measured = f"{len(failed)} of {len(results)} checks fail {' '.join(failed)}"
        yield f"check_estimator({estimator.__name__})", measured, "none", not failed


def run():
    if not measure.offline():
        measure.console.print("Quality is left out: it needs scripts/offline.")
        return
    with tg.init(num_cpus=2):
        measure.show_targets("Loss, against the plain library", [*quality_rows(TABLES)])
        measure.show_targets("Estimators", [*estimator_rows()])
