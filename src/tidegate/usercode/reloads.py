"""Keeps workers up with the folders that the driver adds to `sys.path`, and the modules it reloads.

The driver notes both as `Changes`. From then on they travel in every pickle that names the user's
code, and whichever worker loads one catches up first. A program that does neither sends nothing.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import msgspec

from tidegate import _libraries
from tidegate._import_hooks import when_imported
from tidegate._locks import RLock
from tidegate.exceptions import TidegateWarning


class Reload(msgspec.Struct, array_like=True):
    version: int
    in_place: bool
    """By `importlib.reload`. Otherwise it was taken out of `sys.modules`, and imported anew."""
    checksum: bytes


class Changes(msgspec.Struct, array_like=True):
    """All that one driver has changed since `init`."""

    driver: bytes
    version: int = 0
    anchor: bytes = b""
    """The first folder that the driver had at `init`. `front` goes before it."""
    front: list[bytes] = []
    back: list[bytes] = []
    reloads: dict[str, Reload] = {}
    """In the order of their last time."""


sent: bytes = b""
"""The encoded changes that this process passes on, if there are any."""
_folders: tuple[str, ...] = ()
"""Those in `sent`."""
_driver: _Driver | None = None
_applied: dict[bytes, Changes] = {}
_lock = RLock()


def _pass_on(changes: Changes | None) -> None:
    global sent, _folders
    added = [*changes.front, *changes.back] if changes else []
    _folders = tuple(os.path.join(os.fsdecode(folder), "") for folder in added)
    sent = msgspec.msgpack.encode(changes) if changes else b""


def latest() -> bytes:
    """Return `sent`, as of now."""
    driver = _driver
    if driver is not None and (driver.imported or sys.path != driver.path):
        with _lock:
            driver.take_note()
    return sent


def may_have_changed(module_name: object) -> bool:
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    path = _libraries.attributes_of(module).get("__file__")
    return _libraries.is_users(module) or (isinstance(path, str) and path.startswith(_folders))


# In the driver


def start() -> None:
    """Call this as a driver connects. Its workers begin with what it has at that moment."""
    global _driver
    stop()
    _driver = _Driver()
    sys.meta_path.insert(0, _driver)
    if "IPython" in sys.modules:
        when_imported("IPython.extensions.deduperreload.deduperreload", _follow_autoreload)


def _follow_autoreload(extension: Any) -> None:
    """From IPython 9, `%autoreload` patches a module's functions where it can, with no reload."""
    patch = extension.DeduperReloader.maybe_reload_module

    def patch_and_note(reloader: object, module: Any) -> object:
        is_patched = patch(reloader, module)
        if is_patched and _driver is not None:
            _driver.find_spec(module.__name__, None, module)
        return is_patched

    extension.DeduperReloader.maybe_reload_module = patch_and_note


class _Renewed(bytes):
    """The same changes as another object, which is what each function's `Captures` looks for."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def send_code_again() -> None:
    """Have each function and class sent again at its next use."""
    global sent
    sent = _Renewed(sent)


def stop() -> None:
    global _driver
    if _driver is not None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _driver]
        _driver = None
        _pass_on(None)


def is_driver() -> bool:
    return _driver is not None


class _Driver:
    """An import finder that finds nothing. It is how we hear of a reload without looking."""

    def __init__(self) -> None:
        self.path, self._first_path = sys.path[:], _absolute_path()
        self.imported: dict[str, bool] = {}
        """The modules that were looked for since `take_note`, and whether for a reload."""
        self._known = set(sys.modules)
        """Those of which a worker may have the driver's earlier version."""
        self._changes = Changes(os.urandom(8))

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if sys.path != self.path:  # A folder may be there for just this import.
            latest()
        if target is not None:
            self._known.add(name)
        # A reload that follows a new import counts as one.
        self.imported[name] = self.imported.pop(name, True) and target is not None

    def take_note(self) -> None:
        before = self._changes
        changes = msgspec.structs.replace(before, reloads=dict(before.reloads))
        path = sys.path[:]
        if path != self.path:
            self._note_path(changes)
        for name, in_place in list(self.imported.items()):
            module = sys.modules.get(name)
            if module is not None and name not in self._known:
                self._known.add(name)
            elif _libraries.is_users(module):
                changes.reloads.pop(name, None)
                checksum = _checksum(_libraries.attributes_of(module).get("__file__"))
                changes.reloads[name] = Reload(before.version + 1, in_place, checksum)
            self.imported.pop(name, None)
        if changes != before:
            changes.version += 1
            self._changes = changes
            _pass_on(changes)
        self.path = path

    def _note_path(self, changes: Changes) -> None:
        """A folder that has left the path stays at its end, since modules may have come from it."""
        path = _absolute_path()
        anchor = next((folder for folder in self._first_path if folder in path), b"")
        split = path.index(anchor) if anchor else 0
        others = dict.fromkeys([*path[split:], *changes.front, *changes.back])
        front = path[:split]
        back = [each for each in others if each not in self._first_path and each not in front]
        changes.anchor, changes.front, changes.back = anchor if front else b"", front, back


def _absolute_path() -> list[bytes]:
    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return list(dict.fromkeys(map(os.fsencode, folders)))


def _checksum(path: str | None) -> bytes:
    try:
        with open(path or "", "rb") as file:
            return importlib.util.source_hash(file.read())
    except OSError:
        return b""


# In a worker


def after(encoded: bytes, make: Callable[..., Any], *args: Any) -> Any:
    """Pickles call this, to catch up before they import."""
    if encoded != sent and _driver is None:
        with _lock:
            _catch_up(msgspec.msgpack.decode(encoded, type=Changes))
    return make(*args)


def look_up(module_name: str, qualified_name: str) -> Any:
    found = importlib.import_module(module_name)
    for name in qualified_name.split("."):
        found = getattr(found, name)
    return found


def _catch_up(changes: Changes) -> None:
    before = _applied.get(changes.driver) or Changes(changes.driver)
    if changes.version <= before.version:
        return
    _applied[changes.driver] = changes
    _follow_path(changes)
    importlib.invalidate_caches()
    for name, reload in changes.reloads.items():
        if reload.version > before.version:
            _follow_reload(name, reload)
    _pass_on(changes)


def _follow_path(changes: Changes) -> None:
    """What a `runtime_env` has put first stays first."""
    front, back = ([*map(os.fsdecode, part)] for part in (changes.front, changes.back))
    anchor = os.fsdecode(changes.anchor)
    rest = [folder for folder in sys.path if folder not in front and folder not in back]
    split = rest.index(anchor) if anchor in rest else len(rest)
    sys.path[:] = [*rest[:split], *front, *rest[split:], *back]


def _follow_reload(name: str, reload: Reload) -> None:
    try:
        if name in sys.modules and reload.in_place:
            importlib.reload(sys.modules[name])
        else:
            _forget(name)
        spec = importlib.util.find_spec(name)
    except Exception:  # Whoever imports it next gets the error.
        _forget(name)
        return
    if spec is not None and _checksum(spec.origin) != reload.checksum:
        warnings.warn(
            f"The driver has reloaded {name}, but this worker's {spec.origin} is not the file "
            "that it read, so the two run different code. Reload it again if you have edited it "
            "since. If workers have copies of your files, call shutdown() and init().",
            TidegateWarning,
            stacklevel=1,
        )


def _forget(name: str) -> None:
    package, _, last = name.rpartition(".")
    module, siblings = (
        sys.modules.pop(name, None),
        _libraries.attributes_of(sys.modules.get(package)),
    )
    if module is not None and siblings.get(last) is module:
        del siblings[last]


os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
