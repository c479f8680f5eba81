"""`RayDMatrix`, which describes a `train.Dataset`."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from tidegate.train import Dataset

Data = Any


class RayFileType(enum.Enum):
    CSV = 1
    PARQUET = 2


class RayShardingMode(enum.Enum):
    """Accepted. The model and the order of predictions do not depend on who holds which rows."""

    INTERLEAVED = 1
    BATCH = 2
    FIXED = 3


class _Dataset(Dataset):
    _may_lack_ignored = True  # Programs ignore a partition's key, which only its folder holds.


class RayDMatrix:
    """Data for `train` or `predict`. Workers read it, whatever `distributed` and `lazy` say.

    `columns` chooses among a file's columns. Text columns are categories, with or without
    `enable_categorical`.
    """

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
        lacking = {"feature_weights": feature_weights, **kwargs}
        lacking |= {"label_lower_bound": label_lower_bound, "label_upper_bound": label_upper_bound}
        if given := [name for name, value in lacking.items() if value is not None]:
            hint = " Give each row's query as qid." if "group" in given else ""
            raise ValueError(f"tidegate's RayDMatrix does not take {', '.join(given)}.{hint}")
        roles = {"label": label, "weight": weight, "margin": base_margin, "group": qid}
        roles = {role: _flat(value) for role, value in roles.items()}
        if feature_names is not None and isinstance(data, np.ndarray):
            import pyarrow

            data = pyarrow.table(list(data.T), names=list(feature_names))
        left_out = [*(ignore or ()), *(name for name in roles.values() if isinstance(name, str))]
        features = columns and [name for name in columns if name not in left_out]
        if feature_names is not None and not hasattr(data, "column_names"):
            features = list(feature_names)
        described = feature_names or features or [f"f{i}" for i in range(len(feature_types or ()))]
        kinds = zip(described, feature_types or (), strict=False)
        self.has_label, self.num_actors, self.sharding = label is not None, num_actors, sharding
        self._source = data
        self._options: dict[str, Any] = {
            **roles,
            "features": features,
            "ignore": [] if features else ignore or [],
            "categorical": [name for name, kind in kinds if str(kind) == "c"],
            "missing": missing,
            "format": filetype and filetype.name.lower(),
        }

    def dataset(self, by_query: bool = False) -> Dataset:
        """For training, xgboost_ray brings each query's rows together."""
        source, options = self._source, dict(self._options)
        group = options["group"]
        if by_query and group is not None and hasattr(source, "shape"):
            order = np.argsort(source[group] if isinstance(group, str) else group, kind="stable")
            source = source[order] if isinstance(source, np.ndarray) else source.take(order)
            for role in ("label", "weight", "margin", "group"):
                if isinstance(options[role], np.ndarray):
                    options[role] = options[role][order]
        return _Dataset(source, **options)


def _flat(value: Any) -> Any:
    """Return a Series, or a frame of one column, as an array."""
    if not hasattr(value, "to_numpy") and not isinstance(value, np.ndarray):
        return value
    array = np.asarray(value)
    return array[:, 0] if array.shape[1:] == (1,) else array


RayDeviceQuantileDMatrix = RayDMatrix
