"""XGBoost's part in elastic training: see `_elastic.attempt.Library`."""

import xgboost

from tidegate.train._xgboost.boosting import boost, is_network_error
from tidegate.train._xgboost.matrices import hold
from tidegate.train._xgboost.models import as_start, dump, load, merge, predictor, schema_of
from tidegate.train._xgboost.parameters import check
from tidegate.train._xgboost.preparation import prepare, sampling

__all__ = [
    "as_start",
    "boost",
    "check",
    "dump",
    "hold",
    "is_network_error",
    "load",
    "merge",
    "predictor",
    "prepare",
    "sampling",
    "schema_of",
]

KEEPS_FLOAT64 = KEEPS_ORDER = False
MAX_OWN_CODE = 10_000
STEERING_CALLBACKS = (xgboost.callback.LearningRateScheduler, xgboost.callback.EarlyStopping)
