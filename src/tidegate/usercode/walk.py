"""The one walk through the user's code: from a function to all the globals that it can reach.

It has two users. `places.py` finds what a worker must be given, and `fingerprint.py` makes a
digest that is the same in every run. Each hashes the values that are found, and hands the functions
and modules in them back to the walk.
"""

from __future__ import annotations

import functools
import gc
import importlib.util
import operator
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from tidegate import _libraries
from tidegate.serialization import lazy_imports
from tidegate.usercode import bytecode, definitions
from tidegate.usercode.definitions import ABSENT, is_users_module

_IMPORTS_BY_NAME = frozenset({"import_module", "__import__", "modules"})


class Walk:
    def __init__(self) -> None:
        self._todo: list[tuple[object, Callable[[], None]]] = []
        self._step: object = None
        self.leads_to: dict[object, set[object]] = {None: set()}
        """For each step that was queued, those that it has led to."""
        self.classes: list[type] = []
        self.uses: list[bytecode.Uses] = []
        """Of each function that was followed."""
        self.packages: set[str] = set()
        """The libraries that were met, the standard one's too."""

    def run(self) -> None:
        while self._todo:
            self._step, step = self._todo.pop()
            step()
            if not self._todo and any("__subclasses__" in uses.names for uses in self.uses):
                for cls in list(self.classes):
                    self.later((id(cls), "subclasses"), self.add_subclasses, cls)
        self._step = None

    def later(self, token: object, step: Callable[..., None], *args: Any) -> None:
        """Queue a step, unless one with this token has been."""
        self.leads_to[self._step].add(token)
        if token not in self.leads_to:
            self.leads_to[token] = set()
            self._todo.append((token, functools.partial(step, *args)))

    # For a subclass to fill in

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        raise NotImplementedError

    def add_module_on_the_way(self, namespace: dict[str, Any], name: str) -> None:
        """For `config` in `config.RATE`: the module counts, and not all that is in it."""
        raise NotImplementedError

    def add_subclasses(self, cls: type) -> None:
        raise NotImplementedError

    def follow_unloaded(self, name: str, statement: bytecode.Import) -> None:
        """A function imports a module of the user's that may not be loaded yet."""
        raise NotImplementedError

    # The walk

    def follow_function(self, function: FunctionType) -> None:
        namespace, uses = function.__globals__, bytecode.uses_of(function.__code__)
        self.uses.append(uses)
        for path in sorted(uses.reads):
            self.follow_name(namespace, path)
        if uses.may_read_any_global:
            self.follow_all(namespace)
        for statement in sorted(uses.imports):
            self.follow_import(statement, namespace.get("__package__"))
        if not _IMPORTS_BY_NAME.isdisjoint(uses.names):
            if ("__name__",) in uses.reads:  # `sys.modules[__name__]`
                self.follow_all(namespace)
            starts = tuple(text for text in uses.texts if text.endswith(".") and len(text) > 1)
            for name, module in list(sys.modules.items()):
                if (name in uses.texts or name.startswith(starts)) and is_users_module(module):
                    self.follow_module(module, ())

    def follow_import(self, statement: bytecode.Import, package: str | None) -> None:
        try:
            name = importlib.util.resolve_name("." * statement.level + statement.module, package)
        except ImportError:  # The function will meet that itself.
            return
        top = name.partition(".")[0]
        if not _is_users_package(top):
            self.packages.add(top)
            return
        self.follow_unloaded(name, statement)
        if name in sys.modules:
            for each in statement.names:
                self.follow_module(sys.modules[name], (each,))
            if not statement.names and top in sys.modules:  # `import a.b` gives all of `a`.
                self.follow_module(sys.modules[top], ())

    def follow_module(self, module: ModuleType, path: tuple[str, ...]) -> None:
        namespace = _libraries.attributes_of(module)
        if path and path[0] in namespace and path[0] != "__dict__":
            self.follow_name(namespace, path)
        else:
            self.later((id(namespace), "*"), self.follow_all, namespace)

    def follow_all(self, namespace: dict[str, Any]) -> None:
        shell = getattr(namespace.get("get_ipython"), "__self__", None)
        hidden = getattr(shell, "user_ns_hidden", ())  # A notebook's history, and the like.
        for name in list(namespace):
            if not definitions.SET_BY_IMPORT(name) and name not in hidden:
                self.follow_name(namespace, (name,))

    def follow_name(self, namespace: dict[str, Any], path: tuple[str, ...]) -> None:
        lazy_imports.resolve(namespace, path[0])
        value = namespace.get(path[0], ABSENT)
        if len(path) > 1 and is_users_module(value):
            self.add_module_on_the_way(namespace, path[0])
            self.follow_module(value, path[1:])
        else:
            self.later((id(namespace), path[0]), self.add_global, namespace, path[0])


def subclasses_of(cls: type) -> list[type]:
    names = list(map(operator.attrgetter("__qualname__"), type.__subclasses__(cls)))
    if len(set(names)) < len(names):  # Loading a pickle of a class leaves a copy as garbage.
        gc.collect()
    return type.__subclasses__(cls) if issubclass(cls, type) else cls.__subclasses__()


def _is_users_package(name: str) -> bool:
    """Find out without importing a library."""
    if name in sys.modules:
        return is_users_module(sys.modules[name])
    spec = None if name in sys.stdlib_module_names else importlib.util.find_spec(name)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return any(not _libraries.is_library_file(f"{place}/") for place in places)
