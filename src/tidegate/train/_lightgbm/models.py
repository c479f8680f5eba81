"""LightGBM's models: joined from rounds, fitted out for serving, and used to predict."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np

from tidegate.train._schema import FOREIGN_CATEGORIES, Block, Schema

# LightGBM saves no attributes, but it does keep the text of this parameter, which it never uses.
_SCHEMA_LINE = re.compile(r"^\[data: (?:tidegate-([0-9a-f]+))?.*\]$", re.MULTILINE)


def as_start(model: bytes) -> bytes:
    if b"\naverage_output\n" in model:
        raise ValueError(
            "start_from is a random forest, whose trees are averaged. Rounds can be added only to "
            "a boosted model."
        )
    return model


def with_objective(text: str, objective: str) -> str:
    """Name the objective in a model that was grown from gradients."""
    text = re.sub(r"(?m)^objective=.*\n", "", text, count=1)
    text = text.replace("\nfeature_names=", f"\nobjective={objective}\nfeature_names=", 1)
    return re.sub(r"(?m)^\[objective: .*\]$", f"[objective: {objective.split()[0]}]", text)


def merge(pieces: list[bytes]) -> bytes:
    trees = []
    for piece in pieces:
        body, _, footer = piece.decode().partition("end of trees\n")
        header, *found = re.split(r"(?m)^Tree=\d+\n", body)
        trees += found
    header = re.sub(r"(?m)^tree_sizes=.*\n", "", header)
    # Whoever goes on training from this model must not try to join our workers.
    footer = re.sub(
        r"(?m)^\[(machines|num_machines|tree_learner|local_listen_port): .*\n", "", footer
    )
    numbered = "".join(f"Tree={number}\n{tree}" for number, tree in enumerate(trees))
    return f"{header}{numbered}end of trees\n{footer}".encode()


def dump(model: Any, is_final: bool = False) -> bytes:
    return str(model.model_to_string()).encode()


def load(model: bytes, schema: Schema | None) -> Any:
    text = model.decode()
    if schema is not None:
        text = _SCHEMA_LINE.sub(f"[data: tidegate-{schema.dumps().encode().hex()}]", text)
    booster = lightgbm.Booster(model_str=text)
    if schema is not None and schema.categories:
        coded = (known for name, known in schema.categories.items() if name not in schema.uncoded)
        booster.pandas_categorical = list(coded)
    return booster


def schema_of(model: Any) -> Schema:
    line = _SCHEMA_LINE.search(model.model_to_string(1))
    if line and line[1]:
        return Schema.loads(bytes.fromhex(line[1]).decode())
    if model.pandas_categorical:
        raise ValueError(FOREIGN_CATEGORIES)
    names = model.feature_name()
    return Schema(names, names[0] != "Column_0", {}, float64=True)


def predictor(
    model: Any, margin: bool, contributions: bool, **keywords: Any
) -> Callable[[Block], Any]:
    def explain(block: Block) -> Any:
        shares = model.predict(block.x, pred_contrib=True, **keywords)
        shares = shares if isinstance(shares, list) else [shares]  # Sparse, for sparse rows.
        shares = np.hstack([each.toarray() if hasattr(each, "nnz") else each for each in shares])
        shares = shares.reshape(block.rows, -1, model.num_feature() + 1)
        if block.margin is not None:
            shares[:, :, -1] += block.margin.reshape(block.rows, -1)
        return shares[:, 0] if shares.shape[1] == 1 else shares

    def predict(block: Block) -> Any:
        if block.margin is None:
            return model.predict(block.x, raw_score=margin, **keywords)
        if not margin:
            raise ValueError("LightGBM can add a margin only to raw scores. Give margin=True")
        return model.predict(block.x, raw_score=True, **keywords) + block.margin

    return explain if contributions else predict
