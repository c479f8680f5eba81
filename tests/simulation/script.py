"""A ledger with one driver, for tests that say each event themselves."""

import itertools
from collections import defaultdict

from tests.simulation.invariants import validate
from tests.simulation.world import JOB
from tidegate.embedded import wire
from tidegate.embedded.ledger.core import Ledger
from tidegate.engine.specs import ActorSpec, Needs, TaskSpec, to_demand

MIB = 1 << 20
NOTHING, ONE_CPU = Needs(), Needs(to_demand({"CPU": 1}))


def node_config(**amounts):
    return wire.NodeConfig(to_demand(amounts), (), 50 * MIB, None, {}, "")


class Script:
    """Nodes and workers start at once. All else that the ledger says piles up in `heard`."""

    def __init__(self, scaling=None, validating=True, **amounts):
        config = wire.ClusterConfig("", "", node_config(**amounts), scaling, 1e9, 1000)
        self.ledger, self.now, self.validating = Ledger("00", config, 0.0), 0.0, validating
        self.parts, self.heard = self.ledger.parts, defaultdict(list)
        self.ids = itertools.count(1 << 40, 2)
        self.has_slow_workers = False
        """If so, it is for the test to say when each attaches."""
        self.wait(0)
        self.node, self.driver = self.parts.nodes.head.number, self.join()

    def join(self, job=JOB):
        number = self.ledger.join(wire.Join("", 1, job), self.now)
        self.wait(0)
        return number

    def say(self, sender, *events):
        self.ledger.handle(sender, events, self.now)
        self.wait(0)

    def wait(self, seconds):
        until = self.now + seconds
        while True:
            commands = self.ledger.settle(self.now)
            for receiver, messages in commands.items():
                for message in messages:
                    self.obey(receiver, message)
            if not commands and self.now >= until:
                break
            if not commands:
                self.now = min(until, self.ledger.next_due)
        if self.validating:
            validate(self.ledger)

    def obey(self, receiver, message):
        handle, store = self.ledger.handle, wire.Descriptor(1, 0, 0)
        if isinstance(message, wire.LaunchNode):
            handle(message.node, [wire.Attach(message.node, 1, store)], self.now)
        elif isinstance(message, wire.Spawn) and not self.has_slow_workers:
            handle(message.worker, [wire.Attach(message.worker, 12, None)], self.now)
        elif isinstance(message, wire.TakeBack):
            worker = self.parts.workers.all[message.worker]
            handle(worker.number, [wire.TookBack(list(worker.tasks)[1:])], self.now)
        else:
            self.heard[type(message)].append((receiver, message))

    def take(self, kind):
        """Return the messages of a kind since the last call, each after its receiver."""
        return self.heard.pop(kind, [])

    def warnings(self):
        return [notice.text for _, notice in self.take(wire.Notice)]

    # What the driver does

    def put(self, value, is_code=False):
        key = next(self.ids)
        self.say(self.driver, wire.Share(key, value, [], is_code))
        return key

    def define(self, needs=ONE_CPU, code=None, **options):
        key, ours = next(self.ids), code or self.put(b"code", is_code=True)
        self.say(self.driver, wire.Define(key, ours, TaskSpec("f", needs, **options), b""))
        if code is None:
            self.release(ours)
        return key

    def submit(self, definition, deps=(), args=b""):
        key = next(self.ids)
        self.say(self.driver, wire.Submit(key, definition, args, list(deps), [], 0))
        return key

    def create_actor(self, deps=(), args=b"", needs=NOTHING, **options):
        key, code = next(self.ids), self.put(b"code", is_code=True)
        spec = ActorSpec("A", needs, **options)
        self.say(self.driver, wire.CreateActor(0, key, code, spec, b"", args, list(deps), []))
        return key

    def release(self, *keys):
        self.say(self.driver, wire.Release(list(keys)))

    # What workers do

    def stored(self, size_bytes=2 * MIB):
        return wire.Stored(next(self.ids), size_bytes, self.node)

    def running(self):
        workers = self.parts.workers.all.values()
        return [next(iter(worker.tasks.values())) for worker in workers if worker.tasks]

    def finish(self, task_id, value=b"", duration_s=1e-5, peak_bytes=0):
        worker = self.parts.tasks.unfinished[task_id].worker
        ticket = next(iter(worker.tasks))
        assert worker.tasks[ticket].id == task_id, "another task is before it in line"
        self.say(
            worker.number, wire.Done(ticket, [value], None, False, 0.0, duration_s, peak_bytes)
        )

    def exit(self, worker, used_bytes=None):
        self.say(worker, wire.Closed())
        self.say(self.node, wire.Exited(worker, -9, used_bytes))
