"""Placement groups and scheduling strategies."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tidegate._names import suggest
from tidegate.api import checks
from tidegate.api.lifecycle import engine
from tidegate.api.strategies import NodeAffinitySchedulingStrategy, NodeLabelSchedulingStrategy
from tidegate.engine.ids import PlacementGroupID
from tidegate.engine.refs import ObjectRef
from tidegate.engine.specs import (
    NODE_ID_LABEL,
    Demand,
    GroupSpec,
    Placement,
    Selector,
    Strategy,
    to_amounts,
    to_demand,
)

if TYPE_CHECKING:
    from tidegate.engine.records import GroupRecord

_STRATEGIES = typing.get_args(Strategy)
_MAX_BUNDLES = 100_000


class PlacementGroup:
    """Bundles of resources that are reserved together, or not at all."""

    def __init__(
        self, id: PlacementGroupID, bundle_cache: list[dict[str, float]] | None = None
    ) -> None:
        self.id = id
        self._bundles = bundle_cache

    @staticmethod
    def empty() -> PlacementGroup:
        """Return the value that stands for no group."""
        return PlacementGroup(PlacementGroupID.nil(), [])

    @property
    def is_empty(self) -> bool:
        """Whether this stands for no group."""
        return self.id.is_nil()

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        """The resources of each bundle."""
        if self._bundles is None:
            record = engine().find_group(self.id.hex(), None)
            self._bundles = record.bundles if record else []
        return self._bundles

    bundle_cache = bundle_specs

    @property
    def bundle_count(self) -> int:
        """The number of bundles."""
        return len(self.bundle_specs)

    def ready(self) -> ObjectRef[PlacementGroup]:
        """Return a reference that has this group as its value once all bundles are reserved."""
        if self.is_empty:
            return engine().put(self)
        return engine().group_ready(self.id.hex(), self)

    def wait(self, timeout_seconds: float | None = 30) -> bool:
        """Return whether the group is placed within the time."""
        timeout_s = None if timeout_seconds is None else checks.timeout(timeout_seconds)
        return engine().wait_for_group(self.id.hex(), timeout_s)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"


def placement_group(
    bundles: list[dict[str, float]],
    strategy: str | None = "PACK",
    name: str = "",
    lifetime: str | None = None,
    *,
    bundle_label_selector: list[dict[str, str]] | None = None,
    topology_strategy: dict[str, str] | None = None,
) -> PlacementGroup:
    """Ask for `bundles` to be reserved. This returns at once; see `ready` and `wait`.

    Args:
        bundles: Amounts by resource, such as `[{"CPU": 1}, {"CPU": 1, "GPU": 1}]`.
        strategy: PACK or SPREAD prefer few or many nodes. STRICT_PACK and STRICT_SPREAD insist on
            one node, or on one node a bundle.
        name: Makes it findable with `get_placement_group` within the namespace.
        lifetime: "detached" lets it outlive its job.
        bundle_label_selector: A `label_selector` for each bundle.
        topology_strategy: `{LABEL: "STRICT_PACK"}` keeps the bundles on nodes with one value of
            that label. An entry for "ray.io/node-id" takes the place of `strategy`.
    """
    if not isinstance(bundles, list | tuple) or not 0 < len(bundles) <= _MAX_BUNDLES:
        raise ValueError(f"bundles must be a list of 1 to {_MAX_BUNDLES} dicts of resources.")
    demands = tuple(to_demand(checks.bundle(b, f"bundles[{i}]")) for i, b in enumerate(bundles))
    if not all(demands):
        raise ValueError(f"bundles[{demands.index(())}] is empty. Each must hold some resource.")
    selectors = checks.selectors(bundle_label_selector, "bundle_label_selector", len(bundles))
    levels = checks.strings(topology_strategy or {}, "topology_strategy")
    strategy = levels.pop(NODE_ID_LABEL, "PACK" if strategy is None else strategy)
    if list(levels.values()) not in ([], ["STRICT_PACK"]):
        raise ValueError(
            f"Besides {NODE_ID_LABEL!r}, topology_strategy takes one label, with 'STRICT_PACK'."
        )
    if strategy not in _STRATEGIES:
        raise ValueError(
            f"{strategy!r} is no strategy. {suggest(str(strategy).upper(), _STRATEGIES)}"
        )
    name = checks.text(name, "name") if name else ""
    spec = GroupSpec(
        demands,
        typing.cast(Strategy, strategy),
        name,
        checks.lifetime(lifetime),
        selectors,
        next(iter(levels), ""),
    )
    group_id = PlacementGroupID.from_hex(engine().create_group(spec))
    return PlacementGroup(group_id, [to_amounts(demand) for demand in demands])


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Free a group's bundles. Its tasks fail, and its actors die."""
    engine().remove_group(_checked(placement_group).id.hex())


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """Return the group of that name in this namespace, or raise ValueError."""
    record = engine().find_group(None, checks.text(placement_group_name, "the name"))
    if record is None:
        raise ValueError(f"There is no placement group {placement_group_name!r} in this namespace.")
    return PlacementGroup(PlacementGroupID.from_hex(record.group_id), record.bundles)


