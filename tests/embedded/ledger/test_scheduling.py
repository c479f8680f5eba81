"""The order in which work runs, and what an event costs however much work waits."""

import itertools
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.simulation.script import MIB, ONE_CPU, Script, node_config
from tidegate.embedded import wire
from tidegate.embedded.ledger.fit_index import FitIndex
from tidegate.engine.specs import GroupSpec, Needs, RuntimeEnv, to_demand


def needs(**amounts):
    return Needs(to_demand(amounts))


@given(st.lists(st.tuples(st.sampled_from("aaafrq"), st.integers(1, 9), st.integers(1, 9))))
def test_index_yields_what_fits_in_the_order_of_the_line(steps):
    index, line = FitIndex(), []
    for number, (step, x, y) in enumerate(steps):
        if step in "af":
            line.insert(0 if step == "f" else len(line), item := (number, x, y))
            index.add(item, (("x", x), ("y", y)), first=step == "f")
        elif step == "r" and line:
            index.remove(line.pop(x * y % len(line)))
        found = index.fitting(lambda demand, x=x, y=y: demand[0][1] <= x and demand[1][1] <= y)
        assert list(found) == [item for item in line if item[1] <= x and item[2] <= y]


def calls_made_by(action):
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(counter)


VARIED = {
    "memory rising": lambda rng, n: needs(CPU=1, memory=1000 + n),
    "memory binding": lambda rng, n: needs(CPU=1, memory=rng.randint(200_000, 900_000)),
    "memory too large": lambda rng, n: needs(CPU=1, memory=1000 + n % 2 * 10**7 + n),
    "cpus": lambda rng, n: needs(CPU=rng.uniform(0.9, 1)),
    "custom resource": lambda rng, n: needs(CPU=1, disk=rng.uniform(20, 90)),
    "max_memory": lambda rng, n: Needs(ONE_CPU.demand, max_memory_bytes=100 * MIB + n),
    "env_vars": lambda rng, n: Needs(ONE_CPU.demand, None, RuntimeEnv((("N", str(n)),))),
}


@pytest.mark.parametrize("vary", VARIED.values(), ids=VARIED)
def test_cost_of_an_event_does_not_grow_with_different_needs(vary):
    def cost(waiting):
        amounts, rng = {"CPU": 2, "memory": 10**6, "disk": 100}, random.Random(0)
        types = {"node": wire.NodeTypeConfig(node_config(**amounts), 0, 1)}
        script = Script(wire.ScalingConfig(types, 60, None, False), validating=False, **amounts)
        for number in range(waiting):
            script.submit(script.define(vary(rng, number)))

        def run_some():
            for _ in range(40):
                script.wait(0.04)  # For the reviews of fairness, and the autoscaler.
                script.finish(script.running()[0].id)

        return calls_made_by(run_some)

    assert cost(5000) < 1.5 * cost(500)


def test_cost_of_an_event_does_not_grow_with_different_groups():
    def cost(waiting):
        script, rng = Script(validating=False, CPU=2, memory=10**6), random.Random(0)
        for _ in range(waiting):
            bundle = to_demand({"CPU": 1, "memory": rng.randint(200_000, 900_000)})
            script.say(
                script.driver, wire.CreateGroup(0, next(script.ids), GroupSpec((bundle,), "PACK"))
            )

        def remove_some():
            for _ in range(40):
                script.wait(0.04)
                bundle = next(iter(script.parts.nodes.head.bundles))
                script.say(script.driver, wire.RemoveGroup(bundle.group.id))

        return calls_made_by(remove_some)

    assert cost(5000) < 1.5 * cost(500)


def test_smaller_tasks_pass_one_that_does_not_fit_but_cannot_starve_it():
    script = Script(CPU=4, memory=1000)
    small = script.define(needs(CPU=1, memory=300))
    script.submit(small)
    large = script.submit(script.define(needs(CPU=1, memory=900)))
    for _ in range(50):
        script.submit(small)
    assert len(script.running()) == 3
    for finished in itertools.count():
        if large in [task.id for task in script.running()]:
            break
        script.wait(0.06)
        script.finish(min(task.id for task in script.running()), duration_s=0.06)
        assert finished < 12


@pytest.mark.parametrize("is_nested", [True, False])
def test_child_whose_memory_waiting_tasks_hold_between_them_is_warned_of(is_nested):
    script = Script(CPU=2, memory=1000)
    definition = script.define(needs(CPU=1, memory=400))
    parents = [script.submit(definition) for _ in range(2)]
    worker = script.running()[0].worker.number
    parent = parents[0] if is_nested else 0
    sender = worker if is_nested else script.driver
    script.say(sender, wire.Submit(next(script.ids), definition, b"", [], [], parent))
    script.say(worker, wire.Blocked(True))
    script.wait(20)
    assert script.warnings() == []  # The other may yet end.
    script.say(script.running()[1].worker.number, wire.Blocked(True))
    script.wait(20)
    assert sum("hold while they wait in get()" in text for text in script.warnings()) == is_nested


@pytest.mark.parametrize("lacking", ["GPU", "disk"])
def test_warning_says_how_gpus_are_found_if_none_was(lacking):
    script = Script(CPU=1)
    script.submit(script.define(needs(**{lacking: 1})))
    script.wait(1.3)
    [warning] = script.warnings()
    assert ("CUDA_VISIBLE_DEVICES" in warning) == (lacking == "GPU")


