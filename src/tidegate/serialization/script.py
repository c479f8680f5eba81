"""A worker's `__main__`, in which `pickle` finds the classes and functions of the driver's script.

Each task brings its own copy of a function, and `pickle` accepts only the very one that it was
given. So the module holds none of them, and chooses among the live copies when it is asked.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from tidegate._import_hooks import when_imported

_copies: dict[str, list[weakref.ref[Any]]] = {}
"""By name, with the likeliest last."""
_from_parent: list[bytes] = []
"""In a spawned child, the pickle of what its parent had, until that is needed."""
_kept: list[object] = []


class _Script(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if _from_parent and not name.startswith("__"):
            _kept.append(definitions := pickle.loads(_from_parent.pop()))
            for definition in definitions:
                publish(definition)
        if (found := _choose(name)) is None:
            raise AttributeError(
                f"The script's {name!r} is not in this worker, which has only the classes and "
                "functions that its tasks name or are given."
            )
        return found


def stand_in() -> None:
    if type(sys.modules["__main__"]) is not _Script:
        _kept.append(sys.modules["__main__"])
        sys.modules["__main__"] = _Script("__main__")
        when_imported("multiprocessing.spawn", _send_definitions)


def publish(definition: Any) -> None:
    name = definition.__qualname__
    if definition.__module__ != "__main__" or not name.isidentifier():
        return
    if type(sys.modules.get("__main__")) is _Script:
        if name in _copies:
            _choose_before_forks()
            _put_last(name, definition)
        else:
            _copies[name] = [weakref.ref(definition)]


@functools.cache
def _choose_before_forks() -> None:
    os.register_at_fork(before=_choose_all)  # The child has no other threads to judge by.


def _put_last(name: str, definition: Any) -> None:
    others = [each for each in _copies.get(name, ()) if each() not in (None, definition)]
    _copies[name] = [*others, weakref.ref(definition)]


def _choose(name: str) -> Any:
    """Prefer the copy that the innermost of the script's running functions has."""
    copies = [copy for each in _copies.get(name, ()) if (copy := each()) is not None]
    for frame in _running() if len(copies) > 1 else ():
        at_hand = {*map(id, frame.f_locals.values()), id(frame.f_globals.get(name))}
        for copy in reversed(copies):
            if id(copy) in at_hand:
                _put_last(name, copy)
                return copy
    return copies[-1] if copies else None


def _choose_all() -> list[Any]:
    return [found for name in list(_copies) if (found := _choose(name)) is not None]


def _running() -> Iterator[FrameType]:
    """A pool pickles its calls on a thread of its own."""
    frame: FrameType | None
    for frame in [sys._getframe(), *sys._current_frames().values()]:
        while frame is not None:
            if frame.f_globals.get("__name__") == "__main__":
                yield frame
            frame = frame.f_back


# Children that are not forked would run the script again. They get its definitions instead.


def _send_definitions(spawn: Any) -> None:
    prepare = spawn.get_preparation_data

    @functools.wraps(prepare)
    def prepare_with_definitions(name: str) -> dict[str, Any]:
        return prepare(name) | ({"tidegate_script": _Definitions()} if _copies else {})  # type: ignore[no-any-return]

    spawn.get_preparation_data = prepare_with_definitions


class _Definitions:
    def __reduce__(self) -> tuple[Any, ...]:
        # The functions that run now started the pool, and have the least to do in it.
        running = {frame.f_code for frame in _running()}
        found = [each for each in _choose_all() if getattr(each, "__code__", None) not in running]
        pickled = _pickled(found) or _pickled(list(filter(_pickled, found)))
        return _receive, (pickled,)


def _pickled(value: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception:  # The child says what it lacks, should it need it.
        return b""


def _receive(pickled: bytes) -> None:
    stand_in()
    _from_parent.append(pickled)
