"""Stand-ins for workers and nodes. They speak the real messages to the real ledger."""

import itertools
from collections import deque

import msgspec

from tidegate.embedded import wire
from tidegate.engine.records import StoreRecord
from tidegate.engine.specs import STREAMING, Needs, TaskSpec, to_demand

RAISED, DISK_FULL = wire.Failure("RayTaskError"), wire.Failure("OutOfDiskError")
ASKED_FOR_CHILD = 1
LARGEST_INLINE, LARGE_CODE = bytes(wire.INLINE_BYTES), bytes(200_000)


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
        if world.may_fail(0.1):
            self.die()
        else:
            self.outbox.append(wire.Attach(number, number, wire.Descriptor(number, 0, 0)))

    def receive(self, order):
        peers = self.world.peers
        if isinstance(order, wire.Spawn):
            kind = msgspec.msgpack.decode(order.kind, type=wire.WorkerKind)
            if self.world.may_fail(0.03):
                self.outbox.append(wire.Exited(order.worker, 1))
            else:
                peers[order.worker] = Worker(self.world, order.worker, self, kind)
        elif isinstance(order, wire.Kill) and order.number in peers:
            peers[order.number].die(-9)
        elif isinstance(order, wire.Probe):
            self.outbox.append(wire.NodeReport(order.number, StoreRecord(), [], {}))
        elif isinstance(order, wire.Free):
            self.blobs.difference_update(order.blobs)
        elif isinstance(order, wire.Pull):
            blob, source = order.source.blob, peers.get(order.source.node)
            if order.keep and blob not in self.blobs and self.world.may_fail(0.2):
                self.outbox.append(wire.CopyFailed(blob, order.source.node, DISK_FULL))
            elif blob in self.blobs or (source and source.alive and blob in source.blobs):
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
        self.inline_limit = wire.INLINE_BYTES

    def new_id(self):
        first = next(self.ids)
        next(self.ids)  # For a second result.
        return first

    def inline(self):
        fits = self.inline_limit >= len(LARGEST_INLINE)
        return LARGEST_INLINE if self.random.random() < 0.25 and fits else b"small"

    def value(self):
        if self.random.random() < 0.6:
            return self.inline()
        self.written.append(self.new_id())
        self.node.blobs.add(self.written[-1])
        return wire.Stored(self.written[-1], self.random.choice([1000, 200_000]), self.node.number)

    def some_held(self, most):
        return self.random.sample(
            list(self.held), min(len(self.held), self.random.randint(0, most))
        )

    def define(self, spec):
        code, template = self.new_id(), self.new_id()
        pickled = self.random.choice([b"code", b"code", LARGE_CODE])
        captured = self.some_held(1) if self.random.random() < 0.2 else []
        self.outbox.append(wire.Share(code, pickled, captured, True))
        self.outbox += [wire.Define(template, code, spec, b""), wire.Release([code])]
        return template

    def submit(self, template, returns, parent=0, deps=None):
        task, deps = self.new_id(), deps or self.some_held(2)
        args, nested = self.inline(), self.some_held(1)
        self.outbox.append(wire.Submit(task, template, args, deps, nested, parent))
        self.held.update(dict.fromkeys(range(task, task + abs(returns))))
        return task

    def localize(self, key):
        request = self.new_id()
        self.requests[request] = key
        self.outbox.append(wire.Localize(request, key))

    syncing = None
    """The `Sync` that the head has still to answer."""

    def receive(self, message):
        if isinstance(message, wire.Reply) and message.request == self.syncing:
            self.syncing = None
        if isinstance(message, wire.Result | wire.Yielded):
            self.world.observe(self, message.value)
            if message.id in self.held or isinstance(message, wire.Yielded):
                self.held[message.id] = message.value
            if isinstance(message, wire.Yielded):
                self.outbox.append(wire.Consumed(message.stream, message.index + 1))
        elif isinstance(message, wire.Notice):
            self.world.is_warned |= "hold while they wait" in message.text
        elif isinstance(message, wire.InlineLimit):
            self.inline_limit = message.size_bytes
        elif isinstance(message, wire.Probe):
            self.outbox.append(wire.ClientReport(message.number, []))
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
        self.running = self.actor = self.answer = None
        self.consumed, self.run_bytes, self.leftover_bytes = {}, {}, 0
        self.held_beneath = []
        """The references of the tasks that wait while their children run here."""
        self.results = {}
        """Those of the last task, if it had no error."""
        self.retiring = self.waiting = False
        self.outbox.append(wire.Attach(number, number, None))

    def receive(self, message):
        super().receive(message)
        self.waiting = False
        for held in self.held_beneath:
            if isinstance(message, wire.Result) and message.id in held:
                held[message.id] = message.value
        if isinstance(message, wire.Reply) and message.request == ASKED_FOR_CHILD:
            self.answer = msgspec.msgpack.decode(message.body, type=int)
        elif isinstance(message, wire.Load):
            self.templates[message.id] = message.spec
        elif isinstance(message, wire.Run):
            self.runs.append(message)
        elif isinstance(message, wire.StartActor):
            self.start_actor(message)
        elif isinstance(message, wire.Consumed):
            self.consumed[message.stream] = message.count
        elif isinstance(message, wire.Retire):
            self.retiring = True

    def start_actor(self, start):
        name = start.spec.class_name
        if name == "Crashes" and self.world.may_fail(0.9):
            self.die(1)
        else:
            self.actor = start.id
            self.outbox.append(wire.ActorStarted(RAISED if name == "Raises" else None))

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
        if run.needs_clean_worker and self.leftover_bytes:
            self.give_back(run, has_leftovers=True)
            return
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
        if chance() < 0.05:
            self.outbox.append(wire.Imported([self.random.choice("abc")]))
        assert spec.max_retries or self.world.started[run.id] == 1, "max_retries=0 ran twice"
        # A parent keeps its GPU while it waits, so such a program could deadlock by itself.
        may_wait = not spec.needs.placement and "GPU" not in dict(spec.needs.demand)
        if may_wait and chance() < 0.1:
            template = self.define(TaskSpec("child", Needs(to_demand({"CPU": 1}))))
            self.submit(template, 1, run.id)
            self.outbox.append(wire.Release([template]))
        if may_wait and spec.num_returns == 1 and chance() < 0.08:
            yield from self.recurse(run)
        if self.held:
            self.outbox.append(wire.Blocked(True))
            self.outbox.append(wire.Stuck(next(iter(self.held)), 0))
            while None in self.held.values():
                yield "waiting"
            self.outbox.append(wire.Stuck(0, 0))
            self.outbox.append(wire.Blocked(False))
        for index in range(3 if spec.num_returns == STREAMING else 0):
            yield
            self.outbox.append(wire.Yielded(run.id, index, self.new_id(), self.value(), []))
            while 0 < spec.run_ahead <= index + 1 - self.consumed.get(run.id, 0):
                yield "waiting"
        for index in range(2 if spec.is_dynamic else 0):
            self.outbox.append(wire.Yielded(run.id, index, self.new_id(), self.value(), []))
            yield
        if spec.is_dynamic:
            self.syncing = self.new_id()
            self.outbox.append(wire.Sync(self.syncing))
            while self.syncing:
                yield "waiting"
        failed = chance() < 0.05
        values = [RAISED if failed else self.value() for _ in range(abs(spec.num_returns))]
        self.results = {} if failed else dict(enumerate(values, run.id))
        retry = failed and chance() < 0.5
        yield
        contained = [list(self.held) for _ in values]
        duration_s = self.random.choice([1e-5, 1e-5, 0.1])
        peak_bytes = self.random.randrange(1 << 30) if chance() < 0.1 else 0
        done = wire.Done(run.ticket, values, contained, retry, 0.0, duration_s, peak_bytes)
        self.outbox.append(done)
        self.outbox.append(wire.Release(list(self.held)))
        self.held, self.running = {}, None
        if chance() < 0.1:
            self.leftover_bytes = self.random.choice([0, 1 << 20])
            self.outbox.append(wire.Leftovers(self.leftover_bytes))
            self.node.outbox.append(wire.Output(self.number, self.number, "", False, ["line"]))

    def recurse(self, run):
        """Call the running function twice more, and offer to run those calls here."""
        template = self.define(self.templates[run.template])
        children = [self.submit(template, 1, run.id) for _ in range(2)]
        self.outbox.append(wire.Release([template]))
        while True:
            self.answer = None
            self.outbox.append(wire.RunChild(ASKED_FOR_CHILD, run.ticket, children))
            while self.answer is None:
                yield "waiting"
            if self.answer == 0:
                return
            while self.runs and self.runs[0].ticket <= self.answer:
                child = self.runs.popleft()
                if self.tickets and self.tickets[0] == child.ticket:
                    assert child.ticket == self.tickets.popleft() == self.answer
                    self.world.nested += 1
                    running = self.running
                    self.held_beneath.append(self.held)
                    self.held = {}
                    yield from self.execute(child, self.templates[child.template])
                    self.running, self.held = running, self.held_beneath.pop()

    def give_back(self, run, has_leftovers=False):
        self.outbox.append(wire.GaveBack(run.ticket, has_leftovers))
        self.running = None

    def die(self, status, used_bytes=None):
        if self.alive:
            self.leave()
            self.node.outbox.append(wire.Exited(self.number, status, used_bytes))
