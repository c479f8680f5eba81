"""Starts the nodes that waiting work and requests need, and drains those that have been idle."""

from __future__ import annotations

from collections import Counter

from tidegate.embedded import wire
from tidegate.embedded.ledger.autoscaler.demand import class_wants, servable_groups
from tidegate.embedded.ledger.autoscaler.planning import Planner, Want, by_size, group_wants
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import JobClient, Node, Scope
from tidegate.embedded.ledger.recovery.drains import Drains
from tidegate.embedded.ledger.resources import describe
from tidegate.embedded.ledger.scheduling.placement import Placer
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.states import Need
from tidegate.engine.specs import Demand

_GATHER_S = 0.02
"""Demand is left to gather for this long, so that a burst is packed as a whole."""
_BACK_OFF_S = 5.0

_PASSING = Need.LEASES, Need.WAITING_WORK
"""These come and go with each task, and so are no event."""


class Autoscaler:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        outbox: Outbox,
        history: History,
        nodes: Nodes,
        queues: Queues,
        placer: Placer,
        drains: Drains,
        planner: Planner,
    ) -> None:
        self._ids, self._clock, self._outbox, self._history = ids, clock, outbox, history
        self._nodes, self._queues, self._placer, self._drains = nodes, queues, placer, drains
        self._planner, self._config = planner, planner.config
        self._requested: tuple[Scope, wire.RequestResources] | None = None
        self._failed_at: dict[str, float] = {}
        """By node type, when a node last failed to start."""
        self.reconsider()

    def reconsider(self) -> None:
        if self._config is not None:
            self._clock.after(_GATHER_S, self._decide)

    def on_request(self, client: JobClient, request: wire.RequestResources) -> None:
        self._requested = client.scope, request
        if self._config is None and request.bundles:
            self._history.warn(
                client.scope, "request_resources has no effect: this cluster has no autoscaler."
            )
        self.reconsider()
        self._outbox.reply(client.number, request.request)

    def forget_request(self, scope: Scope) -> None:
        if self._requested is not None and self._requested[0] is scope:
            self._requested = None
            self.reconsider()

    def note_failed_start(self, node: Node) -> None:
        if node.node_type is not None:
            self._failed_at[node.node_type] = self._clock.now

    @property
    def is_on(self) -> bool:
        return self._config is not None

    @property
    def requested(self) -> list[Demand]:
        return self._requested[1].bundles if self._requested else []

    def _decide(self) -> None:
        planner, config, now = self._planner, self._config, self._clock.now
        assert config is not None
        for name, node_type in config.node_types.items():
            for _ in range(node_type.min_workers - planner.census()[name]):
                self._launch(name, f"min_workers is {node_type.min_workers}")

        selectors = self._requested[1].selectors if self._requested else {}
        counts = Counter((each, selectors.get(i, ())) for i, each in enumerate(self.requested))
        requested = by_size([Want(each, n, selector=rule) for (each, rule), n in counts.items()])
        kept = dict.fromkeys(planner.fill_existing(requested, empty=True), Need.REQUEST)
        for planned in planner.plan(requested):
            self._launch(planned.node_type, "request_resources asks for more")

        kept |= dict.fromkeys(self._serve_waiting_work(), Need.WAITING_WORK)
        self._drain_idle(config, kept)
        if self._failed_at:
            self._failed_at = {n: at for n, at in self._failed_at.items() if at + _BACK_OFF_S > now}
            self._clock.after(_BACK_OFF_S / 5, self._decide)

    # Starting nodes

    def _serve_waiting_work(self) -> list[Node]:
        """Start nodes for what waits, and return the present ones that it will use."""
        planner, general = self._planner, self._queues.general
        classes = [each for each in general.waiting if not self._placer.is_tied_to_a_node(each)]
        queues = general.waiting_groups.values()
        groups = [group for waiting in queues for group in servable_groups(planner, waiting)]
        while True:
            wants = [want for each in classes for want in class_wants(planner, each)]
            wants = by_size(wants + [want for group in groups for want in group_wants(group)])
            useful = planner.fill_existing(wants, empty=False)
            plan = planner.plan(wants)
            # Nodes for part of a group would idle, so plan again without it.
            partial = [want.group for want in wants if want.count and want.group is not None]
            if not partial:
                break
            partial.sort(key=lambda group: (group.stuck_since, group.id))
            left_out = set(partial[len(partial) // 2 :])  # The youngest give way.
            groups = [group for group in groups if group not in left_out]
        for planned in plan:
            work = (f"{count} x {describe(want.demand)}" for want, count in planned.taken[:4])
            self._launch(planned.node_type, f"waiting work needs {', '.join(work)}")
        return useful

    def _launch(self, name: str, why: str) -> None:
        assert self._config is not None
        if name not in self._failed_at:
            node = self._nodes.launch(self._config.node_types[name].node, name, why)
            text = f"Starting node {self._ids.hex(node.number)} ({name}): {why}."
            self._history.record("scaling", text)

    # Letting nodes go

    def _drain_idle(self, config: wire.ScalingConfig, kept: dict[Node, Need]) -> None:
        nodes, timeout_s = self._nodes, config.idle_timeout_s
        staying = Counter(node.node_type for node in nodes.schedulable)
        for node in reversed(nodes.schedulable):
            if node.node_type is None:
                continue
            need = _own_need(config, node) or kept.get(node)
            if need or node.kept_for not in (None, Need.MIN_WORKERS):
                nodes.note_needed(node)
            if (
                not need
                and staying[node.node_type] <= config.node_types[node.node_type].min_workers
            ):
                need = Need.MIN_WORKERS
            if need and need is not node.kept_for and need not in _PASSING:
                text = f"Keeping node {self._ids.hex(node.number)}: {need.value}."
                self._history.record("scaling", text)
            node.kept_for = need
            if need:
                nodes.note_why_kept(node, need.value)
                if node in kept:  # Nothing tells us when waiting work is withdrawn.
                    self._clock.after(0.25, self._decide)
            elif node.needed_at + timeout_s > self._clock.now:
                nodes.note_why_kept(node, f"it has not yet been idle for {timeout_s:g} s")
                self._clock.at(node.needed_at + timeout_s, self._decide)
            else:
                staying[node.node_type] -= 1
                self._drains.drain(node, f"it was idle for {timeout_s:g} s")


def _own_need(config: wire.ScalingConfig, node: Node) -> Need | None:
    if node.leases:
        return Need.LEASES
    if node.bundles:
        return Need.BUNDLES
    return Need.OBJECTS if node.originals and not config.evacuate_idle_nodes else None
