"""Imports the real `ray`, and has each module of Core hand out tidegate's objects."""

from __future__ import annotations

import atexit
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tidegate.compat import _installed, _ray
from tidegate.compat._ray.libraries.names import AFTER_IMPORT, PRIVATE, public_names

OLDEST, NEWEST = 52, 61
"""The minor versions of Ray 2 whose libraries we can run."""
_USED_AS_ATTRIBUTES = (
    "ray.util.",
    "ray.autoscaler.",
    "ray.cluster_utils",
    "ray.dag",
    "ray.experimental.",
)


class Loader:
    """Finds the modules below `ray` once a name has been needed that the tables lack."""

    def __init__(self) -> None:
        spec = _installed.find("ray")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(
                "Ray's libraries come with Ray, which is not installed. In a clone of tidegate, "
                "run: pip install '.[ray-libraries]'",
                name="ray",
            )
        _check_version(os.path.dirname(spec.origin))
        self._spec, self._is_loading_core = spec, True

    def load_core(self) -> None:
        """Put the real modules in `sys.modules`, in place of those that were made from tables."""
        from tidegate.compat._ray.libraries import process

        made = {name: sys.modules.pop(name) for name in _loaded()}
        excepthook = sys.excepthook
        try:
            assert self._spec.loader is not None
            ray = sys.modules["ray"] = importlib.util.module_from_spec(self._spec)
            self._spec.loader.exec_module(ray)
        except BaseException:
            for name in _loaded():
                del sys.modules[name]
            sys.modules.update(made)
            raise
        self._is_loading_core = False
        sys.excepthook = excepthook  # Ray's would tell a cluster that is not there.
        atexit.unregister(sys.modules["ray._private.worker"].shutdown)
        _substitute([sys.modules[name] for name in _loaded()])
        process.attach()
        for name in made:  # The program may count on these, as in `ray.util.queue.Queue`.
            if name.startswith(_USED_AS_ATTRIBUTES):
                importlib.import_module(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None
    ) -> importlib.machinery.ModuleSpec | None:
        parent = sys.modules.get(name.rpartition(".")[0])  # `path` may be that of a table's module.
        spec = importlib.machinery.PathFinder.find_spec(name, getattr(parent, "__path__", path))
        is_changed = name in AFTER_IMPORT or _names_of(name)
        if spec and spec.origin and not self._is_loading_core and is_changed:
            spec.loader = _Substituting(name, spec.origin)
        return spec


class _Substituting(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _substitute([module])
        if hook := AFTER_IMPORT.get(module.__name__):
            pkgutil.resolve_name(hook)(module)


def _check_version(package_folder: str) -> None:
    found = importlib.metadata.distributions(name="ray", path=[os.path.dirname(package_folder)])
    version = next((each.version for each in found), "of an unknown version")
    if not version.startswith(tuple(f"2.{minor}." for minor in range(OLDEST, NEWEST + 1))):
        raise ImportError(
            f"On the embedded engine, Ray's libraries must be those of Ray 2.{OLDEST} to "
            f"2.{NEWEST}, and this is Ray {version}. Install one of those, as with `pip install "
            f"'ray==2.{NEWEST}.*'`, or use the real Ray: `tidegate run --engine ray ...`."
        )


def _loaded() -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] == "ray"]


def _names_of(module: str) -> dict[str, str]:
    is_core = module != "ray.data" and not module.endswith("test_utils")
    return public_names(_ray.MODULES.get(module, {}) if is_core else {}) | PRIVATE.get(module, {})


def _substitute(modules: list[ModuleType]) -> None:
    """Set each name in the tables, and each other name in these modules for the same object."""
    swaps: dict[int, tuple[Any, Any]] = {}
    for module in modules:
        for name, source in _names_of(module.__name__).items():
            theirs, ours = vars(module).get(name), pkgutil.resolve_name(source)
            vars(module)[name] = ours
            while _is_rays_own(theirs):
                swaps.setdefault(id(theirs), (theirs, ours))
                theirs = getattr(theirs, "__dict__", {}).get("__wrapped__")
    for attributes in map(vars, modules):
        for name, value in list(attributes.items()):
            if id(value) in swaps:
                attributes[name] = swaps[id(value)][1]


def _is_rays_own(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "ray"
