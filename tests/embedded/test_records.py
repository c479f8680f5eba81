"""What only the embedded engine records of tasks and calls."""

import os
import subprocess
import time

import pytest

import tidegate as tg
from tests.support import command, eventually
from tidegate.embedded.ledger.base.task_log import MAX_ENDED
from tidegate.engine.timeline import MAX_SLOWEST
from tidegate.state import record, snapshot

pytestmark = pytest.mark.usefixtures("embedded")


@tg.remote
def divide(number):
    if not number:
        print("dividing by <zero>\x1b[2J")
    return 1 / number


@tg.remote(max_restarts=1, max_task_retries=1)
class Worker:
    def add(self, *numbers):
        return sum(numbers)

    def wait(self, started, go):
        started.set()
        go.wait()

    def crash_once(self, crashed):
        if not crashed.lines():
            crashed.set()
            os._exit(1)


def test_failure_and_its_output_outlive_successes_and_its_consequences():
    failed, early = divide.remote(0), [divide.remote(1) for _ in range(MAX_SLOWEST + 1)]
    tg.wait([failed, *early], num_returns=len(early) + 1)
    eventually(lambda: record(failed).output)
    tg.get(tg.remote(lambda: print("line\n" * 11_000)).remote())
    tg.get([divide.remote(1) for _ in range(MAX_ENDED)])
    knock_on = [divide.remote(failed) for _ in range(MAX_ENDED + 1)]
    tg.wait(knock_on, num_returns=len(knock_on))
    assert record(failed).output == ["dividing by <zero>\x1b[2J"]
    assert snapshot("failures", limit=1).failures[0].task_id == failed.hex()
    slowest = {task.task_id for task in snapshot("slowest").slowest}
    with pytest.raises(ValueError, match="forgotten"):
        record(next(ref for ref in early if ref.hex() not in slowest))


def test_every_call_is_counted_and_those_unanswered_are_listed(flag):
    started, go, worker = flag(), flag(), Worker.remote()
    tg.get([worker.add.remote(1) for _ in range(3000)])
    stuck = divide.options(resources={"none has": 1}).remote(1)
    calls = [worker.wait.remote(started, go), worker.add.remote(), worker.add.remote(stuck)]
    started.wait()
    assert [record(call).state for call in calls] == ["RUNNING", "QUEUED", "WAITING_FOR_ARGUMENTS"]
    totals = snapshot("tasks").totals
    assert [totals[name] for name in ("tasks", "tasks_running", "tasks_finished")] == [4, 1, 3000]
    go.set()


def test_call_that_is_retried_has_one_record_with_the_death(flag):
    worker = Worker.remote()
    tg.get(call := worker.crash_once.remote(flag()))
    found = eventually(lambda: (found := record(call)).state == "FINISHED" and found)
    assert (found.attempts, "exited with status 1" in found.error) == (2, True)
    assert "exited with status 1" in record(worker).restart_cause
    taken = snapshot("history")
    assert (len(taken.history), taken.totals["tasks_failed"]) == (1, 0)


def test_commands_lead_from_the_totals_to_a_traceback():
    failed, worker = divide.remote(0), Worker.remote()
    tg.wait([failed, divide.remote(1), worker.add.remote()], num_returns=3)
    status = command("status")
    assert "2 tasks done, 1 failed" in status
    assert "tidegate list tasks --state FAILED" in status
    (row,) = command("list", "tasks", "--state", "failed").splitlines()[1:]
    assert "ZeroDivisionError: division by zero" in row
    assert "Worker.add" in command("list", "tasks", "--name", "worker").splitlines()[1]
    shown = command("show", row.split()[0])
    assert "return 1 / number" in shown
    assert shown.endswith("Output:\ndividing by <zero>\\x1b[2J\n")
    assert "Worker.add" in command("show", worker._actor_id.hex())
    assert "knows no task" in command("show", "nonsense", status=1)
    assert "QUEUED, RUNNING" in command("list", "tasks", "--state", "dead", status=2)


def test_output_without_a_newline_or_from_a_child_stays_with_its_task():
    def echo(_, number):
        subprocess.run(["echo", str(number)], check=True)
        time.sleep(0.006)

    @tg.remote(num_cpus=2)
    def load():
        print("loading row 17...", end="", flush=True)
        raise ValueError

    failed, actor = load.remote(), tg.remote(type("Echo", (), {"echo": echo})).remote()
    refs = [tg.remote(num_cpus=2)(echo).remote(None, number) for number in range(6)]
    refs += [actor.echo.remote(number) for number in range(6, 12)]
    tg.get(refs)
    eventually(lambda: [record(ref).output for ref in refs] == [[str(n)] for n in range(12)])
    assert record(failed).output == ["loading row 17..."]


def test_rare_failure_leads_the_list_and_each_kind_is_counted():
    tg.wait([rare := divide.remote("text")])
    tg.wait([divide.remote(False) for _ in range(20)], num_returns=20)
    taken = snapshot("failures", limit=2)
    assert taken.failures[1].task_id == rare.hex()
    assert taken.failure_counts == [("divide", "ZeroDivisionError", 20), ("divide", "TypeError", 1)]
