"""What a worker sets right in the libraries that it was born with, and which it adds to them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from tidegate import _libraries
from tidegate.embedded.forking import libraries

_MIN_NEW_MODULES = 10
"""Fewer are quicker to import again than a new template is to make."""
_VARIABLES = {"openblas": "OPENBLAS", "mkl": "MKL", "blis": "BLIS"}
_OPENCV = "OPENCV_FOR_THREADS_NUM"

_pools_set_for: dict[str, str] = {}


def _thread_variables(environ: Mapping[str, str]) -> dict[str, str]:
    names = [f"{pool}_NUM_THREADS" for pool in ("OMP", "NUMEXPR", "NUMBA", *_VARIABLES.values())]
    return {name: environ[name] for name in (*names, _OPENCV) if name in environ}


def note_thread_pools() -> None:
    """In a template: the libraries that it has imported have read the present variables."""
    _pools_set_for.clear()
    _pools_set_for.update(_thread_variables(os.environ))
    _native_pools(len(sys.modules))


def resize_thread_pools(environ: Mapping[str, str] = os.environ) -> None:
    """Give loaded libraries the thread counts that they would have read from the environment."""
    variables = _thread_variables(environ)
    if variables == _pools_set_for:
        return
    _pools_set_for.clear()
    _pools_set_for.update(variables)

    def count(pool: str) -> int:
        text = variables.get(f"{pool}_NUM_THREADS") or variables.get("OMP_NUM_THREADS", "")
        return int(text) if text.isdecimal() else 0

    for pool in _native_pools(len(sys.modules)):
        if wanted := count(_VARIABLES.get(pool.internal_api, "OMP")):
            pool.set_num_threads(wanted)
    for name, setter, pool in (
        ("torch", "set_num_threads", "OMP"),
        ("pyarrow", "set_cpu_count", "OMP"),
        ("numexpr", "set_num_threads", "NUMEXPR"),
    ):
        if name in sys.modules and count(pool):
            getattr(sys.modules[name], setter)(count(pool))
    if "cv2" in sys.modules and variables.get(_OPENCV, "").isdecimal():
        sys.modules["cv2"].setNumThreads(int(variables[_OPENCV]))
    if "numba" in sys.modules and "NUMBA_NUM_THREADS" in variables:
        # It takes no setter's word. Its layer has not started, or we would not have been forked.
        os.environ["NUMBA_NUM_THREADS"] = variables["NUMBA_NUM_THREADS"]
        config = sys.modules["numba"].config
        config.reload_config()
        if layer := sys.modules.get("numba.np.ufunc.parallel"):
            vars(layer)["NUM_THREADS"] = config.NUMBA_NUM_THREADS


def enter_thread() -> None:
    """OpenMP keeps its count for each thread, and a new one starts from what it read at import."""
    text = _pools_set_for.get("OMP_NUM_THREADS", "")
    for pool in _openmp_pools if text.isdecimal() else ():
        pool.set_num_threads(int(text))


_openmp_pools: list[Any] = []


@functools.lru_cache(1)
def _native_pools(module_count: int) -> list[Any]:
    """The search takes milliseconds, so it is made again only after further imports."""
    if "numpy" not in sys.modules and "torch" not in sys.modules:  # All that have pools use one.
        return []
    import threadpoolctl

    pools: list[Any] = threadpoolctl.ThreadpoolController().lib_controllers
    _openmp_pools[:] = [pool for pool in pools if pool.user_api == "openmp"]
    return pools


class Imports:
    """Notices the libraries that a worker imports, so that later workers can be born with them."""

    def __init__(self) -> None:
        self.count, self._reported = len(sys.modules), libraries.Bookmark()
        self._reported.move_to_end()
        self._path = sys.path[:]
        self._is_altered = False
        putenv = os.putenv

        def note_and_put(name: Any, value: Any) -> None:
            frame: Any = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name != "run_and_exit":
                if libraries.is_third_party(frame.f_globals.get("__name__", "")):
                    break
                frame = frame.f_back
            self._is_altered |= not _libraries.is_library_file(frame.f_code.co_filename)
            putenv(name, value)

        os.putenv = note_and_put

    def take_new(self) -> list[str]:
        """What is imported after the user's code has set variables or paths may depend on those."""
        self.count = len(sys.modules)
        if self.count < self._reported.count + _MIN_NEW_MODULES:
            return []
        before = _without_vendored(self._path)
        if self._is_altered or _without_vendored(sys.path)[: len(before)] != before:
            return []
        return libraries.importable(self._reported.take_new())


def _without_vendored(path: list[str]) -> list[str]:
    """A library may add a folder of its own, as Ray does. It will in a template too."""
    inside = tuple(f"{each}{os.sep}" for each in path if str(each).endswith("-packages"))
    return [entry for entry in path if not str(entry).startswith(inside)]
