"""Reads a cluster file's YAML as people type it."""

from __future__ import annotations

import os
import re
import unicodedata
import warnings
from typing import Any

import yaml

from tidegate.exceptions import TidegateWarning

_MAX_FILE_BYTES = 1 << 20
_MAX_VALUES = 100_000
_SPILL_KEY = "object_spilling_directory"
_NOT_DECIMAL = re.compile(r"[-+]?0[0-9_]+|.*:.*")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `1:30` as 90, and `010` as 8. Here they stay text, for their key to judge."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if _NOT_DECIMAL.fullmatch(node.value):
            return node.value
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def load(path: str | os.PathLike[str]) -> Any:
    """Return what the file holds, or raise OSError or ValueError."""
    with open(path, "rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError("it is over 1 MiB, which no cluster file needs.")
    try:
        root = yaml.compose(data, _Loader)
        _refuse_repeated_keys(root)
        config = yaml.load(data, _Loader)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"save it as UTF-8 (byte {error.position} is not).") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{_odd_space(error.problem_mark)}{error}") from None
    if isinstance(config, dict):
        _expand_spill_folder(config, root)
    return config


def _odd_space(mark: Any) -> str:
    """YAML stumbles only some way after a space that is none, and shows nothing amiss there."""
    lines = (getattr(mark, "buffer", None) or "").splitlines()
    for number, line in enumerate(lines[: mark.line + 1] if lines else (), start=1):
        if odd := re.search(r"^ *\t|[^\S \t]", line.partition("#")[0]):
            name = unicodedata.name(odd[0][-1], "tab").lower()
            return f"line {number} has a {name}. Put plain spaces there.\n"
    return ""


def _expand_spill_folder(config: dict[Any, Any], root: Any) -> None:
    """No shell has seen the path, so its variables are filled in here."""
    folder, problem = config.get(_SPILL_KEY), ""
    if isinstance(folder, str):
        config[_SPILL_KEY] = os.path.expandvars(folder)
        if unset := re.search(r"\$\{?\w+\}?", config[_SPILL_KEY]):
            problem = f"{unset[0]} is not set, so it stays in the folder's name."
    elif any((key.value, value.value) == (_SPILL_KEY, "~") for key, value in root.value):
        problem = "in YAML a lone ~ means no value, so TMPDIR is used. Write ~/ for your home."
    if problem:
        warnings.warn(f"{_SPILL_KEY}: {problem}", TidegateWarning, stacklevel=4)


def _refuse_repeated_keys(root: Any) -> None:
    """YAML would keep the last of them, and drop the others without a word."""
    nodes, visited = [root], 0
    while nodes:
        node = nodes.pop()
        visited += 1
        if visited > _MAX_VALUES:
            raise ValueError(f"its aliases expand to over {_MAX_VALUES:,} values.")
        if getattr(node, "id", "") == "sequence":
            nodes += node.value
        elif getattr(node, "id", "") == "mapping":
            seen = set()
            for key, value in node.value:
                if str(key.value) in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}.")
                seen.add(str(key.value))
                nodes.append(value)
