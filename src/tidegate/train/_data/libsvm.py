"""LibSVM files: a label, perhaps a query, and `index:value` pairs on each line."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tidegate.train._data.files import File

LABEL, QUERY = "label", "qid"
_LINE = re.compile(r"[-+\d.eE]+(\s+qid:\d+)?(\s+\d+:[^\s:]+)*")
_BATCH_LINES = 16_384


def is_libsvm(head: str) -> bool:
    lines = [text for line in head.splitlines()[:100] if (text := line.partition("#")[0].strip())]
    first = next((line for line in lines if not re.fullmatch(r"[-+\d.eE]+", line)), "")
    return bool(_LINE.fullmatch(first))


def batches(file: File, encoding: str) -> Iterator[tuple[Any, Any]]:
    """Yield tables of labels and queries, and matrices as wide as their highest index.

    An index is its feature's number as it stands, as in both libraries' own readers.
    """
    with file.open_text(encoding) as text:
        for first in itertools.count(1, _BATCH_LINES):
            if not (lines := list(itertools.islice(text, _BATCH_LINES))):
                return
            try:
                x, label, query = _parsed(lines)
            except (ValueError, OverflowError):
                raise ValueError(_first_fault(lines, first)) from None
            if len(query) not in (0, len(label)):
                raise ValueError("only some of its lines have a qid. Give one to all, or to none")
            yield pa.table({LABEL: label} | ({QUERY: query} if len(query) else {})), x


def _parsed(lines: list[str]) -> Any:
    from sklearn.datasets import load_svmlight_file

    data = "\n".join(line.strip("\ufeff\x1a\r\n") for line in lines).encode()
    return load_svmlight_file(io.BytesIO(data), zero_based=True, query_id=True)


def _first_fault(lines: list[str], first: int) -> str:
    for number, line in enumerate(lines, first):
        try:
            _parsed([line])
        except (ValueError, OverflowError) as error:
            return f"line {number}, {line.strip()[:60]!r}, is not LibSVM: {error}"
    return "it is not LibSVM"
