"""Tasks that declare no memory are admitted by what their function has needed."""

import random

import pytest

from tests.simulation.script import MIB, Script
from tidegate.embedded import wire
from tidegate.embedded.ledger.footprint import Footprint, likely_peak_bytes


def with_room(mib, cpus=4):
    script = Script(CPU=cpus)
    script.say(script.node, wire.TaskRoom(mib * MIB))
    return script


def taught(script, mib, deps=()):
    definition = script.define()
    script.finish(script.submit(definition, deps), duration_s=1.0, peak_bytes=mib * MIB)
    return definition


def running(script):
    script.wait(0.05)
    return sorted(task.id for task in script.running())


def test_as_many_run_at_once_as_have_been_seen_to_fit():
    script = with_room(1000)
    definition = taught(script, 400)
    tasks = [script.submit(definition) for _ in range(5)]
    assert running(script) == tasks[:2]
    script.finish(tasks[0], duration_s=1.0, peak_bytes=400 * MIB)
    assert running(script) == tasks[1:3]


def test_light_tasks_pass_heavy_ones_that_wait():
    script = with_room(1000)
    heavy, light = taught(script, 600), taught(script, 20)
    heavies = [script.submit(heavy) for _ in range(200)]
    lights = [script.submit(light) for _ in range(3)]
    assert running(script) == [heavies[0], *lights]


def test_task_that_was_seen_to_need_more_than_there_is_runs_alone():
    script = with_room(1000)
    definition = taught(script, 5000)
    first, second = script.submit(definition), script.submit(definition)
    assert running(script) == [first]
    script.say(script.parts.tasks.unfinished[first].worker.number, wire.Blocked(True))
    assert running(script) == [first, second], "the first may be waiting for it"


def test_stopped_task_goes_first_and_holds_its_like_back():
    script = with_room(1000, cpus=3)
    definition = script.define(max_retries=1)
    tasks = [script.submit(definition) for _ in range(6)]
    assert running(script) == tasks[:3]
    victim = script.parts.tasks.unfinished[tasks[2]].worker.number
    script.say(script.node, wire.Pressure(True, {victim: 320 * MIB}, 1, 1))
    script.exit(victim)
    script.say(script.node, wire.Pressure(False, {}, 0, 1))
    assert running(script) == tasks[:2]
    script.finish(tasks[0], duration_s=1.0, peak_bytes=450 * MIB)
    assert running(script) == tasks[1:3]


def stop_one(script, mib_by_task):
    """Report a shortage, and return the task that is stopped for it."""
    workers = {task: script.parts.tasks.unfinished[task].worker for task in mib_by_task}
    usage = {workers[task].number: mib * MIB for task, mib in mib_by_task.items()}
    script.say(script.node, wire.Pressure(True, usage, 1, 1))
    (stopped,) = (task for task, worker in workers.items() if worker.kill_reason)
    script.exit(workers[stopped].number)
    script.say(script.node, wire.Pressure(False, {}, 0, 1))
    return stopped


def test_tasks_of_a_function_take_turns_to_be_stopped_from_the_youngest():
    script = with_room(100_000, cpus=4)
    definition = script.define(max_retries=1)
    old, young, small = (script.submit(definition) for _ in range(3))
    stranger = script.submit(script.define(max_retries=1))
    held = {old: 400, young: 300, small: 100, stranger: 300}
    for expected in (young, old):
        assert running(script) == sorted(held)
        assert stop_one(script, held) == expected


def test_explain_gives_the_order_in_which_workers_would_have_been_stopped():
    script = with_room(100_000, cpus=3)
    precious, large, small = (script.submit(script.define(max_retries=n)) for n in (0, 1, 1))
    assert running(script) == [precious, large, small]
    assert stop_one(script, {precious: 400, large: 300, small: 100}) == large
    said = script.parts.explainer.explain(script.node).sentences
    assert [line.partition("held ")[2] for line in said if line[0].isdigit()] == [
        "300 MiB, and can run again.",
        "400 MiB, and would lose its work, or free little.",
        "100 MiB, and would lose its work, or free little.",
    ]


