"""What LightGBM's parameters mean for elastic training."""

from __future__ import annotations

import re
import warnings
from typing import Any

import lightgbm

from tidegate._names import suggest
from tidegate.exceptions import TidegateWarning

_OURS = {
    "num_iterations": "rounds=",
    "early_stopping_round": "early_stopping_rounds=",
    "categorical_feature": "the dataset's categorical=",
}
_NETWORK = (
    "machines",
    "num_machines",
    "local_listen_port",
    "machine_list_filename",
)
_SET_HERE = {"enable_bundle": False, **dict.fromkeys(_NETWORK)}
_OF_ITS_COMMAND = (
    "config",
    "task",
    "data",
    "valid",
    "input_model",
    "output_model",
    "output_result",
    "snapshot_freq",
    "save_binary",
    "header",
    "label_column",
    "weight_column",
    "group_column",
    "ignore_column",
    "two_round",
    "precise_float_parser",
    "parser_config_file",
    "convert_model",
    "convert_model_language",
    "metric_freq",
    "is_provide_training_metric",
    "start_iteration_predict",
    "num_iteration_predict",
    "predict_raw_score",
    "predict_leaf_index",
    "predict_contrib",
    "refit_decay_rate",
)
_OF_DART = ("drop_rate", "max_drop", "skip_drop", "xgboost_dart_mode", "uniform_drop", "drop_seed")
_OF_SOME = {
    "alpha": ("huber", "quantile"),
    "fair_c": ("fair",),
    "poisson_max_delta_step": ("poisson",),
    "tweedie_variance_power": ("tweedie",),
    "scale_pos_weight": ("binary", "multiclassova"),
    "is_unbalance": ("binary", "multiclassova"),
    "sigmoid": ("binary", "multiclassova", "lambdarank"),
    "lambdarank_truncation_level": ("lambdarank",),
    "label_gain": ("lambdarank", "ndcg"),
    "eval_at": ("ndcg", "map"),
    "top_rate": ("goss",),
    "other_rate": ("goss",),
}
"""Parameters that only these objectives, metrics or ways of sampling read."""
_LOWER_GAINS = (
    "lambda_l1",
    "lambda_l2",
    "max_delta_step",
    "min_gain_to_split",
    "path_smooth",
    "monotone_constraints",
    "cegb_penalty_split",
    "cegb_penalty_feature_lazy",
    "cegb_penalty_feature_coupled",
)


def is_on(switch: Any) -> bool:
    return str(switch).lower() not in ("false", "-", "0", "none")


def check(params: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters under their main names, without those that have no effect."""
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    given = {name: value for name, value in params.items() if value is not None}
    known = {alias for names in aliases.values() for alias in names}
    texts = [
        f"LightGBM has no parameter {name!r}. "
        + (hint if (hint := suggest(name, known)).startswith("Did") else "Leave it out.")
        for name in given
        if name not in known
    ]
    canonical = {}
    for main, names in aliases.items():  # Each list is in LightGBM's order of precedence.
        if not (used := [name for name in names if name in given]):
            continue
        name, value = used[0], given[used[0]]
        if main == "tree_learner" and str(value).removesuffix("_parallel") not in (
            "data",
            "serial",
        ):
            raise ValueError(f"{name} must be 'data' or 'serial', or be left out. Use workers=.")
        if main in _OURS or name in _NETWORK:
            instead = _OURS.get(main, "workers=")
            raise ValueError(f"The parameter {name} cannot be honoured here. Use {instead}.")
        texts += [
            f"{other} has no effect beside {name}."
            for other in used
            if given[other] is not value and str(given[other]) != str(value)
        ]
        if main in _SET_HERE and value != _SET_HERE[main]:
            texts.append(
                f"{name} has no effect: elastic training sets {main} itself. Leave it out."
            )
        elif main in (*_OF_ITS_COMMAND, *_OF_DART):
            texts.append(f"{name} has no effect in elastic training. Leave it out.")
        else:
            canonical[main] = value
    boosting = canonical.get("boosting", "gbdt")
    if boosting not in ("gbdt", "gbrt", "goss") or is_on(canonical.get("linear_tree")):
        raise ValueError("Elastic training needs boosting='gbdt' or 'goss', and no linear_tree.")
    if float(canonical.get("bagging_fraction", 1)) < 1 and not int(
        canonical.get("bagging_freq", 0)
    ):
        texts.append(
            "bagging_fraction, or subsample, has no effect without bagging_freq. Set that to 1."
        )
    for text in texts:
        warnings.warn(text, TidegateWarning, stacklevel=3)
    return {"verbosity": -1} | canonical | {"enable_bundle": False}


def unused(params: dict[str, Any], objective: str, metrics: list[str]) -> list[str]:
    """Return a warning for each parameter that belongs to something that is not in use."""
    used = {objective.partition(" ")[0], *(name.partition("@")[0] for name in metrics)}
    used |= {params.get("boosting", ""), params.get("data_sample_strategy", "")}
    return [
        f"{name} has no effect without {' or '.join(users)}. Leave it out."
        for name, users in _OF_SOME.items()
        if is_on(params.get(name)) and used.isdisjoint(users)
    ]


def penalties(params: dict[str, Any]) -> list[str]:
    """Return the parameters by which a split's gain may be too small."""
    return [name for name in _LOWER_GAINS if re.search("[1-9]", str(params.get(name, 0)))]


def samples(params: dict[str, Any]) -> bool:
    """Say whether anything is drawn at random."""
    shares = ("feature_fraction", "feature_fraction_bynode")
    bags = ("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")
    return (
        any(float(params.get(n, 1)) < 1 for n in shares + bags * bool(params.get("bagging_freq")))
        or "goss" in (params.get("boosting"), params.get("data_sample_strategy"))
        or any(is_on(params.get(name)) for name in ("extra_trees", "use_quantized_grad"))
    )
