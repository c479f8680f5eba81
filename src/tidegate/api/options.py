"""Turns the keywords of `@remote` and `.options()` into specs."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

from tidegate._names import suggest
from tidegate._sizes import MIB, format_size, parse_size
from tidegate.api import checks
from tidegate.api.placement import placement_for
from tidegate.engine.specs import (
    MAX_RETURNS,
    STREAMING,
    SYSTEM_GROUP,
    ActorSpec,
    MethodSpec,
    Needs,
    RetryOn,
    RuntimeEnv,
    TaskSpec,
    to_demand,
)
from tidegate.exceptions import OutOfMemoryError, TaskTimeoutError, TidegateWarning

Options = Mapping[str, Any]

DEFAULT_LIFETIME = "_TIDEGATE_ACTOR_LIFETIME"
"""This variable takes a `JobConfig`'s `default_actor_lifetime` to its job's workers."""

_RUN_AHEAD = "_generator_backpressure_num_objects"
_FOR_RAYS_DASHBOARD = ("enable_task_events", "_labels")
"""Accepted, because they only tune what Ray records about itself."""
_COMMON = (
    *_FOR_RAYS_DASHBOARD,
    "accelerator_type",
    "memory",
    "num_cpus",
    "num_gpus",
    "resources",
    "label_selector",
    "fallback_strategy",
    "max_memory",
    "name",
    "placement_group",
    "placement_group_bundle_index",
    "placement_group_capture_child_tasks",
    "priority",
    "runtime_env",
    "scheduling_strategy",
)
TASK = (
    *_COMMON,
    "cache",
    "max_calls",
    "max_retries",
    "num_returns",
    "retry_backoff_s",
    "retry_exceptions",
    "timeout_s",
    _RUN_AHEAD,
)
ACTOR = (
    *_COMMON,
    "allow_out_of_order_execution",
    "checkpoint_dir",
    "checkpoint_every_s",
    "concurrency_groups",
    "get_if_exists",
    "lifetime",
    "max_concurrency",
    "max_pending_calls",
    "max_restarts",
    "max_task_retries",
    "namespace",
    "object_store_memory",
)
METHOD = (
    *_FOR_RAYS_DASHBOARD,
    "concurrency_group",
    "max_task_retries",
    "name",
    "num_returns",
    "retry_exceptions",
    _RUN_AHEAD,
)

_INSTEAD = {
    "timeout_s": "Stopping a call would end its actor. Use get(timeout=) and kill(), or give the "
    "class to imap.",
    "cache": "An actor's results depend on its state. Use a task, or give the class to imap. To "
    "keep that state, use checkpoint_dir=.",
}

_ONLY_AT_DEFAULT = {
    "_actor_generator_backpressure_num_objects": -1,
    "_num_objects_per_yield": 1,
    "enable_tensor_transport": False,
    "object_store_memory": None,
    "tensor_transport": None,
}
"""Ray's options that are not here. Libraries pass on whole sets of options, with such defaults."""

_LEAST_MAX_MEMORY = 32 * MIB


def merged(base: Options, given: Options) -> dict[str, Any]:
    """Lay `given` over `base`. None is the default, except that it is no `placement_group`."""
    both = {**base, **given}.items()
    return {name: value for name, value in both if value is not None or name == "placement_group"}


def check_names(options: Options, known: tuple[str, ...], what: str) -> None:
    for name, value in options.items():
        if name in _ONLY_AT_DEFAULT and value in (None, _ONLY_AT_DEFAULT[name]):
            continue
        if name not in known:
            others = [w for w, names in (("tasks", TASK), ("actors", ACTOR)) if name in names]
            belongs = f"It is for {' and '.join(others)}. " if others else ""
            advice = _INSTEAD.get(name) or suggest(name, known)
            raise ValueError(f"{name!r} is not an option of {what}. {belongs}{advice}")


def key_of(options: Options) -> str | None:
    """Return what is equal for equal options, if their values are plain and so cannot change."""
    are_plain = all(v is None or type(v) in (bool, int, float, str) for v in options.values())
    return repr(options) if are_plain else None


