"""The files that compiled code and child processes open, in the folders that a call can name.

The kernel does not say who has opened a file. So a call may be charged with one that another has
read at the same time, which costs a needless run, and never a stale result.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator

from tidegate._os import inotify
from tidegate.cache import reads
from tidegate.cache.names import Named
from tidegate.cache.reads import Kind

_MAX_FOLDERS = 2000
_CODE = ".py", ".pyc", ".so"


class Opens:
    def __init__(self) -> None:
        self._heard: inotify.Folders | None = None
        self._watched: dict[tuple[str, bool], bool] = {}
        """By a folder and whether all below it is meant: whether that could be watched."""
        self._count = 0
        self._named: list[Named] = []
        self._is_listening = False

    def begin(self, named: list[Named], is_native: bool, goes_on: bool = False) -> None:
        self._named, self._is_listening = named, goes_on and self._is_listening
        if is_native:
            self.add(Named())

    def hint(self, named: Named) -> None:
        """Listen there too, if that can be done."""
        for path in named.files:
            self._watch(os.path.dirname(path) or ".", False)
        for folder in named.folders:
            self._watch(folder, True)

    def add(self, more: Named) -> None:
        """From now until `end`, listen."""
        self._named = [*self._named, more]
        if self._count > _MAX_FOLDERS and not self._is_listening:  # Each item has its own.
            self._heard, self._watched, self._count = None, {}, 0
        for named in self._named:
            beside = (os.path.dirname(path) for path in named.files)
            for folder in {".", *named.parents, *filter(None, beside)}:
                self._watch(folder, False)
            for folder in named.folders:
                self._watch(folder, True)
        if self._heard is not None and not self._is_listening:
            self._heard.take()
        self._is_listening = True

    def _watch(self, top: str, is_deep: bool) -> None:
        if (top, is_deep) in self._watched:
            return
        self._watched[top, is_deep], waiting = False, [top]
        with contextlib.suppress(OSError):
            self._heard = self._heard or inotify.Folders()
            for folder in waiting:  # The list grows as we walk it.
                if len(waiting) > _MAX_FOLDERS:
                    return
                below = os.scandir(folder) if is_deep else ()
                waiting += (e.path for e in below if e.is_dir() and not reads.is_ours(e.path))
            for folder in waiting:
                self._heard.add(folder)
            self._count += len(waiting)
            self._watched[top, is_deep] = True

    def end(
        self, seen: Iterable[tuple[Kind, str]], written: set[str], texts: frozenset[str]
    ) -> list[tuple[Kind, str]]:
        """Return what else counts as read, and add to `written`."""
        if not self._is_listening:
            return []
        heard = self._heard.take() if self._heard else None
        folders = {folder for named in self._named for folder in named.folders}
        found: list[tuple[Kind, str]] = [
            ("tree", each) for each in folders if heard is None or not self._watched[each, True]
        ]
        if heard is not None and (heard[0] or heard[1]):
            own = {os.path.abspath(path) for kind, path in seen if kind == "file"}
            found += _opened(heard[0] - heard[1], own, texts, {*heard[1], *written})
            written.update(heard[1])
        return found


def _opened(
    opened: set[str], own: set[str], texts: frozenset[str], written: set[str]
) -> Iterator[tuple[Kind, str]]:
    folders = {path for path in opened if os.path.isdir(path)}
    files = [
        path
        for path in opened - folders
        if not path.endswith(_CODE) and os.path.isfile(path) and not _is_anothers(path, own, texts)
    ]
    yield from (("file", path) for path in files)
    for folder in folders:  # It was listed, to find those files.
        start = os.path.join(os.path.abspath(folder), "")
        below = [
            any(os.path.abspath(p).startswith(start) for p in each) for each in (files, written)
        ]
        if start[:-1] in map(os.path.abspath, sys.path):  # Or for an import.
            below[0] = any(os.path.dirname(os.path.abspath(p)) == start[:-1] for p in files)
        if below == [True, False]:
            yield "names", folder


def _is_anothers(path: str, own: set[str], texts: frozenset[str]) -> bool:
    """Beside the call's `3.csv` lies the next item's `4.csv`. But `3_labels.csv` is its own."""
    folder, name = os.path.split(whole := os.path.abspath(path))
    if whole in own:
        return True
    suffix = os.path.splitext(name)[1]
    alike = [os.path.splitext(each)[0] for each in own if os.path.splitext(each)[1] == suffix]
    stems = [os.path.basename(each) for each in alike if os.path.dirname(each) == folder]
    is_derived = any(re.match(rf"{re.escape(stem)}[\W_]", name) for stem in stems)
    return bool(stems) and not is_derived and name not in texts
