"""What one set of workers is asked to do, and what each library's part must offer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from tidegate._names import import_extra, suggest
from tidegate.train._schema import Block, Schema, Shard, join

if TYPE_CHECKING:
    from tidegate.train._data.scan import Sampling, Summary
    from tidegate.train._elastic.peers import Peers

Hook = Callable[[str, int, Any], None]
"""Is called in a worker's own process with a stage, the worker's index and what it has at hand."""

Meet = Callable[[Any], "tuple[list[Any], Peers]"]
"""Tells the other workers how to find this one. Returns what each has told, and a line to them."""

Use = Literal["own", "taken over", "evaluated"]
"""What rows are to a worker: its own training rows, a missing worker's, or those of `evals`."""

TRAIN = ""
"""The name of the training rows among the datasets."""


@dataclass
class Recipe:
    """What stays the same for the whole job."""

    params: dict[str, Any]
    schema: Schema
    evals: dict[str, str]
    """For each name in the metrics, the dataset to evaluate."""
    rounds: int
    threads: int
    user_code: bytes
    """The pickled objective, metric and callbacks."""
    has_objective: bool = False
    start: bytes | None = None
    """The model to which rounds are added."""
    feature_weights: list[float] | None = None
    cluster: dict[str, str] | None = None
    """What the user's code gives `init`, should it use the cluster."""
    workers: int = 1
    max_memory: int | None = None
    evaluated_rows: int = 0
    """Besides the training rows."""

    # The library's `prepare` fills in the rest.

    bins: Any = None
    """From which every worker gets the same bins."""
    initial_score: Any = None
    objective: str = ""
    """In the library's main spelling."""
    metrics_are_means: bool = False
    """Whether each built-in metric is a mean over rows or queries, which shards can share."""
    replicates_rows: bool = False
    """Whether each worker holds all rows. Rank 0 then trains, and the others stand by."""


@dataclass
class Attempt:
    number: int
    rank: int
    worker: int
    host: str
    groups: list[int]
    """The groups of shards that this worker uses."""
    holdings: list[int]
    """For each rank, how many of its groups have training rows."""
    done: int
    model: bytes | None
    """As of the rounds that are done, on top of any model that the job started from."""
    setup_threads: int = 1

    @property
    def world_size(self) -> int:
        return len(self.holdings)


@dataclass
class Holding:
    """Shards of one dataset that were loaded together, ready for the library."""

    shards: list[Shard]
    targets: Block
    data: Any


def shards_of(holdings: list[Holding]) -> list[Shard]:
    return [shard for holding in holdings for shard in holding.shards]


def targets_of(holdings: list[Holding]) -> Block:
    return join([holding.targets for holding in holdings]) if holdings else Block()


@dataclass
class Score:
    """Of a whole dataset."""

    dataset: str
    metric: str
    value: float
    higher_is_better: bool


@dataclass
class Step:
    trees: bytes
    scores: list[Score]
    stop: bool = False
    """Whether a callback asks to stop."""
    steered: bool = False
    """Whether a callback has changed a parameter."""


class Library(Protocol):
    """The package for XGBoost or for LightGBM."""

    KEEPS_FLOAT64: bool
    KEEPS_ORDER: bool
    """Whether ordered categories are split as numbers."""
    MAX_OWN_CODE: int
    """Categories that are whole numbers up to this are handed over as they are."""
    STEERING_CALLBACKS: tuple[type, ...]
    """The library's own callbacks that change the model."""

    # In the driver

    def check(self, params: dict[str, Any]) -> dict[str, Any]:
        """Refuse what elastic training cannot honour, and return the parameters to train with."""

    def as_start(self, model: bytes) -> bytes:
        """Refuse a model that is not the plain sum of its trees, since `merge` only joins trees."""

    def sampling(
        self, params: dict[str, Any], rows: int, values_per_row: float, width: int
    ) -> Sampling:
        """Say from which rows the bins are to be chosen."""

    def prepare(self, recipe: Recipe, summary: Summary, edges: Any) -> list[str]:
        """Complete the recipe, and return warnings. `edges` are a checkpoint's of format 1."""

    def merge(self, pieces: list[bytes]) -> bytes:
        """Join models, each of some rounds, into one."""

    def dump(self, model: Any, is_final: bool = False) -> bytes:
        """A model that `is_final` is only loaded again, and may take a quicker form."""

    def load(self, model: bytes, schema: Schema | None) -> Any:
        """With `schema`, give the model all that its own `predict` needs for the user's frames."""

    def schema_of(self, model: Any) -> Schema: ...

    # In workers

    def hold(self, recipe: Recipe, blocks: list[Block], use: Use, threads: int) -> Any:
        """Do for these rows what need not be done again in each attempt. It may empty `blocks`."""

    def boost(
        self, recipe: Recipe, attempt: Attempt, data: dict[str, list[Holding]], meet: Meet
    ) -> Iterator[Step]: ...

    def is_network_error(self, error: BaseException) -> bool: ...

    def predictor(
        self, model: Any, margin: bool, contributions: bool, **keywords: Any
    ) -> Callable[[Block], Any]: ...


def library(name: str) -> Library:
    names = ("xgboost", "lightgbm")
    if name not in names:
        raise ValueError(f"There is no library {name!r}. {suggest(str(name), names)}")
    import_extra(name, "train")
    module: Library = import_extra(f"tidegate.train._{name}", "train")
    return module
