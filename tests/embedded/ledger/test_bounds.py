"""What the ledger holds and sends is bounded in bytes."""

import pytest

from tests.simulation.script import MIB, Script
from tidegate.embedded import wire

PART = bytes(100_000)


@pytest.mark.parametrize("kind", [wire.Run, wire.StartActor])
def test_call_leaves_out_the_values_that_do_not_fit(kind):
    script = Script(CPU=1)
    deps = [script.put(PART)] * 100 + [script.put(b"small")]
    script.submit(script.define(), deps) if kind is wire.Run else script.create_actor(deps)
    [(worker, call)] = script.take(kind)
    assert call.values == [PART] * 41 + [None] * 59 + [b"small"]
    script.take(wire.Reply)
    script.say(worker, wire.Localize(1, deps[50]))
    assert script.take(wire.Reply) == [(worker, wire.Reply(1, wire.encode(PART)))]


def warm_up(script, definition):
    for _ in range(20):
        script.finish(script.submit(definition))
    script.take(wire.Run)


@pytest.mark.parametrize(("parts", "follows"), [(1, True), (100, False)])
def test_task_with_values_left_out_never_follows(parts, follows):
    script = Script(CPU=1)
    warm_up(script, definition := script.define())
    first = script.submit(definition)
    script.submit(definition, [first, *[script.put(PART)] * parts])
    script.finish(first)
    assert [run.follows for _, run in script.take(wire.Run)] == [False, follows]


@pytest.mark.parametrize("weight", ["none", "args", "values", "code"])
def test_line_is_bounded_in_bytes(weight):
    script = Script(CPU=1)
    warm_up(script, definition := script.define())
    deps = [script.put(PART)] * (weight == "values")
    for _ in range(100):
        if weight == "code":
            definition = script.define(code=script.put(bytes(2 * MIB), is_code=True))
        script.submit(definition, deps, PART if weight == "args" else b"")
    assert len(script.take(wire.Run)) == {"none": 100, "code": 2}.get(weight, 42)


@pytest.mark.parametrize("held_as", ["value", "task", "actor"])
def test_clients_are_told_while_the_head_holds_too_much(held_as):
    def told():
        return {(client, limit.size_bytes) for client, limit in script.take(wire.InlineLimit)}

    script = Script(validating=False, CPU=1)
    never = [next(script.ids)]
    script.say(script.driver, wire.Share(never[0], None, []))
    definition = script.define()
    hold = {
        "value": lambda: script.put(PART),
        "task": lambda: script.submit(definition, never, PART),
        "actor": lambda: script.create_actor(never, PART),
    }[held_as]
    keys = [hold() for _ in range(32 * MIB // len(PART))]
    assert told() == set()
    keys.append(hold())
    script.join()
    everyone = script.parts.clients.connected
    assert len(everyone) == 4
    assert told() == {(client, wire.TIGHT_INLINE_BYTES) for client in everyone}
    while len(keys) * len(PART) > 16 * MIB:
        assert told() == set()
        script.say(script.driver, wire.Cancel(keys[-1], False, False), wire.Release([keys.pop()]))
    assert told() == {(client, wire.INLINE_BYTES) for client in everyone}


def run_with_own_code(script, code_bytes, count=1):
    code = script.put(bytes(code_bytes), is_code=True)
    definition, results = script.define(code=code), []
    for _ in range(count):
        results.append(script.submit(definition))
        script.finish(results[-1], script.stored())
    script.release(definition, code)
    return results


def test_lineage_counts_each_function_once():
    script = Script(CPU=1)
    run_with_own_code(script, 10 * MIB, count=50)
    assert len(script.parts.lineage.kept) == 50
    assert 10 * MIB < script.parts.lineage.size_bytes < 11 * MIB
    for _ in range(20):
        run_with_own_code(script, 10 * MIB)
    assert sum(obj.is_code for obj in script.parts.objects.all.values()) == 12


def test_worker_forgets_code_that_only_lineage_keeps_and_is_sent_it_again():
    script = Script(CPU=1)
    [result] = run_with_own_code(script, MIB)
    [(_, load)] = script.take(wire.Load)
    assert {forget.id for _, forget in script.take(wire.Forget)} == {load.id, load.code}
    script.say(script.node, wire.CopyGone(script.parts.objects.all[result].value.blob, "lost"))
    script.say(script.driver, wire.Localize(1, result))
    assert [again for _, again in script.take(wire.Load)] == [load]
    script.finish(result, script.stored())
    assert len(script.take(wire.Forget)) == 2


def test_object_that_never_comes_does_not_collect_departed_clients():
    script = Script(CPU=1)
    script.say(script.driver, wire.Share(1, None, []))
    for _ in range(100):
        script.say(script.join(None), wire.Fetch([1]), wire.Localize(1, 1), wire.Closed())
    obj = script.parts.objects.all[1]
    assert len(obj.subscribers) < 8 and len(obj.readers) < 8


def test_history_keeps_both_ends_of_a_long_error():
    script = Script(CPU=1)
    script.create_actor()
    [(worker, _)] = script.take(wire.StartActor)
    script.say(worker, wire.ActorStarted(wire.Failure("RayTaskError", "x" * MIB + "the cause")))
    history = script.parts.history
    for text in (history.events[-1].message, history.failed_actors[-1].death_cause):
        assert len(text) < 5000 and text.startswith("Actor A") and text.endswith("the cause")
