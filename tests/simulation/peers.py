"""Stand-ins for drivers, workers and nodes. They speak the real messages to the real ledger."""

import itertools
from collections import deque

import msgspec

from tidegate.embedded import wire
from tidegate.engine.specs import (
    STREAMING,
    ActorSpec,
    GroupSpec,
    Needs,
    Placement,
    TaskSpec,
    to_demand,
)

DEMANDS = [{"CPU": 1}] * 4 + [{"CPU": 0.5}, {"CPU": 2}, {}, {"GPU": 0.5}, {"CPU": 1, "GPU": 1}]
RAISED = wire.Failure("RayTaskError")
STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]


class Peer:
    def __init__(self, world, number):
        self.world, self.number, self.random = world, number, world.random
        self.inbox, self.outbox = deque(), deque()
        self.alive = True

    def can_work(self):
        return False


class Node(Peer):
    def __init__(self, world, number):
        super().__init__(world, number)
        self.blobs = set()
        self.outbox.append(wire.Attach(number, number, wire.Descriptor(number, 0, 0)))

    def receive(self, order):
        peers = self.world.peers
        if isinstance(order, wire.Spawn):
            kind = msgspec.msgpack.decode(order.kind, type=wire.WorkerKind)
            peers[order.worker] = Worker(self.world, order.worker, self, kind)
        elif isinstance(order, wire.Kill) and order.number in peers:
            peers[order.number].die(-9)
        elif isinstance(order, wire.Free):
            self.blobs.difference_update(order.blobs)
        elif isinstance(order, wire.Pull):
            blob, source = order.source.blob, peers.get(order.source.node)
            if blob in self.blobs or (source and source.alive and blob in source.blobs):
                self.blobs.add(blob)
                self.outbox.append(wire.Copied(blob, order.keep))
            else:
                self.outbox.append(wire.CopyFailed(blob, order.source.node, None))

    def workers(self):
        return [p for p in self.world.peers.values() if isinstance(p, Worker) and p.node is self]

    def die(self):
        self.alive = False
        for worker in self.workers():
            worker.alive = False
        self.outbox.append(wire.Closed())


class Client(Peer):
    def __init__(self, world, number, node):
        super().__init__(world, number)
        self.node = node
        self.ids = itertools.count((number << wire.COUNTER_BITS) + 1)
        self.held = {}
        """Values by id; None until they come."""
        self.written = []
        self.requests = {}

    def new_id(self):
        first = next(self.ids)
        next(self.ids)  # For a second result.
        return first

    def value(self):
        if self.random.random() < 0.6:
            return b"small"
        self.written.append(self.new_id())
        self.node.blobs.add(self.written[-1])
        return wire.Stored(self.written[-1], 1000, self.node.number)

    def some_held(self, most):
        return self.random.sample(
            list(self.held), min(len(self.held), self.random.randint(0, most))
        )

    def define(self, spec):
        code, template = self.new_id(), self.new_id()
        self.outbox += [wire.Share(code, b"code", []), wire.Define(template, code, spec, b"")]
        self.outbox.append(wire.Release([code]))
        return template

    def submit(self, template, returns, parent=0, deps=None):
        task, deps = self.new_id(), deps or self.some_held(2)
        self.outbox.append(wire.Submit(task, template, b"", deps, self.some_held(1), parent))
        self.held.update(dict.fromkeys(range(task, task + abs(returns))))
        return task

    def localize(self, key):
        request = self.new_id()
        self.requests[request] = key
        self.outbox.append(wire.Localize(request, key))

    def receive(self, message):
        if isinstance(message, wire.Result | wire.Yielded):
            self.world.observe(self, message.value)
            if message.id in self.held or isinstance(message, wire.Yielded):
                self.held[message.id] = message.value
        elif isinstance(message, wire.Reply) and self.requests.pop(message.request, None):
            self.last_reply = msgspec.msgpack.decode(message.body, type=wire.Value)
            self.world.observe(self, self.last_reply)

    def leave(self):
        self.alive = False
        self.outbox.append(wire.Closed())
        self.node.outbox.append(wire.Unclaimed(self.number, self.written))


