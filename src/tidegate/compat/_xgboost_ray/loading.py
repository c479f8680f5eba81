"""Imports the installed xgboost_ray for the names that we lack, and puts ours in its modules."""

from __future__ import annotations

import importlib
import importlib.machinery
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

from tidegate.compat import _installed, _xgboost_ray


class Loader:
    def load_core(self) -> None:
        made = {name: sys.modules.pop(name) for name in _loaded()}
        try:
            importlib.import_module("xgboost_ray")
        except BaseException:
            for name in _loaded():
                del sys.modules[name]
            sys.modules.update(made)
            raise

    def find_spec(
        self, name: str, path: Sequence[str] | None
    ) -> importlib.machinery.ModuleSpec | None:
        parent = sys.modules.get(name.rpartition(".")[0])
        folders = getattr(parent, "__path__", _installed.other_paths())
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
        if spec and spec.origin and name in _xgboost_ray.MODULES:
            spec.loader = _Substituting(name, spec.origin)
        return spec


class _Substituting(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for name, source in _xgboost_ray.MODULES[module.__name__].items():
            vars(module)[name] = pkgutil.resolve_name(source)


def _loaded() -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] == "xgboost_ray"]
