"""In a worker: notes what a call reads as it runs.

Python's audit events tell of files, folders and child processes, and wrappers of the rest. What
compiled code opens is seen in two other ways: a file counts if the call was given its name, and
`opens.py` hears of those in the folders that it was given. What a call writes is its output.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from tidegate import _libraries
from tidegate.cache import names, reads
from tidegate.cache.opens import Opens
from tidegate.cache.reads import Kind
from tidegate.cache.retained import Retained
from tidegate.usercode import generators

_NOT_INPUTS = "/proc/", "/sys/", "/dev/", "/run/"
_NOT_THE_CALLS = "<frozen importlib", "<frozen zipimport"
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_OF_ONE_RUN = re.compile(
    r"TIDEGATE_\w+|RAY_\w+|TMPDIR|TE?MP|PYTEST_CURRENT_TEST|\w+_THREADS|CUDA_VISIBLE_DEVICES"
).fullmatch
_OF_ONE_LOGIN = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|HOSTNAME|(SSH|XDG|DBUS|TERM|TMUX|SLURM)\w*"
).fullmatch
"""These count only for code that names them, and not for a copy of the whole environment."""
_STARTS = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.exec": 1, "os.system": 0}
"""Where each event has the command."""
_CHANGES = {"os.remove": (0,), "os.mkdir": (0,), "os.rmdir": (0,), "os.rename": (0, 1)}


class Outside(NamedTuple):
    """What the caller tells of a function, and of itself."""

    name: str
    variables: dict[bytes, bytes]
    """Digests of the caller's, which a later caller's are compared with."""
    named: names.Named
    """What the function's code and globals name."""
    is_native: bool
    """It reaches a library, or another task, that may open files behind Python's back."""
    asks_for_times: bool
    """Its code names a file's time, which then counts as content does."""


class Seen:
    def __init__(self) -> None:
        self.paths: dict[tuple[Kind, str], bytes] = {}
        """With each file's stamp as it was opened."""
        self.written: set[str] = set()
        self.opened: set[str] = set()
        """Those that Python has opened to read. Who changes one natively may be somebody else."""
        self.appended: set[str] = set()
        """Open both to read and to append, and so an output only if it has changed."""
        self.handed: set[str] = set()
        self.variables: set[str] = set()
        self.commands: list[str] = []
        self.is_random = False

    def add(self, kind: Kind, path: str) -> None:
        if (kind, path) not in self.paths and not path.startswith(_NOT_INPUTS):
            self.paths[kind, path] = reads.stamp_of(path) if kind == "file" else b""


_seen: Seen | None = None
_watcher: Watcher | None = None


