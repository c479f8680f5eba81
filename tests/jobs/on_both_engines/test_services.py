"""Maps over services: async work, rates, and pauses before retries."""

import asyncio
import contextlib
import email.utils
import gc
import itertools
import os
import signal
import sys
import time
import types
import urllib.error
import warnings

import numpy as np
import pytest

import tidegate as tg
from tests.support import eventually
from tidegate._backoff import retry_after_s
from tidegate.exceptions import OutOfMemoryError, TaskTimeoutError, WorkerCrashedError
from tidegate.limits.finishing import PATIENCE_S

pytestmark = pytest.mark.one_session


def note(path, line):
    with open(path, "a") as file:
        print(line, file=file)


def times_in(path):
    return [float(line) for line in path.read_text().split()]


def test_async_calls_overlap_in_one_process_up_to_their_bound(tmp_path):
    class Service:
        def __init__(self):
            asyncio.get_running_loop()  # A client's session needs it.
            self.running, self.is_full = 0, asyncio.Event()

        async def __call__(self, item):
            self.running += 1
            at_once = self.running
            if at_once == 20:
                self.is_full.set()
            await self.is_full.wait()
            await asyncio.sleep(0.01)
            self.running -= 1
            return -item, at_once, os.getpid()

        async def aclose(self):
            await asyncio.sleep(0.1)
            (tmp_path / "closed").touch()

    results, counts, pids = zip(*tg.imap(Service, range(100), max_concurrency=20), strict=True)
    assert list(results) == [-item for item in range(100)]
    assert (max(counts), len(set(pids))) == (20, 1)
    assert (tmp_path / "closed").exists()


def test_the_error_of_aclose_comes_after_the_last_result():
    class Unflushed:
        async def __call__(self, item):
            return item

        async def aclose(self):
            raise OSError("The disk is full.")

    results = tg.imap(Unflushed, ["only"])
    assert next(results) == "only"
    with pytest.raises(OSError, match="The disk is full"):
        next(results)


@pytest.mark.parametrize("ending", ["break", "error", "shutdown", "collector"])
def test_a_map_that_ends_early_waits_for_aclose(tmp_path, ending):
    class Buffered:
        async def __call__(self, item):
            await asyncio.sleep(600 if item > 1 else 0)
            return 1 / (1 - item)

        async def aclose(self):
            await asyncio.sleep(PATIENCE_S + 0.5 if ending == "collector" else 0.3)
            (tmp_path / "closed").touch()

    if ending == "break":
        for _ in tg.imap(Buffered, range(5)):
            break
    elif ending == "error":
        with pytest.raises(ZeroDivisionError):
            list(tg.imap(Buffered, range(5)))
    else:
        cycle = [tg.imap(Buffered, range(5))]
        cycle.append(cycle)
        next(cycle[0])
        if ending == "collector":
            del cycle
            gc.collect()
        tg.shutdown()
    assert (tmp_path / "closed").exists()


@pytest.mark.filterwarnings("ignore:A cancelled call")
def test_a_slow_clean_up_does_not_cost_aclose_and_ctrl_c_ends_the_wait_for_it(tmp_path, flag):
    caller, started = os.getpid(), flag()

    class Buffered:
        async def __call__(self, item):
            if item == 0:
                while not started.lines():
                    await asyncio.sleep(0.01)
                return
            try:
                started.set()
                await asyncio.sleep(600)
            finally:
                await asyncio.sleep(1.5)

        async def aclose(self):
            os.kill(caller, signal.SIGINT)
            while not (tmp_path / "interrupted").exists():
                await asyncio.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        for _ in tg.imap(Buffered, range(2)):
            break
        eventually(bool)
    (tmp_path / "interrupted").touch()
    assert started.lines()


@pytest.mark.parametrize("blocks", [False, True])
def test_aclose_waits_for_a_call_that_ignores_its_cancel_and_says_so(flag, blocks):
    started, delivered, warned, closed = flag(), flag(), flag(), flag()

    class Stubborn:
        async def __call__(self, item):
            while item and not delivered.lines():
                await asyncio.sleep(0.01)
            if item:
                started.set()
            while item and not warned.lines():
                with contextlib.suppress(asyncio.CancelledError):
                    time.sleep(0.01) if blocks else await asyncio.sleep(0.01)

        async def aclose(self):
            closed.set()

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_: "aclose() waits" in str(text) and warned.set()
        for _ in tg.imap(Stubborn, range(2)):
            delivered.set()
            started.wait()
            break
    assert warned.lines()
    assert closed.lines() == ["set"]


def test_priority_for_async_work_is_honoured_or_refused_at_once(engine):
    async def same(item):
        return item

    if engine == "ray":
        with pytest.raises(ValueError, match="cannot have a priority"):
            tg.imap(same, [1], priority=5, return_exceptions=True)
    else:
        assert list(tg.imap(same, [1], priority=5)) == [1]


