"""`ray.util.log_once`, and what changes its answers."""

from __future__ import annotations

import math
import time

_PERIOD_S = 60.0

_logged_at: dict[object, float] = {}
_is_disabled = False
_repeat_after_s = math.inf


def log_once(key: object) -> bool:
    """Say whether this is the first call with `key`."""
    now = time.monotonic()
    if _is_disabled or (key in _logged_at and now - _logged_at[key] < _repeat_after_s):
        return False
    _logged_at[key] = now
    return True


def reset_log_once(key: object = None) -> None:
    if key is None:
        _logged_at.clear()
    _logged_at.pop(key, None)


def disable_log_once_globally() -> None:
    global _is_disabled
    _is_disabled = True


def enable_periodic_logging() -> None:
    global _repeat_after_s
    _repeat_after_s = _PERIOD_S
