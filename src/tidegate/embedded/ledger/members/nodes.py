"""The table of nodes: their joining, their states, and their heartbeats."""

from __future__ import annotations

from collections import deque

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.agenda import (
    Agenda,
    HeadNodeSilent,
    NodeStateChanged,
    NodeUseChanged,
)
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.outbox import Outbox
from tidegate.embedded.ledger.model import Client, Node, ProtocolError, ResourcePool
from tidegate.embedded.ledger.resources import Resources
from tidegate.embedded.ledger.states import NodeState
from tidegate.engine.specs import NODE_ID_LABEL, UNIT

_STARTING, _ALIVE, _DRAINING, _DEAD = NodeState

MAX_DEAD_NODES = 200


class Nodes:
    def __init__(
        self, config: wire.ClusterConfig, ids: Ids, clock: Clock, outbox: Outbox, agenda: Agenda
    ) -> None:
        self._ids, self._clock, self._outbox, self._agenda = ids, clock, outbox, agenda
        self._silence_limit_s = config.silence_limit_s
        self.all: dict[int, Node] = {}
        """The living, and the last of the dead."""
        self.living: dict[int, Node] = {}
        self.schedulable: list[Node] = []
        self.draining: list[Node] = []
        self._exited: deque[int] = deque()
        self.head = self.launch(config.head_node)
        self._listen_for_silence()

    # Joining

    def launch(self, config: wire.NodeConfig, node_type: str | None = None, why: str = "") -> Node:
        number = self._ids.new_number()
        labels = {**config.labels, NODE_ID_LABEL: self._ids.hex(number)}
        cpus = -(-dict(config.total).get("CPU", 0) // UNIT)
        node = Node(number, config, labels, node_type, cpus, reason=why)
        self.all[number] = self.living[number] = node
        # Programs pin work to a host, or to the head, with these two resources of Ray's.
        marks = ["node:127.0.0.1", *["node:__internal_head__"] * (len(self.all) == 1)]
        total = dict.fromkeys(marks, UNIT) | dict(config.total)
        node.pool = ResourcePool(Resources(tuple(total.items())), node)
        self._outbox.send(wire.HEAD, wire.LaunchNode(number, config))
        return node

    def on_add(self, client: Client, add: wire.AddNode) -> None:
        if dict(add.config.total).get("GPU", 0) > len(add.config.gpu_devices) * UNIT:
            raise ProtocolError("A node must name a device for each of its GPUs.")
        self.launch(add.config).on_start.append((client, add.request))

    def on_attach(self, node: Node, attach: wire.Attach) -> None:
        if node.state is not _STARTING or attach.descriptor is None:
            raise ProtocolError("A node attaches once, with its store.")
        node.pid, node.arena, node.needed_at = attach.pid, attach.descriptor, self._clock.now
        self._set_state(node, _ALIVE)
        for client, request in node.on_start:
            self._outbox.reply(client.number, request, [self._ids.hex(node.number), node.pid])
        node.on_start.clear()

    def _set_state(self, node: Node, state: NodeState) -> None:
        node.state = state
        self.schedulable = [other for other in self.living.values() if other.state is _ALIVE]
        self.draining = [other for other in self.living.values() if other.state is _DRAINING]
        self._agenda.news.append(NodeStateChanged())

    # What other parts learn about a node

    def note_use(self, node: Node) -> None:
        """Work or objects have come to a node or left it."""
        if node.node_type is not None or node.state is _DRAINING:
            self._agenda.news.append(NodeUseChanged(node))

    def note_idle(self, node: Node) -> None:
        """The last lease on a node has ended."""
        node.needed_at = self._clock.now
        if node.node_type is not None or node.state is _DRAINING:
            self._agenda.news.append(NodeUseChanged(node))

    def note_needed(self, node: Node) -> None:
        node.needed_at = self._clock.now

    def note_why_kept(self, node: Node, why: str) -> None:
        node.reason = why

    def note_memory(self, node: Node, is_short: bool) -> None:
        node.short_of_memory = is_short

    def on_task_room(self, node: Node, room: wire.TaskRoom) -> None:
        node.task_room_bytes = room.size_bytes

    # Leaving

    def accept_removal(self, client: Client, request: int, number: int) -> Node | None:
        """Return the node to get rid of, and answer once it has gone. Or else answer now."""
        node = self.all.get(number)
        if node is None:
            text = "There is no such node. See nodes() for ids."
            self._outbox.refuse(client.number, request, text)
        elif node is self.head:
            text = "The head's node cannot be removed. Shut the cluster down instead."
            self._outbox.refuse(client.number, request, text)
        elif node.state is _DEAD:
            self._outbox.reply(client.number, request)
        else:
            node.on_exit.append((client, request))
            return node
        return None

    def begin_drain(self, node: Node, why: str) -> None:
        node.reason = why
        self._set_state(node, _DRAINING)

    def call_off_drain(self, node: Node, text: str) -> None:
        for client, request in node.on_exit:
            self._outbox.refuse(client.number, request, text, "OutOfDiskError")
        node.on_exit.clear()
        node.needed_at = self._clock.now
        self._set_state(node, _ALIVE)

    def on_remove(self, client: Client, remove: wire.RemoveNode) -> None:
        node = self.accept_removal(client, remove.request, remove.node)
        if node is not None:
            self._kill(node, "it was removed")

    def on_heartbeat(self, node: Node, _: wire.Heartbeat) -> None:
        node.silent_checks = 0

    def _listen_for_silence(self) -> None:
        # Checks are counted rather than seconds, so that a machine that slept loses no nodes.
        limit_s = self._silence_limit_s
        for node in self.living.values():
            node.silent_checks += 1
            if node.silent_checks > wire.HEARTBEATS_PER_LIMIT and node is not self.head:
                self._kill(node, f"it was silent for {limit_s:g} s")
            elif node.silent_checks == wire.HEARTBEATS_PER_LIMIT + 1:  # No other can stand in.
                self._agenda.news.append(HeadNodeSilent(limit_s))
        self._clock.after(limit_s / wire.HEARTBEATS_PER_LIMIT, self._listen_for_silence)

    def _kill(self, node: Node, why: str) -> None:
        """Have the node killed. The loop then tells us which of its tasks had not started."""
        node.kill_reason = node.kill_reason or why
        self._outbox.send(wire.HEAD, wire.Kill(node.number))

    def mark_dead(self, node: Node, why: str) -> None:
        """Place nothing more on a node. It counts as living until `bury`."""
        node.reason = why
        self._set_state(node, _DEAD)

    def bury(self, node: Node, text: str) -> None:
        """Strike off a dead node that has been cleared, and see that its process goes."""
        del self.living[node.number]
        for client, request in node.on_start:
            self._outbox.refuse(client.number, request, text, "RaySystemError")
        node.on_start.clear()
        self._outbox.send(wire.HEAD, wire.Kill(node.number))
        if node is self.head:
            self._outbox.send(wire.HEAD, wire.StopCluster())

    def note_exit(self, node: Node) -> None:
        """The process of a buried node has gone."""
        for client, request in node.on_exit:
            self._outbox.reply(client.number, request)
        node.on_exit.clear()
        self._exited.append(node.number)
        if len(self._exited) > MAX_DEAD_NODES:
            del self.all[self._exited.popleft()]