def test_an_async_error_or_timeout_is_its_items_alone():
    async def inverse(item):
        await asyncio.sleep(600 if item == 3 else 0)
        return 1 / item, os.getpid()

    results = list(tg.imap(inverse, [0, tg.put(1), 2, 3], timeout_s=1, return_exceptions=True))
    assert isinstance(results[0], ZeroDivisionError)
    assert isinstance(results[3], TaskTimeoutError)
    assert "in inverse" in str(results[3])
    assert results[1:3] == [(1, results[1][1]), (0.5, results[1][1])]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(lambda: os._exit(1), WorkerCrashedError), (lambda: time.sleep(600), TaskTimeoutError)],
    ids=["crashes", "blocks"],
)
def test_a_call_that_ends_or_blocks_its_loop_fails_alone(fault, expected):
    async def negated(item):
        await asyncio.sleep(0.02)
        return fault() if item == 1 else -item

    timeout_s = 1 if expected is TaskTimeoutError else None
    options = {"timeout_s": timeout_s, "max_retries": 0, "return_exceptions": True}
    results = list(tg.imap(negated, range(4), max_concurrency=2, **options))
    assert isinstance(results.pop(1), expected)
    assert results == [0, -2, -3]


def test_an_async_call_over_the_memory_limit_fails_alone(engine_name):
    if engine_name == "ray":
        pytest.skip("Each new actor takes Ray a second, and the logic is the same.")

    async def holding(item):
        held = b"x" * (400_000_000 if item == 1 else 0)
        await asyncio.sleep(30 if held else 0.05)
        return item

    options = {"max_memory": "250MB", "max_retries": 0, "return_exceptions": True}
    results = list(tg.imap(holding, range(6), **options))
    assert isinstance(results.pop(1), OutOfMemoryError)
    assert results == [0, 2, 3, 4, 5]


def test_closing_an_async_map_cancels_its_calls(tmp_path):
    async def waiting(item):
        try:
            (tmp_path / f"began{item}").touch()
            await asyncio.sleep(600 * item)
        except asyncio.CancelledError:
            (tmp_path / "cancelled").touch()
            raise

    results = tg.imap(waiting, range(2))
    next(results)
    eventually((tmp_path / "began1").exists)
    results.close()
    eventually((tmp_path / "cancelled").exists)


