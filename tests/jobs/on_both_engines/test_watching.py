"""What the snapshot and the commands show of maps: items, and never batches."""

import itertools
import json
import os
import re
import time

import joblib
import pytest

import tidegate as tg
from tests.support import command, eventually
from tidegate.jobs import report
from tidegate.util.executor import Executor
from tidegate.util.joblib import register_ray
from tidegate.util.multiprocessing import Pool

pytestmark = pytest.mark.new_ray


def rows(name):
    return [each for each in tg.state.snapshot("maps").maps if each.name == name]


def failures(name):
    found = [task for task in tg.state.snapshot("failures").failures if task.name == name]
    return sorted(found, key=lambda task: task.item_index)


def totals():
    counts = tg.state.snapshot("tasks").totals
    return counts["tasks_finished"], counts["tasks_failed"]


def named(name):
    def invert(number):
        return 1 / number

    invert.__name__ = name
    return invert


def test_each_item_is_counted_and_each_failed_one_has_a_record(engine, tmp_path):
    def decode(text):
        if text == "crash" or (text == "once" and not os.path.exists(tmp_path / text)):
            (tmp_path / text).touch()
            os._exit(1)
        return text == "once" or int(text)

    texts = ["bad" if place % 100 == 7 else str(place) for place in range(5000)]
    texts[1000], texts[2000] = "crash", "once"
    eventually(lambda: not tg.state.snapshot("tasks").totals["tasks"])
    done, failed = totals()
    results = list(tg.imap(decode, texts, return_exceptions=True, max_retries=1))
    wrong = [place for place, each in enumerate(results) if isinstance(each, Exception)]
    (row,) = rows("decode")
    assert (row.kind, row.state, row.total) == ("imap", "FINISHED", 5000)
    assert (row.done, row.failed, row.retried, row.reused) == (4949, 51, 2, 0)
    eventually(lambda: not tg.state.snapshot("tasks").totals["tasks"])
    assert totals() == (done + 4949, failed + 51)

    records = failures("decode")
    assert [each.item_index for each in records] == wrong
    first, crash = records[0], records[10]
    assert (first.item, first.error_type, first.attempts) == ("'bad'", "ValueError", 1)
    assert (crash.item, crash.error_type, crash.attempts) == ("'crash'", "WorkerCrashedError", 2)
    assert "int(text)" in tg.state.record(first.task_id).traceback

    where = "--engine", engine, "--address", tg.get_runtime_context().gcs_address
    listed = command("list", "tasks", "--state", "FAILED", "--name", "decode", *where)
    assert len(listed.splitlines()) == 52 and "decode, item 4,907: 'bad'" in listed
    assert re.search(r"decode +imap +FINISHED +4,949/5,000 +0 +2 +51", command("status", *where))
    if engine == "embedded":
        assert "int(text)" in command("show", first.task_id, *where)
        assert json.loads(command("list", "maps", "--json", *where))[0]["failed"] == 51


def test_running_map_has_a_rate_and_a_time_left_and_stops_when_it_is_closed():
    def nap(_):
        time.sleep(0.02)

    results = tg.imap(nap, range(100_000))

    def running():
        next(results)
        return next((row for row in rows("nap") if row.left_s and row.done > 5), None)

    row = eventually(running)
    assert (row.state, row.total) == ("RUNNING", 100_000)
    assert row.left_s == pytest.approx((100_000 - row.done) / row.per_s)
    assert row.per_s <= tg.cluster_resources()["CPU"] / 0.02
    assert tg.state.snapshot("tasks").totals["tasks"] > 90_000
    results.close()
    assert [(row.state, row.left_s, row.failed) for row in rows("nap")] == [("STOPPED", None, 0)]


def test_total_of_a_generator_is_known_only_at_its_end():
    endless = tg.imap(named("endless"), itertools.count(1))
    next(endless)
    assert [(row.state, row.total) for row in rows("endless")] == [("RUNNING", None)]
    endless.close()
    list(tg.imap(named("finite"), iter([1, 2, 3])))
    assert [(row.state, row.total) for row in rows("finite")] == [("FINISHED", 3)]