def test_only_active_task_is_not_stopped_in_place_of_a_larger_one_that_waits():
    script = with_room(100_000, cpus=2)
    definition = script.define(max_retries=1)
    waits, works = script.submit(definition), script.submit(definition)
    assert running(script) == [waits, works]
    script.say(script.parts.tasks.unfinished[waits].worker.number, wire.Blocked(True))
    assert stop_one(script, {waits: 400, works: 300}) == waits


@pytest.mark.parametrize(("had", "needs"), [(100, 150), (300, 400), (420, 420), (600, 900)])
def test_stopped_task_is_taken_to_grow_no_further_than_others_did(had, needs):
    footprint = Footprint()
    for mib in (30, 400, 30):
        footprint.add(0, mib * MIB, 1.0)
    assert footprint.need_after_stop(had * MIB) == needs * MIB


def test_need_grows_with_a_large_input():
    script = with_room(1000)
    definition = taught(script, 100, [script.put(script.stored(10 * MIB))])
    large = script.put(script.stored(40 * MIB))
    tasks = [script.submit(definition, [large]) for _ in range(4)]
    assert running(script) == tasks[:2]


def test_long_wait_for_learned_memory_is_reported_once():
    script = with_room(1000)
    definition = taught(script, 700)
    for _ in range(3):
        script.submit(definition)
    script.wait(40)
    [warning] = script.warnings()
    assert "tasks like it have taken 700 MiB" in warning


@pytest.mark.parametrize(("fixed", "slope"), [(300, 0), (0, 8), (100, 3)])
def test_footprint_finds_what_is_fixed_and_what_follows_the_input(fixed, slope):
    footprint, chance = Footprint(), random.Random(0)
    for _ in range(30):
        size = chance.randrange(10, 100) * MIB
        footprint.add(size, fixed * MIB + slope * size, chance.random())
    for size in (20, 150):
        found = likely_peak_bytes([footprint.estimate(size * MIB)])
        assert found == pytest.approx((fixed + slope * size) * MIB, rel=0.1)


def test_footprint_forgets_a_need_that_has_passed():
    footprint = Footprint()
    footprint.add(0, 1000 * MIB, 1.0)
    for _ in range(300):
        footprint.add(0, 20 * MIB, 1.0)
    assert likely_peak_bytes([footprint.estimate(0)]) < 30 * MIB


def test_no_parent_starts_while_a_child_waits_for_room():
    script = with_room(1000, cpus=2)
    child, parent = taught(script, 600), script.define()
    parents = [script.submit(parent) for _ in range(4)]
    assert running(script) == parents[:2]
    children = []
    for task in script.running():
        children.append(next(script.ids))
        submit = wire.Submit(children[-1], child, b"", [], [], task.id)
        script.say(task.worker.number, submit, wire.Blocked(True))
    assert running(script) == [*parents[:2], children[0]]


def two_running_tasks():
    """Return the script, their definition, and the tasks, the older first."""
    script = with_room(1000, cpus=2)
    definition = script.define(max_retries=1)
    script.submit(definition), script.submit(definition)
    script.wait(0.05)
    return script, definition, sorted(script.running(), key=lambda task: task.order)


def test_waiting_task_gives_way_to_the_only_running_one_unless_that_is_its_child():
    script, definition, (stranger, parent) = two_running_tasks()
    script.say(stranger.worker.number, wire.Blocked(True))
    submit = wire.Submit(next(script.ids), definition, b"", [], [], parent.id)
    script.say(parent.worker.number, submit, wire.Blocked(True))
    script.wait(0.05)
    usage = {task.worker.number: 200 * MIB for task in script.running()}
    usage[script.parts.tasks.unfinished[submit.id].worker.number] = 500 * MIB
    script.say(script.node, wire.Pressure(True, usage, 1, 1))
    assert [kill.number for _, kill in script.take(wire.Kill)] == [stranger.worker.number]


def test_one_of_two_waiting_tasks_runs_again_though_none_is_active():
    script, _, (older, younger) = two_running_tasks()
    usage = {older.worker.number: 500 * MIB, (gives_way := younger.worker.number): 200 * MIB}
    for number in usage:
        script.say(number, wire.Blocked(True))
    script.say(script.node, wire.Pressure(True, usage, 1, 1))
    assert [kill.number for _, kill in script.take(wire.Kill)] == [gives_way]
    script.say(script.node, wire.Exited(gives_way, -9))
    assert script.parts.tasks.unfinished.keys() == {older.id, younger.id}
