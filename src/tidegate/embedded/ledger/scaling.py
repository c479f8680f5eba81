"""The autoscaler: which nodes to start for waiting work, and which idle ones to let go."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Client, Group, Node, NodeState, Scope, Shape
from tidegate.embedded.ledger.pool import Resources, add_up, describe
from tidegate.embedded.ledger.scheduler import allows
from tidegate.engine.specs import Demand

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_GATHER_S = 0.02
"""Demand is left to gather for this long, so that a burst is packed as a whole."""
_BACK_OFF_S = 5.0
_MAX_OF_A_SHAPE = 10_000
_MAX_GROUPS_OF_A_SHAPE = 100


@dataclass
class _Want:
    """`count` equal requests. With `apart`, each needs a node that is not in that set."""

    demand: Demand
    count: int
    shape: Shape | None = None
    apart: set[object] | None = None
    group: Group | None = None


@dataclass(eq=False)
class _Bin:
    """A node, real or planned, and the room that is left on it."""

    room: Resources
    labels: dict[str, str]
    node: Node | None = None
    node_type: str = ""
    taken: list[tuple[_Want, int]] = field(default_factory=list)

    def fill(self, wants: list[_Want]) -> None:
        """Take on what fits, without changing `wants` until `commit`."""
        separated: set[int] = set()
        for want in wants:
            if want.shape and not allows(want.shape, self.labels, self.room.total):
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


class Autoscaler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._config = ledger.config.scaling
        self._requested: tuple[Scope, list[Demand]] | None = None
        self._failed_at: dict[str, float] = {}
        self.reconsider()

    def reconsider(self) -> None:
        if self._config is not None:
            self._ledger.timers.at(self._ledger.now + _GATHER_S, self._decide)

    def on_request(self, client: Client, request: wire.RequestResources) -> None:
        assert client.scope is not None
        self._requested = client.scope, request.bundles
        if self._config is None and request.bundles:
            self._ledger.warn(
                client.scope, "request_resources has no effect: this cluster has no autoscaler."
            )
        self.reconsider()
        self._ledger.reply(client.number, request.request)

    def forget_request(self, scope: Scope) -> None:
        if self._requested is not None and self._requested[0] is scope:
            self._requested = None
            self.reconsider()

    def on_failed_start(self, node: Node) -> None:
        if node.node_type is not None:
            self._failed_at[node.node_type] = self._ledger.now

    @property
    def requested(self) -> list[Demand]:
        return self._requested[1] if self._requested else []

    def could_serve(self, stuck: Shape | Group) -> bool:
        """Say whether nodes that we may still start would let `stuck` run."""
        if self._config is None:
            return False
        wants = _group_wants(stuck) if isinstance(stuck, Group) else [_Want(stuck.demand, 1, stuck)]
        self._fill_existing(wants, empty=False)
        self._plan(wants)
        return not any(want.count for want in wants)

    def _decide(self) -> None:
        ledger, config = self._ledger, self._config
        assert config is not None
        for name, node_type in config.node_types.items():
            for _ in range(node_type.min_workers - self._census()[name]):
                self._launch(name, f"min_workers is {node_type.min_workers}")

        requested = _by_size([_Want(*item) for item in Counter(self.requested).items()])
        kept = dict.fromkeys(self._fill_existing(requested, empty=True), "request_resources")
        for planned in self._plan(requested):
            self._launch(planned.node_type, "request_resources asks for more")

        kept |= dict.fromkeys(self._serve_waiting_work(), "waiting work")
        self._remove_idle(kept)
        if self._failed_at:
            self._failed_at = {
                name: at for name, at in self._failed_at.items() if at + _BACK_OFF_S > ledger.now
            }
            ledger.timers.at(ledger.now + _BACK_OFF_S / 5, self._decide)

    def _serve_waiting_work(self) -> list[Node]:
        """Start nodes for what waits, and return the present ones that it will use."""
        left_out: set[Group | None] = set()
        while True:
            wants = _by_size([want for want in self._wants() if want.group not in left_out])
            useful = self._fill_existing(wants, empty=False)
            plan = self._plan(wants)
            # Nodes for part of a group would idle, so plan again without it.
            partial = [want.group for want in wants if want.count and want.group is not None]
            if not partial:
                break
            partial.sort(key=lambda group: (group.stuck_since, group.id))
            left_out.update(partial[len(partial) // 2 :])  # The youngest give way.
        for planned in plan:
            work = (f"{count} x {describe(want.demand)}" for want, count in planned.taken[:4])
            self._launch(planned.node_type, f"waiting work needs {', '.join(work)}")
        return useful

    def _wants(self) -> Iterator[_Want]:
        ledger = self._ledger
        for shape in ledger.scheduler.general.waiting:
            if not ledger.scheduler.is_tied_to_a_node(shape):
                yield _Want(shape.demand, min(len(shape.queue), _MAX_OF_A_SHAPE), shape)
        for queue in ledger.groups.pending.values():
            if self.could_serve(next(iter(queue.values()))):
                for group in itertools.islice(queue.values(), _MAX_GROUPS_OF_A_SHAPE):
                    yield from _group_wants(group)

    def _fill_existing(self, wants: list[_Want], empty: bool) -> list[Node]:
        useful = []
        for node in self._ledger.nodes.living.values():
            if wants and node.state in (NodeState.STARTING, NodeState.ALIVE):
                resources = node.pool.resources
                real = _Bin(resources.emptied() if empty else resources.copy(), node.labels, node)
                real.fill(wants)
                real.commit()
                if real.taken:
                    useful.append(node)
        return useful

    def _plan(self, wants: list[_Want]) -> list[_Bin]:
        config, census = self._config, self._census()
        assert config is not None
        plan: list[_Bin] = []
        while config.max_workers is None or census.total() < config.max_workers:
            options = []
            for name, node_type in config.node_types.items():
                if census[name] < node_type.max_workers:
                    node = node_type.node
                    options.append(_Bin(Resources(node.total), node.labels, None, name))
                    options[-1].fill(wants)
            best = max((option for option in options if option.taken), key=_Bin.merit, default=None)
            if best is None:
                break
            best.commit()
            plan.append(best)
            census[best.node_type] += 1
        return plan

    def _census(self) -> Counter[str]:
        """Count the nodes of each type. One that drains counts until it is gone."""
        nodes = self._ledger.nodes.living.values()
        return Counter(node.node_type for node in nodes if node.node_type is not None)

    def _launch(self, name: str, why: str) -> None:
        ledger, config = self._ledger, self._config
        assert config is not None
        if name not in self._failed_at:
            node = ledger.nodes.launch(config.node_types[name].node, name)
            node.reason = why
            ledger.record("scaling", f"Starting node {ledger.hex(node.number)} ({name}): {why}.")

    def _remove_idle(self, kept: dict[Node, str]) -> None:
        ledger, config = self._ledger, self._config
        assert config is not None
        staying = Counter(node.node_type for node in ledger.nodes.schedulable)
        for node in reversed(ledger.nodes.schedulable):
            if node.node_type is None:
                continue
            why = self._why_needed(node, kept)
            if why or node.was_needed:
                node.needed_at = ledger.now
            node.was_needed = bool(why)
            goes_at = node.needed_at + config.idle_timeout_s
            if not why and staying[node.node_type] <= config.node_types[node.node_type].min_workers:
                why = "min_workers keeps it"
            if not why and goes_at <= ledger.now:
                staying[node.node_type] -= 1
                ledger.nodes.drain(node, f"it was idle for {config.idle_timeout_s:g} s")
                continue
            if not why:
                why = f"it has not yet been idle for {config.idle_timeout_s:g} s"
                ledger.timers.at(goes_at, self._decide)
            elif node in kept:  # Nothing tells us when waiting work is withdrawn.
                ledger.timers.at(ledger.now + 0.25, self._decide)
            if why != node.reason and why.startswith(("it holds", "min_", "request_")):
                ledger.record("scaling", f"Keeping node {ledger.hex(node.number)}: {why}.")
            node.reason = why

    def _why_needed(self, node: Node, kept: dict[Node, str]) -> str:
        assert self._config is not None
        if node.leases:
            return "it runs tasks or actors"
        if node.bundles:
            return "it holds bundles of placement groups"
        if node.originals and not self._config.evacuate_idle_nodes:
            return "it holds the only lasting copy of objects that are still referenced"
        return f"{kept[node]} needs it" if node in kept else ""


def _group_wants(group: Group) -> list[_Want]:
    spec = group.spec
    missing = [bundle for bundle, pool in zip(spec.bundles, group.pools, strict=True) if not pool]
    if spec.strategy == "STRICT_PACK":
        return [_Want(add_up(missing), 1, group=group)]
    apart: set[object] | None = None
    if spec.strategy == "STRICT_SPREAD":
        apart = {pool.node for pool in group.pools if pool}
    return [_Want(bundle, n, None, apart, group) for bundle, n in Counter(missing).items()]


def _by_size(wants: list[_Want]) -> list[_Want]:
    """Sort the hardest to place first."""
    return sorted(
        wants, key=lambda want: (-len(want.demand), -dict(want.demand).get("CPU", 0), want.demand)
    )
