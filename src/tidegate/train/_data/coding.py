"""Turns columns into the floats that a library takes: numbers, days, and categories' codes."""

from __future__ import annotations

import decimal
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidegate.train._schema import Schema

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def is_text(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def is_time(kind: Any) -> bool:
    return bool(pa.types.is_temporal(kind) and not pa.types.is_interval(kind))


def number_in(text: str) -> int | float | None:
    """Return the number that a category's text spells. Whole ones keep all their digits."""
    text = re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", text)
    if not _NUMBER.fullmatch(text):
        return None
    exact = decimal.Decimal(text)
    return int(exact) if exact == exact.to_integral_value() else float(exact)


def _plain(column: Any) -> Any:
    column = pa.array(column, from_pandas=True) if isinstance(column, np.ndarray) else column
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def numbers(column: Any) -> Any:
    """Return a column as floats, with NaN for missing. Dates and times are in days."""
    column = _plain(column)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if is_time(column.type):
        ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
        # In two parts, so that the result does not depend on the unit.
        days, rest = np.divmod(ticks.fill_null(0).to_numpy(), int(_PER_DAY[column.type.unit]))
        found = days + rest / _PER_DAY[column.type.unit]
        return np.where(column.is_null().to_numpy(zero_copy_only=False), np.nan, found)
    if not pa.types.is_floating(column.type):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)


class Categories:
    """Gives the code of each value of a column, and NaN for what is unknown."""

    def __init__(self, known: list[Any], version: int, is_uncoded: bool = False) -> None:
        self._codes = {value: code for code, value in enumerate(known)}
        self._is_text, self._is_uncoded = isinstance(known[0], str), is_uncoded
        self._version = version
        if version == 1 and not self._is_text:  # Then, whole numbers were compared as floats.
            self._codes = {float(value): code for value, code in reversed(self._codes.items())}
        if version > 1 and self._is_text:  # A spreadsheet makes 1234 of the postcode 01234.
            spelt = [(number_in(text), code) for text, code in self._codes.items()]
            by_number = {number: code for number, code in spelt if number is not None}
            self._codes |= by_number if len(by_number) == len(spelt) else {}

    def __call__(self, column: Any) -> Any:
        column = _plain(column)
        if pa.types.is_null(column.type):
            return np.full(len(column), np.nan)
        if self._is_text or is_time(column.type):
            column = column.cast(pa.large_string())
        elif self._is_uncoded and not is_text(column.type):
            return numbers(column)
        elif pa.types.is_decimal(column.type) or pa.types.is_float16(column.type):
            column = column.cast(pa.float64())
        coded = pc.dictionary_encode(column)
        codes = pa.array(map(self._code, coded.dictionary.to_pylist()), pa.float64())
        return codes.take(coded.indices).to_numpy(zero_copy_only=False)

    def _code(self, value: Any) -> Any:
        if isinstance(value, str) and value not in self._codes:
            value = {"true": 1, "false": 0}.get(value.lower(), number_in(value))
        if self._is_uncoded or value is None:
            return None if value is None else float(value)
        return self._codes.get(float(value) if self._version == 1 and not self._is_text else value)


class Coder:
    """Codes the features and the label of batches for one schema."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._categories = {
            index: Categories(schema.categories[name], schema.version, name in schema.uncoded)
            for index, name in enumerate(schema.features)
            if name in schema.categories
        }
        self.label = Categories(list(schema.classes), 1) if schema.classes else numbers

    def table(self, columns: list[Any]) -> Any:
        """Code the features from their columns."""
        coded = [self._categories.get(i, numbers)(column) for i, column in enumerate(columns)]
        is_wide = self._schema.float64 and not all(map(_fits_float32, coded))
        x = np.empty((len(coded[0]), len(coded)), np.float64 if is_wide else np.float32)
        with np.errstate(over="ignore"):
            np.stack(coded, axis=1, out=x, casting="same_kind")
        return self._checked(x)

    def matrix(self, matrix: Any) -> Any:
        """LightGBM itself keeps a matrix's precision only if its type is float64."""
        is_wide = self._schema.float64 and matrix.dtype == np.float64
        with np.errstate(over="ignore"):
            x = matrix.astype(np.float64 if is_wide else np.float32)
        for index, categories in self._categories.items():
            x[:, index] = categories(np.ascontiguousarray(matrix[:, index]))
        if hasattr(x, "nnz"):
            x.sum_duplicates()
            return self._checked(x)
        return self._checked(np.ascontiguousarray(x))

    def _checked(self, x: Any) -> Any:
        schema, is_sparse = self._schema, hasattr(x, "nnz")
        values = x.data if is_sparse else x
        if schema.missing is not None:
            with np.errstate(over="ignore"):
                is_missing = values == np.float32(schema.missing)
            is_missing |= values == np.float64(schema.missing)
            if not is_sparse:
                is_missing[:, list(self._categories)] = False
            values[is_missing] = np.nan
        if (is_infinite := np.isinf(values)).any():
            places = np.unique(x.indices[is_infinite] if is_sparse else np.nonzero(is_infinite)[1])
            shown = ", ".join(repr(schema.features[index]) for index in places[:20])
            raise ValueError(
                f"there is an infinite value, or one beyond float32, in column {shown}"
            )
        return x


def _fits_float32(values: Any) -> bool:
    with np.errstate(over="ignore"):
        return values.itemsize <= 4 or np.array_equal(values.astype(np.float32), values, True)
