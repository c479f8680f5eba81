"""XGBoost's part in elastic training."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xgboost

from tidegate.train._attempt import TRAIN, Attempt, Recipe, Score, Step, column, weight_of
from tidegate.train._schema import Block, Schema, safe_name

_ATTRIBUTE = "tidegate_schema"
_HIGHER_IS_BETTER = ("auc", "map", "ndcg", "pre", "ams", "interval-regression-accuracy")
_DROPOUT = () if xgboost.__version__.startswith(("3.1.", "3.2.")) else ("rate_drop", "one_drop")
"""Until 3.3, XGBoost heeds these only with booster="dart"."""
_SHAPE_BASE_SCORE = (
    "objective",
    "num_class",
    "scale_pos_weight",
    "quantile_alpha",
    "expectile_alpha",
    "huber_slope",
)
_trackers: list[Any] = []


def check(params: dict[str, Any]) -> int:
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
        if str(params.get(name)).lower() not in ("none", "false", "0", "0.0"):
            raise ValueError(
                f"{name}={params[name]!r} cannot be trained elastically, since dropout changes "
                "earlier trees. Leave it out."
            )
    return int(params.get("max_bin", 256))


def check_start(model: bytes) -> None:
    booster = json.loads(model)["learner"]["gradient_booster"]
    # XGBoost 3.3 has the weights beside the trees' model, and later ones have them in it.
    if booster["name"] != "gbtree" or (booster | booster["model"]).get("weight_drop"):
        raise ValueError(
            "start_from is a linear model, or was trained with dropout. Rounds can be added only "
            "to a gbtree model without dropout."
        )


def meeting_point(host: str, rank: int, world_size: int) -> Any:
    if rank:
        return None
    _trackers.append(xgboost.RabitTracker(world_size, host, sortby="task"))
    _trackers[-1].start()
    return _trackers[-1].worker_args()


def is_network_error(error: BaseException) -> bool:
    return isinstance(error, xgboost.core.XGBoostError) and "collective/" in str(error)


def _described(schema: Schema) -> dict[str, Any]:
    types = ["c" if name in schema.categories else "q" for name in schema.features]
    return {
        "feature_names": [safe_name(name) for name in schema.features] if schema.named else None,
        "feature_types": types if schema.categories else None,
    }


def _bin_values(recipe: Recipe) -> Any:
    """Return for each feature its edges in order, and then NaN."""
    columns = [np.unique(column[~np.isnan(column)]) for column in recipe.edges.T]
    table = np.full((len(columns), max(map(len, columns)) + 1), np.nan, np.float32)
    for row, values in zip(table, columns, strict=True):
        row[: len(values)] = values
    return table


def compact(recipe: Recipe, block: Block) -> Block:
    """XGBoost sees only which bin a value is in, so two bytes do for four."""
    if hasattr(block.x, "nnz") or hasattr(recipe.edges, "nnz") or len(recipe.edges) >= 1 << 16:
        return block
    table, codes = _bin_values(recipe), np.empty(block.x.shape, np.uint16)
    for index, edges in enumerate(table):
        values = np.ascontiguousarray(block.x[:, index])
        codes[:, index] = np.searchsorted(edges, values, "right").clip(1) - 1  # NaN sorts last.
    return dataclasses.replace(block, x=codes)


def _expanded(codes: Any, table: Any) -> Any:
    x, offsets = np.empty(codes.shape, np.float32), np.arange(len(table)) * table.shape[1]
    step = max(1, 32_768 // len(table))  # So that the indexes stay in the processor's cache.
    for row in range(0, len(codes), step):
        table.take(codes[row : row + step] + offsets, out=x[row : row + step], mode="clip")
    return x


class _Batches(xgboost.DataIter):  # type: ignore[misc]
    """Hands over the blocks one by one, so that they are never copied together."""

    def __init__(self, blocks: list[Block], recipe: Recipe) -> None:
        self._blocks, self._described, self._next = blocks, _described(recipe.schema), 0
        self._table = _bin_values(recipe) if blocks[0].x.dtype == np.uint16 else None
        super().__init__()

    def reset(self) -> None:
        self._next = 0

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._next == len(self._blocks):
            return False
        x = self._blocks[self._next].x
        input_data(data=x if self._table is None else _expanded(x, self._table), **self._described)
        self._next += 1
        return True


def _matrix(recipe: Recipe, blocks: list[Block], reference: Any) -> Any:
    settings = {"nthread": recipe.threads, "max_bin": check(recipe.params), "ref": reference}
    batches = _Batches(blocks or [Block(recipe.edges[:0])], recipe)
    matrix = xgboost.QuantileDMatrix(batches, enable_categorical=True, **settings)
    if blocks and blocks[0].label is not None:
        sizes, weight = column(blocks, "group_sizes"), column(blocks, "weight")
        if sizes is not None and weight is not None:
            weight = weight[np.cumsum(sizes) - sizes]
        label, margin = column(blocks, "label"), column(blocks, "margin")
        matrix.set_info(label=label, group=sizes, weight=weight, base_margin=margin)
    return matrix


def _base_score(recipe: Recipe) -> str:
    """Have XGBoost estimate it from the sample, as it would from each set of workers' rows."""
    sample = recipe.sample
    params = {name: recipe.params[name] for name in _SHAPE_BASE_SCORE if name in recipe.params}
    weight = None if str(params.get("objective")).startswith("rank") else sample.weight
    matrix = xgboost.DMatrix(
        np.zeros((len(sample.label), 1)), sample.label, weight=weight, nthread=1
    )
    config = json.loads(xgboost.train({**params, "nthread": 1}, matrix, 1).save_config())
    return str(config["learner"]["learner_model_param"]["base_score"])


