"""Placement groups, as calls to Ray."""

from __future__ import annotations

import functools
import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from tidegate.engine.records import GroupRecord
from tidegate.engine.specs import NODE_ID_LABEL, GroupSpec, to_amounts
from tidegate.on_ray.errors import translated
from tidegate.on_ray.introspection.rows import group_record

_A_LONG_WAIT_S = 3600
_PLACING_TIMEOUT_S = 2.0


class _Group(PlacementGroup):  # type: ignore[misc]
    is_known_placed = False


@functools.lru_cache(maxsize=1024)
def group_of(group_id: str) -> Any:
    """Cached, because each new instance asks Ray's head for its bundles."""
    return _Group(ray.PlacementGroupID(bytes.fromhex(group_id)))


def create(spec: GroupSpec) -> str:
    bundles = [to_amounts(bundle) for bundle in spec.bundles]
    lifetime = "detached" if spec.detached else None
    rules: dict[str, Any] = {"strategy": spec.strategy}
    if spec.shared_label:
        levels = {NODE_ID_LABEL: spec.strategy, spec.shared_label: "STRICT_PACK"}
        rules = {"topology_strategy": levels}
    if spec.selectors:
        rules["bundle_label_selector"] = list(map(dict, spec.selectors))
    try:
        group = ray.util.placement_group(bundles, name=spec.name, lifetime=lifetime, **rules)
    except ray.exceptions.RayError as error:
        if spec.name and "already exists" in str(error):
            raise ValueError(f"The name {spec.name!r} is taken by another group.") from None
        raise translated(error) from None
    group_id: str = group.id.hex()
    group_of(group_id).bundle_cache = group.bundle_cache
    return group_id


def ready(group_id: str, value: Any) -> Any:
    return _StandIn(group_of(group_id), value).ready()


def wait(group_id: str, timeout_s: float | None) -> bool:
    group, patient = group_of(group_id), timeout_s is None
    try:
        while not (placed := group.wait(_A_LONG_WAIT_S if patient else timeout_s)) and patient:
            pass
    except Exception:  # Ray raises a bare one for a group that was removed.
        record = find(group_id, None)
        if record is not None and record.state != "REMOVED":
            raise
        return False
    group.is_known_placed = placed
    return bool(placed)


def remove(group_id: str) -> None:
    """Ray never gets the bundles back of a group that is removed between its two phases."""
    group, deadline = group_of(group_id), time.monotonic() + _PLACING_TIMEOUT_S
    while _is_being_placed(group) and time.monotonic() < deadline:
        time.sleep(0.001)
    ray.util.remove_placement_group(group)


def find(group_id: str | None, name: str | None) -> GroupRecord | None:
    try:
        group = group_of(group_id) if group_id else ray.util.get_placement_group(name)
    except ValueError:
        return None
    row = ray.util.placement_group_table(group)
    return group_record(row) if row else None


def _is_being_placed(group: Any) -> bool:
    row = None if group.is_known_placed else ray.util.placement_group_table(group)
    if not row or row["state"] != "PENDING":
        return bool(row and row["state"] == "PREPARED")
    return row["stats"]["scheduling_state"] in ("QUEUED", "SCHEDULING_STARTED")


class _StandIn(PlacementGroup):  # type: ignore[misc]
    """Ray's `ready()` gives back a pickled copy of the group. This one pickles as `value`."""

    def __init__(self, group: Any, value: Any) -> None:
        super().__init__(group.id, group.bundle_cache)
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._value]),)
