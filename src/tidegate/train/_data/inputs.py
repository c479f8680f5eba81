"""A dataset's pieces: files, and tables or matrices in the store. Each can read a range of rows."""

from __future__ import annotations

import bisect
import codecs
import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tidegate
from tidegate.train._data import column_types, files, libsvm
from tidegate.train._data.dialect import Dialect, sniff
from tidegate.train._data.request import Request
from tidegate.train._dataset import Dataset
from tidegate.train._schema import VERSION

READING_ERRORS = (OSError, ValueError, pa.ArrowException, *files.UNPACKING_ERRORS)
_BATCH_ROWS = 16_384
_NO_END = 1 << 62
_HEAD_CHARACTERS = 1 << 20
_UNNAMED_INDEX = re.compile(r"(__index_level_\d+__)?")


@dataclass
class Batch:
    """Rows of a part: its named columns, its matrix, or for LibSVM both."""

    table: Any = None
    matrix: Any = None

    @property
    def rows(self) -> int:
        return int((self.table if self.matrix is None else self.matrix).shape[0])

    def cut(self, start: int, stop: int) -> Batch:
        if (start, stop) == (0, self.rows):
            return self
        return Batch(*(None if a is None else a[start:stop] for a in (self.table, self.matrix)))


@dataclass
class Part:
    """`open` fills in the rest. A matrix has the columns f0, f1, and so on, unless it is named."""

    name: str
    file: files.File | None = None
    format: str | None = None
    data: Any = None
    """If it is no file: a table or a matrix, or a reference to one."""
    keys: dict[str, Any] = field(default_factory=dict)
    """What the `key=value` folders in its path say."""
    on_request: list[str] = field(default_factory=list)
    """Columns only where they are asked for: keys above the dataset's folder, and a saved index."""
    columns: list[str] = field(default_factory=list)
    is_matrix: bool = False
    is_sparse: bool = False
    bytes_per_row: float = 0.0
    """Only of a sparse matrix."""
    breaks: list[int] = field(default_factory=list)
    """The rows at which it is cheap to start reading."""
    encoding: str = "utf-8"
    dialect: Dialect | None = None
    version: int = VERSION
    left_out: list[int] = field(default_factory=list)
    """A text file's rows of totals, in order. `read` numbers the rows without them."""
    _index: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except READING_ERRORS as error:
            raise ValueError(f"{self.name} cannot be used: {str(error).rstrip('.')}.") from None

    def open(self, request: Request, warnings: list[str]) -> None:
        self.version = request.version
        if self.file is None:
            self._open_stored(request.names)
            self.on_request = self._index
            return
        with self.file.open() as stream:
            magic = stream.read(4)
        named_parquet = self.name.lower().endswith((".parquet", ".parq", ".pq"))
        if magic and (
            self.format == "parquet" or (not self.format and (named_parquet or magic == b"PAR1"))
        ):
            self._open_parquet(request.names)
        elif magic:
            self._open_text(self.file, request, warnings)
        if request.version == 1 or self.is_matrix or not self.columns:
            self.keys = {}
        self.keys = {key: value for key, value in self.keys.items() if key not in self.columns}
        self.on_request = [key for key in self.on_request if key in self.keys] + self._index
        self.columns += [key for key in self.keys if key not in self.on_request]

    def _open_stored(self, names: list[str] | None) -> None:
        data = self._data()
        self.is_matrix, self.is_sparse = not isinstance(data, pa.Table), hasattr(data, "nnz")
        if not self.is_matrix:
            self._take_names(data.schema, names)
            return
        self.widen(data.shape[1], names)
        self.bytes_per_row = 8 * data.nnz / max(1, data.shape[0]) if self.is_sparse else 0

    def widen(self, width: int, names: list[str] | None) -> None:
        if names is not None and len(names) != width:
            raise ValueError(f"it has {width} columns, but names= has {len(names)}")
        self.columns = list(names or (f"f{index}" for index in range(width)))

    def _open_parquet(self, names: list[str] | None) -> None:
        self.format = "parquet"
        with self._parquet() as parquet:
            self._take_names(parquet.schema_arrow, names)
            sizes = (parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups))
            self.breaks = [0, *itertools.accumulate(sizes)]

    def _take_names(self, schema: Any, names: list[str] | None) -> None:
        """Polars and Ray Data may drop pandas' note of its index, but keep the name that it got."""
        noted = (schema.pandas_metadata or {}).get("index_columns", [])
        self._index = [n for n in schema.names if n in noted or _UNNAMED_INDEX.fullmatch(n)]
        self.columns = [name for name in schema.names if name not in self._index]
        if names not in (None, self.columns, schema.names):
            raise ValueError(
                "it names its columns itself. Leave out names=, or choose with features="
            )

    def _open_text(self, file: files.File, request: Request, warnings: list[str]) -> None:
        self.encoding = codecs.lookup(request.encoding or file.detect_encoding()).name
        try:
            with file.open_text(self.encoding) as text:
                head = text.read(_HEAD_CHARACTERS).removeprefix("\ufeff")
        except UnicodeError:
            raise ValueError(file.describe_undecodable(self.encoding)) from None
        self.format = self.format or ("libsvm" if libsvm.is_libsvm(head) else "csv")
        if self.format == "libsvm":
            self.is_matrix = self.is_sparse = True
            return
        self.dialect = sniff(head, self.encoding, request, warnings)
        self.columns = [name for name in self.dialect.names if name]

    def read(self, columns: list[str], start: int = 0, stop: int = _NO_END) -> Iterator[Batch]:
        """Yield the rows in batches: of `columns`, or slices of the whole matrix."""
        at = max((row for row in self.breaks if row <= start), default=0)
        stored = [name for name in columns if name not in self.keys] or self.columns[:1]
        for batch in self._without_totals(self._batches(stored, start)):
            rows = batch.rows
            for begin in range(max(start - at, 0), min(stop - at, rows), _BATCH_ROWS):
                yield self._with_keys(batch.cut(begin, min(begin + _BATCH_ROWS, stop - at, rows)))
            at += rows
            if at >= stop:
                return

    def _without_totals(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        at = 0
        for batch in batches:
            first, last = (bisect.bisect_left(self.left_out, row) for row in (at, at + batch.rows))
            if first == last:
                yield batch
            else:
                kept = np.delete(np.arange(batch.rows), np.array(self.left_out[first:last]) - at)
                yield Batch(batch.table.take(kept))
            at += batch.rows

    def _with_keys(self, batch: Batch) -> Batch:
        for key, value in self.keys.items():
            batch = Batch(batch.table.append_column(key, pa.repeat(value, batch.rows)))
        return batch

    def _batches(self, columns: list[str], start: int) -> Iterator[Batch]:
        if self.file is None:
            data = self._data()
            yield Batch(matrix=data) if self.is_matrix else Batch(data.select(columns))
        elif self.is_matrix:
            for table, matrix in libsvm.batches(self.file, self.encoding):
                if self.columns:
                    matrix.resize(matrix.shape[0], len(self.columns))
                yield Batch(table, matrix)
        elif self.dialect is not None and self.columns:
            yield from map(
                Batch, column_types.tables(self.file, self.dialect, columns, self.version)
            )
        elif self.columns:
            groups = [index for index, end in enumerate(self.breaks[1:]) if end > start]
            with self._parquet() as parquet:
                for group in groups:
                    for batch in parquet.iter_batches(_BATCH_ROWS, [group], columns, False):
                        yield Batch(pa.Table.from_batches([batch]))

    def _data(self) -> Any:
        is_stored = isinstance(self.data, tidegate.ObjectRef)
        return as_table_or_matrix(tidegate.get(self.data) if is_stored else self.data)

    @contextlib.contextmanager
    def _parquet(self) -> Iterator[Any]:
        assert self.file is not None
        with self.file.open() as stream:
            source = stream if isinstance(stream, pa.NativeFile) and stream.seekable() else None
            source = source or pa.BufferReader(stream.read())  # It was packed.
            yield pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)


