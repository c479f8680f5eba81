"""Reads one part through before training: its size, its columns' kinds, and all that is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidegate.train._data import column_types, libsvm
from tidegate.train._data.coding import is_text, is_time
from tidegate.train._data.inputs import READING_ERRORS, Part
from tidegate.train._data.request import BadData, Choice, Request, choose
from tidegate.train._data.totals import Totals

MAX_CATEGORIES = 10_000
NUMBERS, DATES, CATEGORIES = "numbers", "dates", "categories"


@dataclass
class Finding:
    """Columns are spelt as the part spells them."""

    part: Part
    choice: Choice = field(default_factory=lambda: Choice({}, [], set()))
    rows: int = 0
    kinds: dict[str, str] = field(default_factory=dict)
    """For the columns that hold any value."""
    values: dict[str, set[Any]] = field(default_factory=dict)
    """Of each column of categories."""
    declared: dict[str, set[Any]] = field(default_factory=dict)
    """The categories that a column's type lists, whether or not a row has them."""
    orders: dict[str, set[tuple[Any, ...]]] = field(default_factory=dict)
    """Where a column's type orders its categories: each such order."""
    timed: set[str] = field(default_factory=set)
    """The columns whose categories are dates or times."""
    types: dict[str, str] = field(default_factory=dict)
    """Of categories that are numbers."""
    queries: list[tuple[Any, Any]] = field(default_factory=list)
    """Runs of equal ids, as their ids and their first rows."""
    problems: dict[str, str] = field(default_factory=dict)
    """By column, where they are of one."""
    warnings: list[str] = field(default_factory=list)


def inspect(parts: Sequence[Part], request: Request) -> list[Finding]:
    findings = [Finding(part) for part in parts]
    for finding in findings:
        try:
            finding.part.open(request, finding.warnings)
            if finding.part.format == "libsvm":
                _read_libsvm(finding, request)
            elif finding.part.columns:
                _read(finding, request)
        except BadData as error:
            finding.problems |= {problem: problem for problem in error.args}
        except READING_ERRORS as error:
            finding.problems[""] = str(error)
    return findings


def _read_libsvm(finding: Finding, request: Request) -> None:
    """The part's columns are left at its own width, which `discover` evens out."""
    width = values = 0
    for batch in finding.part.read([]):
        if libsvm.QUERY in batch.table.column_names:
            finding.queries.append(runs(batch.table[libsvm.QUERY].to_numpy(), finding.rows))
        width, values = max(width, batch.matrix.shape[1]), values + batch.matrix.nnz
        finding.rows += batch.rows
    finding.part.widen(width, None)
    finding.part.bytes_per_row = 8 * values / max(1, finding.rows)


def _read(finding: Finding, request: Request) -> None:
    part = finding.part
    if part.is_matrix and request.roles:
        role, names = next(iter(request.roles.items()))
        raise BadData(f"it has no column {names[0]!r}, given as {role}. Give its values")
    choice = finding.choice = choose(request, part.columns, part.on_request)
    group = choice.roles.get("group", [None])[0]
    if part.is_sparse and choice.categorical:
        raise BadData("a sparse matrix cannot have categorical columns")
    if part.file is not None and part.dialect is not None:
        typed = [name for name in choice.used if name not in choice.categorical and name != group]
        finding.problems |= column_types.classify(
            part.file, part.dialect, typed, request, finding.warnings
        )
    columns = [name for name in choice.used if name not in finding.problems]
    if finding.problems and not columns:
        return
    before = dict(finding.problems)
    totals = _note_rows(finding, request, columns)
    sure, in_doubt = totals.judge()
    if in_doubt is not None:
        finding.problems["total"] = (
            f"{in_doubt} looks like a total. Delete it, or if it is none, rename or move it"
        )
    elif sure:
        part.left_out = [row.number for row in sure]
        vars(finding).update(
            vars(Finding(part, choice, problems=before, warnings=finding.warnings))
        )
        more = f", like {len(sure) - 1} more" if len(sure) > 1 else ""
        finding.warnings.append(f"{sure[0]} is a total of other rows, and is left out{more}")
        _note_rows(finding, request, columns)


