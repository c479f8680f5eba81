"""When a task that waits may run its own children, in its own process, and what it hides from them.

Children get their own copy of all that a call sees of its caller, as they would in another process.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from tidegate import _libraries
from tidegate.usercode import bytecode, definitions, generators, process
from tidegate.usercode.calls import Call

_levels: list[list[Any]] = []
"""For each depth, the states of the random generators as its last children left them."""


def calls_itself(function: Any) -> bool:
    """Say whether this is a plain function that names its own remote form."""
    if type(function) is not FunctionType:
        return False
    named = [
        function.__globals__.get(path[0]) for path in bytecode.uses_of(function.__code__).reads
    ]
    named += definitions.closure_of(function).values()
    remotes: Any = (each for each in named if _is_remote_function(type(each)))
    return any(each._code.target is function for each in remotes)


def _is_remote_function(kind: type) -> bool:
    """An engine may not import the API. Other libraries have classes of the same name."""
    return (kind.__module__, kind.__name__) == ("tidegate.api.functions", "RemoteFunction")


def is_plain_wait(frame: FrameType | None, until: CodeType) -> bool:
    """Say whether the frames up to `until` are outside any `with` or `try`, and are not too many.

    A `with` may hold a lock or a setting, and a `try` may mean to survive its child's death.
    """
    depth, is_ours = 0, True
    while frame is not None:
        is_ours = is_ours and frame.f_code is not until
        if is_ours and _is_guarded(frame.f_code, frame.f_lasti):
            return False
        depth, frame = depth + 1, frame.f_back
    return not is_ours and depth < sys.getrecursionlimit() // 3


def _is_guarded(code: CodeType, offset: int) -> bool:
    return not _libraries.is_our_file(code.co_filename) and bytecode.is_guarded(code, offset)


@contextlib.contextmanager
def apart(call: Call, depth: int) -> Iterator[None]:
    with process.undoing_changes(), call.loaded.apart(depth), _own_random_numbers(depth):
        yield


@contextlib.contextmanager
def _own_random_numbers(depth: int) -> Iterator[None]:
    sources = generators.process_wide()
    parents = [source.get_state() for source in sources]
    _levels.extend([] for _ in range(depth + 1 - len(_levels)))
    if len(_levels[depth]) == len(sources):
        for source, state in zip(sources, _levels[depth], strict=True):
            source.set_state(state)
    else:
        for source in sources:
            source.seed()
    try:
        yield
    finally:
        _levels[depth] = [source.get_state() for source in sources]
        for source, state in zip(sources, parents, strict=True):
            source.set_state(state)