def test_task_that_can_never_fit_is_warned_of_and_holds_up_no_other():
    script = Script(CPU=1, memory=1000)
    small, medium = (script.define(needs(CPU=1, memory=size)) for size in (10, 900))
    before = [script.submit(small) for _ in range(3)]
    script.submit(script.define(needs(CPU=1, memory=2000)))
    after = [script.submit(each) for each in (medium, small, medium)]
    script.wait(1.3)
    [warning] = script.warnings()
    assert "Task f needs {CPU: 1, memory: 1.95 KiB}, which the nodes cannot give" in warning
    for task in before + after:
        script.finish(task, duration_s=1)


def test_lease_of_a_line_has_the_memory_of_its_largest_task():
    script = Script(CPU=1, memory=1000)
    code, free = script.put(b"code", is_code=True), script.parts.nodes.head.pool.resources.free
    sizes = [1] * 10 + [100, 700, 200, 50]
    tasks = [script.submit(script.define(needs(CPU=1, memory=size), code)) for size in sizes]
    for task in tasks[:10]:
        script.finish(task)
    assert len(script.take(wire.Run)) == len(sizes)
    taken = []
    for task in tasks[10:]:
        taken.append(1000 - free["memory"])
        script.finish(task)
    assert taken == [700, 700, 200, 50]


def test_autoscaler_sees_past_tasks_that_no_node_could_take():
    types = {
        "small": wire.NodeTypeConfig(node_config(CPU=1, memory=1000), 0, 2),
        "large": wire.NodeTypeConfig(node_config(CPU=1, memory=9000), 0, 1),
    }
    script = Script(wire.ScalingConfig(types, 60, None, False), validating=False, CPU=0)
    for size in [*range(10_000, 10_100), *range(500, 600)]:
        script.submit(script.define(needs(CPU=1, memory=size)))
    script.wait(0.05)
    assert len(script.running()) == 3


def peak_of_pipeline(script, stages, count, staged=False, duration_s=1e-4):
    """Run `count` items through `stages`. Return the most results that the store held at once."""
    definitions, refs = [script.define(each) for each in stages], [[] for _ in range(count)]
    steps = list(itertools.product(range(count), definitions))
    for item, definition in sorted(steps, key=lambda step: step[1]) if staged else steps:
        deps, refs[item] = refs[item], [script.submit(definition, refs[item])]
        script.release(*deps)
    peak, rng = 0, random.Random(0)
    while script.parts.tasks.unfinished:
        script.wait(duration_s)
        task = rng.choice(script.running())
        is_last = task.definition.obj.id == definitions[-1]
        script.finish(task.id, b"" if is_last else script.stored(), duration_s)
        peak = max(peak, len(script.parts.copies.by_blob))
    return peak


@pytest.mark.parametrize("staged", [False, True], ids=["by item", "by stage"])
@pytest.mark.parametrize("duration_s", [1e-5, 0.01, 0.3])
@pytest.mark.parametrize(
    "stages",
    [
        [ONE_CPU] * 2,
        [ONE_CPU] * 4,
        [ONE_CPU, needs(CPU=2)],
        [needs(CPU=0.5), needs(CPU=1, memory=9)],
    ],
    ids=["two", "four", "wide consumer", "narrow producer"],
)
def test_pipeline_holds_few_results_at_once(stages, duration_s, staged):
    script = Script(validating=False, CPU=2, memory=1000)
    assert peak_of_pipeline(script, stages, 200, staged, duration_s) <= 16


def test_endless_chain_of_stored_results_does_not_starve_another_task():
    script = Script(CPU=1)
    definition, links = script.define(), []
    for _ in range(100):
        links.append(script.submit(definition, links[-1:]))
    other = script.submit(definition)
    while (running := script.running()[0].id) != other:
        script.finish(running, script.stored(), duration_s=0.02)
    assert script.parts.log.finished_count < 20


def test_consumers_fed_by_other_resources_do_not_starve_another_task():
    script = Script(CPU=1, camera=1)
    produce, consume = script.define(needs(camera=1)), script.define()

    def add_consumer():
        made = script.submit(produce)
        script.submit(consume, [made])
        script.finish(made, script.stored(), duration_s=0.02)

    for _ in range(3):
        add_consumer()
    other = script.submit(consume)
    while (running := script.running()[0].id) != other:
        add_consumer()
        script.wait(0.02)
        script.finish(running, duration_s=0.02)
        assert script.now < 1


def test_an_urgent_task_passes_those_that_are_in_line_on_a_worker():
    script = Script(CPU=1)
    plain = script.define()
    first, second, *_ = (script.submit(plain) for _ in range(50))
    script.finish(first, duration_s=1e-3)
    assert len(script.parts.tasks.unfinished[second].worker.tasks) > 1
    urgent = script.submit(script.define(Needs(ONE_CPU.demand, priority=1)))
    script.finish(second)
    assert [task.id for task in script.running()] == [urgent]


def test_an_event_costs_the_same_however_many_priorities_wait():
    def cost(count):
        script = Script(validating=False, CPU=1)
        for priority in range(1, count):
            script.submit(script.define(Needs(ONE_CPU.demand, priority=priority)))
        return calls_made_by(lambda: script.finish(script.running()[0].id))

    assert cost(1000) <= cost(10)


@pytest.mark.parametrize("pause_s", [0, 100], ids=["at once", "after spares are let go"])
def test_a_worker_that_starts_late_does_not_displace_one_that_has_worked(pause_s):
    script = Script(CPU=1, camera=1)
    plain, filming = script.define(), script.define(needs(camera=1))
    first = script.submit(plain)
    warm = script.parts.tasks.unfinished[first].worker
    script.has_slow_workers = True
    second = script.submit(filming)
    [(_, late)] = script.take(wire.Spawn)
    script.finish(first)
    script.finish(second)
    script.wait(0.1)
    script.say(late.worker, wire.Attach(late.worker, 12, None))
    script.wait(pause_s)
    assert script.parts.tasks.unfinished[script.submit(plain)].worker is warm
