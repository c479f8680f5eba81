"""XGBoost's models: joined from rounds, fitted out for serving, and used to predict."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost

from tidegate._names import import_extra
from tidegate.exceptions import TidegateWarning
from tidegate.train._schema import FOREIGN_CATEGORIES, Block, Schema
from tidegate.train._xgboost.matrices import described

_ATTRIBUTE = "tidegate_schema"
_NO_CATEGORIES: dict[str, Any] = {"enc": [], "feature_segments": [], "sorted_idx": []}


def as_start(model: bytes) -> bytes:
    whole = json.loads(model)
    booster = whole["learner"]["gradient_booster"]
    # XGBoost 3.3 has the weights beside the trees' model, and later ones have them in it.
    if booster["name"] != "gbtree" or (booster | booster["model"]).get("weight_drop"):
        raise ValueError(
            "start_from is a linear model, or was trained with dropout. Rounds can be added only "
            "to a gbtree model without dropout."
        )
    booster["model"]["cats"] = _NO_CATEGORIES  # Workers have codes, and `load` puts these back.
    return json.dumps(whole, ensure_ascii=False).encode()


def merge(pieces: list[bytes]) -> bytes:
    trees: list[dict[str, Any]] = []
    classes, ends = [], [0]
    for piece in pieces:
        whole = json.loads(piece)
        model = whole["learner"]["gradient_booster"]["model"]
        ends += [len(trees) + end for end in model["iteration_indptr"][1:]]
        trees += model["trees"]
        classes += model["tree_info"]
    for number, tree in enumerate(trees):
        tree["id"] = number
    model.update(trees=trees, tree_info=classes, iteration_indptr=ends)
    model["gbtree_model_param"]["num_trees"] = str(len(trees))
    return json.dumps(whole, ensure_ascii=False).encode()


def dump(model: Any, is_final: bool = False) -> bytes:
    return bytes(model.save_raw("ubj" if is_final else "json"))


def load(model: bytes, schema: Schema | None) -> Any:
    if schema is not None:
        whole = json.loads(model)
        learner = whole["learner"]
        learner["attributes"][_ATTRIBUTE] = schema.dumps()
        # Set here, since `feature_names` refuses brackets, which `inplace_predict` does take.
        learner["feature_names"] = schema.features if schema.named else []
        if schema.categories:
            learner["gradient_booster"]["model"]["cats"] = _recoder(schema)
        model = json.dumps(whole, ensure_ascii=False).encode()
    return xgboost.Booster(model_file=bytearray(model))


def _recoder(schema: Schema) -> Any:
    """Have XGBoost record the categories, by which it codes a frame's own as ours were coded."""
    pandas = import_extra("pandas", "train")
    coded = {name: known for name, known in schema.categories.items() if name not in schema.uncoded}
    # A DMatrix is recoded only if it has categories. So with no others, either type will do.
    listed = coded or {
        name: [*range(int(known[-1]) + 1)] for name, known in schema.categories.items()
    }
    columns: dict[int, Any] = dict.fromkeys(range(len(schema.features)), (0.0,))
    for index, name in enumerate(schema.features):
        if name in listed:
            kind = schema.category_types.get(name, "") if coded else ""
            columns[index] = pandas.Categorical.from_codes([0], _as_index(listed[name], kind))
    matrix = xgboost.DMatrix(pandas.DataFrame(columns), [0], enable_categorical=True, nthread=1)
    trial = json.loads(xgboost.train({"nthread": 1}, matrix, 1).save_raw("json"))
    recoder = trial["learner"]["gradient_booster"]["model"]["cats"]
    for name, entry in zip(schema.features, recoder["enc"], strict=False):
        spelt = "".join(map(str, coded.get(name, ())))
        if not spelt.isascii() and entry["offsets"][-1] != len(spelt.encode()):
            text = (
                f"XGBoost {xgboost.__version__} misreads categories that are not ASCII, as those "
                f"of {name!r}, in its own predict. Serve this model with train.predict."
            )
            warnings.warn(text, TidegateWarning, stacklevel=5)
    return recoder


def _as_index(known: list[Any], kind: str) -> Any:
    """XGBoost takes whole numbers and text. Any other category is known to it by its spelling."""
    if all(type(v) in (int, float) and v % 1 == 0 and -(2**63) <= v < 2**63 for v in known):
        return np.array(known, kind if "int" in kind and kind != "uint64" else "int64")
    return [str(value).replace("\0", "\\0") for value in known]


def schema_of(model: Any) -> Schema:
    if text := model.attr(_ATTRIBUTE):
        return Schema.loads(text)
    if "c" in (model.feature_types or ()):
        raise ValueError(FOREIGN_CATEGORIES)
    names = model.feature_names
    return Schema(list(names or (f"f{i}" for i in range(model.num_features()))), bool(names), {})


def predictor(
    model: Any, margin: bool, contributions: bool, **keywords: Any
) -> Callable[[Block], Any]:
    keywords |= {"pred_contribs": True} if contributions else {}
    types = described(schema_of(model))["feature_types"]

    def through_a_matrix(block: Block) -> Any:
        matrix = xgboost.DMatrix(
            block.x, base_margin=block.margin, feature_types=types, enable_categorical=True
        )
        return model.predict(
            matrix, output_margin=margin, **keywords | {"validate_features": False}
        )

    if keywords or '"gblinear"' in model.save_config():
        return through_a_matrix
    kind = "margin" if margin else "value"
    return lambda block: model.inplace_predict(
        block.x, predict_type=kind, base_margin=block.margin, validate_features=False
    )
