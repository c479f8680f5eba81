"""Actors with a `checkpoint_dir`."""

import asyncio
import os
import random
import signal
import sys
import threading
import time

import pytest

import tidegate as tg
from tests.support import eventually, printed
from tidegate.engine import current
from tidegate.exceptions import ActorDiedError, ActorUnavailableError

pytestmark = pytest.mark.one_session


def die():
    if current.is_inline():
        sys.exit(1)
    os.kill(os.getpid(), signal.SIGKILL)


def die_once(flag):
    if not flag.lines():
        flag.set()
        die()


class Tally:
    def __init__(self, start=0):
        self.seen = [start]

    def add(self, number, then=None):
        self.seen.append(number)
        if then is not None:
            then()
        return len(self.seen)

    def read(self):
        return self.seen

    def keep(self, make):
        self.seen.append(make())

    def spell(self, count):
        for number in range(count):
            self.seen.append(number)
            yield number

    def draw(self, seed=None):
        if seed is not None:
            random.seed(seed)
        return random.random()

    def stop(self):
        self.seen.append("stopped")
        tg.actor.exit_actor()


def start(folder, *args, cls=Tally, **options):
    return tg.remote(cls).options(checkpoint_dir=folder, **options).remote(*args)


def restart(actor):
    with pytest.raises(ActorUnavailableError):
        tg.get(actor.add.options(max_task_retries=0).remote("lost", die))


def test_each_call_counts_once_in_its_order_over_deaths(tmp_path, flag):
    tally, first, second = start(tmp_path), flag(), flag()
    fatal = {20: lambda: die_once(first), 70: lambda: die_once(second)}
    replies = [tally.add.remote(number, fatal.get(number)) for number in range(1, 100)]
    assert tg.get(replies) == list(range(2, 101))
    assert tg.get(tally.read.remote()) == list(range(100))
    assert first.lines() == second.lines() == ["set"]


class KillsItsSender:
    """Its second pickling is the engine's, which comes after the save."""

    def __init__(self, flag):
        self.flag = flag

    def __reduce__(self):
        self.flag.set()
        if len(self.flag.lines()) == 2:
            die()
        return str, ("the reply",)


def test_a_call_that_was_saved_but_not_answered_gives_its_saved_reply(tmp_path, flag):
    def add(tally, pickled):
        tally.seen.append(1)
        return KillsItsSender(pickled)

    tally, pickled = start(tmp_path), flag()
    assert tg.get(tally.__ray_call__.remote(add, pickled)) == "the reply"
    assert tg.get(tally.read.remote()) == [0, 1]
    assert len(pickled.lines()) == 2


def test_a_call_that_always_kills_its_actor_fails_alone(tmp_path):
    tally = start(tmp_path, max_task_retries=1)
    before, fatal, after = tally.add.remote(1), tally.add.remote(2, die), tally.add.remote(3)
    with pytest.raises(ActorUnavailableError, match=r"each of the 2 tries of this call of add\(\)"):
        tg.get(fatal)
    assert tg.get([before, after, tally.read.remote()]) == [2, 3, [0, 1, 3]]


@pytest.mark.not_on_ray
def test_errors_generators_and_the_global_generator_are_as_without_a_death(tmp_path):
    tally, own = start(tmp_path), random.Random(5)
    with pytest.raises(ZeroDivisionError):
        tg.get(tally.add.options(retry_exceptions=True).remote("try", lambda: 1 / 0))
    assert tg.get(list(tally.spell.remote(2))) == [0, 1]
    assert tg.get(tally.draw.remote(5)) == own.random()
    restart(tally)
    assert tg.get(tally.read.remote()) == [0, *["try"] * 4, 0, 1]
    assert tg.get(tally.draw.remote()) == own.random()


def test_a_call_whose_state_cannot_be_saved_is_undone(tmp_path):
    tally = start(tmp_path)
    tally.add.remote(1)
    with pytest.raises(TypeError, match=r"undone.*self.seen\[2\] is a _thread.lock"):
        tg.get(tally.keep.remote(threading.Lock))
    with pytest.raises(TypeError, match="keep its value"):
        tg.get(tally.keep.remote(lambda: tg.put(1)))
    assert tg.get([tally.add.remote(2), tally.read.remote()]) == [3, [0, 1, 2]]