class Worker(Client):
    def __init__(self, world, number, node, kind):
        super().__init__(world, number, node)
        self.kind = kind
        self.tickets, self.runs, self.templates = deque(), deque(), {}
        self.running = None
        self.results = {}
        """Those of the last task, if it had no error."""
        self.retiring = self.waiting = False
        self.outbox.append(wire.Attach(number, number, None))

    def receive(self, message):
        super().receive(message)
        self.waiting = False
        if isinstance(message, wire.Load):
            self.templates[message.id] = message.spec
        elif isinstance(message, wire.Run):
            self.runs.append(message)
        elif isinstance(message, wire.StartActor):
            self.outbox.append(wire.ActorStarted(None))
        elif isinstance(message, wire.Retire):
            self.retiring = True

    def can_work(self):
        return not self.waiting and bool(self.running or self.runs or self.retiring)

    def work(self):
        if self.running is not None:
            self.waiting = next(self.running, "done") == "waiting"
            return
        if not self.runs:
            self.die(0)
            return
        run = self.runs.popleft()
        if self.tickets and self.tickets[0] == run.ticket:
            self.tickets.popleft()
            self.running = self.execute(run, self.templates[run.template])

    def execute(self, run, spec):
        chance = self.random.random
        self.last_reply = None
        for key, value in zip(run.deps, run.values, strict=True):
            if run.follows and value is None and (value := self.results.get(key)) is None:
                self.give_back(run)
                return
            if value is None or (
                isinstance(value, wire.Stored) and value.blob not in self.node.blobs
            ):
                self.localize(key)
                self.outbox.append(wire.Blocked(True))
                while self.requests:
                    yield "waiting"
                self.outbox.append(wire.Blocked(False))
                if self.last_reply == wire.ARGUMENT_LOST:
                    self.give_back(run)
                    return
        self.world.started[run.id] += 1
        assert spec.max_retries or self.world.started[run.id] == 1, "max_retries=0 ran twice"
        if not spec.needs.placement and "GPU" not in dict(spec.needs.demand) and chance() < 0.1:
            template = self.define(TaskSpec("child", Needs(to_demand({"CPU": 1}))))
            self.submit(template, 1, run.id)
            self.outbox.append(wire.Release([template]))
        if self.held:
            self.outbox.append(wire.Blocked(True))
            while None in self.held.values():
                yield "waiting"
            self.outbox.append(wire.Blocked(False))
        for index in range(3 if spec.num_returns == STREAMING else 0):
            yield
            self.outbox.append(wire.Yielded(run.id, index, self.new_id(), self.value(), []))
        failed = chance() < 0.05
        values = [RAISED if failed else self.value() for _ in range(abs(spec.num_returns))]
        self.results = {} if failed else dict(enumerate(values, run.id))
        retry = failed and chance() < 0.5
        yield
        contained = [list(self.held) for _ in values]
        duration_s = self.random.choice([1e-5, 1e-5, 0.1])
        self.outbox.append(wire.Done(run.ticket, values, contained, retry, 0.0, duration_s))
        self.outbox.append(wire.Release(list(self.held)))
        self.held, self.running = {}, None

    def give_back(self, run):
        self.outbox.append(wire.GaveBack(run.ticket))
        self.running = None

    def die(self, status):
        if self.alive:
            self.leave()
            self.node.outbox.append(wire.Exited(self.number, status))


class Driver(Client):
    def __init__(self, world, number, node):
        super().__init__(world, number, node)
        self.templates, self.actors, self.groups = {}, [], {}

    def needs(self):
        random, to_hex = self.random, self.world.ledger.hex
        demand, placement = to_demand(random.choice(DEMANDS)), None
        if self.groups and random.random() < 0.3:
            group = random.choice(list(self.groups))
            placement = Placement(group_id=to_hex(group), bundle_index=random.choice([-1, 0]))
            demand = self.groups[group][0] if random.random() < 0.8 else demand
        elif random.random() < 0.2:
            node = to_hex(random.choice(self.world.nodes()).number)
            placement = random.choice([Placement(spread=True), Placement(node_id=node, soft=True)])
        return Needs(demand, placement)

    def act(self):
        actions = [self.burst] * 6 + [self.drop] * 3 + [self.put, self.read, self.cancel]
        self.random.choice(
            [*actions, self.add_actor, self.end_actor, self.add_group, self.end_group]
        )()

    def burst(self):
        random = self.random
        if not self.templates or random.random() < 0.3:
            returns, retries = random.choice([1, 1, 1, 2, 0, STREAMING]), random.choice([0, 3, -1])
            spec = TaskSpec("task", self.needs(), returns, retries, random.choice([0, 0, 0, 2]))
            self.templates[self.define(spec)] = returns
        template = random.choice(list(self.templates))
        returns, chained, deps = self.templates[template], random.random() < 0.3, None
        for _ in range(random.choice([1, 1, 2, 12])):
            task = self.submit(template, returns, deps=deps)
            deps = list(range(task, task + returns)) if chained else None

    def put(self):
        key, value = self.new_id(), self.value()
        self.outbox.append(wire.Share(key, value, self.some_held(1)))
        self.held[key] = value

    def drop(self):
        keys = [key for key in self.some_held(10) if key not in self.requests.values()]
        for key in keys:
            del self.held[key]
        self.outbox.append(wire.Release(keys))

    def read(self):
        for key in self.some_held(2):
            self.localize(key)

    def cancel(self):
        for key in self.some_held(1):
            self.outbox.append(wire.Cancel(key, self.random.random() < 0.5, True))

    def add_actor(self):
        code, actor = self.new_id(), self.new_id()
        spec = ActorSpec("Actor", self.needs(), max_restarts=self.random.choice([0, 1, -1]))
        create = wire.CreateActor(0, actor, code, spec, b"", b"", self.some_held(1), [])
        self.outbox += [wire.Share(code, b"code", []), create, wire.Release([code])]
        self.outbox.append(wire.WatchActor(actor))
        self.actors.append(actor)

    def end_actor(self):
        if self.actors:
            actor = self.actors.pop(self.random.randrange(len(self.actors)))
            if self.random.random() < 0.5:
                self.outbox.append(wire.KillActor(0, actor, self.random.random() < 0.5))
            self.outbox.append(wire.Release([actor]))

    def add_group(self):
        random, group, ready = self.random, self.new_id(), self.new_id()
        shapes = [demand for demand in DEMANDS if demand]
        bundles = tuple(to_demand(random.choice(shapes)) for _ in range(random.randint(1, 3)))
        self.groups[group], self.held[ready] = bundles, None
        self.outbox.append(
            wire.CreateGroup(0, group, GroupSpec(bundles, random.choice(STRATEGIES)))
        )
        self.outbox.append(wire.AwaitGroup(ready, group, b"ready"))

    def end_group(self):
        if self.groups:
            group = self.random.choice(list(self.groups))
            del self.groups[group]
            self.outbox.append(wire.RemoveGroup(group))
