"""Kills actors with a checkpoint at random. `make chaos` does so FAULTS times."""

import os
import random
import time

import psutil
import pytest

import tidegate as tg
from tests.support import marked_processes

SEED, KILLS = int(os.environ.get("SEED", "0")), int(os.environ.get("FAULTS", "40"))
ACTORS, BATCH = 8, 100


class Walk:
    def __init__(self, seed):
        self.random, self.place, self.steps = random.Random(seed), 0.0, 0

    def step(self, push):
        self.place, self.steps = self.place * 0.99 + push * self.random.random(), self.steps + 1
        return self.steps, self.place


@pytest.mark.timeout(120 + KILLS)
def test_random_kills_give_the_clean_runs_replies(embedded, tmp_path):
    rng, kills = random.Random(SEED), set()
    remote = tg.remote(checkpoint_dir=tmp_path, max_task_retries=-1)(Walk)
    pairs = [(remote.remote(seed), Walk(seed)) for seed in range(ACTORS)]
    while len(kills) < KILLS:
        victims = [each for each in marked_processes("tg:Walk") if each not in kills]
        pushes = [rng.random() for _ in range(BATCH)]
        calls = [actor.step.remote(push) for push in pushes for actor, _ in pairs]
        for victim in rng.sample(victims, min(len(victims), KILLS - len(kills), ACTORS // 2)):
            time.sleep(rng.uniform(0, 0.002))
            try:
                victim.kill()
            except psutil.NoSuchProcess:
                continue
            kills.add(victim)
        assert tg.get(calls) == [plain.step(push) for push in pushes for _, plain in pairs]
    assert sum(actor.restarts for actor in tg.state.snapshot("actors").actors) == KILLS
    print(f"{KILLS} kills in {ACTORS * pairs[0][1].steps:,} calls")
