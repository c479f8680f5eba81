"""Why each function's results were last computed again, for `tidegate cache why`."""

from __future__ import annotations

import collections
import contextlib
import os
import time
import weakref

import msgspec
from xxhash import xxh3_64_hexdigest

from tidegate.cache.keys import Keyer

FOLDER = "tidegate-reasons"
NEW = "there was no result for these arguments"
_VERSION = 1
_MAX_REASONS = 20
_OTHERS = "other files or variables have changed"


class Record(msgspec.Struct):
    function: str
    parts: dict[str, str]
    """What its key was made of, when a result was last computed."""
    reasons: dict[str, int] = {}
    at: float = 0.0
    version: int = _VERSION


def _read(path: str) -> Record | None:
    try:
        with open(path, "rb") as file:
            record = msgspec.json.decode(file.read(), type=Record)
    except (OSError, ValueError):
        return None
    return record if record.version == _VERSION else None


def records_in(cache: str) -> list[Record]:
    folder = os.path.join(cache, FOLDER)
    paths = (
        [os.path.join(folder, name) for name in os.listdir(folder)] if os.path.isdir(folder) else []
    )
    found = [record for path in paths if path.endswith(".json") and (record := _read(path))]
    return sorted(found, key=lambda record: -record.at)


class Reasons:
    """Counts them for one function, as one map or binding has it."""

    def __init__(self, cache: str, keyer: Keyer) -> None:
        self._path = os.path.join(
            cache, FOLDER, f"{xxh3_64_hexdigest(_text(keyer.name).encode())}.json"
        )
        self.counts: collections.Counter[str] = collections.Counter()
        parts = {_text(label): part for label, part in keyer.parts.items()}
        self._record = Record(_text(keyer.name), parts, self.counts)
        self._of_a_miss: str | None = None
        self.close = weakref.finalize(self, _write, self._path, self._record, os.getpid())

    def note(self, change: str | None) -> None:
        """`change` is what the call had read. With None, its key was not found."""
        if self._of_a_miss is None:
            before, now = (
                getattr(_read(self._path), "parts", self._record.parts),
                self._record.parts,
            )
            changed = sorted(label for label in now if before.get(label, now[label]) != now[label])
            changed = changed or sorted(before.keys() ^ now.keys())
            verb = "has" if len(changed) == 1 else "have"
            self._of_a_miss = f"{', '.join(changed[:5])} {verb} changed" if changed else NEW
        reason = self._of_a_miss if change is None else f"{_text(change)} has changed"
        if reason not in self.counts and len(self.counts) >= _MAX_REASONS:
            reason = _OTHERS
        self.counts[reason] += 1
        if self.counts[reason] == 1:
            _write(self._path, self._record, os.getpid())

    def commonest_change(self) -> str | None:
        return next((reason for reason, _ in self.counts.most_common() if reason != NEW), None)


def _text(given: str) -> str:
    return given.encode(errors="backslashreplace").decode()


def _write(path: str, record: Record, pid: int) -> None:
    if not record.reasons or pid != os.getpid():
        return
    record.at, part = time.time(), f"{path}.{os.urandom(4).hex()}"
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        with open(os.open(part, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(msgspec.json.encode(record))
        os.replace(part, path)
    except OSError:  # The disk is full, and the results matter more.
        with contextlib.suppress(OSError):
            os.unlink(part)