def _note_rows(finding: Finding, request: Request, columns: list[str]) -> Totals:
    part, choice = finding.part, finding.choice
    group = choice.roles.get("group", [None])[0]
    places = {name: part.columns.index(name) for name in choice.categorical if part.is_matrix}
    roles = {name: role for role, names in choice.roles.items() for name in names}
    totals = Totals()
    # A total is named in the first column, which is often an id that training leaves out.
    titles = [name for name in part.columns[:1] if part.dialect and name not in choice.used]
    for batch in part.read(titles + columns):
        if part.is_matrix:
            arrays = {n: pa.array(batch.matrix[:, i], from_pandas=True) for n, i in places.items()}
        else:
            arrays = {name: batch.table[name] for name in columns}
        for name, array in arrays.items():
            if name == group:
                finding.queries.append(runs(array.to_numpy(zero_copy_only=False), finding.rows))
            elif name not in finding.problems:
                problem = _note_role(array, roles[name], finding.rows) if name in roles else None
                if problem := problem or _note_column(finding, request, name, array):
                    finding.problems[name] = problem
        if part.dialect is not None:
            totals.add({name: batch.table[name] for name in titles} | arrays)
        finding.rows += batch.rows
    return totals


def _note_role(array: Any, role: str, first_row: int) -> str | None:
    absent = pc.is_null(array, nan_is_null=not pa.types.is_dictionary(array.type))
    if (row := pc.index(absent, True).as_py()) < 0:
        return None
    return f"the {role} of data row {first_row + row + 1} is missing. Fill it in, or delete the row"


def _note_column(finding: Finding, request: Request, name: str, array: Any) -> str | None:
    """Record what the column holds, and return what is wrong with it, if anything."""
    kind, types = array.type, pa.types
    is_declared = types.is_dictionary(kind)
    if array.null_count == len(array) and not is_declared:
        return None
    kind = kind.value_type if is_declared else kind
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    is_number = any(is_it(kind) for is_it in tests)
    is_category = is_declared or name in finding.choice.categorical
    if is_time(kind) and not is_category and request.version > 1:
        finding.kinds[name] = DATES
    elif is_number and not is_category:
        finding.kinds[name] = NUMBERS
        may_be_infinite = name in finding.choice.roles.get("label_upper_bound", ())
        if types.is_floating(kind) and not may_be_infinite and _has_infinity(array):
            return f"column {name!r} holds an infinite value. Replace it, or leave its cell empty"
    elif is_number or is_text(kind) or is_time(kind):
        if array.null_count < len(array):
            finding.kinds[name] = CATEGORIES
        if request.known is None:
            return _note_categories(finding, name, array, kind)
    elif not types.is_null(kind):
        return f"column {name!r} holds {kind}. Turn it into numbers, or list it in ignore="
    return None


def _has_infinity(array: Any) -> bool:
    return bool(np.isinf(array.to_numpy(zero_copy_only=False)).any())


def _note_categories(finding: Finding, name: str, array: Any, kind: Any) -> str | None:
    stored = pa.string() if is_text(kind) or is_time(kind) else kind
    stored = pa.float64() if pa.types.is_decimal(kind) else stored

    def distinct(column: Any) -> set[Any]:
        found = pc.unique(column.cast(stored)).drop_null().to_pylist()
        return {value for value in found if value == value}

    if pa.types.is_dictionary(array.type):
        declared = finding.declared.setdefault(name, set())
        for chunk in array.chunks:
            if len(chunk.dictionary) <= MAX_CATEGORIES:
                declared |= distinct(chunk.dictionary)
                if array.type.ordered and name not in finding.choice.categorical:
                    order = tuple(chunk.dictionary.cast(stored).to_pylist())
                    finding.orders.setdefault(name, set()).add(order)
        array = pa.chunked_array([c.dictionary.cast(stored).take(c.indices) for c in array.chunks])
    if is_time(kind):
        finding.timed.add(name)
    if stored != pa.string():
        finding.types[name] = np.dtype(stored.to_pandas_dtype()).name
    values = finding.values.setdefault(name, set())
    values |= distinct(array)
    if len(values) <= MAX_CATEGORIES:
        return None
    del finding.values[name]
    return (
        f"column {name!r} has over {MAX_CATEGORIES:,} different values, too many for categories. "
        "If it is an id or free text, list it in ignore="
    )


def runs(ids: Any, first_row: int) -> tuple[Any, Any]:
    starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])
    return ids[starts], starts + first_row
