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
from tidegate.engine import current

if TYPE_CHECKING:
    from importlib.abc import MetaPathFinder

_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")
_IMPORTED_BUT_NOT_NEEDED_BY = {"ray.data": "modin"}
"""Beside that library, the import does nothing, and only a use loads the real one."""
_RAY_LIBRARIES = ("ray.air", "ray.data", "ray.rllib", "ray.train", "ray.tune")


def packages(engine: str) -> list[str]:
    return ["parl", "xgboost_ray", *["ray"] * (engine == "embedded")]


def paths(engine: str) -> list[str]:
    folders = ["any_engine", *["embedded_engine"] * (engine == "embedded")]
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
        table, full = _table(self.__name__.partition(".")[0]), f"{self.__name__}.{name}"
        if _is_real(self.__name__, name):
            _finder.load_real_ray()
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
        if full in table.MODULES or full in table.LACKING or full in _RAY_LIBRARIES:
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
        self.real_ray: MetaPathFinder | None = None
        """The finder of the installed Ray's modules, once one of its libraries is imported."""

    def load_real_ray(self) -> None:
        with _loading_lock:
            if self.real_ray is None:
                loading = importlib.import_module(f"{__package__}._ray.libraries.loading")
                self.real_ray = loader = loading.Loader(_other_paths())
                try:
                    loader.load_core()
                except BaseException:
                    self.real_ray = None
                    raise

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        package = name.partition(".")[0]
        if package not in self.packages:
            return None
        if name == "parl":
            real = importlib.machinery.PathFinder.find_spec(name, _other_paths())
            self._has_real_parl = real is not None and real.origin is not None
            if self._has_real_parl:
                return real
        if package == "parl" and self._has_real_parl and name.split(".")[1] != "remote":
            return None
        table = _table(package)
        if _is_real(name):
            if self.real_ray is None:
                return importlib.util.spec_from_loader(name, _RealRayLoader())  # type: ignore[arg-type]
            real = self.real_ray.find_spec(name, path)
            if real is not None or name not in table.MODULES:
                return real
        if name not in table.MODULES:
            raise ModuleNotFoundError(table.missing(name), name=name)
        return importlib.util.spec_from_loader(name, self, origin="tidegate", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Facade(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _RealRayLoader:
    """Loads the real `ray`, and imports the module again. Merely finding it must do neither."""

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]
        _finder.load_real_ray()
        importlib.import_module(module.__name__)


def _is_real(module: str, attribute: str = "") -> bool:
    """Return whether the installed Ray is asked first for a module, or for a name in one."""
    if module.partition(".")[0] != "ray" or module in _table("ray").NEVER_REAL:
        return False
    if attribute.startswith("__"):  # The import system asks a module that it is making for these.
        return False
    if _finder.real_ray is not None:
        return True
    ours = _table("ray").MODULES
    if attribute:
        return module in _RAY_LIBRARIES and attribute[0] != "_" and attribute not in ours[module]
    if module in _RAY_LIBRARIES:
        return _IMPORTED_BUT_NOT_NEEDED_BY.get(module) not in sys.modules
    # What a library sends to a worker may name any of Ray's modules before the library's own.
    is_worker = current.engine is not None and not current.engine.is_driver
    return module not in ours and (is_worker or module.startswith("ray.data."))


def _other_paths() -> list[str]:
    return [entry for entry in sys.path if not entry.startswith(_FOLDER)]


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
    del sys.modules[name]
    spec = _finder.find_spec(name)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def is_ours(module: ModuleType) -> bool:
    remote = sys.modules.get("parl.remote") if module.__name__ == "parl" else None
    return isinstance(module, _Facade) or isinstance(remote, _Facade)


def names(module: str, *listed: str) -> dict[str, str]:
    """For a table: the names in `listed`, parted by spaces, as they are in `module`."""
    return {name: f"{module}:{name}" for text in listed for name in text.split()}
