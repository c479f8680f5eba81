"""`RayDMatrix`, which describes a `train.Dataset`."""

from __future__ import annotations

import enum
import os
from typing import Any

import numpy as np

from tidegate.train import Dataset
from tidegate.train._data.discovery import discover
from tidegate.train._data.inference import Traits
from tidegate.train._dataset import ROLES
from tidegate.train._schema import Block, Schema, join

Data = Any

_READING = ("names", "encoding", "decimal", "dayfirst")


class RayFileType(enum.Enum):
    CSV = 1
    PARQUET = 2


class RayShardingMode(enum.Enum):
    """For `get_data`. The model and the order of predictions do not depend on it."""

    INTERLEAVED = 1
    BATCH = 2
    FIXED = 3


class _Dataset(Dataset):
    _may_lack_ignored = True  # Programs ignore a partition's key, which only its folder holds.


class RayDMatrix:
    """Data for `train` or `predict`. Workers read it, whatever `distributed` and `lazy` say.

    `columns` or `usecols` chooses among a file's columns, and `names`, `encoding`, `decimal` and
    `dayfirst` say how to read a CSV file. Text columns are categories, with or without
    `enable_categorical`.
    """

    loaded, distributed = True, False
    """Tells the installed package's actors, which lightgbm_ray uses, just to call `get_data`."""

    def __init__(
        self,
        data: Any,
        label: Any = None,
        weight: Any = None,
        feature_weights: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_names: list[str] | None = None,
        feature_types: list[Any] | None = None,
        qid: Any = None,
        enable_categorical: bool | None = None,
        num_actors: int | None = None,
        filetype: RayFileType | None = None,
        ignore: list[str] | None = None,
        distributed: bool | None = None,
        sharding: RayShardingMode = RayShardingMode.INTERLEAVED,
        lazy: bool = False,
        columns: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        reading = {name: kwargs.pop(name, None) for name in _READING}
        columns = columns or kwargs.pop("usecols", None)
        if reading["names"] is not None and kwargs.get("header") == 0:
            del kwargs["header"]  # A header is found by itself, and `names` replaces it.
        if given := [name for name, value in kwargs.items() if value is not None]:
            hint = " Give each row's query as qid." if "group" in given else ""
            raise ValueError(f"tidegate's RayDMatrix does not take {', '.join(given)}.{hint}")
        roles = {"label": label, "weight": weight, "margin": base_margin, "group": qid}
        roles |= {"label_lower_bound": label_lower_bound, "label_upper_bound": label_upper_bound}
        roles = {role: _flat(value) for role, value in roles.items()}
        if feature_names is not None and isinstance(data, np.ndarray):
            import pyarrow

            data = pyarrow.table(list(data.T), names=list(feature_names))
        named = (value if isinstance(value, list) else [value] for value in roles.values())
        left_out = [*(ignore or ()), *(n for names in named for n in names if isinstance(n, str))]
        features = columns and [name for name in columns if name not in left_out]
        if feature_names is not None and not hasattr(data, "column_names"):
            features = list(feature_names)
        described = feature_names or features or [f"f{i}" for i in range(len(feature_types or ()))]
        kinds = zip(described, feature_types or (), strict=False)
        self.has_label, self.num_actors, self.sharding = label is not None, num_actors, sharding
        self.feature_names, self.feature_types = feature_names, feature_types
        self.missing, self.enable_categorical = missing, enable_categorical
        self._source, self._id = data, os.urandom(16)
        self._options: dict[str, Any] = {
            **roles,
            **reading,
            "feature_weights": feature_weights,
            "features": features,
            "ignore": [] if features else ignore or [],
            "categorical": [name for name, kind in kinds if str(kind) == "c"],
            "missing": missing,
            "format": filetype and filetype.name.lower(),
        }

    def __eq__(self, other: object) -> bool:
        """Actors keep their rows by matrix, and get a new copy of it with each call."""
        return isinstance(other, RayDMatrix) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    def assert_enough_shards_for_actors(self, num_actors: int) -> None:
        """Any number will do, since rows are shared out, and not files."""

    def assign_shards_to_actors(self, actors: object) -> bool:
        """Say that no rows are tied to an actor's node."""
        return False

    def dataset(self, by_query: bool = False) -> Dataset:
        """For training, xgboost_ray brings each query's rows together."""
        source, options = self._source, dict(self._options)
        group = options["group"]
        if by_query and group is not None and hasattr(source, "shape"):
            order = np.argsort(source[group] if isinstance(group, str) else group, kind="stable")
            is_table = hasattr(source, "iloc") or hasattr(source, "column_names")
            source = source.take(order) if is_table else _by_rows(source)[order]
            for role in ROLES:
                if isinstance(options[role], np.ndarray):
                    options[role] = options[role][order]
        return _Dataset(source, **options)

    def load_data(self, num_actors: int | None = None, rank: int | None = None) -> None:
        """Note the number of actors. Nothing is read until it is used."""
        self.num_actors = num_actors or self.num_actors

    def unload_data(self) -> None:
        """Do nothing, since no rows are kept."""

    def get_data(self, rank: int, num_actors: int | None = None) -> dict[str, Any]:
        """Read the rows that `sharding` gives to one actor, as pandas objects by their role."""
        import pandas

        self.load_data(num_actors)
        if not self.num_actors or not 0 <= rank < self.num_actors:
            raise ValueError(f"There is no rank {rank} with num_actors={self.num_actors}.")
        layout = discover(self.dataset(by_query=True), 1, traits=Traits(float64=True))
        if self.sharding == RayShardingMode.INTERLEAVED and layout.query_starts is None:
            rows = join(list(layout.pieces(0, layout.rows, []))).take(
                slice(rank, None, self.num_actors)
            )
        else:
            shard = [*layout.shards(self.num_actors)[rank:], None][0]
            pieces = list(layout.pieces(*shard or (0, 1), []))
            rows = join(pieces).take(slice(None if shard else 0))
        if rows.query is not None:  # The layout counts queries from 1.
            rows.query = layout.query_ids[rows.query - 1]
        names = {"margin": "base_margin", "query": "qid"}
        found = {
            names.get(role, role): None
            if array is None
            else (pandas.Series if array.ndim == 1 else pandas.DataFrame)(array)
            for role, array in vars(rows.targets()).items()
            if role != "x"
        }
        weights = self._options["feature_weights"]
        return {"data": _frame(rows, layout.schema), "feature_weights": weights, **found}


def _frame(rows: Block, schema: Schema) -> Any:
    import pandas

    if hasattr(rows.x, "nnz"):
        return rows.x
    frame = pandas.DataFrame(rows.x, columns=schema.features if schema.named else None)
    for name, column in zip(schema.features, frame.columns, strict=True):
        if name in schema.categories and name not in schema.uncoded:
            codes = frame[column].fillna(-1).astype(int)
            frame[column] = pandas.Categorical.from_codes(codes, schema.categories[name])
    return frame


def _by_rows(source: Any) -> Any:
    return source.tocsr() if hasattr(source, "tocsr") else source


def _flat(value: Any) -> Any:
    """Return a Series, a list of numbers or a frame of one column as an array."""
    is_listed = (
        isinstance(value, list | tuple | range) and np.asarray(value[:1]).dtype.kind in "biuf"
    )
    if not is_listed and not hasattr(value, "to_numpy") and not isinstance(value, np.ndarray):
        return value
    array = np.asarray(value)
    return array[:, 0] if array.shape[1:] == (1,) else array


class RayDeviceQuantileDMatrix(RayDMatrix):
    """It is read like any other."""
