"""What a call sees of its caller's process: folder, environment, path, command line and settings.

A worker starts with the environment and the path that its driver had at `init`, or on another host
with that host's. So of these two, only the changes since then are sent.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from os import getcwd
from typing import Any, NamedTuple

from tidegate._import_hooks import when_imported
from tidegate.engine import current
from tidegate.usercode import peeks, settings

_SET_FOR_WORKERS = (b"_NUM_THREADS", b"POLARS_MAX_THREADS")


class Process(NamedTuple):
    folder: str | None = None
    variables: dict[bytes, bytes | None] = {}  # noqa: RUF012
    front: tuple[str, ...] = ()
    back: tuple[str, ...] = ()
    """The folders that were added to `sys.path`, before and after the first that it had."""
    argv: list[str] | None = None
    filters: list[settings.Filter] = []  # noqa: RUF012
    settings: dict[str, bytes] = {}  # noqa: RUF012
    """By module, the pickle of what `Setting.get` gave."""


class _Start(NamedTuple):
    variables: dict[bytes, bytes]
    path: list[str]


_start: _Start | None = None


def start() -> _Start:
    """Call this as a driver connects. A worker does so before its first call."""
    global _start
    if _start is None:
        _notice_variables()
        _start = _Start(_variables(), _absolute_path())
    return _start


def forget() -> None:
    global _start, _applied, _taken, _folder, _enforced
    _start, _applied, _taken, _folder, _enforced = None, b"", Process(), "", None
    _seen.clear()
    _kept_variables.clear()
    _fixed.cache_clear()


def _variables() -> dict[bytes, bytes]:
    """To go through `os.environ` takes a hundred times as long, which a new actor would notice."""
    return dict(getattr(os.environ, "_data", None) or os.environb)


def _differing(one: dict[bytes, bytes], other: dict[bytes, bytes]) -> set[bytes]:
    return set() if one == other else {name for name, _ in one.items() ^ other.items()}


def _absolute_path() -> list[str]:
    entries = (entry for entry in sys.path if isinstance(entry, str))
    folders = (each if each.startswith("/") else os.path.abspath(each) for each in entries)
    return list(dict.fromkeys(folders))


# In a caller

_latest = b""
_folder: str | None = ""
_path: list[str] = []
_argv: list[str] = []
_filters: list[Any] = []
_recursion_limit = _module_count = 0
_seen: dict[str, tuple[Callable[[Any], Any], Any, Any, bytes]] = {}
"""By name, each loaded library's getter, its module, its settings, and their pickle."""
_peeks: list[tuple[Callable[[], Any], Any]] = []


def note_change() -> None:
    """Have the next `latest` return another object, whether or not it is equal."""
    global _folder, _latest
    _folder, _latest = "", b""


