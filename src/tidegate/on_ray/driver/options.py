"""Specs as the keywords of Ray's `.options()`."""

from __future__ import annotations

import os
from typing import Any

from ray.util import scheduling_strategies as strategies

from tidegate.engine.specs import (
    STREAMING,
    ActorSpec,
    MethodSpec,
    Needs,
    Placement,
    RetryOn,
    RuntimeEnv,
    Selector,
    TaskSpec,
    parse_condition,
    to_amounts,
)
from tidegate.on_ray.driver.environments import work_environment
from tidegate.on_ray.driver.groups import group_of
from tidegate.on_ray.errors import Retryable

_LIMIT_VARIABLE = "TIDEGATE_WORKER_MAX_MEMORY"


def for_task(spec: TaskSpec, retry_on: RetryOn, base_env: RuntimeEnv) -> dict[str, Any]:
    return _needs(spec.needs, base_env) | _call(spec, retry_on) | {"max_retries": spec.max_retries}


def for_method(spec: MethodSpec, retry_on: RetryOn) -> dict[str, Any]:
    lane = {"max_task_retries": spec.max_retries, "concurrency_group": spec.concurrency_group}
    return _call(spec, retry_on) | lane


def for_actor(spec: ActorSpec, base_env: RuntimeEnv) -> dict[str, Any]:
    options = _needs(spec.needs, base_env)
    if spec.wants_cpu_node:
        del options["num_cpus"]
    return options | {
        "name": spec.name,
        "namespace": spec.namespace,
        "lifetime": "detached" if spec.detached else None,
        "get_if_exists": spec.get_if_exists,
        "max_restarts": spec.max_restarts,
        "max_pending_calls": spec.max_pending_calls,
        "max_concurrency": spec.max_concurrency,
        "allow_out_of_order_execution": spec.out_of_order,
    }


def _call(spec: TaskSpec | MethodSpec, retry_on: RetryOn) -> dict[str, Any]:
    count = "streaming" if spec.num_returns == STREAMING else spec.num_returns
    options = {
        "name": spec.name,
        "num_returns": "dynamic" if spec.is_dynamic else count,
        "retry_exceptions": [Retryable] if retry_on else False,
    }
    if spec.run_ahead > 0:
        options["_generator_backpressure_num_objects"] = spec.run_ahead
    return options


def _needs(needs: Needs, base_env: RuntimeEnv) -> dict[str, Any]:
    custom = to_amounts(needs.demand)
    options: dict[str, Any] = {"num_cpus": custom.pop("CPU", 0)}
    given = {
        "num_gpus": custom.pop("GPU", 0),
        "memory": int(custom.pop("memory", 0)),
        "resources": custom,
        "runtime_env": work_environment(_kept_apart(needs).under(base_env)),
        **(_placement(needs.placement) if needs.placement else {}),
    }
    return options | {name: value for name, value in given.items() if value}


def _kept_apart(needs: Needs) -> RuntimeEnv:
    """Ray shares workers by environment. What others left in one must not count against a limit."""
    if needs.max_memory_bytes is None and not os.environ.get(_LIMIT_VARIABLE):
        return needs.runtime_env
    mark = (_LIMIT_VARIABLE, str(needs.max_memory_bytes or ""))
    return RuntimeEnv((mark,)).under(needs.runtime_env)


def _placement(placement: Placement) -> dict[str, Any]:
    if placement.preferred_labels or any("exists()" in rule for _, rule in placement.labels):
        hard, soft = _rules(placement.labels), _rules(placement.preferred_labels)
        return {"scheduling_strategy": strategies.NodeLabelSchedulingStrategy(hard, soft=soft)}
    return {
        "label_selector": dict(placement.labels),
        "fallback_strategy": [{"label_selector": dict(each)} for each in placement.fallbacks],
        "scheduling_strategy": _strategy(placement),
    }


def _rules(selector: Selector) -> dict[str, Any]:
    """Return the older form, which alone can say all that a `Selector` can."""
    rules = {}
    for key, condition in selector:
        is_negated, values = parse_condition(condition)
        if values is None:
            rules[key] = strategies.DoesNotExist() if is_negated else strategies.Exists()
        else:
            rules[key] = (strategies.NotIn if is_negated else strategies.In)(*values)
    return rules


def _strategy(placement: Placement) -> Any:
    if placement.group_id is not None:
        return strategies.PlacementGroupSchedulingStrategy(
            group_of(placement.group_id), placement.bundle_index, placement.capture_children
        )
    if placement.node_id is not None:
        return strategies.NodeAffinitySchedulingStrategy(placement.node_id, placement.soft)
    return "SPREAD" if placement.spread else "DEFAULT"
