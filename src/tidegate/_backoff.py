"""`retry_backoff_s`: how long a call pauses before a retry."""

from __future__ import annotations

import contextlib
import re
import sys
import time
import zlib

MAX_BACKOFF_S = 60.0
_MAX_ASKED_S = 86_400.0

_longest_told_s = MAX_BACKOFF_S


def pause_s(first_s: float, retry: int, salt: object = None, least_s: float = 0.0) -> float:
    """`retry` counts from 1. The jitter comes from `salt`, since `random` is the user's."""
    jitter = 0 if salt is None else zlib.crc32(repr((salt, retry)).encode()) % 1000 / 2000
    doubled_s = min(first_s * 2.0 ** min(max(retry - 1, 0), 30), max(MAX_BACKOFF_S, first_s))
    return max(doubled_s * (1 + jitter), least_s)


def retry_after_s(error: BaseException) -> float:
    """In the worker, since few HTTP libraries' errors can be pickled with their headers."""
    global _longest_told_s
    asked_s = min(_asked_s(error), _MAX_ASKED_S)
    if asked_s > _longest_told_s:
        _longest_told_s = 2 * asked_s
        text = f"Any retry waits {asked_s / 60:,.0f} min, as an error's Retry-After header asks."
        print(f"(tidegate) {text}", file=sys.stderr, flush=True)
    return asked_s


def _asked_s(error: BaseException) -> float:
    with contextlib.suppress(Exception):
        response = getattr(error, "response", None)
        headers = getattr(error, "headers", None) or getattr(response, "headers", {})
        text = str(next(v for name, v in headers.items() if name.lower() == "retry-after"))
        if re.fullmatch(r"\s*\d+(\.\d+)?\s*", text):
            return float(text)
        from email.utils import mktime_tz, parsedate_tz

        return mktime_tz(parsedate_tz(text)) - time.time()  # type: ignore[arg-type]
    return 0.0
