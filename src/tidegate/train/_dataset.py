"""Says where the data is and which column is what. It reads nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal

ROLES = ("label", "weight", "margin", "group")


class Dataset:
    """Rows to train on, evaluate on or predict for.

    Args:
        source: Parquet or CSV as a file, folder, glob, URI or list of them; a NumPy array, pandas
            DataFrame, Arrow table or SciPy sparse matrix; or references to those.
        label: A column's name, or the values: an array, or references to arrays. Text labels
            are numbered in sorted order.
        weight: Likewise. With `group`, a group has the weight of its first row.
        margin: Likewise, or with several classes a list of names or a 2-D array.
        group: Likewise, each row's query id. A query's rows must be adjacent.
        features: The columns to use, in this order. By default all others, as the first file
            orders them.
        ignore: Columns not to use.
        categorical: Columns of numbers to treat as categories. Text always is.
        missing: A number that stands for a missing value, besides NaN and empty cells.
        format: "parquet" or "csv". By default each file's first bytes decide.
        decimal: "." or ",", for CSV files that leave it in doubt.
        filesystem: A pyarrow file system in which to look for `source`.
    """

    _may_lack_ignored = False

    def __init__(
        self,
        source: Any,
        label: Any = None,
        *,
        weight: Any = None,
        margin: Any = None,
        group: Any = None,
        features: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        missing: float | None = None,
        format: Literal["parquet", "csv"] | None = None,
        decimal: Literal[".", ","] | None = None,
        filesystem: Any = None,
    ) -> None:
        if format not in (None, "parquet", "csv"):
            raise ValueError(f"format must be 'parquet' or 'csv', not {format!r}.")
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
        for name, names in (
            ("features", features),
            ("ignore", ignore),
            ("categorical", categorical),
        ):
            if isinstance(names, str):
                raise TypeError(f"{name} takes a list of columns. Write [{names!r}].")
        sources = list(source) if isinstance(source, list | tuple) else [source]
        self._sources = [os.fspath(s) if isinstance(s, os.PathLike) else s for s in sources]
        if not self._sources:
            raise ValueError("The dataset's list of sources is empty.")
        given = zip(ROLES, (label, weight, margin, group), strict=True)
        self._roles = {role: value for role, value in given if value is not None}
        self._features = None if features is None else [str(name) for name in features]
        self._ignore = [str(name) for name in ignore]
        self._categorical = [str(name) for name in categorical]
        self._missing = None if missing is None or missing != missing else float(missing)
        self._format, self._decimal, self._filesystem = format, decimal, filesystem
