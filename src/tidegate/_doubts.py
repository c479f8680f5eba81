"""Calls that were made with no look at a large value (`looks.py`), until the caller next waits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from tidegate.exceptions import RayError, TidegateWarning

is_pacing = False
"""Whether there is a large value, so that waits must be reported to `before_wait`."""
waits = 0
on_call: list[Callable[[Any], object]] = []
"""Each wants the result of the call that is being made. Whoever makes it calls `tell_of_call`."""
unsettled: set[Any] = set()
"""Each has a `look`, which takes it out of this set."""
_failed: dict[int, str] = {}
"""By the hash of a call's reference or future."""
_unreported: list[str] = []


def tell_of_call(result: Any) -> None:
    try:
        while on_call:
            on_call.pop()(result)
    except IndexError:  # Another thread has taken the last.
        pass


def fail(calls: list[int], why: str) -> None:
    _failed.update(dict.fromkeys(calls, why))
    _unreported.append(why)


def before_wait(awaited: Iterable[Any] = ()) -> None:
    """Raise if one of `awaited` has failed, or if any call has and nobody has been told yet.

    The second is for the calls that were given the result of a failed one.
    """
    global waits
    waits += 1
    for pace in list(unsettled):
        pace.look()
    if _unreported or _failed:
        whys = [*_unreported, *filter(None, map(_failed.get, map(hash, awaited)))]
        _unreported.clear()
        if whys:
            raise RayError(whys[0])


def end_session() -> None:
    try:
        before_wait()
    except RayError as error:
        warnings.warn(str(error), TidegateWarning, stacklevel=1)
    finally:
        forget()


def forget() -> None:
    global is_pacing
    is_pacing = False
    for each in (unsettled, _failed, _unreported, on_call):
        each.clear()