class Watcher:
    """For the calls of one function."""

    def __init__(self, outside: Outside) -> None:
        _hook()
        self._outside, self._opens = outside, Opens()
        self._retained = Retained(outside.name)
        self._folder = ""
        self._carried: Seen | None = None
        self.lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.is_on_a_loop = False
        """Then no frame marks where a call begins, and what is in doubt counts as its own."""
        self.encoded = b""
        """What the last call has read."""
        self.inputs: set[str] = set()
        self.outputs: set[str] = set()
        """Its files, by their real paths."""

    def follow(self, function: Any) -> None:
        self._retained.follow(function)

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_setup: bool = False
    ) -> Any:
        """With `is_setup`, what it reads counts for all later calls."""
        given = names.named_by(names.texts_in((args, kwargs, is_setup and function)))
        end = self.begin([given], is_setup)
        try:
            return function(*args, **kwargs)
        finally:
            end()

    def begin(self, given: list[names.Named], is_setup: bool = False) -> Callable[[], None]:
        """Watch until the function that this returns is called."""
        global _seen, _watcher
        named, seen, self.encoded = [*given, self._outside.named], self._carried or Seen(), b""
        self._folder, module_count = _getcwd(), len(sys.modules)
        for each in named:
            for path in each.files:
                seen.add("file", path)
        self._opens.begin(named, self._outside.is_native, goes_on=self._carried is not None)
        states, argv = self._random_states(), sys.argv
        outer, _seen, _watcher, sys.argv = (_seen, _watcher), seen, self, _Arguments(argv)

        def end() -> None:
            global _seen, _watcher
            sys.argv = argv
            if self._carried is None:
                _seen, _watcher = outer
            self._finish(seen, states, module_count, is_setup)

        return end

    @contextlib.contextmanager
    def unbroken(self) -> Iterator[None]:
        """On a loop, for the time in which ends and beginnings alternate. Threads go on reading."""
        global _seen, _watcher
        if not self.is_on_a_loop:
            self.is_on_a_loop, self.lock = True, threading.RLock()
        argv = sys.argv
        outer, _seen, _watcher, sys.argv = (_seen, _watcher), Seen(), self, _Arguments(argv)
        try:
            yield
        finally:
            (_seen, _watcher), self._carried, sys.argv = outer, None, argv

    def cut(self, end: Callable[[], None] | None) -> None:
        """Inside `unbroken`: end one part. What comes from now on belongs to the next."""
        global _seen
        with self.lock:
            _seen = self._carried = Seen()
        if end is not None:
            end()

    def _random_states(self) -> list[Any]:
        sources = [source.get_state() for source in generators.process_wide()]
        sources.append(generators.drawn_on_gpus())
        return [*map(generators.comparable, sources), *self._retained.random_states()]

    def _finish(self, seen: Seen, states: list[Any], module_count: int, is_setup: bool) -> None:
        written = {os.path.realpath(path) for path in seen.written}
        inputs = {os.path.realpath(path) for path in seen.opened - seen.appended} - written
        for kind, path in self._opens.end(seen.paths, seen.written, self._outside.named.texts):
            seen.add(kind, path)
        grown = (p for p in seen.appended if reads.is_edited(p, seen.paths.get(("file", p), b"")))
        written |= {os.path.realpath(path) for path in (*seen.written, *grown)} - inputs
        self.inputs, self.outputs = inputs, written
        for _, path in list(seen.paths) if self._outside.asks_for_times else ():
            seen.add("times", path)
        paths = [
            _as_it_was(kind, path, stamp)
            for (kind, path), stamp in seen.paths.items()
            if not (written and os.path.realpath(path) in written)
        ]
        for command in seen.commands:  # A child has all variables, and a shell may be told of some.
            seen.variables.update(re.findall(r"\$\{?(\w+)", command))
        known = self._outside.variables
        wanted = (os.fsencode(name) for name in seen.variables if not _OF_ONE_RUN(name))
        is_random = seen.is_random or states != self._random_states()
        own = reads.Reads(paths, {name: known.get(name, b"") for name in wanted}, is_random)
        has_imported = len(sys.modules) != module_count
        self.encoded = reads.encode(self._retained.with_earlier(own, has_imported, is_setup))

    # Events

    def path_of(self, given: Any) -> str:
        """A path is kept as it was given, unless the call has moved to another folder."""
        path = os.fsdecode(given)
        if not os.path.isabs(path) and (folder := _getcwd()) != self._folder:
            return os.path.relpath(os.path.join(folder, path), self._folder)
        return path

    def note_handed(self, seen: Seen, text: str) -> None:
        """The call has come by this text as it ran, and compiled code may be about to open it."""
        if not self._outside.is_native or text in seen.handed:
            return
        seen.handed.add(text)
        with unwatched():
            if os.path.expanduser(text) != os.path.expanduser("~"):
                named = names.named_by([(self.path_of(os.path.expanduser(text)), False)])
                self._opens.hint(named)
                for path in named.files:
                    seen.add("file", path)

    def note_database(self, seen: Seen, name: Any) -> None:
        path = os.fsdecode(name)
        if path.startswith("file:"):
            path = urllib.parse.unquote(urllib.parse.urlsplit(path).path)
        for each in (path, f"{path}-wal") if path not in ("", ":memory:") else ():
            seen.add("file", self.path_of(each))
            seen.opened.add(self.path_of(each))

    def note_open(self, seen: Seen, given: Any, mode: str | None, flags: int) -> None:
        path, mode = self.path_of(given), mode or ""
        if flags & _WRITES and not ("+" in mode and ("r" in mode or "a" in mode)):
            seen.written.add(path)
        else:
            seen.add("file", path)
            (seen.appended if "a" in mode else seen.opened).add(path)

    def note_command(self, seen: Seen, command: Any) -> None:
        parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
        texts = [os.fsdecode(part) for part in parts]
        words = {
            word for text in texts for word in (text, *re.split(r"""[\s=<>|;&'"(),]+""", text))
        }
        named = names.named_by((word, False) for word in words)
        for path in named.files:
            seen.add("file", self.path_of(path))
        self._opens.add(named)
        seen.commands += texts


