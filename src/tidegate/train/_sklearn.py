"""scikit-learn estimators over `fit`."""

from __future__ import annotations

import os
import warnings
from typing import Any, Self

import numpy as np
import scipy.special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import ndcg_score
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import _check_sample_weight as check_sample_weight
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

import tidegate
from tidegate.exceptions import TidegateWarning
from tidegate.train._dataset import Dataset
from tidegate.train._elastic import attempt
from tidegate.train._fit import even_share, fit
from tidegate.train._predict import predict

_PASSED_ON = (
    "learning_rate",
    "max_depth",
    "max_leaves",
    "max_bin",
    "min_child_weight",
    "gamma",
    "subsample",
    "colsample_bytree",
    "colsample_bynode",
    "reg_alpha",
    "reg_lambda",
    "monotone_constraints",
    "interaction_constraints",
    "objective",
    "eval_metric",
    "random_state",
)
_MAX_COPIED_VALUES = 1_000_000
_IN_LIGHTGBM = {"gamma": "min_split_gain", "eval_metric": "metric"}

_ARGUMENTS = """
    Each fit starts worker processes, which takes about a second. A parameter that is None keeps
    the library's default.

    Args:
        n_estimators: The number of rounds.
        learning_rate, max_depth, max_leaves, max_bin, min_child_weight, gamma, colsample_bytree,
            colsample_bynode, reg_alpha, reg_lambda, monotone_constraints, interaction_constraints:
            As in XGBoost's estimators. LightGBM gets its own counterpart of each.
        subsample: The share of the rows that each round uses, in either library.
        objective: The library's name for one, or a function of the labels and the untransformed
            predictions that returns gradients and Hessians.
        eval_metric: The library's name for one, a list of names, or a function of the labels and
            the predictions that returns a loss.
        early_stopping_rounds: Stop when the last metric on the last of `eval_set` has not
            improved for this long.
        random_state: A whole number, or one of NumPy's generators.
        n_jobs: Each worker's CPUs. By default, an even share of the cluster's.
        missing: A number that stands for a missing value, besides NaN.
        class_weight: For a classifier: "balanced", or a weight for each class.
        importance_type: The library's, for `feature_importances_`. By default "gain".
        params: More of the library's own parameters.
        library: "xgboost" or "lightgbm".
        workers: How many train, and predict.
        options: Further keywords of `train.fit`.
        **kwargs: More of the library's own parameters, such as `num_leaves`. A search can set any.

    Attributes:
        booster_: The library's own model.
        result_: What `train.fit` returned.
        feature_importances_: Each feature's share, with a sum of 1.
    """


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        n_estimators: int = 100,
        *,
        learning_rate: float | None = None,
        max_depth: int | None = None,
        max_leaves: int | None = None,
        max_bin: int | None = None,
        min_child_weight: float | None = None,
        gamma: float | None = None,
        subsample: float | None = None,
        colsample_bytree: float | None = None,
        colsample_bynode: float | None = None,
        reg_alpha: float | None = None,
        reg_lambda: float | None = None,
        monotone_constraints: Any = None,
        interaction_constraints: Any = None,
        objective: Any = None,
        eval_metric: Any = None,
        early_stopping_rounds: int | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        missing: float | None = None,
        class_weight: Any = None,
        importance_type: str | None = None,
        params: dict[str, Any] | None = None,
        library: str = "xgboost",
        workers: int = 1,
        options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.max_depth = max_depth
        self.max_leaves = max_leaves
        self.max_bin = max_bin
        self.min_child_weight = min_child_weight
        self.gamma = gamma
        self.subsample = subsample
        self.colsample_bytree = colsample_bytree
        self.colsample_bynode = colsample_bynode
        self.reg_alpha = reg_alpha
        self.reg_lambda = reg_lambda
        self.monotone_constraints = monotone_constraints
        self.interaction_constraints = interaction_constraints
        self.objective = objective
        self.eval_metric = eval_metric
        self.early_stopping_rounds = early_stopping_rounds
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.missing = missing
        self.class_weight = class_weight
        self.importance_type = importance_type
        self.params = params
        self.library = library
        self.workers = workers
        self.options = options
        self._more = kwargs

    def __setstate__(self, state: dict[str, Any]) -> None:
        """One that was pickled before a parameter existed gets its default."""
        super().__setstate__(vars(type(self)()) | state)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return all parameters, also those that were given as further keywords."""
        return {**super().get_params(deep), **self._more}

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A name that the estimator does not list goes to the library."""
        own = self._get_param_names()
        self._more = self._more | {n: value for n, value in params.items() if n not in own}
        super().set_params(**{name: value for name, value in params.items() if name in own})
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def _settings(self, xgboost: str, lightgbm: str) -> dict[str, Any]:
        """Return the library's parameters, given its default objective."""
        named = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}
        if isinstance(seed := self.random_state, np.random.RandomState | np.random.Generator):
            named["random_state"] = int.from_bytes(seed.bytes(3))
        given = (self.params or {}) | self._more
        if given.get("enable_categorical"):  # Categories always are.
            del given["enable_categorical"]
        if self.library != "lightgbm":
            return {"objective": xgboost} | given | named
        given |= {_IN_LIGHTGBM.get(name, name): value for name, value in named.items()}
        if "subsample" in named and not given.keys() & {"subsample_freq", "bagging_freq"}:
            given["bagging_freq"] = 1
        return {"objective": lightgbm} | given

    def _dataset(self, rows: Any, label: Any = None, **roles: Any) -> Dataset:
        return Dataset(rows, label, missing=self.missing, **roles)

    def _weighted(self, rows: Any, y: Any, weights: Any) -> Dataset:
        """scikit-learn defines a whole weight as so many copies of the row, to the last digit.

        XGBoost rounds a weighted gradient to float32, so where copies are cheap, it gets copies.
        """
        is_array = hasattr(rows, "dtype") and rows.shape[0] == len(y)
        is_drawn = float(self._settings("", "").get("subsample", 1)) < 1
        if weights is None or not is_array or is_drawn or self.library != "xgboost":
            return self._dataset(rows, y, weight=weights)
        if (
            (weights % 1).any()
            or weights.min() < 0
            or weights.sum() * rows.shape[1] > _MAX_COPIED_VALUES
        ):
            return self._dataset(rows, y, weight=weights)
        copies = np.repeat(np.arange(len(y)), weights.astype(int))
        return self._dataset(rows[copies], y[copies])

    def _train(self, params: dict[str, Any], data: Dataset, evals: list[Dataset]) -> Self:
        if self.class_weight is not None and not isinstance(self, ClassifierMixin):
            raise ValueError("class_weight is for a Classifier. Give sample_weight to fit.")
        options: dict[str, Any] = {"early_stopping_rounds": self.early_stopping_rounds}
        if self.n_jobs is not None and self.n_jobs > 0:
            options["cpus_per_worker"] = min(self.n_jobs, even_share(self.workers))
        if callable(objective := self.objective):
            options["objective"] = lambda scores, rows: objective(_labels(rows, scores), scores)
            del params["objective"]
        if callable(metric := self.eval_metric):
            name, rest = (
                getattr(metric, "__name__", "metric"),
                [False] * (self.library == "lightgbm"),
            )
            options["metric"] = lambda scores, rows: (
                name,
                metric(_labels(rows, scores), scores),
                *rest,
            )
            del params["metric" if self.library == "lightgbm" else "eval_metric"]
        self.result_ = fit(
            params,
            data,
            self.n_estimators,
            library=self.library,
            workers=self.workers,
            evals={f"validation_{index}": dataset for index, dataset in enumerate(evals)},
            **options | (self.options or {}),
        )
        self.booster_ = self.result_.model
        schema = attempt.library(self.library).schema_of(self.booster_)
        self.n_features_in_ = len(schema.features)
        self.__dict__.pop("feature_names_in_", None)
        if schema.named:
            self.feature_names_in_ = np.array(schema.features, object)
        return self

    def _scores(self, X: Any, **how: Any) -> Any:
        check_is_fitted(self)
        rows = _rows(X)
        width = len(attempt.library(self.library).schema_of(self.booster_).features)
        if hasattr(rows, "dtype") and rows.shape[1] != width:
            raise ValueError(
                f"X has {rows.shape[1]} features, but {type(self).__name__} is expecting {width} "
                "features as input."
            )
        data = rows if isinstance(rows, Dataset) else self._dataset(rows)
        return predict(self.booster_, data, workers=self.workers, **how)

    @property
    def feature_importances_(self) -> Any:
        """Each feature's share of `importance_type`, which is by default the gain."""
        check_is_fitted(self)
        kind = self.importance_type or "gain"
        if self.library == "lightgbm":
            values = self.booster_.feature_importance(kind).astype(float)
        else:
            names = attempt.library(self.library).schema_of(self.booster_).features
            scores = self.booster_.get_score(importance_type=kind)
            values = np.array([scores.get(name, 0.0) for name in names])
        return values / (values.sum() or 1)


