"""Ray's constants, ids and holders of settings."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from tidegate.engine.ids import BaseID

__version__ = "2.61.0"
"""The Ray whose API this is."""

SCRIPT_MODE, WORKER_MODE = 0, 1
REDIS_DEFAULT_PASSWORD = ""
NVIDIA_A100, NVIDIA_H100, NVIDIA_L4, NVIDIA_TESLA_A10G = "A100", "H100", "L4", "A10G"
NVIDIA_TESLA_K80, NVIDIA_TESLA_P4, NVIDIA_TESLA_P100 = "K80", "P4", "P100"
NVIDIA_TESLA_T4, NVIDIA_TESLA_V100 = "T4", "V100"
SchedulingStrategyT = Any


class Language(enum.IntEnum):
    PYTHON, JAVA, CPP = range(3)


class UniqueID(BaseID):
    __slots__ = ()


class ActorClassID(UniqueID):
    __slots__ = ()


class ClusterID(UniqueID):
    __slots__ = ()


class FunctionID(UniqueID):
    __slots__ = ()


@dataclass
class JobConfig:
    runtime_env: dict[str, Any] | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    ray_namespace: str | None = None

    def set_runtime_env(self, runtime_env: dict[str, Any] | None, validate: bool = False) -> None:
        self.runtime_env = runtime_env

    def set_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def set_ray_namespace(self, ray_namespace: str) -> None:
        self.ray_namespace = ray_namespace


@dataclass
class LoggingConfig:
    """Tunes the form of Ray's logs."""

    encoding: str = "TEXT"
    log_level: str | int = "INFO"
    additional_log_standard_attrs: list[str] = field(default_factory=list)


_logged: set[object] = set()


def log_once(key: object) -> bool:
    """Say whether this is the first call with `key`."""
    first = key not in _logged
    _logged.add(key)
    return first


def _annotation(*args: Any, **kwargs: Any) -> Any:
    """Marks a name for Ray's documentation, and leaves it as it is."""
    return args[0] if args else lambda target: target


PublicAPI = DeveloperAPI = Deprecated = _annotation
