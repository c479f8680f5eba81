"""Nodes joining, draining and dying."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Client, Node, NodeState, Pool, Task
from tidegate.embedded.ledger.pool import Resources
from tidegate.engine.specs import UNIT
from tidegate.engine.wording import describe_exit

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_STARTING, _ALIVE, _DRAINING, _DEAD = NodeState

_DEAD_KEPT = 200


class Nodes:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.all: dict[int, Node] = {}
        self.living: dict[int, Node] = {}
        self.schedulable: list[Node] = []
        self.draining: dict[int, Node] = {}
        self._exited: list[int] = []
        self.head = self.launch(ledger.config.head_node, None)
        self._listen_for_silence()

    # Joining

    def launch(self, config: wire.NodeConfig, node_type: str | None) -> Node:
        ledger = self._ledger
        number = ledger.new_number()
        labels = {**config.labels, wire.NODE_ID_LABEL: ledger.hex(number)}
        node = self.all[number] = self.living[number] = Node(number, config, labels, node_type)
        # Programs pin work to a host, or to the head, with these two resources of Ray's.
        marks = ["node:127.0.0.1", *["node:__internal_head__"] * (len(self.all) == 1)]
        total = dict.fromkeys(marks, UNIT) | dict(config.total)
        node.pool = Pool(Resources(tuple(total.items())), node)
        ledger.send(wire.HEAD, wire.LaunchNode(number, config))
        return node

    def on_add(self, client: Client, add: wire.AddNode) -> None:
        self.launch(add.config, None).on_start.append((client.number, add.request))

    def on_attach(self, node: Node, attach: wire.Attach) -> None:
        ledger = self._ledger
        node.pid, node.arena, node.needed_at = attach.pid, attach.descriptor, ledger.now
        self._set_state(node, _ALIVE)
        for client, request in node.on_start:
            ledger.reply(client, request, [ledger.hex(node.number), node.pid])
        node.on_start.clear()

    def _set_state(self, node: Node, state: NodeState) -> None:
        node.state = state
        self.schedulable = [other for other in self.living.values() if other.state is _ALIVE]
        self.draining = {n: other for n, other in self.living.items() if other.state is _DRAINING}
        self._ledger.scheduler.wake_all()
        self._ledger.autoscaler.reconsider()
        self.touch_draining()

    def touch(self, node: Node) -> None:
        """Note that work or objects have come to a node or left it."""
        if node.state is _DRAINING:
            self.touch_draining()
        elif node.node_type is not None:
            self._ledger.autoscaler.reconsider()

    # Draining

    def on_drain(self, client: Client, drain: wire.DrainNode) -> None:
        node = self._removable(client, drain.request, drain.node)
        if node is None:
            return
        node.on_exit.append((client.number, drain.request))
        self.drain(node, "it was drained on request")
        if drain.deadline_s is not None:
            when = self._ledger.now + drain.deadline_s
            self._ledger.timers.at(when, lambda: self._stop_work(node), ("drain", node.number))

    def drain(self, node: Node, reason: str) -> None:
        """Start nothing more on a node, move its objects once its work ends, and then stop it."""
        ledger = self._ledger
        if node.state is _STARTING:
            self.lose(node, reason, planned=True)
            return
        node.reason = reason
        self._set_state(node, _DRAINING)
        self._return_unstaffed(node)
        ledger.workers.retire_idle(node)

    def call_off_drain(self, node: Node, why: str) -> None:
        ledger = self._ledger
        if node.state is not _DRAINING:
            return
        text = f"Node {ledger.hex(node.number)} stays: its objects could not be moved. {why}"
        ledger.record("scaling", text)
        ledger.timers.cancel(("drain", node.number))
        for client, request in node.on_exit:
            ledger.refuse(client, request, text, "OutOfDiskError")
        node.on_exit.clear()
        node.needed_at = ledger.now
        self._set_state(node, _ALIVE)

    def touch_draining(self) -> None:
        if self.draining:
            self._ledger.timers.at(self._ledger.now, self._advance_drains)

    def _advance_drains(self) -> None:
        ledger = self._ledger
        for node in list(self.draining.values()):
            if node.leases:
                continue
            ledger.groups.displace(node)
            moving = sum(transfer.keep for transfer in self.head.pulls.values())
            for obj in node.originals.values():
                if moving >= 16:
                    break
                moving += 1
                ledger.copies.pull(obj, self.head, keep=True)
            if not node.originals and not node.workers:
                self.lose(node, node.reason, planned=True)

    def _stop_work(self, node: Node) -> None:
        text = "Its node was drained, and the deadline passed while it ran."
        for worker in node.workers.values():
            worker.retry_freely = True
            self._ledger.workers.kill(worker, wire.Failure("NodeDiedError", text))

    def _return_unstaffed(self, node: Node) -> None:
        ledger = self._ledger
        for lease in reversed(list(node.leases)):
            work = lease.work
            if work is not None:
                ledger.scheduler.withdraw(work)
                if isinstance(work, Task):
                    ledger.tasks.enqueue(work, first=True)
                else:
                    ledger.scheduler.enqueue(work, lease.shape, first=True)

    # Dying

    def on_remove(self, client: Client, remove: wire.RemoveNode) -> None:
        node = self._removable(client, remove.request, remove.node)
        if node is not None:
            node.on_exit.append((client.number, remove.request))
            self._give_up(node, "it was removed")

    def _removable(self, client: Client, request: int, number: int) -> Node | None:
        ledger, node = self._ledger, self.all.get(number)
        if node is None:
            ledger.refuse(client.number, request, "There is no such node. See nodes() for ids.")
        elif node is self.head:
            text = "The head's node cannot be removed. Shut the cluster down instead."
            ledger.refuse(client.number, request, text)
        elif node.state is _DEAD:
            ledger.reply(client.number, request)
        else:
            return node
        return None

    def on_heartbeat(self, node: Node, _: wire.Heartbeat) -> None:
        node.silent_checks = 0

    def _listen_for_silence(self) -> None:
        # Checks are counted rather than seconds, so that a machine that slept loses no nodes.
        ledger = self._ledger
        limit_s = ledger.config.silence_limit_s
        for node in list(self.living.values()):
            node.silent_checks += 1
            if node.silent_checks > wire.HEARTBEATS_PER_LIMIT:
                self._give_up(node, f"it was silent for {limit_s:g} s")
        ledger.timers.at(ledger.now + limit_s / wire.HEARTBEATS_PER_LIMIT, self._listen_for_silence)

    def _give_up(self, node: Node, why: str) -> None:
        """Have the node killed. The loop then tells us which of its tasks had not started."""
        node.verdict = node.verdict or why
        self._ledger.send(wire.HEAD, wire.Kill(node.number))

    def on_closed(self, node: Node, _: wire.Closed) -> None:
        self.lose(node, node.verdict or "its process ended")

    def on_exited(self, exited: wire.Exited) -> None:
        node = self.all[exited.number]
        self.lose(node, node.verdict or f"its process {describe_exit(exited.status)}")
        for client, request in node.on_exit:
            self._ledger.reply(client, request)
        node.on_exit.clear()
        self._exited.append(node.number)
        if len(self._exited) > _DEAD_KEPT:
            del self.all[self._exited.pop(0)]

    def lose(self, node: Node, why: str, planned: bool = False) -> None:
        ledger = self._ledger
        if node.state is _DEAD:
            return
        text = f"Node {ledger.hex(node.number)} is gone: {why}."
        ledger.record("scaling" if planned else "death", text)
        ledger.timers.cancel(("drain", node.number))
        if node.state is _STARTING and not planned:
            ledger.autoscaler.on_failed_start(node)
        node.reason = why
        self._set_state(node, _DEAD)
        ledger.copies.lose_node(node, f"its node is gone: {why}")
        self._return_unstaffed(node)
        for worker in list(node.workers.values()):
            if worker.fate is None:
                ledger.workers.remove(worker, wire.Failure("NodeDiedError", text), retry=True)
            else:
                ledger.workers.remove(worker, worker.fate, worker.retry_freely, free=True)
        ledger.groups.displace(node)
        del self.living[node.number]
        for client, request in node.on_start:
            ledger.refuse(client, request, text, "RaySystemError")
        ledger.reports.on_silence(node.number)
        ledger.send(wire.HEAD, wire.Kill(node.number))
        if node is self.head:
            ledger.send(wire.HEAD, wire.StopCluster())
