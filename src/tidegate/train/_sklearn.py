"""scikit-learn estimators over `fit`."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from tidegate.train._dataset import Dataset
from tidegate.train._fit import fit
from tidegate.train._predict import predict


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """`params` are the library's own, and `options` are further keywords of `train.fit`."""

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        learning_rate: float | None = None,
        max_depth: int | None = None,
        params: dict[str, Any] | None = None,
        library: str = "xgboost",
        workers: int = 1,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.max_depth = max_depth
        self.params = params
        self.library = library
        self.workers = workers
        self.options = options

    def _train(self, defaults: dict[str, Any], data: Dataset, evals: list[Dataset]) -> Self:
        named = {"learning_rate": self.learning_rate, "max_depth": self.max_depth}
        params = defaults | (self.params or {}) | {k: v for k, v in named.items() if v is not None}
        self.result_ = fit(
            params,
            data,
            self.n_estimators,
            library=self.library,
            workers=self.workers,
            evals={f"validation_{index}": dataset for index, dataset in enumerate(evals)},
            **(self.options or {}),
        )
        self.booster_ = self.result_.model
        return self

    def _objective(self, xgboost: str, lightgbm: str) -> dict[str, Any]:
        return {"objective": lightgbm if self.library == "lightgbm" else xgboost}

    def _scores(self, X: Any) -> Any:
        check_is_fitted(self)
        return predict(self.booster_, _rows(X), workers=self.workers)


def _rows(X: Any) -> Any:
    return np.asarray(X, float) if isinstance(X, list) and isinstance(X[0], list | tuple) else X


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = ()) -> Self:
        """`eval_set` is a list of (X, y)."""
        evals = [Dataset(_rows(x), np.asarray(label)) for x, label in eval_set]
        data = Dataset(_rows(X), np.asarray(y), weight=sample_weight)
        return self._train(self._objective("reg:squarederror", "regression"), data, evals)

    def predict(self, X: Any) -> Any:
        return self._scores(X)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = ()) -> Self:
        """`eval_set` is a list of (X, y)."""
        self.classes_, codes = np.unique(np.asarray(y), return_inverse=True)
        if not all(np.isin(label, self.classes_).all() for _, label in eval_set):
            raise ValueError("eval_set has a class that y has not.")
        evals = [Dataset(_rows(x), np.searchsorted(self.classes_, label)) for x, label in eval_set]
        defaults = self._objective("binary:logistic", "binary")
        if len(self.classes_) > 2:
            defaults = self._objective("multi:softprob", "multiclass")
            defaults["num_class"] = len(self.classes_)
        return self._train(defaults, Dataset(_rows(X), codes, weight=sample_weight), evals)

    def predict_proba(self, X: Any) -> Any:
        scores = self._scores(X)
        return scores if scores.ndim == 2 else np.column_stack([1 - scores, scores])

    def predict(self, X: Any) -> Any:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


class Ranker(_Estimator):
    def fit(self, X: Any, y: Any, qid: Any, sample_weight: Any = None, eval_set: Any = ()) -> Self:
        """`qid` is each row's query, and `eval_set` a list of (X, y, qid)."""
        evals = [Dataset(_rows(x), np.asarray(label), group=ids) for x, label, ids in eval_set]
        data = Dataset(_rows(X), np.asarray(y), group=np.asarray(qid), weight=sample_weight)
        return self._train(self._objective("rank:ndcg", "lambdarank"), data, evals)

    def predict(self, X: Any) -> Any:
        return self._scores(X)