@pytest.mark.not_on_ray
def test_a_name_has_one_state_which_other_arguments_or_code_do_not_get(tmp_path):
    def end(actor):
        with pytest.raises(ActorDiedError):
            tg.get(actor.stop.remote())
        eventually(lambda: "kept" not in tg.util.list_named_actors())

    end(start(tmp_path, 7, name="kept"))
    again = start(tmp_path, 7, name="kept")
    assert tg.get(again.read.remote()) == [7, "stopped"]
    end(again)
    edited = type("Tally", (Tally,), {"limit": 1})
    for options, why in ({}, "other arguments"), ({"cls": edited}, "other code"):
        with pytest.raises(ActorDiedError, match=f"{why}.*delete that folder"):
            tg.get(start(tmp_path, 8, name="kept", **options).read.remote())
        eventually(lambda: "kept" not in tg.util.list_named_actors())


def test_handles_in_a_state_work_after_a_restart(tmp_path):
    other, third = (tg.remote(Tally).remote(start) for start in "ab")
    tally = start(tmp_path, other)
    tally.add.remote(third)
    restart(tally)
    handles = tg.get(tally.read.remote())
    assert tg.get([each.read.remote() for each in handles]) == [["a"], ["b"]]


def test_an_actor_ends_once_no_saved_state_has_its_handle(tmp_path):
    def replace(tally, make):
        tally.seen = [make()]

    def in_its_state(tally):
        return tg.get(tally.seen[-1].read.remote())

    tally = start(tmp_path)
    tg.get(tally.add.remote(tg.remote(Tally).options(name="held").remote("a")))
    with pytest.raises(TypeError, match="undone"):
        tg.get(tally.__ray_call__.remote(replace, lambda: threading.Lock()))
    assert tg.get(tally.__ray_call__.remote(in_its_state)) == ["a"]
    tg.get(tally.__ray_call__.remote(replace, list))
    eventually(lambda: "held" not in tg.util.list_named_actors())


class Overlapping:
    def __init__(self):
        self.begun, self.ended = [], []

    def read(self):
        return sorted(self.begun), sorted(self.ended)


class Awaiting(Overlapping):
    async def add(self, number, then):
        self.begun.append(number)
        await asyncio.sleep(number % 5 / 1000)
        then()
        self.ended.append(number)


class Threaded(Overlapping):
    def add(self, number, then):
        self.begun.append(number)
        time.sleep(number % 5 / 1000)
        then()
        self.ended.append(number)


@pytest.mark.parametrize("cls", [Awaiting, pytest.param(Threaded, marks=pytest.mark.not_on_ray)])
def test_no_save_counts_half_of_an_overlapping_call(tmp_path, cls):
    actor = start(tmp_path, cls=cls, max_concurrency=4, max_task_retries=1)
    calls = [actor.add.remote(number, die if number == 13 else int) for number in range(40)]
    with pytest.raises(ActorUnavailableError):
        tg.get(calls.pop(13))
    tg.get(calls)
    others = [number for number in range(40) if number != 13]
    assert tg.get(actor.read.remote()) == (others, others)


@pytest.mark.not_on_ray
def test_a_restart_between_timed_saves_says_how_many_calls_it_lost(tmp_path, capfd):
    tally = start(tmp_path, checkpoint_every_s=3600)
    tg.get([tally.add.remote(1), tally.__ray_ready__.remote()])
    tg.get([tally.add.remote(number) for number in (2, 3, 4)])
    tg.kill(tally, no_restart=False)
    assert tg.get(tally.read.remote()) == [0, 1]
    assert "state is gone" not in printed(capfd, "has lost the 3 calls since")


def test_bad_options_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Give checkpoint_dir= too"):
        tg.remote(checkpoint_every_s=1)(Tally)
    with pytest.raises(TypeError, match="checkpoint_dir must be the path of a folder"):
        tg.remote(checkpoint_dir=True)(Tally)
    with pytest.raises(ValueError, match="checkpoint_every_s must be 0 or more"):
        tg.remote(checkpoint_dir=tmp_path, checkpoint_every_s=-1)(Tally)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="checkpoint_dir of Tally cannot be made"):
        start(tmp_path / "file")
