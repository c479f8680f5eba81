"""Answers imports of other projects' packages with modules that are made from tables.

The folders under `_path` hold one small module for each package, which calls `take_over`. Putting
them on the path reaches every worker and child process, and costs nothing until that import.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tidegate._locks import RLock
from tidegate.api.lifecycle import engine_name
from tidegate.compat import _installed

if TYPE_CHECKING:
    from importlib.abc import MetaPathFinder

_FOLDER = _installed.STUBS
_LOADERS = {"ray": "_ray.libraries.loading", "xgboost_ray": "_xgboost_ray.loading"}
"""Each imports the installed package, once a name is needed that its table lacks."""
_IMPORTED_BUT_NOT_NEEDED_BY = {"ray.data": "modin"}
"""Beside that library, the import does nothing, and only a use loads the real one."""
_RAY_LIBRARIES = ("ray.air", "ray.data", "ray.rllib", "ray.train", "ray.tune")


def packages(engine: str) -> list[str]:
    return ["parl", "xgboost_ray", *["ray"] * (engine != "ray")]


def paths(engine: str) -> list[str]:
    folders = ["any_engine", *["embedded_engine"] * (engine != "ray")]
    return [os.path.join(_FOLDER, folder) for folder in folders]


def environment(engine: str | None) -> dict[str, str]:
    """Return the variables under which a new Python process gets our answers."""
    name = engine_name(engine)
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    kept = [path for path in others if path and not path.startswith(_FOLDER)]
    return {"TIDEGATE_ENGINE": name, "PYTHONPATH": os.pathsep.join([*paths(name), *kept])}


def _table(package: str) -> Any:
    """Return the module that has the package's `MODULES`, and its `missing(name)`."""
    return importlib.import_module(f"{__package__}._{package}")


class _Facade(ModuleType):
    """Its names are looked up on first use, as "module:attribute" or "module"."""

    def _names(self) -> dict[str, Any]:
        names: dict[str, Any] = _table(self.__name__.partition(".")[0]).MODULES[self.__name__]
        return names

    def __getattr__(self, name: str) -> Any:
        package, full = self.__name__.partition(".")[0], f"{self.__name__}.{name}"
        table = _table(package)
        if _is_real(self.__name__, name):
            _finder.load_real(package)
            real = importlib.import_module(self.__name__)
            if not isinstance(real, _Facade):
                return getattr(real, name)
        if name == "__all__":
            return [each for each in self._names() if not each.startswith("_")]
        if name in self._names():
            module, _, attribute = self._names()[name].partition(":")
            found = importlib.import_module(module)
            value = vars(self)[name] = getattr(found, attribute) if attribute else found
            return value
        if full in table.MODULES or full in table.NEVER_REAL or full in _RAY_LIBRARIES:
            return importlib.import_module(full)
        raise AttributeError(f"tidegate answers for {self.__name__}, and has no {full}.")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing `ray.util.placement_group` must not hide the function of that name.
        if not (isinstance(value, _Facade) and name in self._names()):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_ours, (self.__name__,)

    def __dir__(self) -> list[str]:
        modules = _table(self.__name__.partition(".")[0]).MODULES
        below = (
            name.rpartition(".") for name in modules if name not in _IMPORTED_BUT_NOT_NEEDED_BY
        )
        return sorted({*self._names(), *(last for up, _, last in below if up == self.__name__)})


class _Finder:
    def __init__(self) -> None:
        self.packages: set[str] = set()
        self._has_real_parl = False
        self.real: dict[str, MetaPathFinder] = {}
        """By package, the finder of the installed copy's modules, once that has been needed."""

    def load_real(self, package: str) -> None:
        with _loading_lock:
            if package not in self.real:
                loading = importlib.import_module(f"{__package__}.{_LOADERS[package]}")
                self.real[package] = loader = loading.Loader()
                try:
                    loader.load_core()
                except BaseException:
                    del self.real[package]
                    raise

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in self.packages:
            return None
        if name == "parl":
            real = _installed.find(name)
            self._has_real_parl = real is not None
            if self._has_real_parl:
                return real
        if package == "parl" and self._has_real_parl and name.split(".")[1] != "remote":
            return None
        table = _table(package)
        if _is_real(name):
            if package not in self.real:
                return importlib.util.spec_from_loader(name, _RealLoader())  # type: ignore[arg-type]
            real = self.real[package].find_spec(name, path)
            if real is not None or name not in table.MODULES:
                return real
        if name not in table.MODULES:
            raise ModuleNotFoundError(table.missing(name), name=name)
        spec = importlib.machinery.ModuleSpec(name, self, origin="tidegate", is_package=True)  # type: ignore[arg-type]
        if name in _LOADERS and (installed := _installed.find(name)):  # For its data files.
            spec.submodule_search_locations = installed.submodule_search_locations or []
        return spec

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Facade(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__class__ = _Facade  # `LazyLoader` has taken that away.


class _RealLoader:
    """Loads the real package, and imports the module again. Merely finding it must do neither."""

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        _finder.load_real(module.__name__.partition(".")[0])
        importlib.import_module(module.__name__)


def _is_real(module: str, attribute: str = "") -> bool:
    """Return whether the installed package is asked first for a module, or for a name in one."""
    package, full = module.partition(".")[0], f"{module}.{attribute}"
    if package not in _LOADERS or {module, full} & _table(package).NEVER_REAL:
        return False
    if attribute.startswith("__"):  # The import system asks a module that it is making for these.
        return False
    if package in _finder.real:
        return True
    ours = _table(package).MODULES
    if attribute:
        if attribute in ours[module] or full in ours or full in _RAY_LIBRARIES:
            return False
        is_librarys = module in _RAY_LIBRARIES and attribute[0] != "_"
        return is_librarys or _installed.may_have(module, attribute)
    if module in _RAY_LIBRARIES:
        return _IMPORTED_BUT_NOT_NEEDED_BY.get(module) not in sys.modules
    return module not in ours and _installed.find(module) is not None


_finder = _Finder()
_loading_lock = RLock()


def answer_for(*names: str) -> None:
    _finder.packages.update(names)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _import_ours(name: str) -> ModuleType:
    answer_for(name.partition(".")[0])
    return importlib.import_module(name)


def take_over(name: str) -> None:
    """Replace the module from `_path` that is being imported."""
    answer_for(name)
    stub = sys.modules.pop(name)
    spec = _finder.find_spec(name)
    assert spec is not None and spec.loader is not None
    made = importlib.util.module_from_spec(spec)
    if isinstance(made, _Facade):  # In place, since a lazy import has handed the stub out already.
        vars(stub).clear()
        vars(stub).update(vars(made))
        made = stub
    sys.modules[name] = made
    spec.loader.exec_module(sys.modules[name])


def is_ours(module: ModuleType) -> bool:
    remote = sys.modules.get("parl.remote") if module.__name__ == "parl" else None
    return isinstance(module, _Facade) or isinstance(remote, _Facade)


def names(module: str, *listed: str) -> dict[str, str]:
    """For a table: the names in `listed`, parted by spaces, as they are in `module`."""
    return {name: f"{module}:{name}" for text in listed for name in text.split()}