def _as_it_was(kind: Kind, path: str, stamp: bytes) -> reads.Path:
    now = reads.look_at(kind, path)
    if stamp and reads.is_edited(path, stamp):  # Somebody has changed it as the call ran.
        return reads.Path(kind, now.path, b"", b"changed")
    return now


def _is_the_calls(depth: int) -> bool:
    """Say whether an event is neither part of an import or a traceback, nor the engine's own."""
    frame: Any = sys._getframe(depth + 1)
    file = (
        frame.f_back if frame.f_code.co_filename.endswith("tokenize.py") else frame
    ).f_code.co_filename
    if file.startswith(_NOT_THE_CALLS) or file.endswith("linecache.py") or _inside.is_set:
        return False
    has_a_root = _watcher is None or not _watcher.is_on_a_loop
    # Our frames lie beneath the call's. One that lies above them is the call's use of the engine.
    is_ours = _libraries.is_our_file(file) or frame.f_globals.get("__name__", "").startswith("ray.")
    if is_ours or (frame.f_code.co_name == "<module>" and _is_librarys(frame.f_code)):
        return False
    while (frame := frame.f_back) is not None and frame.f_code is not Watcher.run.__code__:
        was_ours, is_ours = is_ours, _libraries.is_our_file(frame.f_code.co_filename)
        code = frame.f_code
        if (was_ours and not is_ours and has_a_root) or (
            code.co_name == "<module>" and _is_librarys(code)
        ):
            return False
    return True


def _is_librarys(code: CodeType) -> bool:
    return os.path.isabs(code.co_filename) and _libraries.is_library_file(code.co_filename)


class _Inside(threading.local):
    is_set = False


_inside = _Inside()


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    seen, watcher = _seen, _watcher
    if seen is None or event not in _EVENTS or watcher is None or not _is_the_calls(1):
        return
    _inside.is_set = True
    try:
        with watcher.lock:
            _note_event(watcher, _seen or seen, event, args)
    except (TypeError, ValueError, OSError):  # It is a descriptor, or the call is about to fail.
        pass
    finally:
        _inside.is_set = False


def _note_event(watcher: Watcher, seen: Seen, event: str, args: tuple[Any, ...]) -> None:
    if event in _STARTS:
        watcher.note_command(seen, args[_STARTS[event]])
    elif event in _CHANGES:
        seen.written.update(watcher.path_of(args[at]) for at in _CHANGES[event])
    elif event == "open":
        watcher.note_open(seen, *args)
    elif event == "sqlite3.connect":
        watcher.note_database(seen, args[0])
    else:
        seen.add(_EVENTS[event], watcher.path_of("." if args[0] is None else args[0]))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """What this thread does meanwhile is no call's."""
    was_inside, _inside.is_set = _inside.is_set, True
    try:
        yield
    finally:
        _inside.is_set = was_inside


_EVENTS: dict[str, Any] = {
    **dict.fromkeys(("open", "sqlite3.connect"), "file"),
    **dict.fromkeys(("os.listdir", "os.scandir"), "names"),
    **_STARTS,
    **_CHANGES,
}
_getcwd = os.getcwd


def _note_variable(name: str) -> None:
    if (seen := _seen) is not None and (name != reads.COMMAND_LINE or _is_the_calls(2)):
        seen.variables.add(name)


