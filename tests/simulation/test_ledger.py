import pytest

from tests.simulation.world import simulate
from tidegate.embedded.ledger.objects import Objects
from tidegate.embedded.ledger.pool import Resources
from tidegate.embedded.ledger.scheduler import Scheduler


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_invariants_hold_and_all_work_finishes(first_seed):
    for seed in range(first_seed, first_seed + 20):
        assert simulate(seed).ledger.tasks.finished_count > 0


def test_seed_replays_exactly():
    assert simulate(7).trace == simulate(7).trace != simulate(8).trace


def leak_gpus(original):
    return lambda self, demand, shares=(): original(self, demand)


def free_twice(original):
    return lambda self, objects: original(self, objects + objects[:1])


def lose_wake_ups(original):
    return lambda self, domain: None


@pytest.mark.parametrize(
    ("cls", "method", "plant"),
    [
        (Resources, "give", leak_gpus),
        (Objects, "unpin", free_twice),
        (Scheduler, "wake", lose_wake_ups),
    ],
)
def test_planted_fault_is_caught_with_its_seed(monkeypatch, cls, method, plant):
    monkeypatch.setattr(cls, method, plant(getattr(cls, method)))
    with pytest.raises((AssertionError, KeyError)) as caught:
        for seed in range(20):
            simulate(seed)
    assert f"world {seed} 1" in caught.value.__notes__[0]
