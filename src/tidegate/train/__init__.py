"""Elastic XGBoost and LightGBM training, which loses no rows and at most one round to a death."""

from typing import TYPE_CHECKING

from tidegate._names import import_extra
from tidegate.train._context import rank, report, worker_index, world_size
from tidegate.train._result import Event, Report, Result, Round, TrainingError

if TYPE_CHECKING:
    from tidegate.train._dataset import Dataset
    from tidegate.train._fit import fit
    from tidegate.train._predict import predict
    from tidegate.train._sklearn import Classifier, Ranker, Regressor

__all__ = [
    "Classifier",
    "Dataset",
    "Event",
    "Ranker",
    "Regressor",
    "Report",
    "Result",
    "Round",
    "TrainingError",
    "fit",
    "predict",
    "rank",
    "report",
    "worker_index",
    "world_size",
]

# Loaded on first use: the processes that train need neither pyarrow nor scikit-learn.
_HOMES = {"Dataset": "_dataset", "fit": "_fit", "predict": "_predict"}
_HOMES |= dict.fromkeys(("Classifier", "Ranker", "Regressor"), "_sklearn")


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for needed in ("numpy", "pyarrow", *["sklearn"] * (_HOMES[name] == "_sklearn")):
        import_extra(needed, "train")
    return getattr(import_extra(f"{__name__}.{_HOMES[name]}", "train"), name)
