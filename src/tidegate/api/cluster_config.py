"""An autoscaling cluster's description, from keywords or from a cluster file."""

from __future__ import annotations

import numbers
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from tidegate.api import checks
from tidegate.api.lifecycle import node_spec
from tidegate.api.resource_names import likely_meant
from tidegate.engine.specs import NodeSpec, NodeType, ScalingSpec
from tidegate.exceptions import TidegateWarning

FILE_VERSION = 1

_KEYS = (
    "evacuate_idle_nodes",
    "head_resources",
    "idle_timeout_minutes",
    "max_workers",
    "object_spilling_directory",
    "worker_node_types",
)
_TYPE_KEYS = ("labels", "max_workers", "min_workers", "node_config", "resources")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def parse(config: Mapping[str, Any]) -> tuple[NodeSpec, ScalingSpec]:
    """Return the head's node, and the rules for all others."""
    checks.known_names(config, _KEYS, "A cluster")
    config = {key: value for key, value in config.items() if value is not None}
    spill_folder = config.get("object_spilling_directory")
    if not isinstance(spill_folder, str | os.PathLike | None):
        raise TypeError(f"object_spilling_directory must be a path, not {spill_folder!r}.")
    head = _node(config.get("head_resources", {}), "head_resources", {}, spill_folder, None)
    types = checks.mapping(config.get("worker_node_types", {}), "worker_node_types")
    node_types = {
        name: _node_type(described, f"worker_node_types.{name}", spill_folder)
        for name, described in types.items()
    }
    most = _number(config.get("max_workers"))
    least = sum(node_type.min_workers for node_type in node_types.values())
    if most is not None and checks.count(most, "max_workers") < least:
        raise ValueError(f"max_workers is {most}, but the types' min_workers add up to {least}.")
    idle_minutes = _minutes(config.get("idle_timeout_minutes", 5))
    evacuate = checks.flag(config.get("evacuate_idle_nodes", False), "evacuate_idle_nodes")
    return head, ScalingSpec(node_types, idle_minutes * 60, most, evacuate)


def _number(value: Any) -> Any:
    """Return text that spells a number as that number. In YAML, `1e9` and `08` are text."""
    if not (isinstance(value, str) and _DECIMAL.fullmatch(value)):
        return value
    amount = float(value)
    return int(amount) if amount.is_integer() else amount


def _minutes(value: Any) -> float:
    minutes = _number(value)
    if isinstance(minutes, bool) or not isinstance(minutes, numbers.Real):
        raise TypeError(
            f"idle_timeout_minutes must be a number of minutes, with no unit or colon, not "
            f"{value!r}. Write 0.5 for 30 seconds, or 90 for an hour and a half."
        )
    if not float(minutes) >= 0:
        raise ValueError(f"idle_timeout_minutes must be 0 or more minutes, not {value!r}.")
    return float(minutes)


def _node_type(described: Any, key: str, spill_folder: Any) -> NodeType:
    checks.known_names(checks.mapping(described, key), _TYPE_KEYS, key)
    for required in ("resources", "max_workers"):
        if described.get(required) is None:
            raise ValueError(f"{key}.{required} is missing.")
    if described.get("node_config"):
        warnings.warn(
            f"{key}.node_config has no effect: nodes are processes on this machine.",
            TidegateWarning,
            stacklevel=2,
        )
    least = checks.count(_number(described.get("min_workers", 0)), f"{key}.min_workers")
    most = checks.count(_number(described["max_workers"]), f"{key}.max_workers")
    if least > most:
        raise ValueError(f"{key}.min_workers is {least}, which is above its max_workers, {most}.")
    labels = checks.strings(described.get("labels") or {}, f"{key}.labels")
    node = _node(described["resources"], f"{key}.resources", labels, spill_folder, 0)
    return NodeType(node, least, most)


def _node(
    resources: Any, key: str, labels: dict[str, str], spill_folder: Any, default: int | None
) -> NodeSpec:
    rest = dict(checks.mapping(resources, key))
    for name, value in rest.items():
        if name != name.upper() and name.upper().rstrip("S") in ("CPU", "GPU"):
            raise ValueError(f"{key}.{name}: write {name.upper().rstrip('S')!r} instead.")
        rest[name] = _number(value)
        _check_spelling(name, rest, key)
    cpus, gpus = rest.pop("CPU", default), rest.pop("GPU", default)
    store, memory = rest.pop("object_store_memory", None), rest.pop("memory", None)
    try:
        for name, value in {"CPU": cpus, "GPU": gpus}.items():
            checks.amount(value or 0, name)
        return node_spec(cpus, gpus, rest, store, memory, labels, spill_folder, warn=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{key}: {error}") from None


def _check_spelling(name: str, resources: dict[str, Any], key: str) -> None:
    meant = likely_meant(name)
    if meant is None or meant in resources:
        return
    if not isinstance(resources[name], numbers.Real):  # No custom resource has such an amount.
        spaced = ", with a space after its colon" if ":" in name else ""
        raise ValueError(f"{key}.{name}: write {meant!r} instead{spaced}.")
    warnings.warn(
        f"{key}.{name} is taken for a custom resource. Did you mean {meant!r}?",
        TidegateWarning,
        stacklevel=2,
    )


def read_file(path: str | os.PathLike[str]) -> tuple[NodeSpec, ScalingSpec]:
    """Read a cluster file. Whatever is wrong with it raises ValueError with its name."""
    from tidegate.api import cluster_file  # Here, so that only a file costs the import of YAML.

    try:
        config = cluster_file.load(path)
        if not isinstance(config, dict):
            raise ValueError(f"it must hold keys and values, from: {', '.join(_KEYS)}.")
        version = config.pop("version", FILE_VERSION)
        if str(_number(version)) != str(FILE_VERSION):
            raise ValueError(
                f"version is {version!r}, and this tidegate reads version {FILE_VERSION}."
            )
        return parse(config)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
