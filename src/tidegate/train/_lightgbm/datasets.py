"""Makes LightGBM's datasets of blocks."""

from __future__ import annotations

from typing import Any

import lightgbm
import numpy as np

from tidegate._os.pages import anonymous_file
from tidegate._os.procfs import descriptor_path
from tidegate.train._data.columns import spelt_for_library
from tidegate.train._schema import Block, Schema, join

_OF_SCORES = (
    "objective",
    "num_class",
    "alpha",
    "sigmoid",
    "reg_sqrt",
    "fair_c",
    "tweedie_variance_power",
    "label_gain",
    "metric",
    "eval_at",
    "multi_error_top_k",
    "auc_mu_weights",
)


def of(
    schema: Schema, params: dict[str, Any], blocks: list[Block], reference: Any, scores: Any
) -> Any:
    targets = join([block.targets() for block in blocks])
    if hasattr(blocks[0].x, "nnz"):
        x = join([Block(block.x) for block in blocks]).x
    else:
        kind = np.result_type(*{block.x.dtype for block in blocks})
        x = [np.asarray(block.x, kind) for block in blocks]
    unordered = schema.categories.keys() - schema.ordered
    return lightgbm.Dataset(
        x,
        targets.label,
        reference,
        targets.weight,
        targets.group_sizes,
        scores,
        spelt_for_library(schema.features) if schema.named else "auto",
        [index for index, name in enumerate(schema.features) if name in unordered],
        params,
    ).construct()


def load(saved: bytes, params: dict[str, Any]) -> Any:
    """Return the dataset that `save_binary` wrote. LightGBM reads one only from a file."""
    with open(anonymous_file("bins", len(saved)), "wb") as file:
        file.write(saved)
        file.flush()
        return lightgbm.Dataset(descriptor_path(file.fileno()), params=params).construct()


def without_features(
    params: dict[str, Any], targets: Block, threads: int
) -> tuple[Any, dict[str, Any]]:
    """Return a dataset that has only labels and the like, and the parameters that bear on those."""
    own = {name: params[name] for name in _OF_SCORES if name in params}
    own |= {"verbosity": -1, "num_threads": threads}
    x = np.zeros((targets.rows, 1), np.float32)
    dataset = lightgbm.Dataset(
        x, targets.label, None, targets.weight, targets.group_sizes, params=own
    )
    return dataset.construct(), own
