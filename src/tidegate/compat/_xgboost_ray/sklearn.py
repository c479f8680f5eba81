"""XGBoost's scikit-learn estimators, fitted and used through `train` and `predict`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost

from tidegate.compat._xgboost_ray import main
from tidegate.compat._xgboost_ray.matrix import RayDMatrix


class _OnWorkers:
    """`X` may be a RayDMatrix. Without `ray_params`, `n_jobs` is the number of actors."""

    def _ray_params(self: Any, given: Any) -> Any:
        return given or main.RayParams(num_actors=max(1, self.n_jobs or 1))

    def _matrix(self: Any, X: Any, options: dict[str, Any] | None, **roles: Any) -> RayDMatrix:
        if isinstance(X, RayDMatrix):
            return X
        arrays: Any = {
            role: np.asarray(value) for role, value in roles.items() if value is not None
        }
        rows = np.asarray(X) if isinstance(X, list) else X
        return RayDMatrix(rows, missing=self.missing, **arrays, **options or {})

    def _adapt(self, params: dict[str, Any], y: Any) -> None:
        """Let a kind of estimator settle its objective."""

    def fit(
        self: Any,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        qid: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        eval_metric: Any = None,
        early_stopping_rounds: int | None = None,
        verbose: bool | int = True,
        xgb_model: Any = None,
        feature_weights: Any = None,
        callbacks: Sequence[Any] | None = None,
        ray_params: Any = None,
        _remote: bool | None = None,
        ray_dmatrix_params: dict[str, Any] | None = None,
    ) -> Any:
        roles = {"weight": sample_weight, "base_margin": base_margin, "qid": qid}
        if feature_weights is None:
            feature_weights = getattr(self, "feature_weights", None)
        roles["feature_weights"] = feature_weights
        lists = {
            "weight": sample_weight_eval_set,
            "base_margin": base_margin_eval_set,
            "qid": eval_qid,
        }
        evals = []
        for index, (rows, label) in enumerate(eval_set or ()):
            extra = {role: each[index] for role, each in lists.items() if each is not None}
            matrix = self._matrix(rows, ray_dmatrix_params, label=label, **extra)
            evals.append((matrix, label if rows is matrix else f"validation_{index}"))
        params = self.get_xgb_params()
        for name in ("n_jobs", "eval_metric", "feature_weights"):
            params.pop(name, None)
        objective = self.objective if callable(self.objective) else None
        if objective is not None:
            params.pop("objective", None)
        metric = eval_metric or self.eval_metric
        params["eval_metric"] = None if callable(metric) else metric
        self._adapt(params, y)
        self.evals_result_: dict[str, Any] = {}
        self.additional_results_: dict[str, Any] = {}
        self._Booster = main.train(
            params,
            self._matrix(X, ray_dmatrix_params, label=y, **roles),
            self.get_num_boosting_rounds(),
            evals=evals,
            evals_result=self.evals_result_,
            additional_results=self.additional_results_,
            ray_params=self._ray_params(ray_params),
            obj=objective and (lambda scores, data: objective(data.get_label(), scores)),
            custom_metric=_scored_by(metric) if callable(metric) else None,
            early_stopping_rounds=early_stopping_rounds or self.early_stopping_rounds,
            verbose_eval=verbose,
            xgb_model=xgb_model.get_booster() if hasattr(xgb_model, "get_booster") else xgb_model,
            callbacks=callbacks or self.callbacks,
        )
        return self

    def predict(
        self: Any,
        X: Any,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: tuple[int, int] | None = None,
        ray_params: Any = None,
        _remote: bool | None = None,
        ray_dmatrix_params: dict[str, Any] | None = None,
    ) -> Any:
        matrix = self._matrix(X, ray_dmatrix_params, base_margin=base_margin)
        rounds: dict[str, Any] = {"iteration_range": iteration_range} if iteration_range else {}
        how = self._ray_params(ray_params)
        return main.predict(self.get_booster(), matrix, how, output_margin=output_margin, **rounds)


def _scored_by(metric: Any) -> Any:
    return lambda scores, data: (metric.__name__, metric(data.get_label(), scores))


class _Classifies(_OnWorkers):
    def _adapt(self: Any, params: dict[str, Any], y: Any) -> None:
        classes = np.arange(params.get("num_class") or 2) if y is None else np.unique(y)
        if not np.array_equal(classes, np.arange(len(classes))):
            raise ValueError(f"The classes must be 0, 1 and so on, not {classes}. Encode them.")
        self.n_classes_ = len(classes)
        if len(classes) > 2:
            params.update(objective="multi:softprob", num_class=len(classes))
        elif str(params.get("objective")) == "multi:softmax":
            params.update(objective="multi:softprob", num_class=2)
        elif callable(self.objective):
            params["objective"] = "binary:logistic"  # For probabilities, as XGBoost has it.
        self._has_several_labels = np.ndim(y) == 2 and np.shape(y)[1] > 1

    def predict_proba(self, X: Any, **options: Any) -> Any:
        scores = _OnWorkers.predict(self, X, **options)
        return scores if scores.ndim == 2 else np.column_stack([1 - scores, scores])

    def predict(self, X: Any, output_margin: bool = False, **options: Any) -> Any:  # type: ignore[override]
        if output_margin:
            return _OnWorkers.predict(self, X, True, **options)
        scores = self.predict_proba(X, **options)
        is_one_each = not getattr(self, "_has_several_labels", False)
        return scores.argmax(1) if is_one_each else (scores > 0.5).astype(int)


# XGBoost finds an estimator's parameters through its first base, so ours come as members.


def _estimator(base: type, mixin: type) -> type:
    members = {
        name: member
        for source in reversed(mixin.__mro__[:-1])
        for name, member in vars(source).items()
        if callable(member)
    }
    return type(
        f"Ray{base.__name__}",
        (base,),
        {**members, "__module__": __name__, "__doc__": _OnWorkers.__doc__},
    )


RayXGBRegressor = _estimator(xgboost.XGBRegressor, _OnWorkers)
RayXGBRFRegressor = _estimator(xgboost.XGBRFRegressor, _OnWorkers)
RayXGBRanker = _estimator(xgboost.XGBRanker, _OnWorkers)
RayXGBClassifier = _estimator(xgboost.XGBClassifier, _Classifies)
RayXGBRFClassifier = _estimator(xgboost.XGBRFClassifier, _Classifies)
