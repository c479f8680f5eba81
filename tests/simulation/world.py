"""Runs the ledger among simulated peers, with messages late and processes dying, from one seed.

Run many seeds with: python -m tests.simulation.world FIRST COUNT [CHECK_EVERY]
"""

import random
import sys
from collections import Counter

from tests.simulation.driver import Driver
from tests.simulation.invariants import validate
from tests.simulation.peers import Node, Worker
from tests.simulation.transitions import checked_transitions
from tidegate.embedded import wire
from tidegate.embedded.ledger.core import Ledger
from tidegate.engine.specs import RuntimeEnv, to_demand

JOB = wire.JobConfig("sim", "sim", [], b"/", {}, RuntimeEnv(), True)


def node_config(cpus, gpus=0):
    total = to_demand({"CPU": cpus, "GPU": gpus, "memory": 1000 * cpus})
    return wire.NodeConfig(total, tuple(map(str, range(gpus))), cpus << 25, None, {}, "")


class World:
    check_every = 1
    """Checking the invariants after each step takes twice as long as the step."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.faulty, self.scaling = seed % 3 != 0, seed % 2 == 0
        types = {
            "small": wire.NodeTypeConfig(node_config(1), 0, 3),
            "large": wire.NodeTypeConfig(node_config(2, 1), 0, 3),
        }
        scaling = wire.ScalingConfig(types, 0.2, None, seed % 4 == 0) if self.scaling else None
        self.now, self.is_playing, self.settled = 0.0, False, 0
        self.is_warned = False
        """Of tasks that hold, while they wait, what their children need."""
        self.ledger = Ledger(
            "00", wire.ClusterConfig("", "", node_config(1), scaling, 1e9, 1000), 0.0
        )
        self.parts = self.ledger.parts
        self.parts.lineage.budget_bytes = self.parts.inline.budget_bytes = 1_000_000
        self.peers, self.started, self.nested = {}, Counter(), 0
        self.trace, self.detached, self.transitions = [], [], set()
        self.settle()
        self.run_until(lambda: self.parts.nodes.head.arena)
        self.head = self.nodes()[0]
        self.admin = self.join(None)

    def nodes(self):
        return [peer for peer in self.peers.values() if isinstance(peer, Node) and peer.alive]

    def workers(self):
        return [peer for peer in self.peers.values() if isinstance(peer, Worker) and peer.alive]

    def join(self, job):
        number = self.ledger.join(wire.Join("", 1, job), self.now)
        self.peers[number] = Driver(self, number, self.head)
        self.settle()
        return self.peers[number]

    def may_fail(self, chance):
        return self.faulty and self.is_playing and self.random.random() < chance

    def observe(self, client, value):
        being_killed = getattr(self.parts.workers.all.get(client.number), "kill_reason", None)
        if isinstance(value, wire.Failure) and not being_killed:
            assert value.kind != "ObjectFreedError", "an object was freed while it was held"
            lost = value.kind.startswith(("Object", "Node"))
            assert self.faulty or not lost, f"with no fault: {value.text}"

    # The head's loop

    def settle(self):
        while commands := self.ledger.settle(self.now):
            own = commands.pop(wire.HEAD, [])
            for number, messages in commands.items():
                if number in self.peers:
                    self.peers[number].inbox += messages
                    for run in (m for m in messages if isinstance(m, wire.Run)):
                        self.peers[number].tickets.append(run.ticket)
                    self.check_sizes(number, messages)
            for command in own:
                self.obey(command)
        self.settled += 1
        if self.settled % self.check_every == 0:
            validate(self.ledger)

    def check_sizes(self, receiver, messages):
        most = wire.MAX_INLINE_ARGUMENTS_BYTES
        for call in (m for m in messages if isinstance(m, wire.Run | wire.StartActor)):
            size = sum(len(value) for value in call.values if isinstance(value, bytes))
            assert size <= most, "a call carries too much"
            if isinstance(call, wire.Run):
                line = self.parts.workers.all[receiver].tasks
                sizes = self.peers[receiver].run_bytes
                ahead = sum(sizes[ticket] for ticket in line if ticket < call.ticket)
                assert ahead <= most + 256 * wire.TIGHT_INLINE_BYTES, "a line is too heavy"
                sizes[call.ticket] = size + len(call.args)

    def obey(self, command):
        if isinstance(command, wire.LaunchNode):
            self.peers[command.node] = Node(self, command.node)
        elif isinstance(command, wire.TakeBack):
            self.take_back(self.peers.get(command.worker))
        elif (node := self.peers.get(command.number)) and node.alive:
            node.die()

    def take_back(self, worker):
        if isinstance(worker, Worker):
            tickets = list(worker.tickets)
            worker.tickets.clear()
            self.ledger.handle(worker.number, [wire.TookBack(tickets)], self.now)

    def close(self, client):
        if self.peers.pop(client.number, None):
            last = [event for event in client.outbox if not isinstance(event, wire.Closed)]
            attached = [event for event in last[:1] if isinstance(event, wire.Attach)]
            self.ledger.handle(client.number, attached, self.now)
            self.take_back(client)
            self.ledger.handle(client.number, [*last[len(attached) :], wire.Closed()], self.now)

    def deliver(self, peer):
        event = peer.outbox.popleft()
        self.trace.append((peer.number, type(event).__name__))
        if isinstance(event, wire.Exited) and event.number in self.peers:
            self.close(self.peers[event.number])
        if not isinstance(event, wire.Closed):
            self.ledger.handle(peer.number, [event], self.now)
        elif isinstance(peer, Node):
            for worker in peer.workers():
                self.close(worker)
            del self.peers[peer.number]
            self.ledger.handle(peer.number, [event], self.now)
            self.ledger.handle(wire.HEAD, [wire.Exited(peer.number, -9)], self.now)
        else:
            self.close(peer)

    # Time

    def step(self):
        """Let one thing happen. Return False if nothing can, but for time passing."""
        moves = []
        for peer in self.peers.values():
            if peer.outbox:
                moves.append((self.deliver_some, peer))
            if peer.alive and peer.inbox:
                moves.append((lambda peer: peer.receive(peer.inbox.popleft()), peer))
            if peer.alive and peer.can_work():
                moves.append((Worker.work, peer))
        self.now += self.random.choice([0, 0, 0, 0.0001, 0.003])
        if moves:
            move, peer = self.random.choice(moves)
            move(peer)
        else:
            self.now += 0.05
            self.settle()
        return bool(moves)

    def deliver_some(self, peer):
        for _ in range(self.random.choice([1, 1, 3, 20])):
            if peer.outbox and peer.number in self.peers:
                self.deliver(peer)
        self.settle()

    def run_until(self, condition, what="progress"):
        idle = 0
        for _ in range(100_000):
            idle = 0 if self.step() else idle + 1
            if idle and condition():
                return
            assert idle < 400, f"stuck waiting for {what}"
        raise AssertionError(f"never at rest, waiting for {what}")

    # The story

    def disturb(self, drivers):
        random, others = self.random, self.nodes()[1:]
        workers, node, roll = self.workers(), random.choice(self.nodes()), random.random()
        if roll < 0.2 and len(others) < 4:
            self.admin.outbox.append(wire.AddNode(0, node_config(*random.choice([(1,), (2, 2)]))))
        elif roll < 0.3 and others:
            deadline_s = random.choice([None, 0.05]) if self.faulty else None
            self.admin.outbox.append(wire.DrainNode(0, random.choice(others).number, deadline_s))
        elif not self.faulty:
            return
        elif roll < 0.6 and workers:
            worker = random.choice(workers)
            worker.die(-9, worker.kind.max_memory_bytes)
        elif roll < 0.63 and others:
            self.admin.outbox.append(wire.RemoveNode(0, random.choice(others).number))
        elif roll < 0.7 and others:
            random.choice(others).die()
        elif roll < 0.8 and node.blobs:
            actors = self.parts.actors.living.values()
            needed = {getattr(obj.value, "blob", 0) for actor in actors for obj in actor.deps}
            blob = random.choice(sorted(node.blobs & needed or node.blobs))
            if blob in self.parts.copies.by_blob:
                node.blobs.remove(blob)
                node.outbox.append(wire.CopyGone(blob, "its file was damaged"))
        elif roll < 0.95:
            usage = {worker.number: random.randrange(1 << 30) for worker in node.workers()}
            node.outbox += [wire.Pressure(True, usage, 1, 1), wire.Pressure(False, {}, 0, 1)]
            node.outbox.append(wire.TaskRoom(random.randrange(2 << 30)))
        else:
            drivers.pop(random.randrange(len(drivers))).leave()
            drivers.append(self.join(JOB))

    def look_in(self):
        """Whatever the state, everything in it has an explanation, and looking changes nothing."""
        parts, explainer = self.parts, self.parts.explainer
        things = parts.nodes.all, parts.tasks.unfinished, parts.actors.living, parts.groups.live
        for an_id in [each for kind in (*things, parts.objects.all) for each in kind]:
            assert list(explainer.about(an_id)), f"nothing to say of {an_id}"
        assert all(explainer.overview())
        validate(self.ledger)

    def play(self, drivers, actions):
        self.is_playing = True
        for _ in range(actions):
            self.random.choice(drivers).act()
            if self.random.random() < 0.25:
                self.disturb(drivers)
            for _ in range(self.random.choice([0, 5, 60])):
                self.step()
            if self.random.random() < 0.1:
                self.look_in()
        self.is_playing = False

    def run(self):
        drivers = [self.join(JOB), self.join(JOB)]
        self.play(drivers, actions=60)
        self.finish_all_work(drivers)
        for driver in drivers:
            driver.leave()
        self.check_nothing_is_left()

    def finish_all_work(self, drivers):
        for driver in drivers:
            while driver.actors or driver.groups:
                driver.end_actor()
                driver.end_group()
        self.run_until(lambda: True)
        self.admin.outbox += [wire.KillActor(0, actor, True) for actor in self.detached]
        if not self.scaling:
            self.admin.outbox.append(wire.AddNode(0, node_config(2, 2)))
        self.run_until(lambda: not self.parts.tasks.unfinished or self.is_warned, "tasks")
        if self.parts.tasks.unfinished:  # A recursion holds all the memory. Do as the warning says.
            self.admin.outbox.append(wire.AddNode(0, node_config(32, 2)))
            self.run_until(lambda: not self.parts.tasks.unfinished, "tasks")
        limit = wire.TIGHT_INLINE_BYTES if self.parts.inline.is_tight else wire.INLINE_BYTES
        for client in (self.admin, *drivers, *self.workers()):
            assert client.inline_limit == limit, "a client has not heard of the limit"
        for driver in drivers:
            assert None not in driver.held.values(), "a result never came"
            for key in driver.held:
                driver.localize(key)
        self.run_until(lambda: not any(driver.requests for driver in drivers), "reads")
        for blob, obj in self.parts.copies.by_blob.items():
            assert blob in self.peers[obj.value.node].blobs, "the ledger lists a blob that is gone"

    def check_nothing_is_left(self):
        parts = self.parts
        self.run_until(lambda: not parts.workers.all, "workers to end")
        assert not (parts.objects.all or parts.groups.live or parts.actors.living)
        assert not (parts.lineage.kept or parts.lineage.size_bytes or parts.inline.size_bytes)
        assert not (parts.tasks.children or parts.surveys.open)
        for node in parts.nodes.living.values():
            assert node.pool.resources.free == node.pool.resources.total
            assert not self.peers[node.number].blobs, "a store has leaked"
        self.run_until(lambda: not any(n.node_type for n in parts.nodes.living.values()), "scaling")


def simulate(seed):
    try:
        world = World(seed)
        with checked_transitions(world.transitions):
            world.run()
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.simulation.world {seed} 1")
        raise
    return world


if __name__ == "__main__":
    first, count, World.check_every = map(int, [*sys.argv[1:], 1][:3])
    for each in range(first, first + count):
        simulate(each)
    print(f"{count} seeds passed")
