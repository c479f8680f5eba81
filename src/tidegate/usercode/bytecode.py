"""What a code object does, and what it reads, apart from where its lines stand."""

from __future__ import annotations

import bisect
import collections
import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_PADDING = frozenset({"NOP", "EXTENDED_ARG", "CACHE", "NOT_TAKEN", "PUSH_NULL"})
"""How a call is set up depends on whether its module has an import of that name."""
_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_FOLLOWS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_READS_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_NESTED_FLAG = 0x10


class Import(NamedTuple):
    level: int
    module: str
    names: tuple[str, ...]
    """Those after `from ... import`."""


class Uses(NamedTuple):
    """What a code object, and those inside it, need from outside."""

    reads: frozenset[tuple[str, ...]]
    """Each global, with the attributes that are then taken from it, as in `config.paths.root`."""
    writes: frozenset[str]
    imports: frozenset[Import]
    may_read_any_global: bool
    names: frozenset[str]
    """Those of all its globals and attributes."""
    texts: frozenset[str]
    """Its string constants."""
    made_on_first_use: frozenset[str]
    """The globals and attributes that it reads and then sets. `x[]` stands for the items of `x`."""


def normal_form(code: CodeType) -> tuple[Any, ...]:
    """Constants, nested code among them, stand in it as they are."""
    bytecode: Any = dis.Bytecode(code)
    instructions = [each for each in bytecode if each.opname not in _PADDING]
    offsets: list[int] = []
    steps: list[tuple[str, Any]] = []
    for each in instructions:
        for step in _steps(code, each):
            offsets.append(each.offset)
            steps.append(step)
    at = functools.partial(bisect.bisect_left, offsets)
    for index, (name, argument) in enumerate(steps):
        if name.startswith("->"):
            steps[index] = name, at(argument)
        elif argument == "__firstlineno__" and name == "STORE_NAME":
            steps[index - 1] = "LINE", None
    handlers = [
        (at(each.start), at(each.end), at(each.target), each.depth, each.lasti)
        for each in bytecode.exception_entries
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    first = code.co_consts[:1]
    docstring = first if first and type(first[0]) is str else ()
    names = code.co_name, code.co_varnames, code.co_freevars
    return names, counts, code.co_flags & ~_NESTED_FLAG, docstring, steps, handlers


def _steps(code: CodeType, each: dis.Instruction) -> list[tuple[str, Any]]:
    name = each.opname.replace("_BORROW", "").replace("LOAD_METHOD", "LOAD_ATTR")
    if each.opcode in dis.hasconst:
        return [(name, (code.co_consts[each.arg or 0],))]
    if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
        return [(f"->{name}", each.argval)]
    if len(pair := re.findall("[A-Z]+_FAST", name)) == 2:  # Fused only if they are on one line.
        return list(zip(pair, each.argval, strict=True))
    is_named = each.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree)
    return [(name, each.argval if is_named else each.arg)]


@functools.lru_cache(4096)
def uses_of(code: CodeType) -> Uses:
    reads: set[tuple[str, ...]] = set()
    writes: set[str] = set()
    imports: set[Import] = set()
    used = set(code.co_names)
    constants = [part for each in code.co_consts for part in _flattened(each)]
    texts = {each for each in constants if type(each) is str}
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    lazy = set(_made_on_first_use(instructions))
    for index, each in enumerate(instructions):
        if each.opname in _READS:
            end = index + 1
            while instructions[end].opname in _FOLLOWS:
                end += 1
            reads.add(tuple(step.argval for step in instructions[index:end]))
        elif each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            writes.add(each.argval)
        elif each.opname == "IMPORT_NAME":
            level, names = (step.argval for step in instructions[index - 2 : index])
            imports.add(Import(level, each.argval, names or ()))
    for inner in code.co_consts:
        if type(inner) is CodeType:
            nested = uses_of(inner)
            reads |= nested.reads
            writes |= nested.writes
            imports |= nested.imports
            used |= nested.names
            texts |= nested.texts
            lazy |= nested.made_on_first_use
    reads_any = any(path[0] in _READS_ANY_GLOBAL for path in reads)
    found = frozenset(reads), frozenset(writes), frozenset(imports)
    return Uses(*found, reads_any, frozenset(used), frozenset(texts), frozenset(lazy))


def _made_on_first_use(instructions: list[dis.Instruction]) -> Iterator[str]:
    read: collections.Counter[str] = collections.Counter()
    for index, each in enumerate(instructions):
        if each.opname.startswith("LOAD_") and type(each.argval) is str:  # Or a name for hasattr.
            read[each.argval] += 1
            if each.argval == "setdefault":
                yield f"{instructions[index - 1].argval}[]"
        elif each.opname == "STORE_SUBSCR":
            near = (step.argval for step in instructions[max(0, index - 3) : index - 1])
            yield from (f"{name}[]" for name in near if type(name) is str and read[name] > 1)
        elif each.opname in ("STORE_GLOBAL", "STORE_ATTR") and read[each.argval]:
            value = instructions[index - 1 - (each.opname == "STORE_ATTR")]
            if not (value.opname.startswith("LOAD_") and value.argrepr == "None"):  # As in `close`.
                yield each.argval


def is_in_with(code: CodeType, offset: int) -> bool:
    """Follow the handlers that an exception at `offset` would pass through."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for _ in entries:
        offset = next((each.target for each in entries if each.start <= offset < each.end), -1)
        if offset < 0:
            break
        if code.co_code[offset + 2] == dis.opmap["WITH_EXCEPT_START"]:
            return True
    return False


def as_text(value: Any) -> str:
    """Return a code object, or a constant in one, as text that is the same in every process."""
    if type(value) is CodeType:
        return as_text(normal_form(value))
    if type(value) in (tuple, list, frozenset):
        parts = map(as_text, value)
        return f"({','.join(sorted(parts) if type(value) is frozenset else parts)})"
    return ascii(value)


def _flattened(constant: Any) -> Any:
    return constant if type(constant) in (tuple, frozenset) else (constant,)


@functools.lru_cache(256)
def is_guarded(code: CodeType, offset: int) -> bool:
    """Say whether an instruction is inside a `with` or a `try`."""
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:
            # From 3.12, comprehensions and generators have handlers of Python's own.
            is_pythons = dis.opname[code.co_code[entry.target]] in ("SWAP", "CALL_INTRINSIC_1")
            return not is_pythons or is_guarded(code, entry.target)
    return False
