"""Says where the data is and which column is what. It reads nothing."""

from __future__ import annotations

import codecs
import os
from collections.abc import Sequence
from typing import Any, Literal

ROLES = ("label", "weight", "margin", "group", "label_lower_bound", "label_upper_bound")


class Dataset:
    """Rows to train on, evaluate on or predict for.

    Args:
        source: Parquet, CSV or LibSVM as a file, folder, glob, URI or list of them; a NumPy array,
            pandas or Polars DataFrame, Arrow table or SciPy sparse matrix; or references to those.
            A dataset of Ray Data is computed here and now, and its blocks are used.
        label: A column's name, or the values: an array, or references to arrays. Text labels
            are numbered in sorted order. For several labels, a list of names or a 2-D array.
            LibSVM files bring their own labels, and their own groups.
        weight: Likewise. With `group`, a group has the weight of its first row.
        margin: Likewise, or with several classes a list of names or a 2-D array.
        group: Likewise, each row's query id. A query's rows must be adjacent.
        label_lower_bound: Likewise, for XGBoost's `survival:aft`, which needs no `label`.
        label_upper_bound: Likewise. It is infinite where the event has not happened yet.
        feature_weights: For XGBoost's column sampling, a weight for each feature, in their order.
        features: The columns to use, in this order. By default all others, as the first file
            orders them.
        ignore: Columns not to use.
        categorical: Columns of numbers to treat as categories. Text always is.
        missing: A number that stands for a missing value, besides NaN and empty cells.
        format: "parquet", "csv" or "libsvm". By default each file's content decides.
        names: The names of the columns of CSV files that have no header, or of an array.
        encoding: Of text files that are not UTF-8, UTF-16 or UTF-32, such as "cp1252".
        decimal: "." or ",", for CSV files that leave it in doubt.
        dayfirst: Whether 01/02/2024 is in February, for CSV files that leave it in doubt. If not,
            the month comes first, or the year where the month cannot, as in 24-01-15.
        filesystem: A pyarrow file system in which to look for `source`.
    """

    _may_lack_ignored = False
    # For a dataset that was pickled before these options existed.
    _names: list[str] | None = None
    _encoding: str | None = None
    _dayfirst: bool | None = None
    _feature_weights: list[float] | None = None

    def __init__(
        self,
        source: Any,
        label: Any = None,
        *,
        weight: Any = None,
        margin: Any = None,
        group: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        feature_weights: Sequence[float] | None = None,
        features: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        missing: float | None = None,
        format: Literal["parquet", "csv", "libsvm"] | None = None,
        names: Sequence[str] | None = None,
        encoding: str | None = None,
        decimal: Literal[".", ","] | None = None,
        dayfirst: bool | None = None,
        filesystem: Any = None,
    ) -> None:
        if format not in (None, "parquet", "csv", "libsvm"):
            raise ValueError(f"format must be 'parquet', 'csv' or 'libsvm', not {format!r}.")
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"There is no encoding {encoding!r}. Try 'cp1252'.") from None
        for option, columns in (
            ("features", features),
            ("ignore", ignore),
            ("categorical", categorical),
            ("names", names),
        ):
            if isinstance(columns, str):
                raise TypeError(f"{option} takes a list of columns. Write [{columns!r}].")
        if hasattr(type(source), "to_arrow_refs"):
            source = source.to_arrow_refs()
        sources = list(source) if isinstance(source, list | tuple) else [source]
        self._sources = [os.fspath(s) if isinstance(s, os.PathLike) else s for s in sources]
        if not self._sources:
            raise ValueError("The dataset's list of sources is empty.")
        values = label, weight, margin, group, label_lower_bound, label_upper_bound
        given = zip(ROLES, values, strict=True)
        self._roles = {role: value for role, value in given if value is not None}
        self._features = None if features is None else [str(name) for name in features]
        self._ignore = [str(name) for name in ignore]
        self._categorical = [str(name) for name in categorical]
        self._missing = None if missing is None or missing != missing else float(missing)
        self._format, self._decimal, self._filesystem = format, decimal, filesystem
        self._names = None if names is None else [str(name) for name in names]
        self._encoding, self._dayfirst = encoding, dayfirst
        self._feature_weights = None if feature_weights is None else [*map(float, feature_weights)]
