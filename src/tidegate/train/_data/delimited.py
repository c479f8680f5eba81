"""Splits a CSV file into cells of text, and finds the quote that has swallowed rows."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tidegate.train._data.dialect import Dialect, is_comment, is_number, records
from tidegate.train._data.files import File

_BLOCK_BYTES = 1 << 20
_BLOCK_ROWS = 8192


def columns(file: File, dialect: Dialect) -> Iterator[list[Any]]:
    """Yield batches of all columns, as trimmed text."""
    try:
        for batch in (_by_python if dialect.is_padded else _by_arrow)(file, dialect):
            batch = [pc.utf8_trim_whitespace(column) for column in batch]
            yield _without_headers(batch, dialect.names) if dialect.may_repeat_header else batch
    except (ValueError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise ValueError(file.describe_undecodable(dialect.encoding)) from None
        check_rows(file, dialect)
        raise ValueError(str(error)) from None


def _without_headers(batch: list[Any], names: list[str]) -> list[Any]:
    is_header = pa.scalar(True)
    for cells, name in zip(batch[::-1], names[::-1], strict=True):
        if name:
            is_header = pc.and_(is_header, pc.equal(pc.utf8_ltrim(cells, "\ufeff"), name))
            if not is_header.true_count:
                return batch
    return [cells.filter(pc.invert(is_header)) for cells in batch]


def is_filled(batch: list[Any]) -> Any:
    """Say of each row whether it counts. In a single column, an empty cell is a missing value."""
    if len(batch) == 1:
        return pc.is_valid(batch[0])
    return pc.not_equal(pc.binary_join_element_wise(*batch, ""), "")


def hash_marks(firsts: Any) -> set[bool]:
    """Of the cells that begin with `#`, as comments do, say whether a space follows it."""
    marked = firsts.filter(pc.starts_with(firsts, "#"))
    return set(pc.unique(pc.starts_with(marked, "# ")).to_pylist())


def _can_be_skipped(cells: list[str]) -> bool:
    return not "".join(cells).strip(" \t,;|\x1a") or is_comment(cells)


def _by_arrow(file: File, dialect: Dialect) -> Iterator[list[Any]]:
    slots = [str(index) for index in range(len(dialect.names))]
    is_utf8 = dialect.encoding in ("ascii", "utf-8", "utf-8-sig")

    def skip_or_fail(row: Any) -> str:
        return "skip" if _can_be_skipped(row.text.split(dialect.delimiter)) else "error"

    with file.open() as stream:
        try:
            batches = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_BLOCK_BYTES,
                    skip_rows=dialect.skipped_lines,
                    column_names=slots,
                    encoding="utf8" if is_utf8 else dialect.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=skip_or_fail,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(slots, pa.string())),
            )
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error) or "Could not skip" in str(error):
                return
            raise
        yield from (batch.columns for batch in batches)


def _by_python(file: File, dialect: Dialect) -> Iterator[list[Any]]:
    width = len(dialect.names)
    with file.open_text(dialect.encoding) as text:
        lines = itertools.islice(_without_mark(text), dialect.skipped_lines, None)
        found = (cells for _, cells in records(lines, dialect.delimiter))
        rows = (cells for cells in found if len(cells) == width or not _can_be_skipped(cells))
        while batch := list(itertools.islice(rows, _BLOCK_ROWS)):
            if {len(cells) for cells in batch} != {width}:
                raise ValueError("its rows differ in length")
            yield [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]


def _without_mark(lines: Iterator[str]) -> Iterator[str]:
    return itertools.chain([next(lines, "").removeprefix("\ufeff")], lines)


def check_rows(file: File, dialect: Dialect, marks: Collection[bool] = ()) -> None:
    """Raise an error with the line of the first row that is not whole. It is slow.

    `marks` are the `hash_marks` of the whole rows. A line that begins as those do is no comment.
    """
    width, first = len(dialect.names), dialect.skipped_lines + 1
    pending: list[str] = []

    def remembered(line: str) -> str:
        pending.append(line)
        return line

    with file.open_text(dialect.encoding, "replace") as text:
        lines = map(remembered, itertools.islice(text, dialect.skipped_lines, None))
        try:
            for _, cells in records(lines, dialect.delimiter):
                if len(pending) > 1 and _are_rows(pending, dialect):
                    break
                is_like_rows = pending[0].startswith("#") and pending[0].startswith("# ") in marks
                is_no_row = _can_be_skipped(cells) and not is_like_rows
                if len(cells) != width and not is_no_row:
                    raise ValueError(
                        f"Expected {width} columns, but line {first} has {len(cells)}: "
                        f"{pending[0].strip()[:80]!r}. Mend or delete it"
                    )
                first += len(pending)
                pending.clear()
            else:
                return
        except csv.Error:  # A cell past Python's limit, which a long text may be too.
            if not _are_rows(pending[:-1], dialect):
                return
    raise ValueError(
        f"a quote in line {first}, {pending[0].strip()[:80]!r}, is not closed there, so rows would "
        "be merged. Delete it, or write it twice within a quoted cell"
    )


def _are_rows(lines: list[str], dialect: Dialect) -> bool:
    """Say whether the lines of one record are rather rows, which a stray quote has joined."""
    try:
        list(records(lines, dialect.delimiter, strict=True))
    except csv.Error as error:
        if "limit" not in str(error) and not lines[-1].rstrip().endswith('"'):
            return True
    unquoted = (line.replace('"', "") for line in lines if line.strip())
    rows = [cells for _, cells in records(unquoted, dialect.delimiter)]
    if len(rows) < 2 or any(len(cells) < len(dialect.names) for cells in rows):
        return False
    return any(all(is_number(cells[i]) for cells in rows) for i in range(-len(dialect.names), 1))