def get_current_placement_group() -> PlacementGroup | None:
    """Return the group in which the calling task or actor runs, if any."""
    group_id = engine().context().group_id
    return None if group_id is None else PlacementGroup(PlacementGroupID.from_hex(group_id))


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """Describe one group, or with no argument every group by its id."""
    if placement_group is None:
        return {record.group_id: _row(record) for record in engine().snapshot(["groups"]).groups}
    record = engine().find_group(_checked(placement_group).id.hex(), None)
    return _row(record) if record else {}


def _row(record: GroupRecord) -> dict[str, Any]:
    return {
        "placement_group_id": record.group_id,
        "name": record.name,
        "bundles": dict(enumerate(record.bundles)),
        "bundles_to_node_id": {i: node or "" for i, node in enumerate(record.bundle_nodes)},
        "strategy": record.strategy,
        "state": record.state,
    }


def _checked(group: Any) -> PlacementGroup:
    if not isinstance(group, PlacementGroup):
        raise TypeError(f"A placement group is needed here, not {group!r}.")
    return group


class PlacementGroupSchedulingStrategy:
    """Run in a bundle of a group: the one at the index, or with -1, any that has room."""

    def __init__(
        self,
        placement_group: PlacementGroup | None,
        placement_group_bundle_index: int = -1,
        placement_group_capture_child_tasks: bool | None = None,
    ) -> None:
        self.placement_group = placement_group
        self.placement_group_bundle_index = placement_group_bundle_index
        self.placement_group_capture_child_tasks = placement_group_capture_child_tasks


def placement_for(options: Mapping[str, Any], demand: Demand) -> Placement | None:
    selector = checks.strings(options.get("label_selector", {}), "label_selector")
    strategy = options.get("scheduling_strategy")
    preferred: Selector = ()
    if isinstance(strategy, NodeLabelSchedulingStrategy):
        selector |= {key: str(rule) for key, rule in strategy.hard.items()}
        preferred = tuple((key, str(rule)) for key, rule in (strategy.soft or {}).items())
        strategy = "DEFAULT"
    elif isinstance(strategy, NodeAffinitySchedulingStrategy) and strategy._spill_on_unavailable:
        preferred, strategy = ((NODE_ID_LABEL, strategy.node_id),), "DEFAULT"
    labels = tuple(sorted(selector.items()))
    anywhere = Placement(labels=labels, fallbacks=_fallbacks(options), preferred_labels=preferred)
    group = options.get("placement_group", "default")
    if group is None or (
        group == "default" and options.get("placement_group_capture_child_tasks") is False
    ):
        strategy = strategy or "DEFAULT"  # Out of the parent's group.
    elif group != "default":
        if strategy is not None:
            raise ValueError("Give placement_group or scheduling_strategy, not both.")
        strategy = PlacementGroupSchedulingStrategy(
            group,
            options.get("placement_group_bundle_index", -1),
            options.get("placement_group_capture_child_tasks"),
        )
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        if strategy.placement_group in (None, "default", PlacementGroup.empty()):
            return anywhere
        if labels:
            raise ValueError("label_selector cannot be used in a placement group. Leave one out.")
        return _in_group(strategy, demand)
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        return replace(anywhere, node_id=strategy.node_id, soft=bool(strategy.soft))
    if strategy not in (None, "DEFAULT", "SPREAD"):
        raise ValueError(
            "scheduling_strategy must be 'DEFAULT', 'SPREAD', a PlacementGroupSchedulingStrategy "
            f"or a NodeAffinitySchedulingStrategy, not {strategy!r}."
        )
    return replace(anywhere, spread=strategy == "SPREAD") if strategy or labels else None


def _fallbacks(options: Mapping[str, Any]) -> tuple[Selector, ...]:
    given = options.get("fallback_strategy", [])
    if not isinstance(given, list | tuple) or not all(
        isinstance(each, Mapping) and list(each) == ["label_selector"] for each in given
    ):
        raise ValueError(
            f"fallback_strategy must be a list of {{'label_selector': {{...}}}}, not {given!r}."
        )
    if given and isinstance(options.get("scheduling_strategy"), NodeLabelSchedulingStrategy):
        raise ValueError("fallback_strategy goes with label_selector, not with label rules.")
    return tuple(checks.selector(each["label_selector"], "fallback_strategy") for each in given)


def _in_group(strategy: PlacementGroupSchedulingStrategy, demand: Demand) -> Placement:
    group = _checked(strategy.placement_group)
    index = checks.count(strategy.placement_group_bundle_index, "placement_group_bundle_index", -1)
    bundles, needs = group.bundle_specs, to_amounts(demand)
    if bundles and index >= len(bundles):
        raise ValueError(f"There is no bundle {index}: the group has {len(bundles)}, from 0 on.")
    allowed = bundles[index : index + 1] or bundles
    if allowed and not any(all(b.get(k, 0) >= v for k, v in needs.items()) for b in allowed):
        hint = " A task takes 1 CPU unless it has num_cpus=0." if "CPU" in needs else ""
        raise ValueError(
            f"This needs {needs}, which cannot fit into any of its bundles: {allowed[:8]}.{hint}"
        )
    captures = bool(strategy.placement_group_capture_child_tasks)
    return Placement(group_id=group.id.hex(), bundle_index=index, capture_children=captures)
