"""What calls have read that run at once in one process: all that any did while each one ran."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from tidegate.cache import names, reads
from tidegate.cache.watching import Watcher, unwatched


class _Part(NamedTuple):
    """For the time between two starts or ends of calls."""

    encoded: bytes
    inputs: frozenset[str]
    outputs: frozenset[str]


class OverlappingCalls:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._unbroken = watcher, contextlib.ExitStack()
        self._end: Callable[[], None] | None = None
        self._read: dict[int, set[_Part]] = {}
        self._named: dict[int, names.Named] = {}

    @unwatched()
    def enter(self, call: int, given: Any) -> None:
        if not self._read:
            self._unbroken.enter_context(self._watcher.unbroken())
        self._pause()
        self._read[call] = set()
        named = names.named_by(names.texts_in(given))
        if named.files or named.folders or named.parents:
            self._named[call] = named
        self._resume()

    @unwatched()
    def leave(self, call: int) -> bytes:
        """Return the encoded reads."""
        self._pause()
        parts = self._read.pop(call)
        self._named.pop(call, None)
        outputs = {path for part in parts for path in part.outputs}
        outputs -= {path for part in parts for path in part.inputs}
        found = [reads.decode(part.encoded) for part in parts if part.encoded]
        paths = [
            each
            for each in dict.fromkeys(path for part in found for path in part.paths)
            if not (outputs and os.path.realpath(os.fsdecode(each.path)) in outputs)
        ]
        variables = {name: value for part in found for name, value in part.variables.items()}
        self._resume()
        return reads.encode(reads.Reads(paths, variables, any(part.is_random for part in found)))

    def _pause(self) -> None:
        end, self._end = self._end, None
        self._watcher.cut(end)
        if end is not None:
            watcher = self._watcher
            part = _Part(watcher.encoded, frozenset(watcher.inputs), frozenset(watcher.outputs))
            for read in self._read.values() if any(part) else ():
                read.add(part)

    def _resume(self) -> None:
        if self._read:
            self._end = self._watcher.begin(list(self._named.values()))
        else:
            self._unbroken.close()
