"""Tune's trials: whether this process runs one, what it may start, and how it gives way."""

from __future__ import annotations

import os
import sys
from types import SimpleNamespace

from tidegate.api.functions import before_launch
from tidegate.api.placement import get_current_placement_group
from tidegate.embedded.client import failures
from tidegate.embedded.client.engine import preemptible_bases
from tidegate.engine import current
from tidegate.engine.specs import Needs, to_amounts
from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_RESTORE_RETRIES = "TUNE_RESTORE_RETRY_NUM"
_LAUNCH_HOOKS = ("ray.remote_function", "_task_launch_hook"), ("ray.actor", "_actor_launch_hook")


def is_in_trial() -> bool:
    sessions = sys.modules.get("ray.tune.trainable.trainable_fn_utils")
    return sessions is not None and bool(sessions._in_tune_session())


def check_launches() -> None:
    before_launch.append(_ask_the_trial)


def _ask_the_trial(name: str, needs: Needs, is_actor: bool) -> None:
    """Tune sets hooks that refuse work for which the trial's group has no room."""
    module, attribute = _LAUNCH_HOOKS[is_actor]
    hook = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    if hook is None or current.engine is None or not (group := get_current_placement_group()):
        return
    if needs.placement is None:
        is_in_group = current.engine.context().captures_children
    else:
        is_in_group = needs.placement.group_id == group.id.hex()
    if is_in_group:
        parts = (name, "__init__") if is_actor else ("", name)
        what = SimpleNamespace(module_name="remote", class_name=parts[0], function_name=parts[1])
        hook(what, to_amounts(needs.demand), PlacementGroupSchedulingStrategy(group))


def make_preemptible() -> None:
    preemptible_bases.add("ray.tune.trainable.trainable.Trainable")
    failures.on_preemption.append(_allow_another_restore)


def _allow_another_restore() -> None:
    """Tune forgives a preemption, except in a restore. There it forgives as many errors of any
    kind as this variable says, which it reads just after it has been given the error."""
    os.environ[_RESTORE_RETRIES] = str(int(os.environ.get(_RESTORE_RETRIES, 0)) + 1)