@functools.cache
def _notice_variables() -> None:
    """To compare the environment at each call would take longer than all the rest."""

    def noticed(change: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(change)
        def change_and_notice(*args: Any) -> None:
            global _folder
            change(*args)
            _folder = ""

        return change_and_notice

    os.putenv, os.unsetenv = noticed(os.putenv), noticed(os.unsetenv)


def latest(with_libraries: bool = True) -> bytes:
    """Return the pickled `Process`, which is the same object for as long as nothing changes."""
    try:
        if (
            getcwd() != _folder
            or sys.path != _path
            or sys.argv != _argv
            or warnings.filters != _filters
            or sys.getrecursionlimit() != _recursion_limit
        ):
            return _take()
    except OSError:  # The folder was deleted.
        return _take()
    if with_libraries:
        if len(sys.modules) != _module_count:
            return _take()
        for peek, value in _peeks:
            if peek() != value:
                return _take()
    return _latest


def _take() -> bytes:
    global _latest, _folder, _path, _argv, _filters, _recursion_limit, _module_count, _seen
    first, path = start(), _absolute_path() if (folder := _own_folder()) else []
    _folder, _path, _argv, _filters = folder, sys.path[:], sys.argv[:], list(warnings.filters)
    _recursion_limit, _module_count = sys.getrecursionlimit(), len(sys.modules)
    names = sorted(_differing(now := _variables(), first.variables))
    split = next((at for at, each in enumerate(path) if each in first.path), 0)
    _seen = dict(_read_settings())
    _peeks[:] = [peeks.peek_at(name, *seen[:3]) for name, seen in _seen.items()]
    taken = pickle.dumps(
        Process(
            folder,
            {name: now.get(name) for name in names},
            tuple(path[:split]),
            tuple(each for each in path[split:] if each not in first.path),
            _argv,
            settings.described(_filters),
            {name: seen[3] for name, seen in _seen.items()},
        )
    )
    if taken != _latest:
        _latest = taken
    return _latest


def _own_folder() -> str | None:
    try:
        return getcwd()
    except OSError:
        return None


def _read_settings() -> Iterator[tuple[str, Any]]:
    from tidegate.serialization.pickler import dumps

    for name, module, value in settings.of_loaded(settings.BY_MODULE):
        known = _seen.get(name)
        if known is None or known[1] is not module or known[2] != value:
            known = settings.BY_MODULE[name].get, module, copy.deepcopy(value), dumps(value)
        yield name, known


# In a worker

_applied = b""
_taken = Process()
_enforced: str | None = None
"""The folder that each call starts in."""
_kept_variables: set[bytes | None] = set()
"""Those that an initializer has set. None stands for the folder."""


def note_own_settings() -> None:
    """In a fork server: its workers need not set those that they are born with."""
    global _taken
    own = {name: seen[3] for name, seen in _read_settings()}
    _taken = Process(filters=settings.described(warnings.filters), settings=own)


def apply(encoded: bytes) -> None:
    """Change what differs from the last caller's. What calls have changed otherwise stays."""
    global _applied, _taken
    if encoded != _applied:
        if current.is_inline():
            pickled = pickle.loads(encoded).settings
            return settings.set_for_this_thread({n: pickle.loads(p) for n, p in pickled.items()})
        start()
        before, _taken, _applied = _taken, pickle.loads(encoded), encoded
        _change(before, _taken, _fixed() | _kept_variables)
    elif _enforced is not None:
        try:
            if getcwd() == _enforced:
                return
        except OSError:
            pass
        _enter(_enforced)


@functools.cache
def _fixed() -> frozenset[bytes | None]:
    """Return what the `runtime_env` and tidegate have set for this worker."""
    if current.engine is None:
        return frozenset()
    context: Any = current.engine.context()
    names: set[bytes | None] = set(map(os.fsencode, context.runtime_env.get("env_vars", ())))
    names.update(name for name in start().variables if name.endswith(_SET_FOR_WORKERS))
    names.update([b"CUDA_VISIBLE_DEVICES"] if context.gpu_ids else ())
    names.update([None] if context.runtime_env.get("working_dir") else ())
    return frozenset(names)


def _change(before: Process, wanted: Process, fixed: frozenset[bytes | None]) -> None:
    global _enforced
    first = start()
    _enforced = None
    if None not in fixed and wanted.folder is not None:
        _enter(wanted.folder)
    for name in {name for name, _ in before.variables.items() ^ wanted.variables.items()} - fixed:
        _set_variable(name, wanted.variables.get(name, first.variables.get(name)))
    if (before.front, before.back) != (wanted.front, wanted.back):
        _add_to_path(wanted, keeps_first=None in fixed)
    if wanted.argv is not None and wanted.argv != before.argv:
        sys.argv[:] = wanted.argv
    if wanted.filters != before.filters:
        settings.set_filters(before.filters, wanted.filters)
    for module, pickled in wanted.settings.items():
        if pickled != before.settings.get(module):
            _set_settings(module)


def _enter(folder: str) -> None:
    global _enforced
    try:
        os.chdir(folder)
        _enforced = getcwd()
    except OSError:  # This host does not have it.
        _enforced = None


def _set_variable(name: bytes, value: bytes | None) -> None:
    if value is None:
        os.environb.pop(name, None)
    else:
        os.environb[name] = value
    if name == b"TZ":
        time.tzset()


def _add_to_path(wanted: Process, keeps_first: bool) -> None:
    """A folder that has left the caller's path stays, since modules may have come from it."""
    rest = [each for each in sys.path if each not in wanted.front and each not in wanted.back]
    sys.path[:] = [*rest[:keeps_first], *wanted.front, *rest[keeps_first:], *wanted.back]
    importlib.invalidate_caches()


def _set_settings(name: str) -> None:
    if name in sys.modules:
        _set_on_module(name, sys.modules[name])
    else:
        when_imported(name, functools.partial(_set_on_module, name))


def _set_on_module(name: str, module: Any) -> None:
    if (pickled := _taken.settings.get(name)) is not None:
        settings.BY_MODULE[name].set(module, pickle.loads(pickled))


@contextlib.contextmanager
def importing_again() -> Iterator[None]:
    """The caller has run these imports too, and what it made of their effects prevails."""
    count = len(sys.modules)
    variables = _variables() if current.engine and current.engine.name == "embedded" else {}
    yield
    if len(sys.modules) != count and _applied:
        for name, value in variables.items() - _variables().items():
            _set_variable(name, value)
        for module in _taken.settings:
            _set_settings(module)
        settings.set_filters([], _taken.filters)
        apply(_applied)


@contextlib.contextmanager
def keeping_changes() -> Iterator[None]:
    """What an initializer sets stays, whatever callers have."""
    global _enforced
    folder, variables = _own_folder(), _variables()
    try:
        yield
    finally:
        _kept_variables.update(_differing(variables, _variables()))
        if _own_folder() != folder:
            _kept_variables.add(None)
            _enforced = None


@contextlib.contextmanager
def undoing_changes() -> Iterator[None]:
    """For a task that runs others in its own process, while it waits for them."""
    global _applied, _taken, _enforced
    own, as_called, path = latest(), (_applied, _taken, _enforced), sys.path[:]
    try:
        yield
    finally:
        if (now := latest()) != own:
            _taken = pickle.loads(own)
            _change(pickle.loads(now), _taken, frozenset())
            sys.path[:] = path
        _applied, _taken, _enforced = as_called
