"""A stand-in for a user's program, which does a little of everything at random."""

from typing import get_args

import msgspec

from tests.simulation.peers import Client
from tidegate.embedded import wire
from tidegate.engine.records import Section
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
STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]


class Driver(Client):
    def __init__(self, world, number, node):
        super().__init__(world, number, node)
        self.templates, self.actors, self.groups = {}, [], {}

    def demand(self, choices):
        random = self.random
        amounts = dict(random.choice(choices))
        if random.random() < 0.3:
            amounts["memory"] = random.randint(1, 900)
        if amounts.get("CPU") == 0.5 and random.random() < 0.5:
            amounts["CPU"] = random.uniform(0.3, 0.9)
        return to_demand(amounts)

    def needs(self):
        random, to_hex = self.random, self.world.parts.ids.hex
        demand, placement = self.demand(DEMANDS), None
        if self.groups and random.random() < 0.3:
            group = random.choice(list(self.groups))
            placement = Placement(group_id=to_hex(group), bundle_index=random.choice([-1, 0]))
            demand = self.groups[group][0] if random.random() < 0.8 else demand
        elif random.random() < 0.2:
            node = to_hex(random.choice(self.world.nodes()).number)
            placement = random.choice([Placement(spread=True), Placement(node_id=node, soft=True)])
        limit, priority = random.choice([None] * 5 + [1 << 20]), random.choice([0] * 9 + [-1, 1, 2])
        return Needs(demand, placement, max_memory_bytes=limit, priority=priority)

    def act(self):
        actions = [self.burst] * 6 + [self.drop] * 3 + [self.put, self.read, self.cancel]
        actions += [self.add_actor, self.end_actor, self.add_group, self.end_group]
        rare = [self.call_actor, self.look, self.redefine, self.gather, self.sweep, self.pipeline]
        self.random.choice([*actions, *self.random.sample(rare, 3)])()

    def burst(self):
        random = self.random
        if not self.templates or random.random() < 0.3:
            returns, retries = random.choice([1, 1, 1, 2, 0, STREAMING]), random.choice([0, 3, -1])
            max_calls = random.choice([0, 0, 0, 2])
            run_ahead = random.choice([-1, 1]) if returns == STREAMING else -1
            spec = TaskSpec("task", self.needs(), returns, retries, max_calls, run_ahead)
            if returns == 1 and random.random() < 0.2:
                spec = msgspec.structs.replace(spec, is_dynamic=True)
            if random.random() < 0.2:
                spec = msgspec.structs.replace(spec, retry_backoff_s=0.01)
            self.templates[self.define(spec)] = returns
        template = random.choice(list(self.templates))
        returns, chained, deps = self.templates[template], random.random() < 0.3, None
        for _ in range(random.choice([1, 1, 2, 12])):
            task = self.submit(template, returns, deps=deps)
            deps = list(range(task, task + returns)) if chained else None

    def submit_once(self, spec, deps=None):
        template = self.define(spec)
        task = self.submit(template, 1, deps=deps)
        self.outbox.append(wire.Release([template]))
        return task

    def sweep(self):
        """Tasks that differ only in their memory."""
        for _ in range(8):
            demand = to_demand({"CPU": 0.5, "memory": self.random.randint(1, 900)})
            self.submit_once(TaskSpec("sized", Needs(demand)))

    def gather(self):
        """A task whose small arguments add up to more than one message should carry."""
        self.submit_once(TaskSpec("gather", Needs(to_demand({"CPU": 1}))), self.some_held(3) * 50)

    def pipeline(self):
        produce, consume = (self.define(TaskSpec(name, self.needs())) for name in "pc")
        for _ in range(5):
            made = self.submit(produce, 1)
            self.submit(consume, 1, deps=[made])
            del self.held[made]
            self.outbox.append(wire.Release([made]))
        self.outbox.append(wire.Release([produce, consume]))

    def redefine(self):
        self.outbox.append(wire.Release(list(self.templates)))
        self.templates.clear()

    def look(self):
        self.outbox.append(wire.Inspect(self.new_id(), list(get_args(Section)), 5))
        self.outbox.append(wire.Explain(self.new_id(), self.random.choice([None, *self.held])))
        self.outbox.append(wire.RequestResources(0, [self.demand(DEMANDS)]))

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
        random = self.random
        spec = ActorSpec(
            random.choice(["Actor"] * 5 + ["Raises", "Crashes"]),
            self.needs(),
            name=random.choice([None, str(actor)]),
            detached=random.random() < 0.2,
            max_restarts=random.choice([0, 1, -1]),
        )
        deps = self.some_held(1) * random.choice([1, 1, 50])
        create = wire.CreateActor(0, actor, code, spec, b"", self.inline(), deps, [])
        self.outbox += [wire.Share(code, b"code", [], True), create, wire.Release([code])]
        self.outbox.append(wire.WatchActor(actor))
        self.actors.append(actor)
        if spec.detached:
            self.world.detached.append(actor)

    def call_actor(self):
        """Share the result of a call before its answer, which the actor may publish first."""
        key, actors = self.new_id(), [w for w in self.world.workers() if w.actor]
        self.outbox += [wire.Share(key, None, []), wire.Resolve(key, b"answer")]
        self.held[key] = b"answer"
        if actors:
            actor = self.random.choice(actors)
            actor.outbox.append(wire.Publish(self.new_id(), [actor.value()], None, False))

    def end_actor(self):
        if self.actors:
            actor = self.actors.pop(self.random.randrange(len(self.actors)))
            if self.random.random() < 0.5:
                self.outbox.append(wire.KillActor(0, actor, self.random.random() < 0.5))
            self.outbox.append(wire.Release([actor]))

    def add_group(self):
        random, group, ready = self.random, self.new_id(), self.new_id()
        shapes = [demand for demand in DEMANDS if demand]
        bundles = tuple(self.demand(shapes) for _ in range(random.randint(1, 3)))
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
