"""Ray's worker, on a host that was sent copies of the modules beside the script.

Ray puts the script's folder first on a worker's path, and an older version may lie there.
"""

import importlib.machinery
import os
import runpy
import sys

del sys.path[0]  # This folder, whose `ray` is for the driver.

import ray  # noqa: E402

_COPIES = os.environ["_TIDEGATE_COPIES"]


class _CopiesFirst:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> object:
        found = None if path else importlib.machinery.PathFinder.find_spec(name, [_COPIES])
        return found if found and found.loader else None  # Any package beats a bare folder.


sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _CopiesFirst)  # type: ignore[arg-type]
sys.path.append(_COPIES)
_WORKER = os.path.join(ray.__path__[0], "_private", "workers", "default_worker.py")
runpy.run_path(_WORKER, run_name="__main__")
