"""Pickles a function without its globals, which are places of their own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from tidegate.serialization import lazy_annotations, script
from tidegate.usercode import bytecode, definitions
from tidegate.usercode.definitions import ABSENT

_ATTRIBUTES = "name", "qualname", "module", "doc", "defaults", "kwdefaults", "type_params"


class Loads:
    """Pickles as what a call returns."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self._reduced = make, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def reduce(function: FunctionType, code: Any, namespace: Any) -> tuple[Any, ...]:
    """`code` and `namespace` must load as its code and its globals."""
    attributes = {
        f"__{name}__": value
        for name in _ATTRIBUTES
        if (value := getattr(function, f"__{name}__", None))
    }
    if annotations := lazy_annotations.sendable(function):
        attributes["__annotations__"] = annotations
    in_cells = submodules(function.__code__, definitions.closure_of(function).values())
    state = attributes, vars(function), in_cells
    return make, (code, namespace, function.__closure__), state, None, None, fill


def reduce_cell(cell: CellType) -> tuple[Any, ...]:
    """Functions that share a cell still do, where they arrive."""
    contents = definitions.contents_of(cell)
    return _new_cell, (), None if contents is ABSENT else (contents,), None, None, _fill_cell


def submodules(code: CodeType, values: Iterable[Any]) -> list[ModuleType]:
    """Return those that the code may reach as attributes of these packages, as `xml.etree`."""
    found = [value for value in values if type(value) is ModuleType]
    count, names = len(found), sorted(bytecode.uses_of(code).names) if found else ()
    for package in found:  # The list grows as we walk it.
        below = (sys.modules.get(f"{definitions.name_of(package)}.{name}") for name in names)
        found += [each for each in below if type(each) is ModuleType and each not in found]
    return [each for each in found[count:] if not definitions.is_users_module(each)]


def make(code: CodeType, namespace: dict[str, Any], cells: Any) -> FunctionType:
    return FunctionType(code, namespace, closure=cells)


def fill(function: FunctionType, state: Any) -> None:
    attributes, own, _ = state
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own)
    script.publish(function)


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents
