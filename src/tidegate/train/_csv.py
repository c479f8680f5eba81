"""CSV files as people save them: finds their dialect and header, and reads their numbers."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

Opener = Callable[[], Any]

_HEAD_BYTES = 1 << 20
_EMPTY = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "<na>"])
_EMPTY_AMONG_NUMBERS = pa.array(["?", "-", "--", "\u2013", "\u2014", "none"])
_TRUTHS = pa.array(["false", "true"])
_SPACES = "[ '\u00a0\u202f\u2019]"
_PATTERN = r"^[+-]?((\d+|[1-9]\d{{0,2}}((\{0}|{2})\d{{3}})+)(\{1}\d*)?|\{1}\d+|inf)(e[+-]?\d+)?$"
_NUMBER = {".": _PATTERN.format(",", ".", _SPACES), ",": _PATTERN.format(".", ",", _SPACES)}
_DRESSED_UP = r"^[^\w]*\d[\d.,\s]*[^\w]*$"


@dataclass
class Dialect:
    encoding: str
    delimiter: str
    skipped_lines: int
    names: list[str]
    decimal: str = "."
    numeric: set[str] = field(default_factory=set)


def _encoding(opener: Opener) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with opener() as stream:
        chunk = stream.read(_HEAD_BYTES)
        if chunk.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in chunk[:2]:
            return "utf-16-le" if chunk[0] else "utf-16-be"
        if b"\0" in chunk[:1000]:
            raise ValueError("it is neither Parquet nor text. Save it as CSV")
        try:
            while chunk:
                decoder.decode(chunk)
                chunk = stream.read(_HEAD_BYTES)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8"


def _header(text: str, delimiter: str) -> tuple[int, int, list[str]]:
    """Return how many rows agree in width, the lines up to the header's end, and the header."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows = []
    try:
        for row in itertools.islice(reader, 200):
            if any(map(str.strip, row)) and not (len(row) == 1 and row[0].startswith("#")):
                rows.append((reader.line_num, row))
    except csv.Error:
        pass
    widths = Counter(len(row) for _, row in rows if len(row) > 1).most_common(1)
    width, agreeing = widths[0] if widths else (1, 0)
    rows = [(line, row) for line, row in rows if len(row) == width]
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
    # A spreadsheet pads a title with empty cells, and a header has few.
    for (line, row), count in zip(rows, filled, strict=True):
        if count >= min(max(filled), max(2, width * 0.6)) and row[0] != "sep=":
            return agreeing, line, row
    return 0, 0, []


def sniff(opener: Opener) -> Dialect:
    encoding = _encoding(opener)
    with opener() as stream:
        text = stream.read(_HEAD_BYTES).decode(encoding, "ignore").removeprefix("\ufeff")

    def merit(delimiter: str) -> tuple[bool, int, int]:
        agreeing, _, header = _header(text, delimiter)
        return len(header) > 1 and not _looks_like_data(header), agreeing, len(header)

    delimiter = max(";\t|,", key=merit)
    _, skipped, header = _header(text, delimiter)
    if _looks_like_data(header):
        raise ValueError(f"its first row, {header[:6]}, holds numbers. Add a row of column names")
    return Dialect(encoding, delimiter, skipped, [" ".join(name.split()) for name in header])


def _looks_like_data(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    return sum(bool(re.fullmatch(r"[+-]?\d*[.,]\d+|-\d+", cell)) for cell in cells) * 3 > len(cells)


def _texts(opener: Opener, dialect: Dialect) -> Iterator[dict[str, Any]]:
    """Yield batches of the named columns, as trimmed text, without blank rows."""
    slots = [str(index) for index in range(len(dialect.names))]
    with opener() as stream:
        try:
            batches = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_HEAD_BYTES,
                    skip_rows=dialect.skipped_lines,
                    column_names=slots,
                    encoding=dialect.encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=_on_odd_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(slots, pa.string())),
            )
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error) or "Could not skip" in str(error):
                return
            raise
        for batch in batches:
            columns = [pc.utf8_trim_whitespace(column) for column in batch.columns]
            filled = pc.not_equal(pc.binary_join_element_wise(*columns, ""), "")
            named = zip(dialect.names, columns, strict=True)
            yield {name: column.filter(filled) for name, column in named if name}


def _on_odd_row(row: Any) -> str:
    return "skip" if not row.text.strip(" \t,;|\x1a") or row.text.startswith("#") else "error"