def _labels(rows: Any, scores: Any) -> Any:
    labels = rows.get_label()
    return labels.reshape(scores.shape) if labels.size == scores.size else labels


def _rows(X: Any) -> Any:
    """Check an array as scikit-learn does. Frames, files and references go on as they are."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    is_source = isinstance(first, str | os.PathLike | tidegate.ObjectRef | Dataset)
    is_list_of_arrays = first is not X and getattr(first, "ndim", 1) == 2
    if is_source or is_list_of_arrays or hasattr(type(first), "columns"):
        return X
    return check_array(X, accept_sparse="csr", ensure_all_finite="allow-nan", input_name="X")


def _target(y: Any, estimator: Any) -> Any:
    """Return the labels as an array: 1-D, or 2-D if there are several."""
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None."
        )
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
    return y if y.ndim == 2 and y.shape[1] > 1 else column_or_1d(y, warn=True)


def _weights(given: Any, y: Any) -> Any:
    if given is None:
        return None
    weights = check_sample_weight(given, np.empty((len(y), 1)))
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    __doc__ = f"Predicts numbers with boosted trees, trained by `train.fit`.\n{_ARGUMENTS}"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.library == "xgboost"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = ()) -> Self:
        """Train on `X`, which is anything that a `Dataset` takes. `eval_set` is a list of (X, y).

        With XGBoost, `y` may have several columns.
        """
        rows, y = _rows(X), _target(y, self).astype(float)
        evals = [self._dataset(_rows(x), np.asarray(label)) for x, label in eval_set or ()]
        data = self._weighted(rows, y, _weights(sample_weight, y))
        return self._train(self._settings("reg:squarederror", "regression"), data, evals)

    def predict(self, X: Any) -> Any:
        """Return a number for each row, or one for each label."""
        scores = self._scores(X)
        return scores.astype(float) if scores.ndim == 2 else scores


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    __doc__ = f"Predicts classes with boosted trees, trained by `train.fit`.\n{_ARGUMENTS}"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.library == "xgboost"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = ()) -> Self:
        """Train on `X`, which is anything that a `Dataset` takes. `eval_set` is a list of (X, y).

        Classes may be numbers or text. With XGBoost, `y` may have several columns of 0 and 1.
        """
        rows, y = _rows(X), _target(y, self)
        check_classification_targets(y)
        if y.ndim == 2 and type_of_target(y) != "multilabel-indicator":
            raise ValueError("Several labels must each be 0 or 1.")
        self.classes_, codes = np.unique(y, return_inverse=True)
        if not all(np.isin(label, self.classes_).all() for _, label in eval_set or ()):
            raise ValueError("eval_set has a class that y has not.")
        evals = [
            self._dataset(_rows(x), np.searchsorted(self.classes_, label))
            for x, label in eval_set or ()
        ]
        params = self._settings("binary:logistic", "binary")
        if len(self.classes_) > 2:
            params = self._settings("multi:softprob", "multiclass")
        is_multiclass = str(params["objective"]).startswith(("multi", "softmax", "ov"))
        if len(self.classes_) > 2 or is_multiclass:
            params.setdefault("num_class", max(2, len(self.classes_)))
        weights = _weights(sample_weight, y)
        if self.class_weight is not None:
            weights = compute_sample_weight(self.class_weight, y) * (
                1 if weights is None else weights
            )
        self._label_type = y.dtype if y.ndim == 2 else None
        self._train(params, self._weighted(rows, codes.reshape(y.shape), weights), evals)
        if y.ndim == 2:
            self.classes_ = np.arange(y.shape[1])
        return self

    def predict_proba(self, X: Any) -> Any:
        """Return for each row the probability of each of `classes_`, or of each label."""
        objective = self._settings("", "")["objective"]
        is_custom = callable(objective) or "objective" in (self.options or {})
        if is_custom or objective in ("multi:softmax", "binary:logitraw"):
            scores = self._scores(X, margin=True)
            is_one_of_many = scores.ndim == 2 and not self._has_several_labels
            scores = (
                scipy.special.softmax(scores, 1) if is_one_of_many else scipy.special.expit(scores)
            )
        else:
            scores = self._scores(X)
        return scores if scores.ndim == 2 else np.column_stack([1 - scores, scores])

    def predict(self, X: Any) -> Any:
        """Return the likeliest class of each row, or whether it has each label."""
        scores = self.predict_proba(X)
        if self._has_several_labels:
            return (scores > 0.5).astype(self._label_type)
        return self.classes_[scores[:, : len(self.classes_)].argmax(1)]

    @property
    def _has_several_labels(self) -> bool:
        return getattr(self, "_label_type", None) is not None


class Ranker(_Estimator):
    __doc__ = f"Orders each query's rows with boosted trees, trained by `train.fit`.\n{_ARGUMENTS}"

    def fit(
        self, X: Any, y: Any, qid: Any = None, sample_weight: Any = None, eval_set: Any = ()
    ) -> Self:
        """Train on `X`, whose rows have the relevance `y` for the query `qid`.

        A query's rows must be adjacent, and it has the weight of the first. `eval_set` is a list
        of (X, y, qid).
        """
        rows, y = _rows(X), _target(y, self).astype(float)
        if qid is None:
            warnings.warn("Without qid, all rows are one query.", TidegateWarning, stacklevel=2)
        evals = [
            self._dataset(_rows(x), np.asarray(label), group=ids)
            for x, label, ids in eval_set or ()
        ]
        group = np.zeros(len(y)) if qid is None else np.asarray(qid)
        data = self._dataset(rows, y, group=group, weight=_weights(sample_weight, y))
        return self._train(self._settings("rank:ndcg", "lambdarank"), data, evals)

    def predict(self, X: Any) -> Any:
        """Return a score for each row. Within a query, the higher comes first."""
        return self._scores(X)

    def score(self, X: Any, y: Any, qid: Any = None) -> float:
        """Return the mean of scikit-learn's `ndcg_score` over the queries of several rows."""
        scores, y = self.predict(X), np.asarray(y)
        ids = np.zeros(len(y)) if qid is None else np.asarray(qid)
        order = np.argsort(ids, kind="stable")
        queries = np.split(order, np.flatnonzero(ids[order][1:] != ids[order][:-1]) + 1)
        return float(np.mean([ndcg_score([y[q]], [scores[q]]) for q in queries if len(q) > 1]))
