"""A dataset's pieces: files, and tables or matrices in the store. Each can read a range of rows."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

import tidegate
from tidegate.train import _csv
from tidegate.train._dataset import Dataset

_BATCH_ROWS = 16_384
_DATA_FILE = re.compile(r"\.(parquet|parq|pq|csv|tsv)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)


@dataclass
class Part:
    """`open` fills in the rest. A matrix has the columns f0, f1, and so on."""

    name: str
    filesystem: Any = None
    format: str | None = None
    ref: Any = None
    columns: list[str] = field(default_factory=list)
    is_matrix: bool = False
    is_sparse: bool = False
    bytes_per_row: float = 0.0
    """Only of a sparse matrix."""
    breaks: list[int] = field(default_factory=list)
    """The rows at which it is cheap to start reading."""
    dialect: _csv.Dialect | None = None

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, pa.ArrowException) as error:
            raise ValueError(f"{self.name} cannot be used: {str(error).rstrip('.')}.") from None

    def open(
        self, wanted: Callable[[str], bool], as_text: Callable[[str], bool], decimal: str | None
    ) -> None:
        if self.ref is not None:
            data = self._data()
            self.is_matrix, self.is_sparse = not isinstance(data, pa.Table), hasattr(data, "nnz")
            width = range(data.shape[1])
            self.columns = [f"f{i}" for i in width] if self.is_matrix else data.column_names
            self.bytes_per_row = 8 * data.nnz / max(1, data.shape[0]) if self.is_sparse else 0
            return
        with self.filesystem.open_input_file(self.name) as file:
            magic = file.read(4)
        named_parquet = self.name.lower().endswith((".parquet", ".parq", ".pq"))
        self.format = self.format or ("parquet" if named_parquet or magic == b"PAR1" else "csv")
        if not magic:
            return
        if self.format == "csv":
            self.dialect = _csv.sniff(self._stream)
            self.columns = [name for name in self.dialect.names if name]
            if self.columns:
                _csv.classify(self._stream, self.dialect, wanted, as_text, decimal)
            return
        with self._parquet() as parquet:
            index = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            self.columns = [name for name in parquet.schema_arrow.names if name not in index]
            sizes = (parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups))
            self.breaks = [0, *itertools.accumulate(sizes)]

    def read(self, columns: list[str], start: int = 0, stop: int = 1 << 62) -> Iterator[Any]:
        """Yield the rows in batches: Arrow tables of `columns`, or slices of the whole matrix."""
        at, batches = 0, self._batches(columns, start)
        if self.breaks:
            at = max(row for row in self.breaks if row <= start)
        for batch in batches:
            rows = batch.shape[0]
            for begin in range(max(start - at, 0), min(stop - at, rows), _BATCH_ROWS):
                yield batch[begin : min(begin + _BATCH_ROWS, stop - at, rows)]
            at += rows
            if at >= stop:
                return

    def _batches(self, columns: list[str], start: int) -> Iterator[Any]:
        if self.ref is not None:
            yield self._data() if self.is_matrix else self._data().select(columns)
        elif self.dialect is not None and self.columns:
            yield from _csv.tables(self._stream, self.dialect, columns)
        elif self.columns:
            groups = [index for index, end in enumerate(self.breaks[1:]) if end > start]
            with self._parquet() as parquet:
                for group in groups:
                    for batch in parquet.iter_batches(_BATCH_ROWS, [group], columns, False):
                        yield pa.Table.from_batches([batch])

    def _data(self) -> Any:
        return as_table_or_matrix(tidegate.get(self.ref))

    def _stream(self) -> Any:
        return self.filesystem.open_input_stream(self.name)

    @contextlib.contextmanager
    def _parquet(self) -> Iterator[Any]:
        with self.filesystem.open_input_file(self.name) as file:
            yield pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def as_table_or_matrix(data: Any) -> Any:
    if isinstance(data, pa.Table):
        return data
    if isinstance(data, pa.RecordBatch):
        return pa.Table.from_batches([data])
    if hasattr(data, "columns") and hasattr(data, "iloc"):
        return pa.Table.from_pandas(data.rename(columns=str), preserve_index=False, nthreads=1)
    if hasattr(data, "tocsr"):
        return data.tocsr()
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind in "biuf":
        return data
    shape = f" of {data.dtype} with shape {data.shape}" if isinstance(data, np.ndarray) else ""
    raise ValueError(
        "data must be files, a 2-D array of numbers, a DataFrame, an Arrow table or a sparse "
        f"matrix, not a {type(data).__name__}{shape}"
    )


def parts_of(dataset: Dataset) -> list[Part]:
    parts = []
    for index, source in enumerate(dataset._sources):
        if isinstance(source, str):
            filesystem, paths = _files(source, dataset._filesystem)
            parts += [Part(path, filesystem, dataset._format) for path in paths]
        else:
            is_ref = isinstance(source, tidegate.ObjectRef)
            ref = source if is_ref else tidegate.put(as_table_or_matrix(source))
            parts.append(Part(f"Source {index} of the dataset", ref=ref))
    return parts


def _files(source: str, filesystem: Any) -> tuple[Any, list[str]]:
    path = source
    if filesystem is None and "://" in source:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(source)
    elif filesystem is None:
        filesystem, path = pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(source))

    def below(folder: str, recursive: bool) -> list[str]:
        selector = pyarrow.fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
        found = (info.path for info in filesystem.get_file_info(selector) if info.is_file)
        return [name for name in found if not re.search(r"/[._]", name[len(folder) :])]

    kind = filesystem.get_file_info(path).type
    paths = [path] if kind == pyarrow.fs.FileType.File else []
    if kind == pyarrow.fs.FileType.Directory:
        paths = [name for name in below(path.rstrip("/"), True) if _DATA_FILE.search(name)]
    elif not paths and glob.has_magic(path):
        folder = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        deep = "**" in path
        paths = [
            name
            for name in below(folder, deep or "/" in path[len(folder) + 1 :])
            if fnmatch.fnmatchcase(name, path.replace("**/", "*"))
            and (deep or name.count("/") == path.count("/"))
        ]
    if not paths:
        raise FileNotFoundError(f"No Parquet or CSV file was found at {source!r}.")
    return filesystem, sorted(paths, key=_natural)


def _natural(path: str) -> list[Any]:
    """Sort part-2 before part-10."""
    return [int(text) if i % 2 else text for i, text in enumerate(re.split(r"([0-9]+)", path))]