def boost(recipe: Recipe, attempt: Attempt, data: dict[str, list[Block]]) -> Iterator[Step]:
    objective, metric, callbacks = pickle.loads(recipe.user_code)
    params = {"nthread": recipe.threads, **recipe.params}
    if attempt.model is not None:
        params.pop("base_score", None)
    elif "base_score" not in params:
        ranks = str(params.get("objective")).startswith("rank")
        params["base_score"] = 0.5 if objective or ranks else _base_score(recipe)
    # Built outside the collective, so that nothing about the bins is agreed among workers.
    reference = _matrix(recipe, [Block(recipe.edges)], None)
    matrices = {name: _matrix(recipe, blocks, reference) for name, blocks in data.items()}
    evals = [(matrices[dataset], name) for name, dataset in recipe.evals.items()]
    weights = {name: weight_of(data[dataset]) for name, dataset in recipe.evals.items()}
    collective: Any = contextlib.nullcontext()
    if attempt.world_size > 1:
        task = f"{attempt.rank:08d}"
        collective = xgboost.collective.CommunicatorContext(
            dmlc_task_id=task, **attempt.rendezvous[0]
        )
    # Never left: shutting a broken collective down can hang, and this process is thrown away.
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its rank.
        collective.__enter__()
    model = bytearray(attempt.model) if attempt.model else None
    booster = xgboost.Booster(params, list(matrices.values()), model)
    log: dict[str, dict[str, list[float]]] = {}
    for callback in callbacks:
        booster = callback.before_training(booster)
    index = booster.num_boosted_rounds()
    for done in range(attempt.done, recipe.rounds):
        stop = any([callback.before_iteration(booster, done, log) for callback in callbacks])  # noqa: C419
        if stop:
            break
        booster.update(matrices[TRAIN], index, objective)
        text = booster.eval_set(evals, index, output_margin=objective is not None) if evals else ""
        scores = list(_scores(text, recipe))
        for matrix, name in evals if metric else ():
            if weights[name]:
                found = metric(booster.predict(matrix, output_margin=objective is not None), matrix)
                for title, value in found if isinstance(found, list) else [found]:
                    scores.append(Score(name, title, float(value), weights[name], _rises(title)))
        for score in scores:
            log.setdefault(score.dataset, {}).setdefault(score.metric, []).append(score.value)
        stop = any([callback.after_iteration(booster, done, log) for callback in callbacks])  # noqa: C419
        piece, index = bytes(booster[index : index + 1].save_raw("json")), index + 1
        yield piece, scores, stop
        if stop:
            break
    for callback in callbacks:
        booster = callback.after_training(booster)


def _rises(metric: str) -> bool:
    return metric.startswith(_HIGHER_IS_BETTER) and metric != "mape"


def _scores(text: str, recipe: Recipe) -> Iterator[Score]:
    """Read "[3]\\tvalid-auc:0.9". XGBoost has combined these over the workers already."""
    for entry in text.split("\t")[1:]:
        title, _, value = entry.rpartition(":")
        name = max((name for name in recipe.evals if title.startswith(f"{name}-")), key=len)
        metric = title[len(name) + 1 :]
        yield Score(name, metric, float(value), 1.0, _rises(metric))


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


def dump(model: Any) -> bytes:
    return bytes(model.save_raw("json"))


def load(model: bytes, schema: Schema | None) -> Any:
    booster = xgboost.Booster(model_file=bytearray(model))
    if schema is not None:
        booster.set_attr(**{_ATTRIBUTE: schema.dumps()})
    return booster


def schema_of(model: Any) -> Schema:
    if text := model.attr(_ATTRIBUTE):
        return Schema.loads(text)
    if "c" in (model.feature_types or ()):
        raise ValueError("This model's categories were not coded by tidegate. Use its own predict.")
    names = model.feature_names
    return Schema(list(names or (f"f{i}" for i in range(model.num_features()))), bool(names), {})


def predictor(model: Any, margin: bool, **keywords: Any) -> Callable[[Block], Any]:
    def through_a_matrix(block: Block) -> Any:
        described = _described(schema_of(model))
        matrix = xgboost.DMatrix(
            block.x, base_margin=block.margin, enable_categorical=True, **described
        )
        return model.predict(matrix, output_margin=margin, **keywords)

    if keywords:
        return through_a_matrix
    kind = "margin" if margin else "value"
    return lambda block: model.inplace_predict(
        block.x, predict_type=kind, base_margin=block.margin, validate_features=False
    )