def test_reused_items_are_counted(tmp_path):
    for count in (20, 30):
        list(tg.imap(named("kept"), range(1, count + 1), cache=tmp_path))
    assert [sum(row.done for row in rows("kept")), sum(r.reused for r in rows("kept"))] == [50, 20]


def test_short_maps_share_a_record():
    brief = named("brief")
    for _ in range(100):
        list(tg.imap(brief, range(1, 17)))
    found = rows("brief")
    assert (sum(row.count for row in found), sum(row.done for row in found)) == (100, 1600)
    assert len(found) < 50


def test_pool_counts_items_whatever_its_chunks():
    with Pool(2) as pool:
        pool.map(named("pooled"), range(1, 96), chunksize=10)
        with pytest.raises(ZeroDivisionError):
            pool.map(named("pooled"), [3, 2, 0, 1, 5], chunksize=1)
        pool.apply(named("applied"), (4,))
        eventually(lambda: [row.state for row in rows("pooled")] == ["FINISHED"])
    assert [(r.kind, r.done, r.failed, r.total) for r in rows("pooled")] == [("Pool", 99, 1, 100)]
    assert [(task.item_index, task.item) for task in failures("pooled")] == [(2, "0")]
    assert [row.done for row in rows("applied")] == [1]


def test_all_items_of_a_chunk_or_a_batch_that_fails_are_counted():
    numbers = [*range(1, 22), 0, 23]
    with Pool(2) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.map(named("chunked"), numbers, chunksize=10)
        eventually(lambda: [row.state for row in rows("chunked")] == ["FINISHED"])
    assert [(row.done, row.failed, row.total) for row in rows("chunked")] == [(20, 3, 23)]
    assert [(task.item_index, task.item) for task in failures("chunked")] == [
        (20, "one of 3 that failed together: 21; 0; 23")
    ]
    register_ray()
    with joblib.parallel_config("tidegate", n_jobs=2), pytest.raises(ZeroDivisionError):
        joblib.Parallel(batch_size=5)(joblib.delayed(named("fives"))(n) for n in range(1000))
    (row,), (record,) = rows("fives"), failures("fives")
    assert row.state == "STOPPED" and record.item.startswith(f"one of {row.failed} that failed")


def test_executor_counts_what_is_submitted_and_mapped():
    invert = named("executed")
    with Executor(2) as executor:
        assert executor.submit(invert, number=0).exception()
        list(executor.map(invert, iter(range(1, 10))))
    (row,) = rows("executed")
    assert (row.kind, row.state, row.done, row.failed, row.total) == (
        "Executor",
        "FINISHED",
        9,
        1,
        10,
    )
    assert [(t.item, t.error_type) for t in failures("executed")] == [
        ("number=0", "ZeroDivisionError")
    ]


def test_joblib_counts_its_calls():
    register_ray()
    with joblib.parallel_config("tidegate", n_jobs=2):
        joblib.Parallel()(joblib.delayed(named("delayed"))(n) for n in range(1, 501))
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel(batch_size=1)(joblib.delayed(named("late"))(n) for n in (1, 2, 0))
    assert [(r.kind, r.state, r.done, r.total) for r in rows("delayed")] == [
        ("joblib", "FINISHED", 500, 500)
    ]
    assert [(task.item_index, task.item) for task in failures("late")] == [(2, "0")]


def test_progress_without_a_terminal_is_a_line_now_and_then(capfd, monkeypatch):
    monkeypatch.setattr(report, "LINE_EVERY_S", 0.1)
    list(tg.imap(time.sleep, [0.05] * 30, progress=True))
    line = r"^sleep: \d+/30 done, [\d.]+/s, [\d.]+ m?s left$"
    assert re.search(line, capfd.readouterr().err, re.MULTILINE)


def test_pool_that_ends_before_its_processes_are_ready_has_no_failure(engine):
    eventually(lambda: not tg.state.snapshot("tasks").totals["tasks"])
    _, failed = totals()
    for _ in range(3):
        Pool(2).terminate()
    assert list(tg.imap(abs, [-1])) == [1]
    eventually(lambda: not tg.state.snapshot("tasks").totals["tasks"])
    assert totals()[1] == failed
