"""Finds the libraries that workers can share, and the user's modules, which each imports anew."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tidegate._libraries import attributes_of, is_users
from tidegate.usercode import bytecode

_OUR_NEEDS = frozenset({"cloudpickle", "msgspec", "tblib", "tidegate", "xxhash"})


def users_modules() -> dict[str, ModuleType]:
    modules = sys.modules.copy()
    return {n: m for n, m in modules.items() if n.endswith("_main__") or is_users(m)}


class Bookmark:
    """A place in `sys.modules`, which is in order of import.

    Merely to look at a module counts a reference to it, and so copies its page in a forked
    process. Going through all of PyTorch's costs that process 25 MiB.
    """

    def __init__(self) -> None:
        self.count, self._last = 0, ""

    def move_to_end(self) -> None:
        self.count, (self._last,) = len(sys.modules), _last_modules(1)

    def take_new(self) -> list[str]:
        """Return the modules after it, and move it past them. Removals may add older ones."""
        first, *names = _last_modules(max(0, len(sys.modules) - self.count) + 1)
        if first != self._last:
            names = list(sys.modules)
            names = names[min(self.count, names.index(self._last)) if self._last in names else 0 :]
        self.move_to_end()
        return names


def _last_modules(count: int) -> list[str]:
    # All in one call, so that no other thread can import meanwhile.
    backwards = itertools.chain.from_iterable(map(reversed, [sys.modules]))
    return list(itertools.islice(backwards, count))[::-1]


def package_of(name: str) -> str:
    return name.partition(".")[0]


def is_third_party(name: str) -> bool:
    package = package_of(name)
    return package not in sys.stdlib_module_names and package not in _OUR_NEEDS


def importable(names: Iterable[str]) -> list[str]:
    """Return those of these loaded modules that are a library's, and that `import` can find."""
    found = []
    for name in names:
        spec = attributes_of(sys.modules.get(name)).get("__spec__")
        if getattr(spec, "name", None) == name and not is_users(sys.modules.get(name)):
            found.append(name)
    return found


class Needs:
    """Collects the loaded libraries that this process's calls refer to, each just once."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.seen: set[str | None] = {None, "__main__", "builtins"}
        self.unreported: list[str] = []

    def note_module(self, name: str | None) -> None:
        waiting = [name]
        while waiting:
            name = waiting.pop()
            if name in self.seen or not isinstance(name, str) or name not in sys.modules:
                continue
            self.seen.add(name)
            module = sys.modules[name]
            if is_users(module):  # A worker will import it, and with it whatever it imports.
                waiting += _modules_in(list(attributes_of(module).values()))
            elif is_third_party(name):
                self.unreported += importable([name])

    def note_code(self, code: CodeType) -> None:
        for name in _imported_by(code):
            self.note_module(name)


def _modules_in(values: list[Any]) -> Iterator[str | None]:
    for value in values:
        if issubclass(type(value), ModuleType):
            yield attributes_of(value).get("__name__")
        elif issubclass(type(value), type | FunctionType):
            yield getattr(value, "__module__", None)


@functools.lru_cache(256)
def _imported_by(code: CodeType) -> list[str]:
    """A function that sets variables before its import must get to do that import itself."""
    if "environ" in code.co_names or sys.modules.keys().isdisjoint(code.co_names):
        return []
    return sorted(each.module for each in bytecode.uses_of(code).imports if not each.level)
