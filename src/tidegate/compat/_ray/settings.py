"""Ray's constants, ids and holders of settings."""

from __future__ import annotations

import enum
import os
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from tidegate._names import suggest
from tidegate.api import checks
from tidegate.engine.ids import BaseID

SCRIPT_MODE, WORKER_MODE = 0, 1
REDIS_DEFAULT_PASSWORD = ""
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
    default_actor_lifetime: str = "non_detached"
    py_logging_config: LoggingConfig | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.set_default_actor_lifetime(self.default_actor_lifetime)

    @classmethod
    def from_json(cls, job_config_json: dict[str, Any]) -> Self:
        known = (each.name for each in fields(cls) if each.init and job_config_json.get(each.name))
        return cls(**{name: job_config_json[name] for name in known})

    def set_default_actor_lifetime(self, default_actor_lifetime: str) -> None:
        checks.lifetime(default_actor_lifetime)
        self.default_actor_lifetime = default_actor_lifetime

    def set_py_logging_config(self, logging_config: LoggingConfig | None = None) -> None:
        self.py_logging_config = logging_config

    def ensure_logging_config(self, logging_config: Any = None) -> None:
        if isinstance(logging_config, dict):
            logging_config = LoggingConfig.from_dict(logging_config)
        self.py_logging_config = self.py_logging_config or logging_config

    def set_runtime_env(self, runtime_env: dict[str, Any] | None, validate: bool = False) -> None:
        self.runtime_env = runtime_env

    def set_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def set_ray_namespace(self, ray_namespace: str) -> None:
        self.ray_namespace = ray_namespace


@dataclass
class LoggingConfig:
    """The level and form of all that a job's driver and workers log."""

    encoding: str = "TEXT"
    log_level: str | int = "INFO"
    additional_log_standard_attrs: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        import logging

        from tidegate.compat._ray.structured_logs import STANDARD_ATTRIBUTES

        if self.encoding not in ("TEXT", "JSON"):
            raise ValueError(f"encoding must be 'TEXT' or 'JSON', not {self.encoding!r}.")
        levels = logging.getLevelNamesMapping()
        if not isinstance(self.log_level, int) and self.log_level not in levels:
            raise ValueError(
                f"There is no log_level {self.log_level!r}. {suggest(str(self.log_level), levels)}"
            )
        for name in set(self.additional_log_standard_attrs) - STANDARD_ATTRIBUTES:
            advice = suggest(str(name), sorted(STANDARD_ATTRIBUTES))
            raise ValueError(f"A log record has no standard attribute {name!r}. {advice}")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, d: dict[str, Any]) -> Self:
        return cls(**{each.name: d[each.name] for each in fields(cls) if each.name in d})


def get_node_instance_id() -> str:
    return os.environ.get("RAY_CLOUD_INSTANCE_ID", "")


def _annotation(*args: Any, **kwargs: Any) -> Any:
    """Marks a name for Ray's documentation, and leaves it as it is."""
    return args[0] if args else lambda target: target


PublicAPI = DeveloperAPI = Deprecated = _annotation
