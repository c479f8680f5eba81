"""Runs programs written for Ray, PARL's xparl or xgboost_ray, unchanged."""

from __future__ import annotations

import os
import sys

from tidegate.compat import _finder
from tidegate.engine import current

__all__ = ["install"]


def install(engine: str | None = None) -> None:
    """Have tidegate answer `import ray`, `import parl` and `import xgboost_ray` from now on.

    That holds in workers and child processes too, so call it before tidegate starts. On the Ray
    engine, `ray` stays the real one. `engine` is as for `init`, and becomes its default.
    """
    environment = _finder.environment(engine)
    names = _finder.packages(environment["TIDEGATE_ENGINE"])
    for name in names:
        module = sys.modules.get(name)
        if module is not None and not _finder.is_ours(module):
            raise RuntimeError(
                f"The real {name} has been imported already. Call tidegate.compat.install() before "
                "that import; in a notebook, restart the kernel first."
            )
    paths = [path for path in _finder.paths(environment["TIDEGATE_ENGINE"]) if path not in sys.path]
    if paths and current.engine is not None:
        raise RuntimeError(
            "tidegate has started, and its workers would not know of this. Call "
            "tidegate.compat.install() first, or after tidegate.shutdown()."
        )
    os.environ.update(environment)
    sys.path[:0] = paths
    _finder.answer_for(*names)