@pytest.mark.parametrize("where", ["call", "task", "thread"])
def test_async_results_are_kept_until_a_file_that_they_read_changes(tmp_path, where):
    log, folder = tmp_path / "log", tmp_path / "in"
    folder.mkdir()

    async def in_a_task(path):
        return path.read_text()

    async def read(number):
        note(log, number)
        await asyncio.sleep(0.01)
        path = folder / f"{number}.txt"
        if where == "thread":
            return await asyncio.to_thread(path.read_text)
        return path.read_text() if where == "call" else await asyncio.create_task(in_a_task(path))

    def run():
        return list(tg.imap(read, range(3), cache=tmp_path / "cache"))

    for number in range(3):
        (folder / f"{number}.txt").write_text(str(number))
    assert run() == run() == ["0", "1", "2"]
    assert len(times_in(log)) == 3
    (folder / "1.txt").write_text("edited")
    assert run() == ["0", "edited", "2"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_rate_holds_for_retries_too(tmp_path, is_async):
    def plain(item):
        note(tmp_path / "starts", time.monotonic())
        if not (tried := tmp_path / str(item)).exists():
            tried.touch()
            raise ConnectionError
        return item

    async def awaited(item):
        return plain(item)

    began = time.monotonic()
    results = tg.imap(
        awaited if is_async else plain, range(10), rate_limit="40/s", retry_exceptions=True
    )
    assert list(results) == list(range(10))
    starts = sorted(times_in(tmp_path / "starts"))
    assert len(starts) == 20
    assert all(at > began + (count - 1) / 40 for count, at in enumerate(starts))


def test_a_kept_error_holds_no_process_of_its_map():
    async def failing(item):
        await asyncio.sleep(600 * item)
        raise KeyError

    with pytest.raises(KeyError) as kept:
        list(tg.imap(failing, range(9), num_gpus=2))
    eventually(lambda: tg.available_resources().get("GPU") == 2)
    assert kept.value.item_index == 0


def test_calls_that_have_waited_together_keep_to_the_rate():
    opens = tg.remote(lambda: time.sleep(0.6) or time.monotonic()).remote()
    starts = tg.imap(lambda _: time.monotonic(), [opens] * 2, rate_limit="4/s")
    assert max(starts) > tg.get(opens) + 0.2


def test_kept_results_cost_none_of_the_rate(tmp_path):
    assert list(tg.imap(abs, range(-3, 0), cache=tmp_path)) == [3, 2, 1]
    assert list(tg.imap(abs, range(-3, 1), cache=tmp_path, rate_limit="1/h")) == [3, 2, 1, 0]


def test_pauses_double_and_a_header_lengthens_them(tmp_path):
    def refused(item):
        note(path := tmp_path / item, time.monotonic())
        if item == "busy" and len(times_in(path)) == 1:
            raise urllib.error.HTTPError("url", 429, "Busy", {"retry-after": "1"}, None)
        return 1 / (item == "busy")

    options = {"retry_exceptions": True, "retry_backoff_s": 0.1, "return_exceptions": True}
    broken, busy = tg.imap(refused, ["broken", "busy"], **options)
    assert (isinstance(broken, ZeroDivisionError), busy) == (True, 1)
    for item, least_s in (("broken", [0.1, 0.2, 0.4]), ("busy", [1])):
        gaps = [b - a for a, b in itertools.pairwise(times_in(tmp_path / item))]
        assert all(gap >= least for gap, least in zip(gaps, least_s, strict=True))


def test_short_calls_with_pauses_are_batched_and_each_header_counts(tmp_path):
    def refused(item):
        if item % 500 == 499:
            note(path := tmp_path / str(item), time.monotonic())
            if len(times_in(path)) == 1:
                headers = {"retry-after": "1"} if item < 1000 else {}
                raise urllib.error.HTTPError("url", 429, "Busy", headers, None)
        return tg.get_runtime_context().get_task_id()

    tasks = list(tg.imap(refused, range(2000), retry_exceptions=True, retry_backoff_s=0.1))
    assert len(set(tasks)) < len(tasks) == 2000
    for item, least_s in ((499, 1), (999, 1), (1499, 0.1), (1999, 0.1)):
        first, second = times_in(tmp_path / str(item))
        assert second - first >= least_s


def test_a_header_may_be_a_date_and_belong_to_a_response():
    error, later = OSError(), email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert retry_after_s(error) == 0
    error.response = types.SimpleNamespace(headers={"Retry-After": later})
    assert 900 < retry_after_s(error) <= 1000


def test_a_header_that_asks_for_ages_gets_a_day_and_a_notice(capsys, monkeypatch):
    monkeypatch.setattr("tidegate._backoff._longest_told_s", 60)
    error = OSError()
    error.headers = {"Retry-After": "1800000000000"}
    assert retry_after_s(error) == retry_after_s(error) == 86_400
    assert capsys.readouterr().err.count("waits 1,440 min") == 1


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"rate_limit": 100}, "a unit"),
        ({"rate_limit": "0/s"}, "above 0"),
        ({"retry_backoff_s": -1}, "retry_backoff_s"),
        ({"max_concurrency": 5}, "is for an `async def`"),
    ],
)
def test_bad_options_are_refused_at_once(options, text):
    with pytest.raises(ValueError, match=text):
        tg.imap(abs, [1], **options)


def test_an_async_result_is_as_it_was_when_its_call_returned():
    class Decoder:
        def __init__(self):
            self.frame = np.zeros(20_000)

        async def __call__(self, item):
            self.frame[:] = item
            return self.frame

    frames = list(tg.imap(Decoder, range(10)))
    assert [frame[0] for frame in frames] == list(range(10))
    assert frames[0].flags.writeable


def test_a_death_while_the_caller_loads_a_result_leaves_no_call_waiting():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1,)

    async def ending(item):
        await asyncio.sleep(0.1 + 0.2 * item)
        return SlowToLoad() if item == 0 else os._exit(1) if item == 2 else item

    *results, error = tg.imap(ending, [0, tg.put(1), 2], max_retries=0, return_exceptions=True)
    assert results == [None, 1]
    assert isinstance(error, WorkerCrashedError)


def test_a_call_that_blocks_its_loop_has_its_own_time_and_not_the_last_calls():
    async def slow(item):
        await asyncio.sleep(2.3) if item == 0 else time.sleep(2.2)
        return item

    assert list(tg.imap(slow, range(2), timeout_s=3, max_concurrency=1, max_retries=0)) == [0, 1]


@pytest.mark.parametrize("is_attribute", [True, False])
def test_what_a_constructors_task_reads_counts_for_the_cache(tmp_path, is_attribute):
    (folder := tmp_path / "in").mkdir()

    class Service:
        def __init__(self):
            self.loading = asyncio.create_task(self.load(0))

        async def load(self, number):
            text = (folder / f"{number}.txt").read_text()
            if is_attribute:
                self.text = text
            return text

        async def __call__(self, item):
            return await self.loading

    for text in ("first", "edited"):
        (folder / "0.txt").write_text(text)
        assert (
            list(tg.imap(Service, range(4), max_concurrency=2, cache=tmp_path / "cache"))
            == [text] * 4
        )


def test_exit_in_a_child_task_fails_only_its_item(engine):
    async def leave():
        sys.exit(2)

    async def work(item):
        return await asyncio.create_task(leave()) if item == 1 else item

    first, error, last = tg.imap(work, range(3), max_retries=0, return_exceptions=True)
    assert (first, error.item_index, last) == (0, 1, 2)
