"""A node is to go: starts nothing more there, moves its objects after its work, and stops it."""

from __future__ import annotations

import math

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import EvacuationFailed
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import Client, KillReason, Node, ProtocolError
from tidegate.embedded.ledger.objects.copies import Copies
from tidegate.embedded.ledger.recovery.node_loss import NodeLoss, drain_deadline
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.states import NodeState
from tidegate.embedded.ledger.work.dispatch import Dispatcher
from tidegate.embedded.ledger.workers.processes import Workers

_MAX_MOVING = 16
_DEADLINE_PASSED = KillReason(
    wire.Failure("NodeDiedError", "Its node was drained, and the deadline passed while it ran."),
    may_retry=True,
    is_blameless=True,
)


class Drains:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        history: History,
        nodes: Nodes,
        copies: Copies,
        groups: Groups,
        workers: Workers,
        dispatcher: Dispatcher,
        node_loss: NodeLoss,
    ) -> None:
        self._ids, self._clock, self._history = ids, clock, history
        self._nodes, self._copies, self._groups, self._workers = nodes, copies, groups, workers
        self._dispatcher, self._node_loss = dispatcher, node_loss

    def on_drain(self, client: Client, drain: wire.DrainNode) -> None:
        if drain.deadline_s is not None and math.isnan(drain.deadline_s):
            raise ProtocolError("A deadline must be a number.")
        node = self._nodes.accept_removal(client, drain.request, drain.node)
        if node is None:
            return
        self.drain(node, "it was drained on request")
        if drain.deadline_s is not None and node.state is NodeState.DRAINING:
            self._clock.after(drain.deadline_s, lambda: self._stop_work(node), drain_deadline(node))

    def drain(self, node: Node, why: str) -> None:
        if node.state is NodeState.STARTING:
            self._node_loss.lose(node, why, planned=True)
            return
        self._nodes.begin_drain(node, why)
        self._dispatcher.requeue_unassigned(node)
        self._workers.retire_idle(node)

    def call_off(self, failed: EvacuationFailed) -> None:
        node = failed.node
        if node.state is NodeState.DRAINING:
            name = f"Node {self._ids.hex(node.number)}"
            text = f"{name} stays: its objects could not be moved. {failed.why}"
            self._history.record("scaling", text)
            self._clock.cancel(drain_deadline(node))
            self._nodes.call_off_drain(node, text)

    def advance_soon(self) -> None:
        if self._nodes.draining:
            self._clock.after(0, self._advance)

    def _advance(self) -> None:
        head = self._nodes.head
        for node in self._nodes.draining:
            if node.leases:
                continue
            self._groups.displace(node)
            moving = sum(transfer.keep for transfer in head.pulls.values())
            for obj in node.originals.values():
                if moving >= _MAX_MOVING:
                    break
                moving += 1
                self._copies.pull(obj, head, keep=True)
            if not node.originals and not node.workers:
                self._node_loss.lose(node, node.reason, planned=True)

    def _stop_work(self, node: Node) -> None:
        for worker in node.workers.values():
            self._workers.kill(worker, _DEADLINE_PASSED)
