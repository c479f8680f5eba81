"""Makes XGBoost's matrices of blocks."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import xgboost

from tidegate.train._data.columns import spelt_for_library
from tidegate.train._elastic.attempt import Recipe, Use
from tidegate.train._schema import Block, Schema, join
from tidegate.train._xgboost import parameters


def described(schema: Schema) -> dict[str, Any]:
    types = ["c" if name in schema.categories else "q" for name in schema.features]
    names = spelt_for_library(schema.features, r"[\[\]<]")
    return {
        "feature_names": names if schema.named else None,
        "feature_types": types if schema.categories else None,
    }


def query_weights(targets: Block) -> Any:
    return targets.weight[targets.query_starts]


def info(targets: Block) -> dict[str, Any]:
    """Return the keywords by which a matrix gets labels, weights and the like."""
    by_query = targets.query is not None and targets.weight is not None
    return {
        "label": targets.label,
        "weight": query_weights(targets) if by_query else targets.weight,
        "group": targets.group_sizes,
        "base_margin": targets.margin,
        "label_lower_bound": targets.label_lower_bound,
        "label_upper_bound": targets.label_upper_bound,
    }


def without_features(targets: Block, width: int, threads: int) -> Any:
    x = scipy.sparse.csr_matrix((targets.rows, width), dtype=np.float32)
    return xgboost.DMatrix(x, nthread=threads, **info(targets))


class _Batches(xgboost.DataIter):  # type: ignore[misc]
    """Hands over the blocks one by one, so that they are never copied together."""

    def __init__(self, blocks: list[Block], schema: Schema) -> None:
        self._blocks, self._described, self._next = blocks, described(schema), 0
        super().__init__()

    def reset(self) -> None:
        self._next = 0

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._next == len(self._blocks):
            return False
        input_data(data=self._blocks[self._next].x, **self._described)
        self._next += 1
        return True


def binned(recipe: Recipe, blocks: list[Block], threads: int) -> Any:
    """Call it outside any collective, so that nothing about the bins is agreed among workers."""
    xgboost.set_config(nthread=threads)  # Or else OMP_NUM_THREADS is the most that it uses.
    settings = {"max_bin": parameters.max_bin(recipe.params), "enable_categorical": True}
    edges = _Batches([Block(recipe.bins)], recipe.schema)
    reference = xgboost.QuantileDMatrix(edges, nthread=1, **settings)
    batches = _Batches(blocks, recipe.schema)
    matrix = xgboost.QuantileDMatrix(batches, ref=reference, nthread=threads, **settings)
    targets = join([block.targets() for block in blocks])
    matrix.set_info(feature_weights=recipe.feature_weights, **info(targets))
    if recipe.start is not None:
        _make_up_for_bins(recipe.start, matrix, blocks, targets.margin, threads)
    return matrix


def _make_up_for_bins(
    start: bytes, matrix: Any, blocks: list[Block], given: Any, threads: int
) -> None:
    """A model of other data splits within our bins. Add to each row what that makes it miss."""

    def margins(booster: Any, block: Block) -> Any:
        how = {"predict_type": "margin", "validate_features": False}
        return booster.inplace_predict(block.x, base_margin=block.margin, **how)

    booster = xgboost.Booster({"nthread": threads}, model_file=bytearray(start))
    exact = np.concatenate([margins(booster, block) for block in blocks])
    missed = exact - booster.predict(matrix, output_margin=True, validate_features=False)
    if not missed.any():
        return
    if given is None:
        whole = json.loads(start)
        model = whole["learner"]["gradient_booster"]["model"]
        model.update(trees=[], tree_info=[], iteration_indptr=[0])
        model["gbtree_model_param"]["num_trees"] = "0"
        bare = xgboost.Booster({"nthread": 1}, model_file=bytearray(json.dumps(whole).encode()))
        given = margins(bare, blocks[0].take(slice(1)))
    matrix.set_base_margin(given + missed)


def hold(recipe: Recipe, blocks: list[Block], use: Use, threads: int) -> Any:
    """Return a matrix, or the blocks where the attempt is to make it.

    Making any matrix starts CUDA, which the forks of this process could then not use. Rows that
    are taken over are binned while the attempt waits for its collective to form.
    """
    if parameters.is_on_gpu(recipe.params) or use == "taken over":
        return blocks
    return (binned if use == "own" else unbinned)(recipe, blocks, threads)


def unbinned(recipe: Recipe, blocks: list[Block], threads: int) -> Any:
    """For evals: in bins, values beyond those of the training rows would be scored as others."""
    whole = join(blocks)
    blocks.clear()
    keywords = described(recipe.schema) | info(whole)
    return xgboost.DMatrix(whole.x, nthread=threads, enable_categorical=True, **keywords)
