"""Looks a call up, and says under which key its result is to be kept.

Equal calls share a result, unless it was drawn at random. Then the first, the second and each
further one has its own.
"""

from __future__ import annotations

import array
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from tidegate import _progress_marks
from tidegate._locks import RLock
from tidegate.cache import names, reads
from tidegate.cache.keys import Key, Keyer
from tidegate.serialization import attachments

MISSING: Any = object()
_MAX_COUNTED, _SLOTS = 250_000, 1 << 20

Get = Callable[[bytes], bytes | None]


class Repeats:
    """Counts the calls that have each key. No two with one key get the same number.

    When it is full, keys are dropped, and go on from the highest count of all that share a slot.
    """

    def __init__(self) -> None:
        self._counts: dict[bytes, int] = {}
        self._floors = array.array("Q")
        self._lock = RLock()

    def next(self, digest: bytes) -> int:
        with self._lock:
            if len(self._counts) >= _MAX_COUNTED:
                self._drop_keys()
            repeat = self._counts.get(digest) or (
                self._floors[_slot(digest)] if self._floors else 0
            )
            self._counts[digest] = repeat + 1
            return repeat

    def _drop_keys(self) -> None:
        floors = self._floors = self._floors or array.array("Q", bytes(8 * _SLOTS))
        while self._counts:
            digest, count = self._counts.popitem()
            floors[_slot(digest)] = max(floors[_slot(digest)], count)

    def forget(self, digest: bytes) -> None:
        """It has turned out not to be random."""
        with self._lock:
            self._counts.pop(digest, None)


def _slot(digest: bytes) -> int:
    return xxh3_64_intdigest(digest) % _SLOTS


class Found:
    __slots__ = ("change", "is_random", "size_bytes", "value")

    def __init__(self) -> None:
        self.value: Any = MISSING
        self.size_bytes, self.is_random = 0, False
        self.change: str | None = None
        """What the call had read, if its entry no longer holds for that."""


def look_up(
    get: Get, keyer: Keyer, key: Key, repeat: int, given: Any, known: dict[reads.Path, bool]
) -> Found:
    """`given` is the call's arguments, and `known` is for `reads.first_change`."""
    found, entry = Found(), get(key.digest)
    if entry is None and key.older is not None and (entry := get(key.older)) is not None:
        entry = None if any(names.named_by(names.texts_in(given))[:3]) else entry
    try:
        encoded, value = reads.split(entry or b"")
        if repeat and (entry is None or (encoded and reads.decode(encoded).is_random)):
            encoded, value = reads.split(get(_of_repeat(key.digest, repeat)) or b"")
        if encoded:
            read = reads.decode(encoded)
            found.is_random = read.is_random
            found.change = reads.first_change(read, keyer.outside.variables, known)
        if value and found.change is None:
            found.value = attachments.unpack(attachments.unflatten(value), key.classes.__getitem__)
            found.size_bytes = len(value)
            _progress_marks.note("resumed")
    except MemoryError:
        raise
    except Exception:  # It no longer loads, as when a library has dropped a class.
        pass
    return found


def is_random(encoded_reads: bytes) -> bool:
    return bool(encoded_reads) and reads.decode(encoded_reads).is_random


def key_for(digest: bytes, repeat: int, encoded_reads: bytes) -> bytes:
    return _of_repeat(digest, repeat) if repeat and is_random(encoded_reads) else digest


def _of_repeat(digest: bytes, repeat: int) -> bytes:
    return xxh3_128_digest(b"%s#%d" % (digest, repeat))


def references_warning(name: str) -> str:
    return (
        f"A result of {name}() is not kept, because it holds an ObjectRef or an actor's handle, "
        "which ends with its cluster. Return the value itself."
    )
