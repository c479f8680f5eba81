"""Counts from Ray's bounded tables, and the bounds of the engine's own."""

import pytest

import tidegate as tg
from tests.support import eventually
from tidegate.util import state

pytestmark = pytest.mark.usefixtures("ray")

RAY_OPTIONS = {"_system_config": {"task_events_max_num_task_in_gcs": 100}}


def counts():
    totals = tg.state.snapshot("tasks").totals
    return totals["tasks"], totals["tasks_finished"], totals["tasks_failed"]


def test_tasks_are_counted_once_each_and_past_what_ray_remembers(flag):
    tries = flag()

    @tg.remote(retry_exceptions=True, max_retries=2)
    def shaky(failures):
        tries.set()
        assert len(tries.lines()) > failures

    tg.get(shaky.remote(2))
    tg.wait([shaky.remote(99)])
    eventually(lambda: counts() == (0, 1, 1))
    assert sorted(row.state for row in state.list_tasks()) == ["FAILED", "FINISHED"]

    plain = tg.remote(lambda: None)
    # Ray now forgets the attempt that succeeded, but not those before it.
    for total in (40, 80, 120):
        tg.get([plain.remote() for _ in range(40)])
        eventually(lambda total=total: counts()[1] >= total - 1)
    assert counts()[2] == 1
    assert [row.state for row in state.list_tasks(limit=200)].count("FAILED") == 1

    tg.get([plain.remote() for _ in range(380)])
    waiting = [plain.options(resources={"none has": 1}).remote() for _ in range(300)]
    # Ray does not say what it has forgotten: here also four attempts, and perhaps the driver.
    eventually(lambda: counts() in [(300, 505, 1), (300, 506, 1)])
    for ref in waiting:
        tg.cancel(ref)


def test_old_kills_and_reports_are_forgotten_by_whichever_guard_comes_next(monkeypatch):
    from tidegate.on_ray import kv
    from tidegate.on_ray.guard import reports
    from tidegate.on_ray.guard.status import Status

    monkeypatch.setattr(reports, "MAX_KILLS", 2)
    store = kv.KeyValueStore()
    for number in range(5):
        status = Status(1, "", "actor", [f"call {number}"])
        reports.record_kill(store, status, f"kill {number}", is_timeout=False)
        reports.forget_old_kills(store)
    assert store.keys("kill_reason") == ["actor", "call 3", "call 4"]
    kills = [event for event in tg.state.snapshot("events").events if event.kind == "kill"]
    assert [event.message for event in kills] == ["kill 4", "kill 3"]

    reports.record_usage(store, "node", {})
    reports.forget_stale_usage(store)
    assert store.keys("usage") == ["node"]
    monkeypatch.setattr(reports, "_STALE_AFTER_S", 0)
    reports.forget_stale_usage(store)
    assert store.keys("usage") == []


def test_long_lines_of_output_are_kept_only_up_to_a_size():
    shout = tg.remote(lambda: print("x" * 900_000, flush=True))
    for _ in range(6):
        tg.get(shout.remote())
        lines = tg.state.snapshot("logs").logs
    assert sum(len(line.text) == 900_000 for line in lines) == 4