def as_table_or_matrix(data: Any) -> Any:
    if isinstance(data, pa.Table):
        return data
    if (package := type(data).__module__.partition(".")[0]) in ("dask", "dask_expr", "modin"):
        raise ValueError(
            f"data is a {type(data).__name__} of {package}, which training does not read. Save it "
            "with to_parquet(), and give the files."
        )
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        frame = data.rename(columns=str)
        sparse = [name for name, kind in frame.dtypes.items() if kind.name.startswith("Sparse")]
        for name in sparse:  # `rename` has made a frame of our own.
            frame[name] = frame[name].sparse.to_dense()
        return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    if type(data).__module__.startswith("polars.") and hasattr(data, "lazy"):
        return _unordered(data.lazy().collect().to_arrow())
    if isinstance(data, pa.RecordBatch):
        return pa.Table.from_batches([data])
    if hasattr(data, "tocsr"):
        import scipy.sparse

        return scipy.sparse.csr_matrix(data)  # The libraries lack SciPy's newer arrays in places.
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.dtype.kind in "biuf":
        return np.asarray(data)
    shape = f" of {data.dtype} with shape {data.shape}" if isinstance(data, np.ndarray) else ""
    raise ValueError(
        "data must be files, a 2-D array of numbers, a DataFrame, an Arrow table or a sparse "
        f"matrix, not a {type(data).__name__}{shape}"
    )


def _unordered(table: Any) -> Any:
    """Polars gives every `Enum` an order, whether or not that means anything."""
    kinds = (
        pa.dictionary(kind.index_type, kind.value_type) if pa.types.is_dictionary(kind) else kind
        for kind in table.schema.types
    )
    return table.cast(pa.schema(zip(table.column_names, kinds, strict=True)))


def parts_of(dataset: Dataset, is_for_tasks: bool = True) -> list[Part]:
    parts, folders = [], []
    for index, source in enumerate(dataset._sources):
        if isinstance(source, str):
            folder, found = files.find(source, dataset._filesystem)
            parts += [Part(file.path, file, dataset._format) for file in found]
            folders.append(folder.split("/"))
        else:
            if not isinstance(source, tidegate.ObjectRef):
                source = as_table_or_matrix(source)
                source = tidegate.put(source) if is_for_tasks else source
            parts.append(Part(f"Source {index} of the dataset", data=source))
    depth = len(
        [*itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))]
    )
    on_disk = [part for part in parts if part.file is not None]
    inner = files.folder_keys(["/".join(part.name.split("/")[depth:]) for part in on_disk])
    every = files.folder_keys([part.name for part in on_disk])
    for part, own, keys in zip(on_disk, inner, every, strict=True):
        part.keys, part.on_request = keys, [key for key in keys if key not in own]
    return parts
