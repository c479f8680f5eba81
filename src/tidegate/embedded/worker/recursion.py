"""When a task that waits may run its own children, in its own process, and what it hides from them.

That is done only where it is what the plain recursive function would do.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from tidegate import _libraries

_levels: list[list[Any]] = []
"""For each depth, the states of the random generators as its last children left them."""


def calls_itself(function: Any) -> bool:
    """Say whether this is a plain function that names its own remote form, and sets no global."""
    if type(function) is not FunctionType:
        return False
    codes = [function.__code__]
    for code in codes:  # The list grows as we walk it.
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    named = [function.__globals__.get(name) for code in codes for name in code.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            named.append(cell.cell_contents)
    remotes: Any = (each for each in named if type(each).__name__ == "RemoteFunction")
    if not any(each._code.target is function for each in remotes):
        return False
    free = function.__code__.co_freevars
    return not any(
        step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in free)
        for code in codes
        for step in dis.get_instructions(code)
    )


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


@functools.lru_cache(256)
def _is_guarded(code: CodeType, offset: int) -> bool:
    if _libraries.is_our_file(code.co_filename):
        return False
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for entry in entries:
        if entry.start <= offset < entry.end:
            # From 3.12, comprehensions and generators have handlers of Python's own.
            is_pythons = dis.opname[code.co_code[entry.target]] in ("SWAP", "CALL_INTRINSIC_1")
            return not is_pythons or _is_guarded(code, entry.target)
    return False


@contextlib.contextmanager
def own_random_numbers(depth: int) -> Iterator[None]:
    """Children draw from generators of their own, as they would in another process."""
    generators = _generators()
    parents = [get() for get, _, _ in generators]
    _levels.extend([] for _ in range(depth + 1 - len(_levels)))
    if len(_levels[depth]) == len(generators):
        for (_, put, _), state in zip(generators, _levels[depth], strict=True):
            put(state)
    else:
        for _, _, seed in generators:
            seed()
    try:
        yield
    finally:
        _levels[depth] = [get() for get, _, _ in generators]
        for (_, put, _), state in zip(generators, parents, strict=True):
            put(state)


def _generators() -> list[tuple[Any, Any, Any]]:
    found = []
    if python := sys.modules.get("random"):
        found.append((python.getstate, python.setstate, python.seed))
    if numpy := sys.modules.get("numpy.random"):
        found.append((functools.partial(numpy.get_state, False), numpy.set_state, numpy.seed))
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):
        found.append((torch.get_state, torch.set_state, torch.seed))
    return found
