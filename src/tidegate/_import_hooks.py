"""Acts on a module if and when the program imports it, which we need not do for it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

_Action = Callable[[Any], None]
_actions: dict[str, dict[str, _Action]] = {}


def when_imported(name: str, action: _Action, purpose: str = "") -> None:
    """Only the first action for a name and a purpose counts."""
    if purpose not in _actions.setdefault(name, {}):
        _actions[name][purpose] = action
        if name in sys.modules:
            action(sys.modules[name])
        elif _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in _actions else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # The loader of a zip file serves several.
                    for action in list(_actions[name].values()):
                        action(module)

            spec.loader.exec_module = execute_and_act
        return spec
