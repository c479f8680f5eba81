"""The dashboard's page as one file, with its data."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from tidegate.api import checks, lifecycle
from tidegate.api.watching import watching
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.serialization.error_text import of_exception

if TYPE_CHECKING:
    from pathlib import Path

    from tidegate.observe.cluster_view import ClusterView


def write_report(path: str | os.PathLike[str], *, at_exit: bool = False) -> None:
    """Write what the dashboard would show to one HTML file, which needs no server.

    Args:
        path: The file to write.
        at_exit: Watch from now on, and write the file when the program shuts down, also over an
            exception. It may be called before `init`. A program that is killed writes nothing:
            `tidegate run --report` covers that too.
    """
    target = writable(path)
    if not checks.flag(at_exit, "at_exit"):
        with watching() as watcher:
            view = _view_of(watcher)
            view.take_whole()
        write(target, [view])
    elif target not in _at_exit:
        _at_exit[target] = report = _AtExit(target)
        lifecycle.after_init.append(report.begin)
        lifecycle.at_end.append(report.end)
        if current.engine is not None:
            report.begin()


def _view_of(engine: Engine) -> ClusterView:
    from tidegate.observe.cluster_view import ClusterView

    view = ClusterView(engine, is_own=True)
    view.start()
    return view


class Outcome(msgspec.Struct):
    """How a program's process has ended."""

    text: str
    is_failure: bool
    error: str | None = None

    def over(self, error: str | None) -> Outcome:
        """`error` is its last traceback, or the text that it gave to `sys.exit`."""
        if error is not None:
            told = of_exception(error.encode(errors="backslashreplace").decode())
            self.error = told.summary + f"\n{told.traceback}" * ("\n" in error)
        return self


class _AtExit:
    def __init__(self, path: Path) -> None:
        from tidegate.observe import last_words

        self._path, self._pid = path, os.getpid()
        self._views: list[ClusterView] = []
        self._error: str | None = None
        atexit.register(self._exit)
        last_words.at_exit(functools.partial(setattr, self, "_error"))

    def begin(self) -> None:
        if current.engine is not None and os.getpid() == self._pid:
            self._views = [_view_of(current.engine)]

    def end(self, error: str | None) -> None:
        if self._views and os.getpid() == self._pid:
            self._views[0].end_with(self._pid, error)
            self._write(None)

    def _exit(self) -> None:
        """The program may have failed before `init`, or after `shutdown`."""
        if os.getpid() == self._pid and (self._error or not self._views):
            lifecycle.shutdown()
            self._write(Outcome("The program has ended.", bool(self._error)).over(self._error))

    def _write(self, outcome: Outcome | None) -> None:
        try:
            write(self._path, self._views, outcome)
        except OSError as problem:  # The program must shut down all the same.
            print(f"(tidegate) {problem}", file=sys.stderr)


_at_exit: dict[Path, _AtExit] = {}


def writable(path: str | os.PathLike[str]) -> Path:
    """Check now, and not after the work, that a report can be written there."""
    from pathlib import Path

    target = Path(path).expanduser().absolute()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the report a file's name in it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"There is no folder {target.parent} for the report. Make it first."
        )
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(f"You may not write {target}. Give the report another path.")
    return target


def write(path: Path, views: Sequence[ClusterView], outcome: Outcome | None = None) -> None:
    from tidegate.observe.page_file import page_file
    from tidegate.observe.sampler import choices

    pages = [view.page() | {"whole": view.whole()} for view in views]
    data = {"pages": pages, "clusters": choices(list(views)), "outcome": outcome}
    try:
        path.write_bytes(page_file(msgspec.json.encode(data))[0])
    except OSError as error:
        raise OSError(f"The report {path} could not be written: {error.strerror}.") from None