def task_spec(name: str, is_generator: bool, options: Options) -> tuple[TaskSpec, RetryOn]:
    needs = _needs(options, default_cpus=1)
    # As in Ray, a process that has used a GPU exits, since little else gives its memory back.
    default_calls = int(any(resource == "GPU" for resource, _ in needs.demand))
    retry_on = _retry_on(options)
    spec = TaskSpec(
        name=checks.text(options.get("name") or name, "name"),
        needs=needs,
        num_returns=_num_returns(options, is_generator),
        max_retries=checks.count(options.get("max_retries", 3), "max_retries", -1),
        max_calls=checks.count(options.get("max_calls", default_calls), "max_calls"),
        run_ahead=_run_ahead(options),
        retry_over_limit=retry_on is True or issubclass(OutOfMemoryError, retry_on or ()),
        timeout_s=_timeout_s(options),
        retry_timeout=retry_on is True or issubclass(TaskTimeoutError, retry_on or ()),
        is_dynamic=options.get("num_returns") == "dynamic",
        retry_backoff_s=_retry_backoff_s(options),
    )
    return spec, retry_on


def max_retries_from_environment() -> int | None:
    text = os.environ.get("RAY_TASK_MAX_RETRIES", "").strip()
    if text and not (text.isdecimal() or text == "-1"):
        raise ValueError(f"RAY_TASK_MAX_RETRIES must be 0 or more, or -1 for no limit: {text!r}.")
    return checks.count(int(text), "RAY_TASK_MAX_RETRIES", -1) if text else None


def method_spec(
    class_name: str, method: str, is_generator: bool, groups: tuple[str, ...], options: Options
) -> tuple[MethodSpec, RetryOn]:
    group = options.get("concurrency_group")
    if group not in (None, SYSTEM_GROUP, *groups):
        raise ValueError(
            f"{class_name} has no concurrency group {group!r}. {suggest(str(group), groups)}"
        )
    spec = MethodSpec(
        method=method,
        name=checks.text(options.get("name") or f"{class_name}.{method}", "name"),
        num_returns=_num_returns(options, is_generator),
        max_retries=checks.count(options.get("max_task_retries", 0), "max_task_retries", -1),
        concurrency_group=group,
        run_ahead=_run_ahead(options),
        is_dynamic=options.get("num_returns") == "dynamic",
    )
    return spec, _retry_on(options)


def actor_spec(class_name: str, is_async: bool, options: Options) -> ActorSpec:
    plain = not ("num_cpus" in options or "num_gpus" in options or options.get("resources"))
    plain = plain and "accelerator_type" not in options
    needs = _needs(options, default_cpus=0 if plain else 1)
    get_if_exists = checks.flag(options.get("get_if_exists", False), "get_if_exists")
    if get_if_exists and "name" not in options:
        raise ValueError("get_if_exists=True needs a name to look for. Give name= too.")
    checks.count(options.get("max_task_retries", 0), "max_task_retries", -1)
    if options.get("object_store_memory"):
        text = "An actor's object_store_memory reserves nothing, as in Ray. Leave it out."
        warnings.warn(text, TidegateWarning, stacklevel=4)
    width = checks.count(options.get("max_concurrency", 0), "max_concurrency")
    width = width or (1000 if is_async else 1)
    groups = checks.mapping(options.get("concurrency_groups", {}), "concurrency_groups")
    concurrent = is_async or width > 1
    out_of_order = options.get("allow_out_of_order_execution", concurrent)
    if concurrent and not out_of_order:
        raise ValueError(
            "allow_out_of_order_execution=False cannot be kept by an async or threaded actor."
        )
    keeps_state = "checkpoint_dir" in options
    if "checkpoint_every_s" in options and not keeps_state:
        raise ValueError("checkpoint_every_s needs a folder to save in. Give checkpoint_dir= too.")
    return ActorSpec(
        class_name=class_name,
        needs=needs,
        wants_cpu_node=plain,
        name=checks.text(options["name"], "name") if "name" in options else None,
        namespace=checks.text(options["namespace"], "namespace")
        if "namespace" in options
        else None,
        detached=checks.lifetime(options.get("lifetime")),
        get_if_exists=get_if_exists,
        max_restarts=checks.count(options.get("max_restarts", -keeps_state), "max_restarts", -1),
        max_pending_calls=checks.count(
            options.get("max_pending_calls", -1), "max_pending_calls", -1
        ),
        max_concurrency=width,
        concurrency_groups=tuple(
            (group, checks.count(size, f"concurrency_groups[{group!r}]", 1))
            for group, size in groups.items()
        ),
        is_async=is_async,
        out_of_order=checks.flag(out_of_order, "allow_out_of_order_execution"),
        keeps_state=keeps_state,
    )


