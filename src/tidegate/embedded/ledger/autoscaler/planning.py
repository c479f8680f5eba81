"""Packs demand onto the nodes that there are, and onto those that could be started."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct

from tidegate.embedded import wire
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Group, Node, SchedulingClass, Work
from tidegate.embedded.ledger.resources import Resources, add_up, matches
from tidegate.embedded.ledger.scheduling.groups import missing_bundles, missing_selectors
from tidegate.embedded.ledger.scheduling.placement import allows
from tidegate.embedded.ledger.states import NodeState
from tidegate.engine.specs import Demand, Selector


class Want(Struct):
    """`count` equal requests. With `apart`, each needs a node that is not in that set."""

    demand: Demand
    count: int
    sched_class: SchedulingClass | None = None
    apart: set[object] | None = None
    group: Group | None = None
    selector: Selector = ()


class Bin(Struct, eq=False):
    """A node, real or planned, and the room that is left on it."""

    room: Resources
    labels: dict[str, str]
    node: Node | None = None
    node_type: str = ""
    taken: list[tuple[Want, int]] = []

    def fill(self, wants: list[Want]) -> None:
        """Take on what fits, without changing `wants` until `commit`."""
        separated: set[int] = set()
        for want in wants:
            if want.sched_class and not allows(want.sched_class, self.labels, self.room.total):
                continue
            if not matches(want.selector, self.labels):
                continue
            most = want.count
            if want.apart is not None:
                if (self.node or self) in want.apart or id(want.apart) in separated:
                    continue
                most = min(most, 1)
            count = 0 if want.demand else most
            while count < most and self.room.fits(want.demand):
                self.room.take(want.demand)
                count += 1
            if count:
                self.taken.append((want, count))
                separated.add(id(want.apart))

    def commit(self) -> None:
        for want, count in self.taken:
            want.count -= count
            if want.apart is not None:
                want.apart.add(self.node or self)

    def merit(self) -> tuple[float, ...]:
        """No GPU or other special resource wasted; then the most work; then the least left."""
        room = self.room
        used = {name: 1 - room.free[name] / total for name, total in room.total.items()}
        special = [name for name in used if name not in ("CPU", "memory", "object_store_memory")]
        return (
            -sum(not used[name] for name in special),
            sum(count for _, count in self.taken),
            sum(used.values()) / max(1, len(used)),
        )


class Planner:
    """Each method that takes wants counts off those for which it finds room."""

    def __init__(self, config: wire.ScalingConfig | None, nodes: Nodes) -> None:
        self.config, self._nodes = config, nodes

    def could_serve(self, stuck: Work | Group) -> bool:
        """Say whether nodes that we may still start would let `stuck` run."""
        if self.config is None:
            return False
        if isinstance(stuck, Group):
            wants = group_wants(stuck)
        else:
            wants = [Want(stuck.demand, 1, stuck.sched_class)]
        self.fill_existing(wants, empty=False)
        self.plan(wants)
        return not any(want.count for want in wants)

    def fill_existing(self, wants: list[Want], empty: bool) -> list[Node]:
        """Return the nodes that would take some, as they are now or as if `empty`."""
        useful = []
        for node in self._nodes.living.values():
            if wants and node.state in (NodeState.STARTING, NodeState.ALIVE):
                resources = node.pool.resources
                real = Bin(resources.emptied() if empty else resources.copy(), node.labels, node)
                real.fill(wants)
                real.commit()
                if real.taken:
                    useful.append(node)
        return useful

    def plan(self, wants: list[Want]) -> list[Bin]:
        """Return the nodes to start."""
        config, census = self.config, self.census()
        assert config is not None
        plan: list[Bin] = []
        while config.max_workers is None or census.total() < config.max_workers:
            options = []
            for name, node_type in config.node_types.items():
                if census[name] < node_type.max_workers:
                    node = node_type.node
                    options.append(Bin(Resources(node.total), node.labels, None, name))
                    options[-1].fill(wants)
            best = max((option for option in options if option.taken), key=Bin.merit, default=None)
            if best is None:
                break
            best.commit()
            plan.append(best)
            census[best.node_type] += 1
        return plan

    def sizes(self) -> list[tuple[Resources, dict[str, str]]]:
        """Return the resources and labels of each node and of each type of node."""
        assert self.config is not None
        types = [node_type.node for node_type in self.config.node_types.values()]
        real = [(node.pool.resources, node.labels) for node in self._nodes.living.values()]
        return [(Resources(node.total), node.labels) for node in types] + real

    def census(self) -> Counter[str]:
        """Count the nodes of each type. One that drains counts until it is gone."""
        nodes = self._nodes.living.values()
        return Counter(node.node_type for node in nodes if node.node_type is not None)


def group_wants(group: Group) -> list[Want]:
    spec, missing, selectors = group.spec, missing_bundles(group), missing_selectors(group)
    if spec.strategy == "STRICT_PACK":
        every = tuple({rule: None for selector in selectors for rule in selector})
        return [Want(add_up(missing), 1, group=group, selector=every)]
    apart: set[object] | None = None
    if spec.strategy == "STRICT_SPREAD":
        apart = {pool.node for pool in group.pools if pool}
    counts = Counter(zip(missing, selectors, strict=True))
    return [Want(bundle, n, None, apart, group, labels) for (bundle, labels), n in counts.items()]


def by_size(wants: list[Want]) -> list[Want]:
    """Sort the hardest to place first."""
    return sorted(
        wants,
        key=lambda want: (
            (not want.selector, -len(want.demand), -dict(want.demand).get("CPU", 0), want.demand)
        ),
    )
