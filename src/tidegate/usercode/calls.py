"""What a function or class takes along to its workers: its caller's process, and its state."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from tidegate import _doubts
from tidegate.engine.protocol import Code, Engine
from tidegate.serialization import by_value
from tidegate.serialization.pickler import stored_classes
from tidegate.usercode import applying, arguments, class_pickles, definitions, looks, process
from tidegate.usercode.sending import Followed
from tidegate.usercode.states import Sent

_WITHOUT_SETTINGS = frozenset({"builtins", "math", "os", "time", "tidegate"})

_running: Call | None = None


class Call:
    """It is pickled in place of the function or class, which `enter` gives in a worker."""

    def __init__(self, caller: bytes | None, sent: Sent, classes: dict[str, Sent]) -> None:
        """`classes` has the state of those whose objects may lie behind references."""
        self._caller, self._sent, self._classes = caller, sent, classes
        self._loaded: applying.Loaded | None = None
        self.after_imports: Callable[[], object] | None = None

    @property
    def loaded(self) -> applying.Loaded:
        if self._loaded is None:
            self._loaded = applying.load(self._sent)
        return self._loaded

    def enter(self) -> Any:
        global _running
        if self._caller is not None:
            process.apply(self._caller)
        _running = self
        if self._classes:
            for cls in list(_arrived):
                _enter_class(cls)
        target = (self._loaded or self.loaded).enter()
        if self.after_imports is not None:
            after, self.after_imports = self.after_imports, None
            after()
        return target


_arrived: weakref.WeakSet[type] = weakref.WeakSet()


def _enter_class(cls: type) -> None:
    """An object has come from the store. Its class is to be as the running call's caller has it."""
    _arrived.add(cls)
    if _running is not None and (sent := _running._classes.get(_name_of(cls))) is not None:
        applying.root_of(*sent)


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


by_value.on_class.append(_enter_class)


class Export:
    """In a caller: one `Call`, and whether that still stands."""

    def __init__(self, code: Code, followed: Followed) -> None:
        self.followed, self.is_given = followed, code.is_given
        sent, self._snapshot = followed.renewed(), followed.snapshot
        self._has_libraries = bool(code.is_given) or not followed.packages <= _WITHOUT_SETTINGS
        self._process = None if code.is_carrier else process.latest()
        self._others: list[looks.Snapshot] = []
        self._stored: set[type] | None = None
        classes = self._follow_stored() if code.is_given == Code.REFERENCES else {}
        self.call = Call(self._process, sent, classes)
        self.identity = self._process, sent.id, [each.id for each in classes.values()]

    def _follow_stored(self) -> dict[str, Sent]:
        classes, self._stored = {}, set(stored_classes)
        for cls in self._stored.difference(self.followed.classes):
            is_replaced = not definitions.is_in_its_module(cls) and _name_of(cls) in classes
            if not is_replaced and not definitions.is_librarys_class(cls):
                with contextlib.suppress(TypeError):  # If it could not be sent, nor could they.
                    other = arguments.followed(self.followed.engine, cls)
                    classes[_name_of(cls)] = other.for_each_call()
                    self._others.append(other.snapshot)
        return classes

    def is_stale(self) -> bool:
        """Every call asks this."""
        if self._snapshot.has_changed():
            return True
        if self._process is not None and process.latest(self._has_libraries) is not self._process:
            return True
        return self._stored is not None and self._has_stored_changed()

    def _has_stored_changed(self) -> bool:
        assert self._stored is not None
        if len(stored_classes) != len(self._stored):
            return True
        return any(snapshot.has_changed() for snapshot in self._others)


def export(code: Code, engine: Engine, send: Callable[[Call], Any]) -> Any:
    """Return what `send` makes of the code's `Call`. It runs again when that has changed."""
    before: Export | None = code.export if code.engine is engine else None
    if before is not None and not before.is_stale() and before.is_given == code.is_given:
        return code.exported
    is_only_an_actors = isinstance(code.target, type) and code.target not in stored_classes
    made = Export(code, before.followed if before else Followed(engine, code.target, code.name))
    is_same = before is not None and _is_same(before.identity, made.identity)
    exported = code.exported if is_same else send(made.call)
    del made.call
    if is_only_an_actors:
        stored_classes.discard(code.target)
    # Of threads that race, the first wins. There is no call here, so none comes in between.
    if code.export is before or code.engine is not engine:
        code.exported, code.export, code.engine = exported, made, engine
    return code.exported


def _is_same(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return one[0] is other[0] and one[1:] == other[1:]


def start_session() -> None:
    process.forget()
    process.start()


def end_session() -> None:
    _doubts.end_session()
    _forget()


def enter_worker() -> None:
    """A worker may descend from a driver, whose classes and calls are not its own."""
    by_value.enter_worker()
    _doubts.forget()
    _forget()
    process.note_own_settings()


def _forget() -> None:
    process.forget()
    arguments.forget()
    class_pickles.forget()
    stored_classes.clear()
