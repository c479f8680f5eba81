"""LightGBM's part in elastic training: see `_elastic.attempt.Library`."""

import lightgbm

from tidegate.train._lightgbm.boosting import boost, hold, is_network_error
from tidegate.train._lightgbm.models import as_start, dump, load, merge, predictor, schema_of
from tidegate.train._lightgbm.parameters import check
from tidegate.train._lightgbm.preparation import prepare, sampling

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

KEEPS_FLOAT64 = KEEPS_ORDER = True
MAX_OWN_CODE = 100_000
STEERING_CALLBACKS = (
    type(lightgbm.reset_parameter()),
    type(lightgbm.early_stopping(1, verbose=False)),
)
