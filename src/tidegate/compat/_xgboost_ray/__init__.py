"""The modules of xgboost_ray, and where each of their names is in tidegate."""

from __future__ import annotations

from tidegate.compat._finder import names

_HERE = __name__
_MAIN = names(f"{_HERE}.main", "RayParams __version__ predict train")
_MATRIX = names(
    f"{_HERE}.matrix", "Data RayDMatrix RayDeviceQuantileDMatrix RayFileType RayShardingMode"
)
_SKLEARN = names(
    f"{_HERE}.sklearn",
    "RayXGBClassifier RayXGBRFClassifier RayXGBRFRegressor RayXGBRanker RayXGBRegressor",
)

MODULES: dict[str, dict[str, str]] = {
    "xgboost_ray": _MAIN | _MATRIX | _SKLEARN,
    "xgboost_ray.callback": names(f"{_HERE}.callback", "DistributedCallback EnvironmentCallback"),
    "xgboost_ray.compat": names("xgboost.callback", "TrainingCallback"),
    "xgboost_ray.main": _MAIN | _MATRIX | names(f"{_HERE}.main", "RayXGBoostTrainingError"),
    "xgboost_ray.matrix": _MATRIX,
    "xgboost_ray.session": names(f"{_HERE}.session", "get_actor_rank put_queue")
    | {"get_rabit_rank": "tidegate.train:rank"},
    "xgboost_ray.sklearn": _SKLEARN,
    "xgboost_ray.tune": names(f"{_HERE}.tune", "TuneReportCallback TuneReportCheckpointCallback"),
}
NEVER_REAL: set[str] = set()


def missing(name: str) -> str:
    return f"{name} is a part of xgboost_ray that tidegate lacks. Install xgboost_ray beside it."
