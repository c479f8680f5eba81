"""Finds a spreadsheet's rows of sums: a total above or below the rows, and subtotals among them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidegate.train._data.coding import is_text

_WORD = r"(grand |sub-?|zwischen)?(totals?|totale|totaal|sum|summe|suma|gesamt|ergebnis|合计|合計)"
_ALONE = rf"(?i)^{_WORD}:?$"
_IN_A_NAME = rf"(?i)^{_WORD}(:| |$)| {_WORD}:?$"
_MEAN = r"(?i)^(average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|平均):?$"
_MAX_NAMED = 20_000
"""A column with more such names holds categories."""


@dataclass
class Row:
    number: int
    cells: list[Any]
    values: Any
    """Those of the columns of numbers, with 0 for an empty cell."""
    above: Any
    """By column of numbers: the sum of the plain rows above it, and how many of them are not 0."""

    def __str__(self) -> str:
        shown = [f"{c:g}" if isinstance(c, float) else str(c) for c in self.cells if c is not None]
        return f"data row {self.number + 1} ({', '.join(shown[:6])})"

    def adds_up(self, terms: Any, fewest: int) -> Any:
        """Tell for each column whether its value is the sum of `fewest` or more terms."""
        is_equal = np.isclose(self.values, terms[0], 1e-6, 0)
        return is_equal & (terms[1] >= fewest) & (self.values != 0)


class _Tally:
    """The rows that one column calls totals. The others are plain."""

    def __init__(self, above: Any) -> None:
        self.named: list[Row] = []
        self.sums = above

    def judge(self) -> tuple[list[Row], Row | None]:
        """A word is a category like any other, unless most rows that have it are sums."""
        edges = [np.zeros_like(self.sums), *(row.above for row in self.named), self.sums]
        in_doubt, evidence = None, 0
        for before, row, after in zip(edges, self.named, edges[2:], strict=False):
            spans = row.above - before, after - row.above, row.above, self.sums
            matches = max(row.adds_up(span, 1).sum() for span in spans)
            filled = np.count_nonzero(row.values)
            is_last = row is self.named[-1] and not (after - row.above).any()
            if is_last or 2 * matches >= filled:
                evidence += any(row.adds_up(span, 2).any() for span in spans)
            else:
                evidence -= 1
            if matches < filled and not (is_last and matches):
                in_doubt = in_doubt or row
        return (self.named, in_doubt) if evidence > 0 else ([], None)


class Totals:
    def __init__(self) -> None:
        self._rows = 0
        self._sums: Any = None
        self._last: Row | None = None
        self._tallies: dict[str, _Tally] = {}

    def add(self, arrays: dict[str, Any]) -> None:
        numbers = [array for array in arrays.values() if pa.types.is_floating(array.type)]
        if not arrays:
            return
        values = np.array([array.to_numpy(zero_copy_only=False) for array in numbers], np.float64)
        values = values.reshape(len(numbers), len(next(iter(arrays.values()))))
        values[~np.isfinite(values)] = 0
        if self._sums is None:
            self._sums = np.zeros((2, len(numbers)))

        def row(index: int, above: Any) -> Row:
            cells = [array[index].as_py() for array in arrays.values()]
            return Row(self._rows + index, cells, values[:, index].copy(), above)

        for name, array in arrays.items():
            if not is_text(array.type):
                continue
            tally = self._tallies.setdefault(name, _Tally(self._sums))
            if len(tally.named) > _MAX_NAMED:
                continue
            is_named = pc.match_substring_regex(array, _IN_A_NAME).fill_null(False)
            start = 0
            for index in np.flatnonzero(is_named.to_numpy(zero_copy_only=False)).tolist():
                tally.sums = tally.sums + _sums(values[:, start:index])
                tally.named.append(row(index, tally.sums))
                start = index + 1
            if tally.named:
                tally.sums = tally.sums + _sums(values[:, start:])
        self._last = row(values.shape[1] - 1, self._sums + _sums(values[:, :-1]))
        self._sums = self._last.above + _sums(values[:, -1:])
        self._rows += values.shape[1]
        self._tallies = {name: tally for name, tally in self._tallies.items() if tally.named}

    def judge(self) -> tuple[list[Row], Row | None]:
        """Return the rows that are surely totals, and one that may be."""
        sure: dict[int, Row] = {}
        for tally in self._tallies.values():
            rows, in_doubt = tally.judge() if len(tally.named) <= _MAX_NAMED else ([], None)
            if in_doubt is not None:
                return [], in_doubt
            sure |= {row.number: row for row in rows}
        last = self._last
        if last is not None and last.number not in sure and self._may_be_a_total(last, sure):
            return [], last
        return [sure[number] for number in sorted(sure)], None

    def _may_be_a_total(self, last: Row, sure: Collection[int]) -> bool:
        """It is called one and no other row is, or it holds more sums than chance would give."""
        texts = [cell for cell in last.cells if isinstance(cell, str)]
        if last.number > 1 and any(re.match(_MEAN, text) for text in texts):
            are_means = np.isclose(last.values, last.above[0] / last.number, 0.01, 0)
            if last.number - 1 in sure or (last.values.any() and are_means[last.values != 0].all()):
                return True
        is_called_so = any(re.match(_ALONE, text) for text in texts)
        numbers = [[row.number for row in tally.named] for tally in self._tallies.values()]
        return bool(
            (is_called_so and [last.number] in numbers)
            or last.adds_up(last.above, 20).any()
            or last.adds_up(last.above, 2).sum() >= max(2, len(last.values) - 1)
        )


def _sums(values: Any) -> Any:
    return np.array([values.sum(axis=1), np.count_nonzero(values, axis=1)])
