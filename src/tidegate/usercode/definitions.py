"""Tells whose a function, class or module is, and whether a worker finds it by its name."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from types import ModuleType
from typing import Any

from tidegate import _libraries
from tidegate.serialization import lazy_annotations
from tidegate.serialization.pickler import is_by_value

ABSENT = object()
"""The value of a name that is not bound."""

BOOKKEEPING = re.compile(
    r"__(dict|weakref|firstlineno|slotnames|module|doc|annotat\w+|abstractmethods|signature)__"
    r"|__subclasses__"
    r"|__(protocol_attrs|non_callable_proto_members|static_attributes|orig_bases|parameters)__"
    r"|__pydantic_(core_schema|validator|serializer|parent_namespace|setattr_handlers)__"
    r"|_abc_impl|_value2member_map_|_unhashable_values_\w*|_hashable_values_"
).fullmatch
"""What Python and libraries note in a class as it is used, or derive from the rest of it."""
SET_BY_IMPORT = re.compile(
    r"__(name|doc|package|loader|spec|file|cached|path|builtins|warningregistry|all|test)__"
    r"|__(\w*annotat\w+)__"
).fullmatch
_IMMUTABLE_TYPE = 1 << 8

stand_ins: dict[int, tuple[ModuleType, str]] = {}
"""In a worker: the modules that hold the globals of callers' scripts, and the name that callers
know each by. The key is the id of its globals."""


class Script:
    """In place of the module of a script that runs in a plain dict, as under a profiler."""


_scripts: weakref.WeakValueDictionary[int, Script] = weakref.WeakValueDictionary()


def name_of(module: object) -> str:
    return str(_libraries.attributes_of(module).get("__name__"))


def is_users_module(module: object) -> bool:
    if not issubclass(type(module), ModuleType | Script):
        return False
    is_script = name_of(module) == "__main__" or id(_libraries.attributes_of(module)) in stand_ins
    return is_script or _libraries.is_users(module)


def is_users_namespace(namespace: dict[str, Any]) -> bool:
    """Code that `exec` has made, as in a notebook, is the user's."""
    name, path = namespace.get("__name__"), namespace.get("__file__")
    if isinstance(path, str):
        return name == "__main__" or not _libraries.is_library_file(path)
    return name not in sys.stdlib_module_names


def module_with(namespace: dict[str, Any]) -> Any:
    """Return the module whose globals these are, or None for most that were given to `exec`."""
    if id(namespace) in stand_ins:
        return stand_ins[id(namespace)][0]
    module = sys.modules.get(name := str(namespace.get("__name__")))
    if _libraries.attributes_of(module) is namespace:
        return module
    if name != "__main__":
        return None
    script = Script()
    script.__dict__ = namespace
    return _scripts.setdefault(id(namespace), script)


def can_be_imported(module: object) -> bool:
    return sys.modules.get(name := name_of(module)) is module and not is_by_value(name)


def is_in_its_module(definition: Any) -> bool:
    def step(owner: object, name: str) -> object:
        return getattr(owner, name, ABSENT)

    module: object = sys.modules.get(definition.__module__)
    return functools.reduce(step, definition.__qualname__.split("."), module) is definition


def is_importable(definition: Any) -> bool:
    """Say whether pickle sends just its name."""
    return is_in_its_module(definition) and not is_by_value(definition.__module__)


def is_librarys_class(cls: type) -> bool:
    """A class that a library makes in a function, perhaps for the user, does not count."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return True
    return not is_users_module(sys.modules.get(cls.__module__)) and is_in_its_module(cls)


def is_librarys_function(function: Any) -> bool:
    """Nor does a function that a library has made, perhaps around one of the user's."""
    namespace = function.__globals__
    if is_users_namespace(namespace) or is_users_module(sys.modules.get(function.__module__)):
        return False
    return is_importable(function)


def contents_of(cell: Any, _: object = None, default: object = ABSENT) -> Any:
    """It takes the arguments of `dict.get`, so that it can stand where that does."""
    try:
        return cell.cell_contents
    except ValueError:
        return default


def closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells if (value := contents_of(cell)) is not ABSENT}


def annotations_of(owner: Any) -> str:
    return without_addresses(lazy_annotations.as_text(owner))


def without_addresses(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
