"""Finds from a CSV file's first lines what separates its cells, and which row is its header."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tidegate.train._data.columns import key_of
from tidegate.train._data.dates import Order
from tidegate.train._data.request import Request

Row = tuple[int, list[str]]
"""The number of a record's last line, and its cells."""

ASK_FOR_NAMES = "If the file has no header, give its columns' names="
_HEAD_ROWS, _MAX_COMMENTS = 200, 5000
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


@dataclass
class Dialect:
    encoding: str
    delimiter: str
    """A space stands for any run of spaces and tabs."""
    skipped_lines: int
    names: list[str]
    """Empty for a column that has none."""
    is_padded: bool = False
    """Whether spaces stand before quotes or between cells, which Arrow's reader cannot skip."""
    decimal: str = "."
    date_order: Order = "day"
    numeric: set[str] = field(default_factory=set)
    dates: set[str] = field(default_factory=set)
    may_repeat_header: bool = False
    """As where files were joined end to end."""


def records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[Row]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((reader.line_num, cells) for cells in reader)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_comment(cells: list[str]) -> bool:
    """A row may begin with `#1023` or `#N/A`, but not with `# `, and it has further cells."""
    is_alone = not any(map(str.strip, cells[1:]))
    return bool(re.match(r"#(?![A-Z/0]+[!?]?$)" if is_alone else r"#+(\s|$)", cells[0]))


