"""The functions of `ray` that take more arguments than tidegate's own."""

from __future__ import annotations

import importlib
import json
import os
from typing import Any

import tidegate
from tidegate.api.context import RuntimeContext
from tidegate.api.lifecycle import Connection, engine_name
from tidegate.api.options import DEFAULT_LIFETIME
from tidegate.embedded.transport import folder

TUNING = frozenset(
    {
        *("cgroup_path", "configure_logging", "dashboard_host", "dashboard_port"),
        *("enable_resource_isolation", "include_dashboard", "logging_config", "logging_format"),
        *("logging_level", "proxy_server_url", "system_reserved_cpu", "system_reserved_memory"),
        *("_driver_object_store_memory", "_enable_object_reconstruction", "_memory"),
        *("_metrics_export_port", "_node_ip_address", "_node_name", "_plasma_directory"),
        *("_redis_password", "_redis_username", "_skip_env_hook", "_system_config", "_temp_dir"),
        "_tracing_startup_hook",
    }
)
"""These only tune Ray's insides, but for `logging_config`, which `init` looks at itself."""

_owes_a_start = False
"""In Ray, `get_runtime_context` starts a session. We do so once that would show, so that an `init`
may still follow it."""


def without_tuning(arguments: dict[str, Any], more: tuple[str, ...] = ()) -> dict[str, Any]:
    """Drop them, but keep the spill folder that `_system_config` may name."""
    kept = {name: value for name, value in arguments.items() if name not in (*TUNING, *more)}
    system = arguments.get("_system_config") or {}
    spilling = json.loads(system.get("object_spilling_config") or "{}").get("params", {})
    spill_folder = system.get("object_spilling_directory") or spilling.get("directory_path")
    if spill_folder and not kept.get("object_spilling_directory"):
        one = spill_folder[0] if isinstance(spill_folder, list) else spill_folder
        kept["object_spilling_directory"] = one
    return {name: value for name, value in kept.items() if value is not None}


def init(
    address: str | None = None, *, local_mode: bool = False, job_config: Any = None, **kwargs: Any
) -> Connection:
    """`tidegate.init`, which as in Ray also looks at RAY_ADDRESS and for a started cluster."""
    global _owes_a_start
    options, _owes_a_start = without_tuning(kwargs), False
    if local_mode or engine_name(options.get("engine")) == "inline":
        address, options["engine"] = address or "local", "inline"
    if job_config is not None:
        options.setdefault("namespace", job_config.ray_namespace)
        options.setdefault("runtime_env", job_config.runtime_env)
        if job_config.default_actor_lifetime == "detached" and not tidegate.is_initialized():
            os.environ[DEFAULT_LIFETIME] = "detached"
    if not options.get("namespace") and os.environ.get("RAY_NAMESPACE"):
        options["namespace"] = os.environ["RAY_NAMESPACE"]
    if address in (None, "auto"):
        address = os.environ.get("TIDEGATE_ADDRESS") or os.environ.get("RAY_ADDRESS") or address
    for_a_job = {"ignore_reinit_error", "log_to_driver", "namespace", "runtime_env"}
    if address is None and options.keys() <= for_a_job:
        address = next(map(folder.address_of, folder.running("command")), None)
    config = None if tidegate.is_initialized() else _logging_config(kwargs, job_config)
    connection = tidegate.init(address, **options)
    if config is not None:
        from tidegate.compat._ray import structured_logs

        structured_logs.apply(config)
    return connection


def _logging_config(arguments: dict[str, Any], job_config: Any) -> Any:
    config = arguments.get("logging_config") or getattr(job_config, "py_logging_config", None)
    if config is None and (encoding := os.environ.get("RAY_LOGGING_CONFIG_ENCODING")):
        config = {"encoding": encoding}
    if isinstance(config, dict):
        from tidegate.compat._ray.settings import LoggingConfig

        return LoggingConfig.from_dict(config)
    if config is not None and type(config).__name__ != "LoggingConfig":
        raise TypeError(f"logging_config takes a ray.LoggingConfig or a dict, not {config!r}.")
    return config


def shutdown(_exiting_interpreter: bool = False, *, wait_for_processes: bool = False) -> None:
    """It always waits for the processes."""
    global _owes_a_start
    _owes_a_start = False
    tidegate.shutdown()
    if not tidegate.is_initialized():
        os.environ.pop(DEFAULT_LIFETIME, None)


class _Context(RuntimeContext):
    @property
    def worker(self) -> Any:
        return importlib.import_module("tidegate.compat._ray.libraries.process").global_worker


def get_runtime_context() -> RuntimeContext:
    global _owes_a_start
    _owes_a_start = not tidegate.is_initialized()
    return _Context()


def is_initialized() -> bool:
    if _owes_a_start:
        init(ignore_reinit_error=True)
    return tidegate.is_initialized()


def put(value: Any, *, _owner: Any = None) -> tidegate.ObjectRef[Any]:
    """Objects outlive their maker here, so none needs another owner."""
    return tidegate.put(value)


def dumps(obj: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
    from tidegate.serialization import pickler

    return pickler.dumps(obj, protocol, buffer_callback)


def from_pandas_refs(*args: Any, **kwargs: Any) -> Any:
    """Modin imports this name and seldom calls it, so it loads Ray Data only when called."""
    return importlib.import_module("ray.data.read_api").from_pandas_refs(*args, **kwargs)
