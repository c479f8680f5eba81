"""What a call has read counts for later calls too, if it may have left that in the worker.

That is so for a model that is loaded on first use, into a global or behind `lru_cache`.
"""

from __future__ import annotations

import os
import sys
from types import FunctionType
from typing import Any

from tidegate import _libraries
from tidegate.cache import reads
from tidegate.serialization.pickler import Memoized
from tidegate.usercode import definitions, generators
from tidegate.usercode.places import ROOT, Places

_MAX_PATHS = 64

_by_place: dict[tuple[object, str], reads.Reads] = {}
"""It lasts as long as the worker's globals do."""
_known_modules: set[str] = set()


class Retained:
    def __init__(self, name: str) -> None:
        self._imports = name, "import"
        self._own: dict[tuple[object, str], reads.Reads] = {}
        """For what goes with this copy of the function."""
        self._places: list[tuple[tuple[object, str], Any, list[Any], list[Any]]] = []
        self._generators: list[Any] = []
        _known_modules.update(sys.modules)

    def follow(self, function: Any) -> None:
        found = Places()
        found.add_root(function)
        self._places, self._generators = [], []
        for place in found.places.values():
            owner, self._generators = (
                place.space.owner,
                self._generators + place.found("generators"),
            )
            if place.name == ROOT or place.name[0] != "<":
                functions = [
                    each for each in place.found("definitions") if type(each) is FunctionType
                ]
                held = [place.value if owner is None else None, place.found("memoized"), functions]
                key = id(owner) if owner is not None else None, place.name
                self._places.append((key, owner, held, _outline(owner, place.name, held)))
        _known_modules.update(sys.modules)

    def random_states(self) -> list[Any]:
        return list(map(generators.state_of, self._generators))

    def with_earlier(self, own: reads.Reads, has_imported: bool, is_setup: bool) -> reads.Reads:
        if is_setup:
            _add(self._own, (None, ROOT), own)
        if has_imported:
            sources = _sources_of_new_modules()
            is_users = any(not _libraries.is_library_file(path) for path in sources)
            paths = [reads.look_at("file", path) for path in sources] + own.paths * is_users
            _add(
                _by_place,
                self._imports,
                reads.Reads(paths, own.variables if is_users else {}, False),
            )
        for key, owner, held, was in self._places if own.paths or own.variables else ():
            if (now := _outline(owner, key[1], held)) != was:
                was[:] = now
                _add(self._own if owner is None else _by_place, key, own)
        if not (self._own or _by_place):
            return own
        keys = [self._imports, *(key for key, *_ in self._places)]
        earlier = [*self._own.values(), *filter(None, map(_by_place.get, keys))]
        unique = dict.fromkeys(path for each in (own, *earlier) for path in each.paths)
        variables = {name: v for each in (own, *earlier) for name, v in each.variables.items()}
        return reads.Reads(list(unique), variables, own.is_random)


def _add(table: dict[Any, reads.Reads], key: object, more: reads.Reads) -> None:
    """Many files count as their folders, or each result would list all that came before it."""
    known = table.setdefault(key, reads.Reads([], {}, False))
    trees = {each.path for each in known.paths if each.kind == "tree"}
    fresh = [each for each in more.paths if (os.path.dirname(each.path) or b".") not in trees]
    # A file that was read again has been taken in anew.
    known.paths = list({(each.kind, each.path): each for each in (*known.paths, *fresh)}.values())
    known.variables |= more.variables
    if len(known.paths) - len(trees) > _MAX_PATHS:
        files = [each for each in known.paths if each.kind == "file"]
        folders = {os.path.dirname(os.fsdecode(each.path)) or "." for each in files}
        known.paths = [each for each in known.paths if each.kind != "file"]
        known.paths += [reads.look_at("tree", folder) for folder in folders]


def _sources_of_new_modules() -> list[str]:
    """The key has those that the code names. These were imported by a name that it made."""
    new = sys.modules.keys() - _known_modules
    _known_modules.update(new)
    found = []
    for name in sorted(new):
        module, is_top = sys.modules.get(name), "." not in name
        file = _libraries.attributes_of(module).get("__file__")
        is_library = is_top and name not in sys.stdlib_module_names
        if isinstance(file, str) and (is_library or definitions.is_users_module(module)):
            found.append(file)
    return found


def _outline(owner: Any, name: str, held: list[Any]) -> list[Any]:
    """Return something that changes when a value is replaced or grows. A count does not matter."""
    value = held[0] if owner is None else _libraries.attributes_of(owner).get(name)
    waiting: list[Any] = [value, *held[1]]
    for function in held[2]:
        closure = definitions.closure_of(function)
        waiting += [vars(function), *closure.values(), *(function.__defaults__ or ())]
    outline: list[Any] = []
    for each in waiting:  # The list grows as we walk it.
        kind = type(each)
        outline.append(kind if kind in (int, float) else id(each))
        if kind is Memoized:
            outline.append(each.cache_info().misses)
        elif kind.__name__ in ("Task", "Future") and hasattr(kind, "done"):
            outline.append(each.done())
        elif issubclass(kind, dict | list | set):
            outline.append(len(each))
            if len(waiting) < 1000 and len(each) < 100 and issubclass(kind, dict):
                waiting += each.values()
        elif (
            kind.__dictoffset__ and not definitions.is_librarys_class(kind) and len(waiting) < 1000
        ):
            waiting.append(_libraries.attributes_of(each))
        elif kind.__name__ in ("method", "partial"):
            waiting += [each.__self__] if kind.__name__ == "method" else [each.func, each.keywords]
    return outline