def _head(text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    comments = 0
    try:
        for line, cells in records(io.StringIO(text, newline=""), delimiter):
            if any(map(str.strip, cells)) and not re.fullmatch(r"sep=.?", delimiter.join(cells)):
                rows.append((line, cells))
                comments += comments == len(rows) - 1 < _MAX_COMMENTS and is_comment(cells)
            if len(rows) == _HEAD_ROWS + comments:
                break
    except csv.Error:  # Reading the rows will say where.
        pass
    return rows


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """Return the commonest number of cells above 1, and how many rows have it."""
    widths = Counter(len(c) for _, c in reversed(rows) if len(c) > 1 and not is_comment(c))
    return widths.most_common(1)[0] if widths else (1, 0)


def _filled(cells: list[str]) -> int:
    """Count the cells up to the last that holds anything: a spreadsheet pads a title."""
    return max(index for index, cell in enumerate(cells) if cell.strip()) + 1


def _named_header(rows: list[Row], expected: set[str]) -> int | None:
    """Return the place of the row that holds most of the expected names, if any holds one."""
    width, _ = _usual_width(rows)

    def merit(place: int) -> tuple[int, bool, int, bool]:
        cells = rows[place][1]
        named = len(expected.intersection(map(key_of, cells)))
        return named, abs(len(cells) - width) <= 1, _filled(cells), not is_comment(cells)

    # Up to the second row of the usual width that has numbers: a header may have some too.
    numeric = (i for i, (_, c) in enumerate(rows) if len(c) == width and any(map(is_number, c)))
    end = next(itertools.islice(numeric, 1, None), min(len(rows), 50))
    best = max(range(end), key=merit, default=None)
    return best if best is not None and merit(best)[0] else None


def _first_full_row(rows: list[Row], width: int) -> int | None:
    """Return the place of the first row that is no title or comment."""
    places = [i for i, (_, cells) in enumerate(rows) if len(cells) == width]
    plain = [i for i in places if not is_comment(rows[i][1])] or places
    enough = min(max((_filled(rows[i][1]) for i in plain), default=0), max(2, width * 0.6))
    return next((i for i in plain if _filled(rows[i][1]) >= enough), None)


def _likely_header(rows: list[Row]) -> int | None:
    width, _ = _usual_width(rows)
    place = _first_full_row(rows, width)
    if place and any(map(is_number, rows[place][1])):
        above = rows[place - 1][1]  # R leaves out a name, and NumPy writes the names as a comment.
        is_whole = _filled(above) >= max(2, width - 1) and len(above) <= width + 1
        if is_whole and not any(map(is_number, above)):
            return place - 1
    return place


def _choose_delimiter(text: str, request: Request) -> str:
    expected = set(map(key_of, request.expected))

    def merit(delimiter: str) -> tuple[bool, bool, bool, int, int]:
        rows = _head(text, delimiter)
        width, agreeing = _usual_width(rows)
        if request.names is not None:
            return width == len(request.names), True, True, agreeing, width
        named, likely = _named_header(rows, expected), _likely_header(rows)
        has_words = likely is not None and not all(map(is_number, rows[likely][1]))
        return named is not None, width > 1 and has_words, width > 1, agreeing, width

    best = max(";\t|,", key=merit)
    (fits, _, is_table, *_), rows = merit(best), _head(text, " ")
    # A single column of text has spaces too, but not as many in each row, or numbers between.
    width, agreeing = _usual_width(rows)
    is_regular = width > 1 and agreeing > len(rows) / 2 and any(map(is_number, rows[-1][1]))
    is_better = merit(" ")[0] > fits or not (fits or is_table)
    return " " if is_regular and is_better else best


def sniff(text: str, encoding: str, request: Request, warnings: list[str]) -> Dialect:
    delimiter = _choose_delimiter(text, request)
    rows = _head(text, delimiter)
    mark = re.escape(delimiter)
    unquoted = re.sub(f'(?<![^{mark}\\r\\n])"[^"]*(""[^"]*)*"?', "", text)
    is_padded = delimiter == " " or bool(re.search(f'{mark} +"', unquoted))
    skipped, names = 0, []
    if rows and request.names is not None:
        skipped, names = _lines_above_data(rows, request.names), request.names
    elif rows:
        place = _named_header(rows, set(map(key_of, request.expected)))
        if place is None:
            place = _likely_header(rows) or 0
            _check_is_header(rows[place][1], rows[place + 1 :], warnings)
        skipped, below = rows[place][0], rows[place + 1 :]
        names = _aligned(rows[place][1], below, _may_be_row_names(text, skipped, below, delimiter))
        names = [" ".join(name.split()) for name in names]
    may_repeat = request.version > 1 and len([n for n in names if n and not is_number(n)]) > 1
    return Dialect(encoding, delimiter, skipped, names, is_padded, may_repeat_header=may_repeat)


def _may_be_row_names(text: str, skipped: int, rows: list[Row], delimiter: str) -> bool:
    """Tell R's row names from the first half of a cell, as of 1,5 or New York without quotes."""
    firsts = [cells[0] for _, cells in rows if not is_comment(cells)]
    lines = itertools.islice(io.StringIO(text, newline=""), skipped, None)
    is_quoted = next(filter(str.strip, lines), "").startswith('"')
    are_counted = firsts == [str(number + 1) for number in range(len(firsts))]
    return len(set(firsts)) == len(firsts) > 1 and (is_quoted or are_counted or delimiter == "\t")


def _aligned(header: list[str], rows: list[Row], has_row_names: bool) -> list[str]:
    """Return a name for each cell of the rows, where the header is one longer or shorter."""
    body = [cells for _, cells in rows if not is_comment(cells)]
    widths = {len(cells) for cells in body[:-1] or body}  # The last may have been cut off.
    if widths == {len(header) - 1} and not header[-1].strip():
        return header[:-1]
    if widths != {len(header) + 1}:
        return header
    if not any(cells[-1].strip() for cells in body):
        return [*header, ""]
    return ["", *header] if has_row_names else header


def _heads_numbers(header: list[str], rows: list[Row]) -> bool:
    """Say whether some word in it stands above a column of numbers."""
    body = [cells for _, cells in rows if len(cells) == len(header)]
    return any(
        re.search(r"[^\W\d]", name)
        and name.strip().lower() not in ("na", "n/a", "nan", "null", "none", "\\n", "#n/a")
        and not is_number(name)
        and sum(is_number(cells[index]) for cells in body) > len(body) / 2
        for index, name in enumerate(header)
    )


def _check_is_header(header: list[str], rows: list[Row], warnings: list[str]) -> None:
    if not any(map(is_number, header)) or _heads_numbers(header, rows):
        return
    cells = [cell.strip() for cell in header if cell.strip()]
    if len(cells) < 3 or cells != [str(number) for number in range(len(cells))]:
        raise ValueError(f"its first row, {header[:6]}, holds numbers. {ASK_FOR_NAMES}")
    warnings.append(f"its first row, 0, 1, 2 and so on, is taken for a header. {ASK_FOR_NAMES}")


def _lines_above_data(rows: list[Row], names: list[str]) -> int:
    place = _first_full_row(rows, len(names))
    if place is None:
        raise ValueError(f"it has {_usual_width(rows)[0]} columns, but names= has {len(names)}")
    line, cells = rows[place]
    is_repeated = list(map(key_of, cells)) == list(map(key_of, names))
    if is_repeated or (not any(map(is_number, cells)) and _heads_numbers(cells, rows[place + 1 :])):
        return line
    # A row with numbers is data, however few of its cells are filled.
    titles = itertools.takewhile(
        lambda row: is_comment(row[1]) or not any(map(is_number, row[1])), rows[:place]
    )
    return max((line for line, _ in titles), default=0)
