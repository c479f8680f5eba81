"""Checks of single values, each with an error that names the option and what it takes."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

from tidegate._names import suggest
from tidegate._sizes import parse_size
from tidegate.engine.specs import UNIT, RuntimeEnv, Selector
from tidegate.exceptions import TidegateWarning

_HAVE_OWN_OPTION = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_PLAIN_ENTRIES = ("env_vars", "py_modules", "working_dir")
_PICKLED_ENTRIES = (
    "conda",
    "config",
    "container",
    "excludes",
    "image_uri",
    "nsight",
    "pip",
    "py_executable",
    "uv",
    "worker_process_setup_hook",
)
RUNTIME_ENV_KEYS = (*_PLAIN_ENTRIES, *_PICKLED_ENTRIES)


def known_names(given: Collection[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{where} does not take {name!r}. {suggest(str(name), known)}")


def amount(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not 0 <= number < 1e14 or 0 < number < 1 / UNIT:
        raise ValueError(f"{name} must be 0, or from {1 / UNIT} to 1e14, not {value!r}.")
    return number


def gpus(value: Any, name: str) -> float:
    number = amount(value, name)
    if number > 1 and number % 1:
        raise ValueError(f"{name} must be a whole number if it is above 1, not {value!r}.")
    return number


def count(value: Any, name: str, least: int = 0) -> int:
    """Check a whole number. Where `least` is -1, that means no limit."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) < 1 << 62:
        allowed = "0 or more, or -1 for no limit" if least < 0 else f"{least} or more"
        raise ValueError(f"{name} must be {allowed}, not {value!r}.")
    return int(value)


def priority(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"priority must be a whole number, and higher goes first; not {value!r}.")
    if abs(int(value)) >= 1 << 63:
        raise ValueError(f"priority must fit in 64 bits, and {value!r} does not.")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    if not value:
        raise ValueError(f"{name} must not be empty.")
    return value


def folder(value: Any, name: str) -> str:
    """Expand a leading `~`, as a shell would have."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be the path of a folder, not {value!r}.")
    path = os.path.expanduser(text(os.fsdecode(value), name))
    if path.startswith("~"):
        raise ValueError(
            f"{name} is {path!r}, and {path.partition('/')[0]} is no user's home folder here. "
            f"Give the whole path, or './{path}' for a folder of that name."
        )
    return path


def timeout(value: Any, name: str = "timeout") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {value!r}.")
    if float(value) < 0 or math.isnan(value):
        raise ValueError(f"{name} must be 0 or more seconds, or None, not {value!r}.")
    return float(value)


def lifetime(value: Any) -> bool:
    """Return whether `value` asks for a detached lifetime."""
    if value not in (None, "detached", "non_detached"):
        raise ValueError(f"lifetime must be None or 'detached', not {value!r}.")
    return bool(value == "detached")


def mapping(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise TypeError(f"{name} must be a dict with names as its keys, not {value!r}.")
    return value


def strings(value: Any, name: str) -> dict[str, str]:
    for key, item in mapping(value, name).items():
        if not isinstance(item, str):
            raise TypeError(f"{name}[{key!r}] must be a string, not {item!r}.")
    return dict(value)


def selector(value: Any, name: str) -> Selector:
    return tuple(sorted(strings(value, name).items()))


def selectors(value: Any, name: str, bundle_count: int) -> tuple[Selector, ...]:
    """Check a list with one for each bundle. Return nothing if none of them asks for a label."""
    if not value:
        return ()
    if not isinstance(value, list | tuple) or len(value) != bundle_count:
        raise ValueError(f"{name} must be a list of {bundle_count} dicts, one for each bundle.")
    checked = tuple(selector(each, f"{name}[{index}]") for index, each in enumerate(value))
    return checked if any(checked) else ()


def custom_resources(value: Any) -> dict[str, float]:
    for name in mapping(value, "resources"):
        if name in _HAVE_OWN_OPTION or name == "object_store_memory":
            option = _HAVE_OWN_OPTION.get(name, name)
            raise ValueError(f"resources must not hold {name!r}. Use {option}= for it.")
    return {name: amount(each, f"resources[{name!r}]") for name, each in value.items()}


def bundle(value: Any, name: str) -> dict[str, float]:
    check = {"GPU": gpus, "memory": parse_size}
    return {
        key: check.get(key, amount)(each, f"{name}[{key!r}]")
        for key, each in mapping(value, name).items()
    }


def _unknown_entry(key: Any) -> None:
    """Ray lets any name pass, for its plug-ins, and programs rely on that. A typo is refused."""
    import difflib

    if difflib.get_close_matches(str(key), RUNTIME_ENV_KEYS):
        known_names([key], RUNTIME_ENV_KEYS, "runtime_env")
    text = f"runtime_env's entry {key!r} has no effect. For a variable, put it under 'env_vars'."
    warnings.warn(text, TidegateWarning, stacklevel=3)


def runtime_env(value: Any) -> RuntimeEnv:
    for key in mapping(value, "runtime_env"):
        if key not in RUNTIME_ENV_KEYS:
            _unknown_entry(key)
    for_ray = {key: value[key] for key in _PICKLED_ENTRIES if value.get(key) is not None}
    env_vars = strings(value.get("env_vars") or {}, "runtime_env['env_vars']")
    for key, item in env_vars.items():
        if "=" in key or "\0" in key + item:
            raise ValueError(f"{key!r} cannot be set in an environment: it holds '=' or a NUL.")
    working_dir = value.get("working_dir")
    if _is_uri(working_dir):
        for_ray["working_dir"], working_dir = working_dir, None
    elif working_dir is not None:
        working_dir = _local_path(working_dir, "working_dir")
        if not os.path.isdir(working_dir):
            raise ValueError(f"runtime_env's working_dir {working_dir!r} is not a folder.")
    modules = value.get("py_modules") or []
    if not isinstance(modules, list | tuple):
        raise TypeError(f"runtime_env's py_modules must be a list, not {modules!r}.")
    paths = tuple(_local_path(_path_of(m), "py_modules") for m in modules if not _is_uri(m))
    if len(paths) < len(modules):
        for_ray["py_modules"] = list(filter(_is_uri, modules))
    pickled = b""
    if for_ray:
        import cloudpickle

        pickled = cloudpickle.dumps(for_ray)
    return RuntimeEnv(tuple(sorted(env_vars.items())), working_dir, paths, pickled)


def _is_uri(path: Any) -> bool:
    return isinstance(path, str) and "://" in path


def _path_of(module: Any) -> Any:
    if not isinstance(module, ModuleType):
        return module
    return next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)


def _local_path(path: Any, name: str) -> str:
    if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
        raise ValueError(f"runtime_env's {name} takes paths that exist here, and {path!r} is none.")
    return os.path.abspath(path)
