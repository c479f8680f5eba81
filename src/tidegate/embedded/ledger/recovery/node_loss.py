"""A node is gone: its objects are lost, and its work and bundles are placed again."""

from __future__ import annotations

from tidegate.debugging.wording import describe_exit
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import Agenda, NodeFailedToStart, PeerGone
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.members.nodes import Nodes
from tidegate.embedded.ledger.model import KillReason, Node
from tidegate.embedded.ledger.objects.reads import Reads
from tidegate.embedded.ledger.recovery.worker_loss import WorkerLoss
from tidegate.embedded.ledger.scheduling.groups import Groups
from tidegate.embedded.ledger.states import NodeState
from tidegate.embedded.ledger.work.dispatch import Dispatcher


def drain_deadline(node: Node) -> object:
    """Return the key of the timer that stops a draining node's work."""
    return "drain", node.number


class NodeLoss:
    def __init__(
        self,
        ids: Ids,
        clock: Clock,
        agenda: Agenda,
        history: History,
        nodes: Nodes,
        reads: Reads,
        groups: Groups,
        dispatcher: Dispatcher,
        worker_loss: WorkerLoss,
    ) -> None:
        self._ids, self._clock, self._agenda, self._history = ids, clock, agenda, history
        self._nodes, self._reads, self._groups = nodes, reads, groups
        self._dispatcher, self._worker_loss = dispatcher, worker_loss

    def on_closed(self, node: Node, _: wire.Closed) -> None:
        self.lose(node, node.kill_reason or "its process ended")

    def on_exited(self, _: None, exited: wire.Exited) -> None:
        node = self._nodes.all[exited.number]
        self.lose(node, node.kill_reason or f"its process {describe_exit(exited.status)}")
        self._nodes.note_exit(node)

    def lose(self, node: Node, why: str, planned: bool = False) -> None:
        if node.state is NodeState.DEAD:
            return
        text = f"Node {self._ids.hex(node.number)} is gone: {why}."
        self._history.record("scaling" if planned else "death", text)
        self._clock.cancel(drain_deadline(node))
        if node.state is NodeState.STARTING and not planned:
            self._agenda.news.append(NodeFailedToStart(node))
        self._nodes.mark_dead(node, why)
        self._reads.lose_node(node, f"its node is gone: {why}")
        self._dispatcher.requeue_unassigned(node)
        died = KillReason(wire.Failure("NodeDiedError", text), may_retry=True)
        for worker in list(node.workers.values()):
            self._worker_loss.lose(worker, worker.kill_reason or died)
        self._groups.displace(node)
        self._nodes.bury(node, text)
        self._agenda.news.append(PeerGone(node.number))
