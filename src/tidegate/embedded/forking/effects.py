"""Reads the user's code that has run so far, for anything that may have changed a library.

A worker that is forked from the driver has the driver's libraries as they are, where a fresh one
has their defaults. So the driver is forked only if its code has done nothing to them, beyond what
`inherited.py` and `worker.py` undo. This errs on the safe side: the other way is only slower.
"""

from __future__ import annotations

import ast
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType

from tidegate import _libraries
from tidegate.embedded.forking import libraries

_MAX_SOURCE_BYTES = 300_000

_KNOWN = frozenset(
    [
        "PIL",
        "cv2",
        "gymnasium",
        "joblib",
        "lightgbm",
        "matplotlib",
        "numpy",
        "pandas",
        "psutil",
        "pyarrow",
        "ray",
        "scipy",
        "sklearn",
        "torch",
        "torchvision",
        "xgboost",
        "yaml",
    ]
)
"""Libraries whose calls change nothing but what they return, unless their names say so."""
_SETTER = re.compile(r"(^|\.)_*(set|use|register|config|enable|disable|patch|install|init|add)")
_HARMLESS = re.compile(
    r"(tidegate|ray|atexit|signal|random|time|shutil|subprocess|pathlib|tempfile|pprint)\b"
    r"|os\.(?!environ|putenv|unsetenv|register_at_fork)|contextlib\.(suppress|closing|ExitStack)"
    r"|sys\.(exit|stdout|stderr|path\b)|(json|pickle|joblib|yaml)\.dump|gc\.collect"
    r"|logging\.(basicConfig|debug|info|warning|error)|multiprocessing\.freeze_support"
    r"|numpy\.(save|testing|random\.(seed|shuffle)|errstate|set(diff|xor)|add\b)"
    r"|torch\.(manual_seed|save|set_num_threads|nn\.init|no_grad|inference_mode|add)"
    r"|joblib\.parallel_(config|backend)"
)
_FILTERS = ("warnings.filterwarnings", "warnings.simplefilter")
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


class _Unclear(Exception):
    """Holds the reason."""


class _File:
    def __init__(self, path: str, source: str | bytes) -> None:
        self.path, self.tree = path, ast.parse(source)
        self.aliases: dict[str, str] = {}
        """For each name that an import of a library binds, what it stands for."""
        self.first_import = math.inf
        """The line that first imports what is not the standard library."""
        self.definitions: list[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef] = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for each in node.names:
                    bound = each.name if each.asname else libraries.package_of(each.name)
                    self._note_import(node, each.asname or bound, bound)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                for each in node.names:
                    self._note_import(node, each.asname or each.name, f"{node.module}.{each.name}")
            elif isinstance(node, _DEFINITIONS):
                self.definitions.append(node)

    def _note_import(self, node: ast.stmt, alias: str, target: str) -> None:
        package = libraries.package_of(target)
        if libraries.is_third_party(package):
            self.first_import = min(self.first_import, node.lineno)
        if package in sys.modules and not _libraries.is_users(sys.modules[package]):
            if alias == "*" and libraries.is_third_party(package):
                raise self.unclear(node, f"imports * from {package}")
            self.aliases[alias] = target

    def library_name(self, node: ast.expr) -> str | None:
        """Return the dotted name, if `node` is a library's module or a part of one."""
        if isinstance(node, ast.Name):
            return self.aliases.get(node.id)
        if isinstance(node, ast.Subscript):
            return self.library_name(node.value)
        if isinstance(node, ast.Attribute):
            inner = node.value
            if isinstance(inner, ast.Call) and self.library_name(inner.func) == "logging.getLogger":
                return f"logging.getLogger().{node.attr}"
            return (owner := self.library_name(inner)) and f"{owner}.{node.attr}"
        return None

    def unclear(self, node: ast.stmt | ast.expr, what: str) -> _Unclear:
        return _Unclear(f"line {node.lineno} of {self.path} {what}, which may change a library")


def changes_to_libraries(frame: FrameType | None) -> str | None:
    """Return why the libraries may not be as they were imported, given the innermost frame."""
    try:
        _Reader(frame).read()
    except _Unclear as unclear:
        return str(unclear)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        return f"its code could not be read ({error})"
    return None


