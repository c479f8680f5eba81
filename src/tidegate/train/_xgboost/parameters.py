"""What XGBoost's parameters mean for elastic training."""

from __future__ import annotations

import json
import warnings
from typing import Any

import xgboost

from tidegate.exceptions import TidegateWarning
from tidegate.train._schema import Block

_VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))
_DROPOUT = ("rate_drop", "one_drop") if _VERSION >= (3, 3) else ()
"""Until 3.3, XGBoost heeds these only with booster="dart"."""
QUANTILE_LEAVES = ("reg:absoluteerror", "reg:quantileerror") if _VERSION < (3, 4) else ()
"""The objectives whose leaves XGBoost sets to quantiles. Later versions smooth them instead."""
_ALIASES = {
    "random_state": "seed",
    "n_jobs": "nthread",
    "learning_rate": "eta",
    "min_split_loss": "gamma",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
}
"""Where both are given, XGBoost heeds the first."""


def check(params: dict[str, Any]) -> dict[str, Any]:
    params = {name: value for name, value in params.items() if value is not None}
    allowed = {
        "booster": ("gbtree",),
        "tree_method": ("hist", "auto"),
        "process_type": ("default",),
    }
    for name, values in allowed.items():
        if params.get(name, values[0]) not in values:
            raise ValueError(
                f"{name}={params[name]!r} cannot be trained elastically, which needs fixed bins "
                f"and rounds that only add trees. Use {values[0]!r}."
            )
    for name in _DROPOUT:
        if is_on(params.get(name)):
            raise ValueError(
                f"{name}={params[name]!r} cannot be trained elastically, since dropout changes "
                "earlier trees. Leave it out."
            )
    if str(params.get("updater")).partition(",")[0] in ("grow_colmaker", "grow_histmaker"):
        raise ValueError(
            f"updater={params['updater']!r} cannot be trained elastically, which needs fixed "
            "bins. Leave it out."
        )
    for alias, name in _ALIASES.items():
        if alias in params and str(params.pop(name, params[alias])) != str(params[alias]):
            warnings.warn(f"{name} has no effect beside {alias}.", TidegateWarning, stacklevel=3)
        if alias in params and name in ("seed", "nthread"):  # We read these ourselves.
            params[name] = params.pop(alias)
    if params.get("objective") == "reg:linear":  # XGBoost cannot reload a model under its old name.
        params["objective"] = "reg:squarederror"
    return params


def of_objective(model: bytes) -> dict[str, Any]:
    """Return a model's objective and its parameters, which XGBoost keeps for further rounds."""
    learner = json.loads(model)["learner"]
    found = {"objective": learner["objective"]["name"]}
    for group in learner["objective"].values():
        found |= group if isinstance(group, dict) else {}
    classes = learner["learner_model_param"]["num_class"]
    return found | ({"num_class": classes} if int(classes) else {})


def is_on(switch: Any) -> bool:
    return str(switch).lower() not in ("none", "false", "0", "0.0")


def for_library(params: dict[str, Any]) -> dict[str, Any]:
    """Spell constraints as XGBoost takes them when they number the features."""
    spelt = dict(params)
    if not isinstance(signs := params.get("monotone_constraints", ""), str):
        spelt["monotone_constraints"] = f"({','.join(str(int(sign)) for sign in signs)})"
    if "interaction_constraints" in params:
        spelt["interaction_constraints"] = str(params["interaction_constraints"])
    return spelt


def max_bin(params: dict[str, Any]) -> int:
    return int(params.get("max_bin", 256))


def is_on_gpu(params: dict[str, Any]) -> bool:
    return str(params.get("device", "cpu")) != "cpu"


def samples_columns(params: dict[str, Any]) -> bool:
    return any(float(params.get(f"colsample_by{at}", 1)) < 1 for at in ("tree", "level", "node"))


def samples_rows(params: dict[str, Any]) -> bool:
    return float(params.get("subsample", 1)) < 1


def why_rows_cannot_be_drawn(params: dict[str, Any], targets: Block) -> str | None:
    """Rows are drawn by zeroing weights, once a round. Where that cannot do, XGBoost draws them."""
    if params.get("sampling_method", "uniform") != "uniform":
        return f"sampling_method={params['sampling_method']!r}"
    if int(params.get("num_parallel_tree", 1)) > 1:
        return "num_parallel_tree"
    if targets.query is not None or str(params.get("objective")).startswith("rank:"):
        return "queries"
    return None
