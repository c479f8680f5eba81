"""Who is blamed for a death, and what becomes of work whose process or reader has gone."""

import pytest

from tests.simulation.script import MIB, ONE_CPU, Script
from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.engine.specs import STREAMING, Needs

LIMITED = Needs(ONE_CPU.demand, max_memory_bytes=100 * MIB)


def stop_for_memory(script, worker, how):
    if how == "pressure":
        script.say(script.node, wire.Pressure(True, {worker: 200 * MIB}, 1, 1))
        script.say(script.node, wire.Pressure(False, {}, 0, 1))
    script.exit(worker, 200 * MIB if how == "max_memory" else None)


@pytest.mark.parametrize("how", ["max_memory", "pressure"])
def test_task_stopped_among_leftovers_runs_once_more_on_a_clean_worker(how):
    script = Script(CPU=1)
    task = script.submit(script.define(LIMITED, max_retries=1))
    for is_second_try in (False, True):
        [(worker, run)] = script.take(wire.Run)
        assert run.needs_clean_worker == is_second_try
        assert script.parts.tasks.unfinished[task].retries_left == 1
        script.say(worker, wire.Leftovers(50 * MIB))
        stop_for_memory(script, worker, how)
    [(_, result)] = script.take(wire.Result)
    assert result.value.kind == "OutOfMemoryError"


@pytest.mark.parametrize("how", ["max_memory", "pressure"])
@pytest.mark.parametrize(("max_retries", "sizes"), [(0, [MIB]), (3, []), (3, [MIB, 0])])
def test_task_is_not_excused_without_leftovers_or_retries(how, max_retries, sizes):
    script = Script(CPU=1)
    script.submit(script.define(LIMITED, max_retries=max_retries))
    [(worker, _)] = script.take(wire.Run)
    script.say(worker, *map(wire.Leftovers, sizes))
    stop_for_memory(script, worker, how)
    [(_, result)] = script.take(wire.Result)
    assert result.value.kind == "OutOfMemoryError"


def test_worker_with_leftovers_gives_a_last_try_back_and_retires():
    script = Script(CPU=1)
    definition = script.define(LIMITED, max_retries=0)
    first, _ = script.submit(definition), script.submit(definition)
    [(worker, run)] = script.take(wire.Run)
    assert run.needs_clean_worker
    script.say(worker, wire.GaveBack(run.ticket, has_leftovers=True))
    assert [receiver for receiver, _ in script.take(wire.Retire)] == [worker]
    [(other, run)] = script.take(wire.Run)
    assert (run.id, run.needs_clean_worker, other != worker) == (first, True, True)


def test_warning_from_a_node_names_what_the_worker_runs():
    script = Script(CPU=1)
    script.submit(script.define())
    script.create_actor()
    for worker, _ in script.take(wire.Run) + script.take(wire.StartActor):
        script.say(script.node, wire.WorkerWarning(worker, "maps too much."))
    assert script.warnings() == [f"{x} (pid 12) maps too much." for x in ("Task f", "Actor A")]


def crash(script, lived_s=0.0):
    """Let the actor start and die. Return how long it is until it starts again."""
    [(worker, _)] = script.take(wire.StartActor)
    script.say(worker, wire.ActorStarted(None))
    script.wait(lived_s)
    script.exit(worker)
    died_at = script.now
    while not script.heard[wire.StartActor]:
        script.wait(0.05)
    return script.now - died_at


def test_crash_loop_backs_off_up_to_a_cap_and_a_long_life_ends_it():
    script = Script(CPU=1)
    actor = script.create_actor(max_restarts=-1)
    delays = [crash(script) for _ in range(15)]
    growing = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4]
    assert delays == pytest.approx([0] * 5 + growing + [10] * 3, abs=0.051)
    assert [crash(script, lived_s=11), crash(script)] == [0, 0]
    [warning] = script.warnings()
    assert "6 times in a row" in warning and "SIGKILL" in warning
    explanation = " ".join(script.parts.explainer.about(actor))
    assert "restarted 17 times" in explanation and "SIGKILL" in explanation


def test_restarts_by_kill_never_back_off():
    script = Script(CPU=1)
    actor = script.create_actor(max_restarts=-1)
    for _ in range(20):
        [(worker, _)] = script.take(wire.StartActor)
        script.say(script.driver, wire.KillActor(0, actor, no_restart=False))
        script.exit(worker)
    assert script.warnings() == []


def test_actor_that_is_ended_while_it_backs_off_stays_dead():
    script = Script(CPU=1)
    actor = script.create_actor(max_restarts=-1)
    for _ in range(6):
        script.exit(script.take(wire.StartActor)[0][0])
    assert "starts again in 0.1 s" in " ".join(script.parts.explainer.about(actor))
    script.release(actor)
    script.wait(1)
    assert not script.take(wire.StartActor) and not script.parts.actors.living


@pytest.mark.parametrize("end_is_shared", [False, True])
def test_generator_is_abandoned_once_nobody_can_read_it(end_is_shared):
    script = Script(CPU=2)
    script.submit(script.define())
    [(reader, _)] = script.take(wire.Run)
    generator, stream = script.define(num_returns=STREAMING, run_ahead=1), next(script.ids)
    script.say(reader, wire.Submit(stream, generator, b"", [], [], 0))
    if end_is_shared:
        script.say(script.driver, wire.Hold(stream))
    script.say(reader, wire.Closed())
    if end_is_shared:
        assert [told.count for _, told in script.take(wire.Consumed)] == [wire.UNBOUNDED]
        script.release(stream)
    assert [told.count for _, told in script.take(wire.Consumed)] == [wire.ABANDONED]


def test_actor_takes_no_resources_while_a_lost_argument_is_made_again():
    script = Script(CPU=1)
    made = script.submit(script.define())
    script.finish(made, value := script.stored())
    busy = script.submit(script.define())
    script.create_actor([made], needs=ONE_CPU)
    script.say(script.node, wire.CopyGone(value.blob, "lost"))
    script.finish(busy)
    assert not script.take(wire.StartActor)
    script.finish(made, value := script.stored())
    assert [start.values for _, start in script.take(wire.StartActor)] == [[value]]


def test_cancelled_and_superseded_timers_are_gone():
    clock, ran = Clock(0.0), []
    for key in range(100):
        clock.at(50.0 + key, lambda: ran.append("superseded"), key)
        clock.at(5.0 + key, lambda key=key: ran.append(key), key)
    for key in range(99):
        clock.cancel(key)
    assert (len(clock), clock.next_due) == (1, 104.0)
    clock.run_next()
    assert (ran, len(clock)) == ([99], 0)
