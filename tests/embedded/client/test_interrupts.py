"""Ctrl-C at every point where Python lets it land: answers stay right, and nothing leaks."""

import _thread
import dis
import functools
import itertools
import os
import signal
import sys
import time

import numpy as np
import pytest

import tidegate as tg
from tests.embedded.checks import assert_nothing_is_kept

PACKAGE = os.path.dirname(tg.__file__)
LARGE = np.arange(50_000)


@functools.cache
def checked_offsets(code):
    """Python looks for signals after calls and at the end of each round of a loop."""
    names = ("CALL", "JUMP_BACKWARD", "POP_JUMP_BACKWARD")
    return {each.offset for each in dis.get_instructions(code) if each.opname.startswith(names)}


def run_with_interrupt(action, point):
    """Have a SIGINT come just before the nth such place. Return whether `action` got that far."""
    countdown = point

    def trace(frame, event, _):
        nonlocal countdown
        if countdown < 0 or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        if event == "call" or (
            event == "opcode" and frame.f_lasti in checked_offsets(frame.f_code)
        ):
            countdown -= 1
            if countdown < 0:
                sys.settrace(None)
                # Unlike a call, a loop's first fetch is not followed by a look for signals.
                for _ in map(_thread.interrupt_main, [signal.SIGINT]):
                    return None
        return trace

    try:
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(None)
        deadline = time.monotonic() + 20
        while countdown < 0:  # One that landed in a finalizer is sent again.
            assert time.monotonic() < deadline, f"the interrupt at point {point} was lost"
            time.sleep(0.001)
    except KeyboardInterrupt:
        return True
    return False


@tg.remote
def same(value):
    return value


@tg.remote(num_returns=2)
def pair(value):
    return value, value


@tg.remote(_generator_backpressure_num_objects=1)
def items():
    yield np.arange(50_000)  # A large global would be stored for as long as this function lives.
    yield 2


@tg.remote(num_cpus=0)
class Echo:
    tries = 0

    def same(self, value):
        return value

    def first(self, refs):
        return tg.get(refs[0])

    @tg.method(max_task_retries=1, retry_exceptions=True)
    def second_try(self):
        self.tries += 1
        if self.tries % 2:
            raise ValueError("not yet")
        return "done"

    def reset(self):
        self.tries = 0


# Sent by value, so that each new process need not import this module.
Light = tg.remote(type("Light", (), {"same": lambda _, value: value, "die": lambda _: os._exit(1)}))


def is_large(value):
    return np.array_equal(value, LARGE)


# Each case prepares, yields what is interrupted, and then checks what it has.


def task(_):
    made = []
    yield lambda: (made.append(same.remote(1)), tg.get(made))
    assert tg.get(made) in ([], [1])


def task_with_references(_):
    inner, made = tg.put(5), []
    yield lambda: made.extend(pair.remote(same.remote([inner])))
    assert [tg.get(refs[0]) for refs in tg.get([*made, same.remote([inner])])][-1] == 5


def large_put_and_get(_):
    made = []
    yield lambda: (made.append(tg.put(LARGE)), tg.get(made), made.clear())
    assert all(map(is_large, tg.get(made)))


def references_in_a_result(_):
    outer = same.remote([same.remote(3)])
    yield lambda: tg.get(tg.get(outer) + tg.get(outer))
    assert tg.get(tg.get(outer)) == [3]


def wait(_):
    refs = [same.remote(1), same.remote(LARGE)]
    yield lambda: tg.wait(refs, num_returns=2, timeout=30)
    assert is_large(tg.get(refs)[1])


def dropping(_):
    held = [same.remote(1), tg.put(bytes(5000)), tg.get(tg.put(LARGE))]
    yield held.clear


def future(_):
    ref = tg.put(LARGE)
    yield ref.future
    assert is_large(ref.future().result(30))


def generator(_):
    yield lambda: [tg.get(ref) for ref in items.remote()]


def actor_call(actor):
    made = []
    yield lambda: (made.append(actor.same.remote(bytes(5000))), tg.get(made))
    assert tg.get(made) in ([], [bytes(5000)])


def actor_call_with_large_values(actor):
    made = []
    yield lambda: (made.append(actor.same.remote(LARGE)), tg.get(made))
    assert all(map(is_large, tg.get(made)))


def actor_calls_that_wait_for_arguments(actor):
    made = []

    def action():
        made.append(actor.same.remote(same.remote(1)))
        made.append(actor.first.remote([actor.same.remote(made[0])]))
        tg.get(made)

    yield action
    assert tg.get([*made, actor.same.remote(1)]) == [1] * (len(made) + 1)


def actor_call_that_is_retried(actor):
    actor.reset.remote()
    ref = actor.second_try.remote()
    yield lambda: tg.get(ref)
    assert tg.get(ref) == "done"


def cancelled_call(actor):
    ref = actor.same.remote(same.remote(1))
    yield lambda: tg.cancel(ref)
    assert tg.wait([ref], timeout=30)[0]
    assert tg.get(actor.same.remote(2)) == 2


def actor_by_name(_):
    yield lambda: tg.get(tg.get_actor("echo").same.remote(1))


def new_actor(_):
    made = []
    yield lambda: (made.append(Light.remote()), tg.get(made[0].same.remote(1)))
    assert all(tg.get(actor.same.remote(2)) == 2 for actor in made)


def restart(_):
    actor = Light.options(max_restarts=1).remote()
    tg.get(actor.same.remote(0))
    lost, again = actor.die.remote(), actor.same.options(max_task_retries=1).remote(1)
    yield lambda: tg.get(again)
    assert tg.get(again) == 1
    with pytest.raises(tg.exceptions.RayActorError):
        tg.get(lost)


CASES = [
    task,
    task_with_references,
    large_put_and_get,
    references_in_a_result,
    wait,
    dropping,
    future,
    generator,
    actor_call,
    actor_call_with_large_values,
    actor_calls_that_wait_for_arguments,
    actor_call_that_is_retried,
    cancelled_call,
    actor_by_name,
    new_actor,
    restart,
]


def run_case(case, actor, point):
    steps = case(actor)
    reached = run_with_interrupt(next(steps), point)
    next(steps, None)
    return reached


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("case", CASES)
def test_interrupt_at_any_point_loses_and_leaks_nothing(embedded, case):
    actor = Echo.options(name="echo").remote()
    assert not run_case(case, actor, 10**9)  # Which also loads what is loaded on first use.
    for point in itertools.count():
        try:
            if not run_case(case, actor, point):
                break
        except BaseException as error:
            error.add_note(f"The interrupt was at point {point}.")
            raise
    assert point > 3
    del actor
    assert_nothing_is_kept()