def checkpoint(options: Options) -> tuple[str, float]:
    """Return the folder, and the time between saves."""
    every_s = checks.timeout(options.get("checkpoint_every_s", 0), "checkpoint_every_s")
    return os.path.abspath(checks.folder(options["checkpoint_dir"], "checkpoint_dir")), every_s


def cache_folder(name: str, is_generator: bool, options: Options) -> str | None:
    if "cache" not in options:
        return None
    if is_generator or options.get("num_returns") in (0, "dynamic"):
        raise ValueError(
            f"cache= keeps what a function returns, and {name}() yields or has num_returns=0. "
            "Return a list, or give its items to tidegate.imap."
        )
    return os.path.abspath(checks.folder(options["cache"], "cache"))


def max_memory_bytes(value: Any) -> int:
    size_bytes = parse_size(value, "max_memory")
    if size_bytes < _LEAST_MAX_MEMORY:
        meant = f' Did you mean "{size_bytes}MB"?' if 32 <= size_bytes < 1_000_000 else ""
        raise ValueError(
            f"max_memory={value!r} is {format_size(size_bytes)}, and a Python process needs at "
            f"least {format_size(_LEAST_MAX_MEMORY)}. A bare number counts bytes.{meant}"
        )
    return size_bytes


def _needs(options: Options, default_cpus: float) -> Needs:
    model = options.get("accelerator_type")
    demand = to_demand(
        {
            **(
                {f"accelerator_type:{checks.text(model, 'accelerator_type')}": 0.001}
                if model
                else {}
            ),
            **checks.custom_resources(options.get("resources", {})),
            "CPU": checks.amount(options.get("num_cpus", default_cpus), "num_cpus"),
            "GPU": checks.gpus(options.get("num_gpus", 0), "num_gpus"),
            "memory": parse_size(options.get("memory", 0), "memory"),
        }
    )
    has_env, has_limit = "runtime_env" in options, "max_memory" in options
    return Needs(
        demand=demand,
        placement=placement_for(options, demand),
        runtime_env=checks.runtime_env(options["runtime_env"]) if has_env else RuntimeEnv(),
        max_memory_bytes=max_memory_bytes(options["max_memory"]) if has_limit else None,
        priority=checks.priority(options["priority"]) if "priority" in options else None,
    )


def _num_returns(options: Options, is_generator: bool) -> int:
    value = options.get("num_returns", "streaming" if is_generator else 1)
    if value == "streaming" and is_generator:
        return STREAMING
    if value == "dynamic":
        return 1
    if isinstance(value, str):
        raise ValueError(
            f"num_returns={value!r} is not possible here. Give a number, or 'streaming' or "
            "'dynamic' for a function that yields."
        )
    if checks.count(value, "num_returns") > MAX_RETURNS:
        raise ValueError(f"num_returns may be at most {MAX_RETURNS}. Yield the results instead.")
    return int(value)


def _timeout_s(options: Options) -> float | None:
    value = checks.timeout(options.get("timeout_s", math.inf), "timeout_s")
    if not value:
        raise ValueError("timeout_s=0 would stop every task at once. For no limit, give None.")
    return None if value == math.inf else value


def _retry_backoff_s(options: Options) -> float | None:
    value = options.get("retry_backoff_s")
    return None if value is None else checks.amount(value, "retry_backoff_s")


def _run_ahead(options: Options) -> int:
    value = checks.count(options.get(_RUN_AHEAD, -1), _RUN_AHEAD, -1)
    if not value:
        raise ValueError(f"{_RUN_AHEAD} must be 1 or more, or -1 for no limit.")
    return value


def _retry_on(options: Options) -> RetryOn:
    value = options.get("retry_exceptions", False)
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple) and all(
        isinstance(kind, type) and issubclass(kind, BaseException) for kind in value
    ):
        return tuple(value)
    raise TypeError(
        f"retry_exceptions must be True, False or a list of exception classes, not {value!r}."
    )
