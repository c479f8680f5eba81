import gc
import sys

import pytest

from tests.simulation.world import JOB, World, simulate
from tidegate.embedded import wire
from tidegate.embedded.ledger import model
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.resources import Resources
from tidegate.embedded.ledger.scheduling.queues import Queues
from tidegate.embedded.ledger.work.actors import Actors


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_invariants_hold_and_all_work_finishes(monkeypatch, first_seed):
    monkeypatch.setattr(World, "check_every", 7 if first_seed else 1)
    for seed in range(first_seed, first_seed + 20):
        assert simulate(seed).parts.log.finished_count > 0


def test_runs_include_tasks_on_top_of_their_parents():
    assert any(simulate(seed).nested for seed in range(40))


def uncollected_records():
    """Count the records that the collector cannot free. Each one refers to its class."""
    gc.collect()
    return sum(
        map(sys.getrefcount, (model.Task, model.Obj, model.Lease, model.Worker, model.JobClient))
    )


def test_records_that_the_collector_ignores_are_freed(monkeypatch):
    monkeypatch.setattr(World, "check_every", 100)
    worlds = list(map(World, range(12)))
    before = uncollected_records()
    for world in worlds:
        world.run()
    assert uncollected_records() == before


def test_seed_replays_exactly():
    assert simulate(7).trace == simulate(7).trace != simulate(8).trace


def leak_gpus(original):
    return lambda self, demand, shares=(): original(self, demand)


def free_twice(original):
    return lambda self, objects: original(self, objects + objects[:1])


def lose_wake_ups(original):
    return lambda self, domain: None


def raise_the_dead(original):
    def end(self, actor, *args, **kwargs):
        original(self, actor, *args, **kwargs)
        actor.state = type(actor.state).ALIVE

    return end


@pytest.mark.parametrize(
    ("cls", "method", "plant"),
    [
        (Resources, "give", leak_gpus),
        (Objects, "unpin", free_twice),
        (Queues, "wake", lose_wake_ups),
        (Actors, "end", raise_the_dead),
    ],
)
def test_planted_fault_is_caught_with_its_seed(monkeypatch, cls, method, plant):
    monkeypatch.setattr(cls, method, plant(getattr(cls, method)))
    with pytest.raises((AssertionError, KeyError)) as caught:
        for seed in range(20):
            simulate(seed)
    assert f"world {seed} 1" in caught.value.__notes__[0]


def test_recent_events_name_senders_kinds_and_ids_but_no_payloads():
    world = World(0)
    driver = world.join(JOB).number
    for key in range(1, 3000):
        world.ledger.handle(driver, [wire.Share(key, b"secret", []), wire.Release([key])], 2.5)
    lines = world.ledger.recent_events()
    assert len(lines) == 1000
    assert lines[-2:] == [
        f"2.500000 from {driver:#x}: Share id=0xbb7",
        f"2.500000 from {driver:#x}: Release",
    ]


def test_new_events_are_handed_out_once():
    world = World(1)
    ask = wire.RequestResources(0, [(("CPU", 1),)])
    world.ledger.handle(world.join(JOB).number, [ask] * 5000, 1.0)
    events = world.ledger.take_new_events()
    assert len(events) == 1000
    assert (events[0].kind, "no autoscaler" in events[0].message) == ("warning", True)
    assert world.ledger.take_new_events() == []
