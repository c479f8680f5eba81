"""The record of each task, call and actor says what went wrong, on either engine."""

import os
import time

import pytest

import tidegate as tg
from tests.support import eventually
from tidegate.state import record, snapshot
from tidegate.util import state


@tg.remote(num_cpus=0)
class Account:
    def withdraw(self, amount):
        print(f"asked for {amount}")
        if amount > 10:
            raise ValueError(f"{amount} is too much")
        return os.getpid()

    def crash(self):
        os._exit(3)

    def hog(self):
        return len(b"x" * (400 << 20)), time.sleep(30)


def dead(actor):
    return eventually(lambda: (found := record(actor)).state == "DEAD" and found)


def test_task_has_its_attempts_error_and_own_output(flag, engine):
    tries = flag()

    @tg.remote(retry_exceptions=True, max_retries=1)
    def parse(text, succeeds_at=0):
        tries.set(f"{text} {os.getpid()}")
        print(f"parsing {text}")
        held = b"x" * (64 << 20)
        if sum(line.startswith(text) for line in tries.lines()) != succeeds_at:
            return int(text), held

    before = time.time()
    bad, healed = parse.remote("seven"), parse.remote("eight", 2)
    assert tg.get(healed) is None
    with pytest.raises(ValueError):
        tg.get(bad)
    failed = eventually(lambda: len((found := record(bad)).output) == 2 and found)
    assert (failed.state, failed.attempts, failed.cancelled) == ("FAILED", 2, False)
    assert failed.error == "ValueError: invalid literal for int() with base 10: 'seven'"
    assert "return int(text), held" in failed.traceback
    assert "tidegate/" not in failed.traceback.replace(os.path.dirname(__file__), "")
    assert failed.output == ["parsing seven"] * 2
    assert [line for line in tries.lines() if "seven" in line][-1] == f"seven {failed.pid}"
    assert (
        before - 1 < failed.submitted_at <= failed.started_at <= failed.ended_at < time.time() + 1
    )
    assert engine == "ray" or failed.peak_memory_bytes > 50 << 20

    recovered = record(healed)
    assert (recovered.state, recovered.attempts) == ("FINISHED", 2)
    assert recovered.error_type == "ValueError"
    row = state.get_task(failed.task_id)
    assert (row.attempt_number, row.error_type) == (1, "TASK_EXECUTION_EXCEPTION")
    assert failed.task_id in {task.task_id for task in snapshot("failures").failures}


def test_record_names_the_exception_whatever_its_traceback_holds():
    @tg.remote
    def fail(how):
        if how == "quotes":
            raise RuntimeError('tool failed:\n  File "x.py", line 1, in f\n    1/0\nKeyError: 1')
        if how == "long":
            raise ValueError("\nhas NaN\n" + "row\n" * 3000)
        try:
            raise ExceptionGroup("two", [KeyError(1)])
        except ExceptionGroup as group:
            raise group if how == "group" else OSError("the real one") from None

    expected = {
        fail.remote("quotes"): "RuntimeError: tool failed:",
        fail.remote("long"): "ValueError: has NaN",
        fail.remote("handled"): "OSError: the real one",
        fail.remote("group"): "ExceptionGroup: two (1 sub-exception)",
    }
    tg.wait(list(expected), num_returns=4)
    assert {ref: record(ref).error for ref in expected} == expected


def test_calls_are_recorded_and_an_end_is_told_from_a_death(engine):
    kept, crashing = Account.remote(), Account.options(name="shaky").remote()
    pid = tg.get(kept.withdraw.remote(1))
    refused, crash = kept.withdraw.remote(99), crashing.crash.remote()
    tg.wait([refused, crash], num_returns=2)
    call = eventually(lambda: (found := record(refused)).pid and found)
    assert (call.name, call.pid, call.actor_id) == ("Account.withdraw", pid, kept._actor_id.hex())
    assert call.error == "ValueError: 99 is too much"
    if engine == "embedded":  # Ray does not note where in its files a call's output is.
        eventually(lambda: record(refused).output == ["asked for 99"])
    eventually(lambda: record(kept).output == ["asked for 1", "asked for 99"])
    assert call.task_id in {event["args"]["task_id"] for event in tg.timeline()}

    tg.kill(kept)
    ended, died = dead(kept), dead(crashing)
    assert (ended.failed, ended.pid, ended.last_call) == (False, pid, "Account.withdraw")
    assert (died.failed, bool(died.pid), bool(died.ended_at)) == (True, True, True)
    assert (record(crash).error_type, record(crash).cancelled) == ("ActorDiedError", False)
    (event,) = (e for e in snapshot("events").events if e.subject_id == died.actor_id)
    assert "Account 'shaky'" in event.message


def test_kills_and_a_constructors_error_are_named():
    class Broken:
        def __init__(self):
            raise KeyError("no such setting")

    hog = Account.options(name="greedy", max_memory="250MiB").remote()
    broken = tg.remote(Broken).remote()
    refs = [hog.hog.remote(), tg.remote(timeout_s=0.2)(lambda: time.sleep(30)).remote()]
    tg.wait(refs, num_returns=2)
    assert [record(ref).error_type for ref in refs] == ["OutOfMemoryError", "TaskTimeoutError"]
    assert "Account 'greedy'" in dead(hog).death_cause
    assert "KeyError: 'no such setting'" in dead(broken).death_cause.splitlines()[0]
    assert dead(hog).failed and dead(broken).failed


def test_waiting_and_cancelled_tasks_are_counted_apart():
    def totals():
        now = snapshot("tasks").totals
        return [now[name] - before[name] for name in ("tasks", "tasks_running", "tasks_cancelled")]

    plain = tg.remote(lambda *_: None)
    tg.get(last := plain.remote())  # Reports go in order, so those of earlier tests come before it.
    made_by = last.task_id().hex()
    eventually(lambda: made_by in [task.task_id for task in snapshot("history").history])
    before = snapshot("tasks").totals
    stuck = plain.options(resources={"none has": 1}).remote()
    after = [plain.remote(stuck) for _ in range(3)]
    eventually(lambda: totals() == [4, 0, 0])
    assert record(after[0]).state == "WAITING_FOR_ARGUMENTS"
    assert snapshot("tasks", limit=3).cut == ["tasks"]
    for ref in (*after, stuck):
        tg.cancel(ref)
    eventually(lambda: totals() == [0, 0, 4])
    assert record(stuck).cancelled
