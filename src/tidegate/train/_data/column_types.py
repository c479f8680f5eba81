"""Decides which columns of a CSV file are numbers, dates or text, and reads them as those."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tidegate.train._data import dates, delimited
from tidegate.train._data.dialect import Dialect
from tidegate.train._data.files import File
from tidegate.train._data.request import Request

_EMPTY_OF_1 = ["", "na", "n/a", "#n/a", "nan", "null", "<na>"]
_EMPTY = {1: pa.array(_EMPTY_OF_1), 2: pa.array([*_EMPTY_OF_1, "\\n", "(null)", "<null>"])}
_NO_NUMBER_OF_1 = [*_EMPTY_OF_1, "?", "-", "--", "\u2013", "\u2014", "none"]
_NO_NUMBER_SINCE_2 = [".", "n.a.", "n.a", "#na", "-nan", "nat", "nil", "missing", "0000-00-00"]
_NO_NUMBER = {
    1: pa.array(_NO_NUMBER_OF_1),
    2: pa.array([*_NO_NUMBER_OF_1, *_EMPTY[2].to_pylist(), *_NO_NUMBER_SINCE_2]),
}
"""What stands for a missing value, by the schema's version: in any column, and among numbers."""

_TRUTHS = pa.array(["false", "true"])
_SPACES = "[ '\u00a0\u202f\u2019]"
_PATTERN = r"^[+-]?((\d+|[1-9]\d{{0,2}}((\{0}|{2})\d{{3}})+)(\{1}\d*)?|\{1}\d+|inf)(e[+-]?\d+)?$"
_NUMBER = {".": _PATTERN.format(",", ".", _SPACES), ",": _PATTERN.format(".", ",", _SPACES)}
_AMOUNT = r"[^\w]*\d[\d.,\s\x{a0}\x{202f}]*[^\w]*"
_CURRENCY = "(usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|czk|brl|rub|us\\$|r\\$|kr|zł)"
_DRESSED_UP = {
    1: r"^[^\w]*\d[\d.,\s]*[^\w]*$",
    2: rf"^({_CURRENCY}?{_AMOUNT}{_CURRENCY}?|#(div/0!|value!|ref!|name\?|num!|null!)|#{{3,}})$",
}
"""Cells that are meant as numbers, but are none. A spreadsheet's errors are among them."""
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*(\s\D{1,8}|[kmc]?m|[km]g|[kmgt]b|ms|°[cf])")
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|(nov|dec)(ember)?)"
)
_WITH_ORDER = re.compile(
    rf".*\b\d\d?:\d\d(:\d\d\b.*| ?[ap]m)?|(19|20)\d\d[-/](0[1-9]|1[0-2])|\d\d?/(19|20)\d\d"
    rf"|(\w+,? )?(\d\d?[- ]?)?{_MONTH}[-, ]*(\d\d?,? )?\d\d(\d\d)?"
    r"|[+-]?(\d+(_\d{3})*(\.\d+)?[kmb]?|\d\.\d+d[+-]\d+)"
)
"""Dates, times and numbers in spellings that may also be names, and so are left as they are."""
_FEW = 8
_WAY_OUT = "Mend that, or list the column in categorical= or ignore="