class _Reader:
    def __init__(self, frame: FrameType | None) -> None:
        self._files = _read_files()
        self._reached: dict[tuple[str, str], int] = {}
        """By file and function, or "<module>", the line at which each running one is."""
        for each in _stack(frame):
            path, package = each.f_code.co_filename, each.f_globals.get("__name__", "")
            if path in self._files:
                self._reached[path, each.f_code.co_name] = each.f_lineno
            elif not _libraries.is_library_file(path) or not _is_known(package):
                raise _Unclear(f"it is run by {package or path}, which may have changed libraries")
        self._by_name = defaultdict(list)
        for file in self._files.values():
            for definition in file.definitions:
                if "remote" not in "".join(map(ast.unparse, definition.decorator_list)):
                    self._by_name[definition.name].append((file, definition))

    def read(self) -> None:
        for file in self._files.values():
            for definition in file.definitions:
                _check_late_import(file, definition)
            self._read_body(file, file.tree.body, "<module>")
        for _, name in self._reached:
            self._follow(name)

    def _follow(self, name: str) -> None:
        """Read the user's functions of this name, which may have been called."""
        for file, definition in self._by_name.pop(name, ()):
            if isinstance(definition, ast.ClassDef):
                for method in definition.body:
                    if isinstance(method, ast.FunctionDef) and method.name.startswith("__"):
                        self._read_body(file, method.body, method.name)
            else:
                self._read_body(file, definition.body, name)

    def _read_body(self, file: _File, body: list[ast.stmt], name: str) -> None:
        for statement in body:
            self._read(file, statement, self._reached.get((file.path, name), math.inf))

    def _read(self, file: _File, node: ast.AST, until: float) -> None:
        if isinstance(node, ast.stmt) and node.lineno > until:
            return
        _check(file, node)
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.For | ast.While) and node.lineno <= until <= (node.end_lineno or 0):
            until = node.end_lineno or until  # It may have gone round.
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            children = [*node.decorator_list, *node.args.defaults]
        elif isinstance(node, ast.Name):
            self._follow(node.id)
        elif isinstance(node, ast.Attribute):
            if node.attr in ("remote", "options") and isinstance(node.value, ast.Attribute):
                children = [node.value.value]  # An actor's method, which does not run here.
            self._follow(node.attr)
        elif isinstance(node, ast.Call) and file.library_name(node.func) in _MAKE_REMOTE:
            children = list(node.keywords)
        for child in children:
            self._read(file, child, until)


_MAKE_REMOTE = ("tidegate.remote", "ray.remote", "joblib.delayed")


def _check(file: _File, node: ast.AST) -> None:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        _check_call(file, node.value, for_its_effect=True)
    elif isinstance(node, ast.withitem) and isinstance(node.context_expr, ast.Call):
        _check_call(file, node.context_expr, for_its_effect=True)
    elif isinstance(node, ast.Call):
        _check_call(file, node, for_its_effect=False)
    elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        name = file.library_name(node)
        if name and not (name == "os.environ" and node.lineno < file.first_import):
            raise file.unclear(node, f"sets {name}")
    elif isinstance(node, _DEFINITIONS):
        for used in (*node.decorator_list, *getattr(node, "bases", ())):
            name = file.library_name(used)
            if name and (not _is_known(name) or "register" in name):
                raise file.unclear(used, f"uses {name}")


def _check_call(file: _File, call: ast.Call, for_its_effect: bool) -> None:
    builtin = call.func.id if isinstance(call.func, ast.Name) else ""
    on_a_library = any(map(file.library_name, call.args[:1]))
    if builtin == "exec" or (builtin in ("setattr", "delattr") and on_a_library):
        raise file.unclear(call, f"calls {builtin}")
    name = file.library_name(call.func)
    if name is None or _HARMLESS.match(name):
        return
    if name in _FILTERS and len(call.args) < 2 and all(k.arg == "category" for k in call.keywords):
        return
    if name.startswith("os.environ.") and call.lineno < file.first_import:
        return
    if for_its_effect or not _is_known(name) or _SETTER.search(name):
        raise file.unclear(call, f"calls {name}")


def _check_late_import(file: _File, definition: ast.stmt) -> None:
    """A task that sets a variable and then imports a library needs it not to be imported yet."""
    sets_variables = False
    nodes = [] if isinstance(definition, ast.ClassDef) else list(ast.walk(definition))
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Attribute) and node.attr in ("environ", "putenv"):
            sets_variables = True
        elif sets_variables and isinstance(node, ast.Import | ast.ImportFrom):
            name = getattr(node, "module", None) or node.names[0].name
            if name in sys.modules and libraries.is_third_party(name):
                where = f"line {node.lineno} of {file.path}"
                raise _Unclear(f"{where} imports {name} after it has used os.environ")


def _is_known(name: str) -> bool:
    return libraries.package_of(name) in _KNOWN or not libraries.is_third_party(name)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _read_files() -> dict[str, _File]:
    files, room = {}, _MAX_SOURCE_BYTES
    for name, module in libraries.users_modules().items():
        path = _libraries.attributes_of(module).get("__file__")
        if path is None and name == "__main__":
            if sys.argv[:1] != ["-c"]:
                raise _Unclear("it is interactive")
            files["<string>"] = _File("<string>", sys.orig_argv[-len(sys.argv)].removeprefix("-c"))
        elif path is not None and path not in files:
            if not path.endswith(".py"):
                raise _Unclear(f"{path} is not Python source, and so cannot be imported anew")
            with open(path, "rb") as file:
                source = file.read(room + 1)
            if (room := room - len(source)) < 0:
                raise _Unclear("it has run too much code of its own to check")
            files[path] = _File(path, source)
    return files
