"""What one set of workers is asked to do, and what each library's part must offer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tidegate._names import import_extra, suggest
from tidegate.train._schema import Block, Schema

Hook = Callable[[str, int, Any], None]
"""Is called in a worker's own process with a stage, the worker's index and what it has at hand."""

TRAIN = ""
"""The name of the training rows among the datasets."""


@dataclass
class Recipe:
    """What stays the same for the whole job."""

    params: dict[str, Any]
    schema: Schema
    edges: Any
    sample: Block
    evals: dict[str, str]
    """For each name in the metrics, the dataset to evaluate."""
    rounds: int
    threads: int
    user_code: bytes
    """The pickled objective, metric and callbacks."""
    cluster: dict[str, str]
    """What that code gives `init`, should it use the cluster."""


@dataclass
class Attempt:
    number: int
    rank: int
    world_size: int
    shards: dict[str, list[tuple[int, int]]]
    done: int
    model: bytes | None
    """As of the rounds that are done, on top of any model that the job started from."""
    rendezvous: list[Any]
    worker: int


@dataclass
class Score:
    dataset: str
    metric: str
    value: float
    weight: float
    """The share of this worker's value in the mean over workers."""
    higher_is_better: bool


Step = tuple[bytes, list[Score], bool]
"""A round's trees, its scores, and whether a callback asks to stop."""


class Library(Protocol):
    """The module for XGBoost or for LightGBM."""

    def check(self, params: dict[str, Any]) -> int:
        """Refuse parameters that elastic training cannot honour, and return `max_bin`."""

    def check_start(self, model: bytes) -> None:
        """Refuse a model that is not the plain sum of its trees, since `merge` only joins trees."""

    def meeting_point(self, host: str, rank: int, world_size: int) -> Any:
        """Return what the others need to find this worker. Its process then stays."""

    def compact(self, recipe: Recipe, block: Block) -> Block:
        """Return the smallest form of a block from which `boost` gives the same trees."""

    def boost(
        self, recipe: Recipe, attempt: Attempt, data: dict[str, list[Block]]
    ) -> Iterator[Step]: ...

    def is_network_error(self, error: BaseException) -> bool: ...

    def merge(self, pieces: list[bytes]) -> bytes:
        """Join models, each of some rounds, into one."""

    def dump(self, model: Any) -> bytes: ...

    def load(self, model: bytes, schema: Schema | None) -> Any: ...

    def schema_of(self, model: Any) -> Schema: ...

    def predictor(self, model: Any, margin: bool, **keywords: Any) -> Callable[[Block], Any]: ...


def library(name: str) -> Library:
    names = ("xgboost", "lightgbm")
    if name not in names:
        raise ValueError(f"There is no library {name!r}. {suggest(str(name), names)}")
    import_extra(name, "train")
    module: Library = import_extra(f"tidegate.train._{name}", "train")
    return module


def column(blocks: list[Block], name: str) -> Any:
    import numpy as np

    arrays = [getattr(block, name) for block in blocks]
    return None if not arrays or arrays[0] is None else np.concatenate(arrays)


def weight_of(blocks: list[Block]) -> float:
    """Return how much these rows count in a metric: their queries, weight or number."""
    sizes, weight = column(blocks, "group_sizes"), column(blocks, "weight")
    if sizes is not None:
        return float(len(sizes))
    return float(sum(block.rows for block in blocks) if weight is None else weight.sum())