@dataclass
class _Tally:
    """What the cells of one column hold. Examples are by what they show."""

    numbers: int = 0
    dates: int = 0
    days: set[str] = field(default_factory=set)
    words: int = 0
    some_numbers: set[Any] = field(default_factory=set)
    some_words: set[str] = field(default_factory=set)
    examples: dict[str, str] = field(default_factory=dict)

    def note(self, what: str, cells: Any, where: Any = None) -> None:
        if what not in self.examples and len(
            cells := cells if where is None else cells.filter(where)
        ):
            self.examples[what] = cells[0].as_py()

    def add(self, cells: Any, version: int) -> None:
        if (plain := _plain_numbers(cells)) is not None:
            has_points = pc.any(pc.match_substring(cells, ".")).as_py()
            if "not ," in self.examples or not has_points:
                self.numbers += len(plain) - plain.null_count
                self.some_numbers.update(_some(cells.filter(plain.is_valid()), self.some_numbers))
                self.note("whole", cells, pc.utf8_is_digit(cells))
                return
        texts = _number_texts(cells, version)
        cells, texts = cells.filter(texts.is_valid()), texts.drop_null()
        fits = {mark: pc.match_substring_regex(texts, _NUMBER[mark]) for mark in ".,"}
        is_number = pc.or_(*fits.values())
        numbers = cells.filter(is_number)
        self.numbers += len(numbers)
        self.some_numbers.update(_some(numbers, self.some_numbers))
        self.note("number", numbers)
        self.note("whole", numbers, pc.utf8_is_digit(numbers))
        self.note("comma", numbers, pc.match_substring(numbers, ","))
        self.note("point", numbers, pc.match_substring(numbers, "."))
        self.note("round", numbers, pc.match_substring_regex(numbers, r"\.\d\d0$"))
        for mark in ".,":
            self.note(f"not {mark}", cells, pc.and_not(is_number, fits[mark]))
        if len(others := cells.filter(pc.invert(is_number))):
            self._add_others(others, version)

    def _add_others(self, cells: Any, version: int) -> None:
        if version > 1:
            days = dates.days_in(cells)
            self.days.update(pc.unique(days).drop_null().to_pylist())
            self.dates += len(days) - days.null_count
            self.note("date", cells, days.is_valid())
            cells = cells.filter(days.is_null())
        is_dressed = pc.match_substring_regex(pc.utf8_lower(cells), _DRESSED_UP[version])
        self.numbers += is_dressed.true_count
        self.words += len(cells) - is_dressed.true_count
        self.some_words.update(_some(cells.filter(pc.invert(is_dressed)), self.some_words))
        self.note("odd", cells)

    def problem(self, version: int) -> str | None:
        """Say what keeps a column that is meant as numbers or dates from being read so."""
        examples = self.examples
        if self.dates > self.numbers + self.words > 0:
            return f"holds dates, but also {examples.get('odd') or min(self.some_numbers)!r}"
        odd = examples.get("odd") or examples.get("date")
        if odd is not None and self.numbers > self.words + self.dates:
            return f"holds numbers, but also {odd!r}"
        if version == 1 or not self.words:
            return None
        has_fractions = "point" in examples or "comma" in examples
        varied = len(self.some_numbers) >= (3 if has_fractions else _FEW)
        if varied and len(self.some_words) < 3:  # Their own word for a missing value.
            return f"holds numbers, but also {odd!r}"
        if self._has_a_unit() and len(self.some_words) >= _FEW:
            return f"holds numbers with a unit, such as {odd!r}"
        return None

    def _has_a_unit(self) -> bool:
        units = {(found := _WITH_UNIT.fullmatch(w.lower())) and found[1] for w in self.some_words}
        return len(units) == 1 and None not in units

    def may_have_an_order(self) -> bool:
        """Say whether its categories may be meant as numbers, dates or times."""
        spelt = [_WITH_ORDER.fullmatch(word.lower()[:60]) for word in self.some_words]
        return len(spelt) > 1 and (all(spelt) or self._has_a_unit())


def _some(cells: Any, seen: set[Any]) -> list[Any]:
    return [] if len(seen) >= _FEW else list(pc.unique(cells)[: 4 * _FEW].to_pylist())


def _blanked(cells: Any, empty: Any) -> Any:
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), empty), None, cells)


def _number_texts(cells: Any, version: int) -> Any:
    cells = _blanked(pc.utf8_lower(cells), _NO_NUMBER[version])
    truths = pc.index_in(cells, _TRUTHS).cast(pa.string())
    return pc.replace_substring(pc.coalesce(truths, cells), "\u2212", "-")