class _Arguments(list[str]):
    def __getitem__(self, at: Any) -> Any:
        if at != 0:
            _note_variable(reads.COMMAND_LINE)
        return super().__getitem__(at)

    def __iter__(self) -> Iterator[str]:
        _note_variable(reads.COMMAND_LINE)
        return super().__iter__()

    def __len__(self) -> int:
        _note_variable(reads.COMMAND_LINE)
        return super().__len__()

    def __contains__(self, each: object) -> bool:
        _note_variable(reads.COMMAND_LINE)
        return super().__contains__(each)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


def _watched(function: Callable[..., Any], note: Callable[..., object]) -> Callable[..., Any]:
    @functools.wraps(function)
    def note_and_call(*args: Any, **kwargs: Any) -> Any:
        if (seen := _seen) is not None and (watcher := _watcher) and _is_the_calls(1):
            with watcher.lock:
                note(_seen or seen, *args[:1])
        return function(*args, **kwargs)

    return note_and_call


def _note_stat(seen: Seen, path: Any = 0) -> None:
    if _watcher is not None and isinstance(path, str | bytes | os.PathLike):
        seen.add("stat", _watcher.path_of(path))


def _note_lstat(seen: Seen, path: Any = 0) -> None:
    if not sys._getframe(2).f_code.co_name.endswith("realpath"):  # It asks only about links.
        _note_stat(seen, path)


def _noting_fspath(fspath: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Arrow, Polars and h5py put a path through `expanduser` or `fsencode`, which call this."""

    def note_and_convert(path: Any) -> Any:
        text, frame = fspath(path), sys._getframe(0).f_back
        if _seen is not None and frame and frame.f_code.co_name in ("expanduser", "fsencode"):
            code = (frame.f_back or frame).f_code
            is_installed = "-packages/" in code.co_filename and type(text) is str
            if is_installed and _watcher is not None and _is_the_calls(2):
                _watcher.note_handed(_seen, text)
        return text

    return note_and_convert


def lasting_variables() -> list[str]:
    return sorted(name for name in os.environ if not (_OF_ONE_RUN(name) or _OF_ONE_LOGIN(name)))


def _note_random(seen: Seen, *_: Any) -> None:
    seen.is_random = True


@functools.cache
def _hook() -> None:
    import random

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            is_watched = _seen is not None and type(name) is str and _is_the_calls(1)
            if is_watched and (not _OF_ONE_LOGIN(name) or name in _reader().co_consts):
                _note_variable(name)
            value: str = super().__getitem__(name)
            if is_watched and _seen and _watcher and not _OF_ONE_RUN(name):
                code = _reader()
                if name in code.co_consts and not _libraries.is_library_file(code.co_filename):
                    _watcher.note_handed(_seen, value)
            return value

        def __iter__(self) -> Iterator[str]:
            if _seen is not None and _is_the_calls(1):
                _note_variable(reads.VARIABLES)
            return super().__iter__()  # type: ignore[no-any-return]

    sys.addaudithook(_on_event)
    os.environ.__class__ = Environment
    ables = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks
    for name, note in (("stat", _note_stat), ("access", _note_stat), ("lstat", _note_lstat)):
        plain = getattr(os, name)
        setattr(os, name, watched := _watched(plain, note))
        for able in (*ables, os.supports_effective_ids):
            able.update([watched] if plain in able else ())
    os.fspath = _noting_fspath(os.fspath)  # type: ignore[assignment]
    os.getcwd = _watched(os.getcwd, lambda seen: seen.variables.add(reads.FOLDER))
    os.urandom = vars(random)["_urandom"] = _watched(os.urandom, _note_random)
    random.Random.seed = _seeded(random.Random.seed)  # type: ignore[method-assign]


def _reader() -> CodeType:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame.f_code  # type: ignore[no-any-return]


def _seeded(seed: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(seed)
    def note_and_seed(self: Any, a: Any = None, *rest: Any, **more: Any) -> None:
        if a is None and _seen is not None:
            _seen.is_random = True
        seed(self, a, *rest, **more)

    return note_and_seed
