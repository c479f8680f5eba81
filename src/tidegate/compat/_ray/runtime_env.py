"""`ray.runtime_env`: dictionaries with Ray's accessors. Entries are checked where they are used."""

from __future__ import annotations

import json
from typing import Any, ClassVar, Self

import msgspec

from tidegate.api.checks import RUNTIME_ENV_KEYS


class RuntimeEnvConfig(dict[str, Any]):
    """Tunes the installing of packages."""

    known_fields: ClassVar = {"setup_timeout_seconds", "eager_install", "log_files"}

    @classmethod
    def default_config(cls) -> Self:
        return cls(setup_timeout_seconds=600, eager_install=True, log_files=[])

    def to_dict(self) -> dict[str, Any]:
        return {**self.default_config(), **self}


class RuntimeEnv(dict[str, Any]):
    """A `runtime_env`."""

    known_fields: ClassVar = {*RUNTIME_ENV_KEYS}

    def __init__(self, **entries: Any) -> None:
        super().__init__({key: value for key, value in entries.items() if value is not None})

    def get(self, name: str, default: Any = None, data_class: type | None = None) -> Any:
        if data_class is not None and name in self:
            return msgspec.convert(self[name], data_class)
        return super().get(name, default)

    def set(self, name: str, value: Any) -> None:
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def serialize(self) -> str:
        return json.dumps(self, sort_keys=True)

    @classmethod
    def deserialize(cls, serialized_runtime_env: str) -> Self:
        return cls(**json.loads(serialized_runtime_env))

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def has_working_dir(self) -> bool:
        return "working_dir" in self

    def working_dir(self) -> str:
        return str(self.get("working_dir", ""))

    def working_dir_uri(self) -> str | None:
        return self.working_dir() or None

    def py_modules(self) -> list[Any]:
        return list(self.get("py_modules", []))

    py_modules_uris = py_modules

    def py_executable(self) -> Any:
        return self.get("py_executable")

    def image_uri(self) -> Any:
        return self.get("image_uri")

    def has_pip(self) -> bool:
        return bool(self.get("pip"))

    def has_uv(self) -> bool:
        return bool(self.get("uv"))

    def has_conda(self) -> bool:
        return bool(self.get("conda"))

    def has_py_container(self) -> bool:
        return bool(self.get("container"))

    def pip_config(self) -> dict[str, Any]:
        return self._installer_config("pip")

    def uv_config(self) -> dict[str, Any]:
        return self._installer_config("uv")

    def _installer_config(self, tool: str) -> dict[str, Any]:
        if not (given := self.get(tool)):
            return {}
        return {f"{tool}_check": False} | (
            given if isinstance(given, dict) else {"packages": given}
        )