def _plain_numbers(cells: Any) -> Any:
    try:
        return pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def classify(
    file: File, dialect: Dialect, columns: list[str], request: Request, warnings: list[str]
) -> dict[str, str]:
    """Read the whole file, and fill in which of `columns` are numbers or dates, and how written.

    Return what is wrong, by column.
    """
    tallies = {name: _Tally() for name in columns if name in dialect.names}
    places = {name: dialect.names.index(name) for name in tallies}
    spans_lines, rows, blank, hash_marks = False, 0, None, set()
    for batch in delimited.columns(file, dialect):
        for name, tally in tallies.items():
            tally.add(batch[places[name]], request.version)
        joined = pc.binary_join_element_wise(*batch, "")
        spans_lines = spans_lines or pc.any(pc.match_substring_regex(joined, "[\r\n]")).as_py()
        hash_marks |= delimited.hash_marks(batch[0])
        filled = delimited.is_filled(batch)
        if blank is None and filled.false_count:
            blank = rows + pc.index(filled, False).as_py()
        rows += filled.true_count
    if spans_lines or hash_marks:
        delimited.check_rows(file, dialect, hash_marks)
    if request.to_predict and blank is not None and blank < rows:
        warnings.append(f"data row {blank + 1} has only empty cells. Such rows get no prediction")
    found = {name: tally.problem(request.version) for name, tally in tallies.items()}
    problems = {name: f"column {name!r} {why}. {_WAY_OUT}" for name, why in found.items() if why}
    warnings += [
        f"column {name!r} is read as categories, with no order, though {min(tally.some_words)!r} "
        "looks like a number, date or time. Write it plainly, or list the column in categorical="
        for name, tally in tallies.items()
        if request.version > 1 and name not in problems and tally.may_have_an_order()
    ]
    clean = {n: t for n, t in tallies.items() if n not in problems and "odd" not in t.examples}
    numeric = {name: tally for name, tally in clean.items() if not tally.dates}
    dated = {name: tally for name, tally in clean.items() if tally.dates and not tally.numbers}
    dialect.numeric, dialect.dates = set(numeric), set(dated)
    if doubt := _choose_decimal(dialect, numeric, request):
        problems |= dict.fromkeys(numeric, doubt)
    try:
        dialect.date_order = dates.choose_order(
            {n: t.days for n, t in dated.items()}, request.dayfirst
        )
    except ValueError as error:
        problems |= dict.fromkeys(dated, str(error))
    return problems


def _example(tallies: dict[str, _Tally], what: str, beside: str | None = None) -> str | None:
    having = (
        (n, t.examples) for n, t in tallies.items() if {what, beside or what} <= {*t.examples}
    )
    return next((f"{examples[what]!r} in {name!r}" for name, examples in having), None)


def _choose_decimal(dialect: Dialect, tallies: dict[str, _Tally], request: Request) -> str | None:
    against = {mark: _example(tallies, f"not {mark}") for mark in ".,"}
    possible = [mark for mark in request.decimal or ".," if not against[mark]]
    if not possible:
        shown = " and ".join(filter(None, against.values()))
        return f"its numbers do not all have one decimal mark: see {shown}"
    comma = _example(tallies, "comma")
    if dialect.delimiter == ";":
        doubt = (comma or _example(tallies, "point")) if request.version > 1 else None
    else:  # Whoever writes 1.200 as a fraction does not write 870 without one.
        doubt = comma or (_example(tallies, "round", "whole") if dialect.delimiter != "," else None)
    if len(possible) == 2 and doubt and (request.version > 1 or doubt == comma):
        return f"{doubt} can be read in two ways. Give decimal='.' or ','"
    dialect.decimal = possible[-1] if comma else possible[0]
    return None


def tables(file: File, dialect: Dialect, columns: list[str], version: int) -> Iterator[Any]:
    for batch in delimited.columns(file, dialect):
        filled = delimited.is_filled(batch)
        cells = {name: batch[dialect.names.index(name)].filter(filled) for name in columns}
        yield pa.table({name: _typed(cells[name], name, dialect, version) for name in columns})


def _composed(cells: Any) -> Any:
    """Spell each accented letter as one character, as some systems save two."""
    if pc.all(pc.string_is_ascii(cells)).as_py() is not False:
        return cells
    coded = cells.dictionary_encode()
    texts = [unicodedata.normalize("NFC", text) for text in coded.dictionary.to_pylist()]
    return pa.array(texts).take(coded.indices)


def _typed(cells: Any, name: str, dialect: Dialect, version: int) -> Any:
    if name in dialect.dates:
        return dates.parse(cells, dialect.date_order)
    if name not in dialect.numeric:
        return _composed(_blanked(cells, _EMPTY[version]))
    if dialect.decimal == "." and (plain := _plain_numbers(cells)) is not None:
        return plain
    thousands = "," if dialect.decimal == "." else r"\."
    bare = pc.replace_substring_regex(_number_texts(cells, version), f"{thousands}|{_SPACES}", "")
    return pc.replace_substring(bare, ",", ".").cast(pa.float64())