def _blanked(column: Any, empty: Any) -> Any:
    return pc.if_else(pc.is_in(pc.utf8_lower(column), empty), None, column)


def _number_texts(column: Any) -> Any:
    column = _blanked(_blanked(pc.utf8_lower(column), _EMPTY), _EMPTY_AMONG_NUMBERS)
    truths = pc.index_in(column, _TRUTHS).cast(pa.string())
    return pc.replace_substring(pc.coalesce(truths, column), "\u2212", "-")


def _plain_numbers(column: Any) -> Any:
    try:
        return pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def classify(
    opener: Opener,
    dialect: Dialect,
    wanted: Callable[[str], bool],
    as_text: Callable[[str], bool],
    decimal: str | None,
) -> None:
    """Read the whole file, and fill in which columns are numbers and how those are written."""
    numbers: Counter[str] = Counter()
    words: Counter[str] = Counter()
    odd: dict[str, str] = {}
    rules_out: dict[str, dict[str, str]] = {".": {}, ",": {}}
    with_comma: dict[str, str] = {}
    for batch in _texts(opener, dialect):
        for name, column in batch.items():
            if not wanted(name) or as_text(name):
                continue
            if name in rules_out[","] and (plain := _plain_numbers(column)) is not None:
                numbers[name] += len(plain) - plain.null_count
                continue
            values = _number_texts(column).drop_null()
            fits = {mark: pc.match_substring_regex(values, _NUMBER[mark]) for mark in ".,"}
            is_number = pc.or_(*fits.values())
            others = values.filter(pc.invert(is_number))
            dressed = pc.sum(pc.match_substring_regex(others, _DRESSED_UP)).as_py() or 0
            numbers[name] += len(values) - len(others) + dressed
            words[name] += len(others) - dressed
            _note(odd, name, others)
            _note(
                with_comma, name, values.filter(pc.and_(is_number, pc.match_substring(values, ",")))
            )
            for mark in ".,":
                _note(rules_out[mark], name, values.filter(pc.and_not(is_number, fits[mark])))
    for name, value in odd.items():
        if numbers[name] > words[name]:
            raise ValueError(
                f"column {name!r} holds numbers, but also {value!r}. Mend that, or list the "
                "column in categorical= or ignore="
            )
    dialect.numeric = {n for n in dialect.names if wanted(n) and not as_text(n) and n not in odd}

    def example(found: dict[str, str]) -> str | None:
        return next((f"{v!r} in {n!r}" for n, v in found.items() if n in dialect.numeric), None)

    against = {mark: example(rules_out[mark]) for mark in ".,"}
    possible = [mark for mark in decimal or ".," if not against[mark]]
    if not possible:
        shown = " and ".join(filter(None, against.values()))
        raise ValueError(f"its numbers do not all have one decimal mark: see {shown}")
    if len(possible) == 2 and example(with_comma) and dialect.delimiter != ";":
        raise ValueError(f"{example(with_comma)} can be read in two ways. Give decimal='.' or ','")
    dialect.decimal = possible[-1] if example(with_comma) else possible[0]


def _note(examples: dict[str, str], name: str, values: Any) -> None:
    if len(values):
        examples.setdefault(name, values[0].as_py())


def tables(opener: Opener, dialect: Dialect, columns: list[str]) -> Iterator[Any]:
    for batch in _texts(opener, dialect):
        yield pa.table({name: _typed(batch[name], name, dialect) for name in columns})


def _composed(column: Any) -> Any:
    """Spell each accented letter as one character, as some systems save two."""
    if pc.all(pc.string_is_ascii(column)).as_py() is not False:
        return column
    coded = column.dictionary_encode()
    texts = [unicodedata.normalize("NFC", text) for text in coded.dictionary.to_pylist()]
    return pa.array(texts).take(coded.indices)


def _typed(column: Any, name: str, dialect: Dialect) -> Any:
    if name not in dialect.numeric:
        return _composed(_blanked(column, _EMPTY))
    if dialect.decimal == "." and (plain := _plain_numbers(column)) is not None:
        return plain
    thousands = "," if dialect.decimal == "." else r"\."
    bare = pc.replace_substring_regex(_number_texts(column), f"{thousands}|{_SPACES}", "")
    return pc.replace_substring(bare, ",", ".").cast(pa.float64())
